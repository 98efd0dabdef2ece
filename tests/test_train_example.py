import json
import re
import signal

import numpy as np
import pytest

from tests import warm
from tests.support import python


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--num_targets=2", 23),
        ("--dataset=norb --validate", 6),
        ("--dataset=cifar10 --num_gpus=0", 11),
        ("--dataset=affnist --eval_shard=0/2", 16),
    ],
)
def test_it_trains_and_evaluates_each_data_set(data, flags, rows):
    common = [f"--data_dir={data.dir}", "--num_gpus=2", "--batch_size=8", "--max_steps=2"]
    out, err = warm.python("train_example.py", *common, *flags.split())
    assert err.count("sees no GPU") == ("--num_gpus=0" not in flags)
    assert re.fullmatch(rf"test accuracy [01]\.\d{{4}} on {rows} examples", out.splitlines()[-1])


def test_it_learns_the_demos_digits_from_records(tmp_path):
    assert "SYNTHETIC" in python("examples/synthetic_digits.py", tmp_path)[0]
    python("-m", "towerfeed.datasets.mnist", f"--data_dir={tmp_path}")
    flags = [f"--data_dir={tmp_path}", "--num_gpus=2", "--seed=1", "--max_steps=150"]
    out, _ = warm.python("train_example.py", *flags)
    accuracy, rows = re.findall(r"accuracy (\S+) on (\d+)", out)[0]
    assert float(accuracy) > 0.85 and rows == "2000"


# Runs the example unchanged, printing each step's rows, and dies without warning before a step.
WATCHED = """
import os, runpy, sys, towerfeed
fatal, towers = int(sys.argv.pop(1)), towerfeed.Feed.towers
def watched(feed):
    for number, step in enumerate(towers(feed)):
        if number == fatal and not feed.evaluate:
            os.kill(os.getpid(), 9)
        if not feed.evaluate:
            print([int(row) for tower in step for row in tower["index"]], flush=True)
        yield step
towerfeed.Feed.towers = watched
runpy.run_path("train_example.py", run_name="__main__")
"""


def test_a_run_killed_twice_sees_the_same_rows_and_ends_with_the_same_weights(data, tmp_path):
    def steps(name, fatal=-1):
        flags = ["--num_gpus=2", "--batch_size=8", "--max_steps=20", "--save_every=3", "--seed=2"]
        flags += [f"--data_dir={data.dir}", f"--checkpoint_dir={tmp_path / name}"]
        out, _ = warm.python(script, fatal, *flags, code=0 if fatal < 0 else -signal.SIGKILL)
        first, rest = out.split("starting after step ")[1].split("\n", 1)
        return dict(enumerate(map(json.loads, re.findall(r"\[.*\]", rest)), int(first)))

    (script := tmp_path / "watched.py").write_text(WATCHED)
    parts, right = [steps("broken", fatal) for fatal in (5, 8, -1)], steps("unbroken")
    assert [(min(part), max(part)) for part in parts] == [(0, 4), (3, 10), (9, 19)]
    assert all(part.items() <= right.items() for part in parts)
    one, two = (np.load(tmp_path / name / "checkpoint.npz") for name in ("broken", "unbroken"))
    assert len(one.files) > 8
    for name in two:
        np.testing.assert_array_equal(one[name], two[name])
