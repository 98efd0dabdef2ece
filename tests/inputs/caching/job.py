"""A program that caches, for tests with several processes: job.py HOW FOLDER [FILE].

Each computed row is logged in FOLDER/log with its process. Files in FOLDER steer the function.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import towerfeed
from towerfeed.inputs.caching import running
from towerfeed.inputs.files import claims

ROWS = 640  # in 64 pieces


def refuse_outside(event, arguments):
    address = arguments[1] if event in ("socket.connect", "socket.bind") else None
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1"):
        raise SystemExit(f"{event} {address}")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def log(folder):
    """(process, row) for each row that was computed."""
    path = Path(folder, "log")
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def source(folder, file=None):
    def function(row):
        x = int(row["x"])
        if x % 10 == 5 and os.path.isdir(f"{folder}/cache"):  # A sample comes before that is made.
            with open(f"{folder}/log", "a") as stream:
                stream.write(f"{os.getpid()} {x}\n")
            steer(folder, x)
        return {"x": x, "y": np.arange(x % 9, dtype=np.int32) * x}

    base = towerfeed.from_json(file) if file else towerfeed.from_arrays({"x": np.arange(ROWS)})
    return base.map(function, version=1)


def steer(folder, x):
    for name in os.listdir(folder):
        order, _, argument = name.partition("-")
        if order in ("SIGKILL", "SIGSTOP") and x == int(argument):
            os.remove(f"{folder}/{name}")
            signal.raise_signal(getattr(signal, order))  # After os.kill, this thread would go on.
        if order == "together":  # Nobody gets a piece ahead, so shares are even on any machine.
            wait_until(lambda count=int(argument): in_step(log(folder), count))


def in_step(lines, count):
    mine = sum(process == os.getpid() for process, _ in lines)
    return len(lines) >= min(mine * count, 48) and len(dict(lines)) >= count


def on_dask(mapped, folder):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options |= {"worker_dashboard_address": "127.0.0.1:0", "local_directory": folder}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        return mapped.cache(f"{folder}/cache", executor=client.get_executor())


if sys.argv[1:2] == ["dask"]:  # also in its workers, which import this file
    sys.addaudithook(refuse_outside)
    from distributed.comm import inproc

    inproc.global_manager._ip = "127.0.0.1"  # It would ask for the route to a public address.

if __name__ == "__main__":
    how, folder, *file = sys.argv[1:]
    mapped = source(folder, *file)
    running.PATIENCE_SECONDS = running.WORTH_PROCESSES_SECONDS = 0
    claims.EXPIRY_SECONDS = 600
    if how == "rank":
        Path(folder, f"ready-{os.getpid()}").touch()
        wait_until(Path(folder, "go").exists)
    cached = on_dask(mapped, folder) if how == "dask" else mapped.cache(f"{folder}/cache")
    print(len(cached))
