"""A program that forks, and then ends, while the processes of the named call are running."""

import multiprocessing
import os
import signal
import sys

import numpy as np

import towerfeed

signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The workers run this too, as they do trainers'.


class Squares:
    def __len__(self):
        return 500

    def __getitem__(self, row):
        return {"x": row * row}


def squared(row, rng):
    return {"x": row["n"] ** 2}


def check(steps):
    for _ in range(100):
        step = next(steps)
        np.testing.assert_array_equal(step["x"], step["index"] ** 2)


if __name__ == "__main__":
    if sys.argv[1] == "from_dataset":
        feed = towerfeed.Feed(towerfeed.from_dataset(Squares(), processes=1), 4, seed=1)
    else:
        source = towerfeed.from_arrays({"n": np.arange(500)})
        feed = towerfeed.Feed(source, 4, seed=1, recipe=towerfeed.transforms.MapRows(squared, 1))
    check(steps := feed.numpy())
    if not (child := os.fork()):
        signal.alarm(60)
        check(feed.numpy())
        sys.exit()
    check(steps)
    print("child", os.waitpid(child, 0)[1])
    fork = multiprocessing.get_context("fork")
    daemon = fork.Process(target=lambda: next(feed.numpy()), daemon=True)
    daemon.start()
    daemon.join(60)
    check(steps)
    print("workers", *(worker.pid for worker in multiprocessing.active_children()))
