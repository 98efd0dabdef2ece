import re

import numpy as np
import pytest

from tests.builders import png, save
from tests.warm import cluster, python


def run(command, folder):
    name, *flags = command.split()
    return python(f"examples/{name}.py", *(flag.replace("=D", f"={folder}") for flag in flags))[0]


def results(out):
    return [
        (float(a), int(n)) for a, n in re.findall(r"test accuracy ([01]\.\d+) on (\d+) ex", out)
    ]


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("keras_mirrored --data_dir=D --num_gpus=2 --batch_size=8 --epochs=1", [23]),
        ("v1_towers --data_dir=D --steps=3", [23]),
        ("mixup --data_dir=D --batch_size=30", [23]),
        ("multimnist --data_dir=D --steps=2 --test_pairs=3", [69]),
        ("mnist_to_affnist --mnist_dir=D --affnist_dir=D --epochs=1", [33]),
        ("norb_viewpoints --data_dir=D --epochs=1", [6, 12]),
    ],
)
def test_an_example_trains_and_counts_each_test_row_once(data, command, rows):
    assert [count for _, count in results(run(command, data.dir))] == rows


def test_an_added_data_set_is_learnt(tmp_path):
    for split, count in (("train", 40), ("test", 3)):
        for row in range(count):
            for name, colour in (("red", [200, row, 0]), ("blue", [0, row, 200])):
                save(tmp_path / f"{split}/{name}/{row}.png", png(np.full((9, 7, 3), colour, "u1")))
    out = run("add_dataset --dataset=folders --data_dir=D --batch_size=8 --seed=1", tmp_path)
    assert results(out) == [(1.0, 6)]


def test_punctuation_beats_the_majority_baseline(tmp_path):
    lines = "so\tCOMMA\nwe\tO\nwent\tO\nhome\tPERIOD\ndid\tO\nyou\tQUESTION\n"
    out = run("punctuation --train=D --test=D", save(tmp_path / "talk", lines.encode() * 300))
    table = {name: scores for name, *scores in map(str.split, out.splitlines()[-5:])}
    assert table["QUESTION"] == ["1.000", "0.000"] and table["accuracy"] == ["1.000", "0.500"]


def test_one_worker_and_three_get_the_same_result(data):
    worker = ["examples/multi_worker.py", f"--data_dir={data.dir}", "--seed=1", "--steps=5"]
    outs = [out for n in (1, 3) for out in cluster(n, *worker, "--batch_size=12")]
    (result,) = {result for out in outs for result in results(out)}
    assert len(outs) == 4 and result[1] == 23
