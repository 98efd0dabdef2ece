"""Ranks under torchrun, with gloo, on loopback."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import towerfeed
from tests.contract import rows_of
from tests.inputs.adapters.feeds import numbers
from tests.support import cluster

HERE = Path(__file__).parent
BATCH, EPOCHS, SAVED = 8, 3, 4


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    """The folder that the runs wrote to, and each one's exit code and output."""
    folder = tmp_path_factory.mktemp("ranks")

    def example(ranks, name, run, last=10**6):
        flags = [f"--data_dir={data.dir}", f"--checkpoint_dir={folder / run}", "--seed=1"]
        flags += [f"--batch_size={BATCH}", f"--epochs={EPOCHS}", f"--save_every={SAVED}"]
        return [ranks, HERE / "watched.py", folder / name, last, *flags]

    jobs = {
        "unbroken": example(2, "unbroken", "a"),
        "killed": example(2, "killed", "b", SAVED + 1),
        "on1": example(1, "on1", "b"),
        "killed again": example(2, "again", "c", SAVED + 1),
        "on4": example(4, "on4", "c"),
        "disagree": [2, HERE / "disagree.py", folder],
        "lightning": [2, HERE / "lit.py", folder, "lightning"],
        "resumed": [4, HERE / "lit.py", folder, "resumed", folder / "step=4.ckpt"],
    }
    (out,) = cluster([HERE / "launch.py", json.dumps(list(jobs.values()), default=str)])
    results = dict(zip(jobs, json.loads(out), strict=True))
    for name, (code, output) in results.items():
        assert bool(code) == ("killed" in name), output[-3000:]
    return folder, {name: output for name, (_, output) in results.items()}


def noted(folder, name):
    """The rows of each step that every rank took, joined."""
    ranks = [map(json.loads, p.read_text().splitlines()) for p in sorted(folder.glob(f"{name}-?"))]
    return [row for step in zip(*ranks, strict=False) for rows in step for row in rows]


@pytest.mark.parametrize(("name", "run"), [("on1", "b"), ("on4", "c")])
def test_killed_on_two_ranks_and_resumed_on_others_it_is_the_unbroken_run(data, runs, name, run):
    folder, outputs = runs
    feed = towerfeed.load("mnist", "train", data.dir, batch_size=BATCH, seed=1)
    assert feed.steps_per_epoch > SAVED + 1
    stream = rows_of(feed, EPOCHS * feed.steps_per_epoch)["index"]
    assert noted(folder, "unbroken-train") == stream
    assert noted(folder, "killed-train") == stream[: (SAVED + 1) * BATCH]
    assert noted(folder, f"{name}-train") == stream[SAVED * BATCH :]
    assert noted(folder, f"{name}-test") == list(range(23))
    results = [re.findall(r"step \d+: test acc.* on 23 ex", outputs[n]) for n in ("unbroken", name)]
    assert results[0] == results[1] and len(results[0]) == 1
    with (
        np.load(folder / "a/checkpoint.npz") as one,
        np.load(folder / run / "checkpoint.npz") as two,
    ):
        np.testing.assert_allclose(one["arr_0"], two["arr_0"], atol=1e-4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("seed", "seed is 0 on rank 0 but 1 on rank 1"),
        ("no seed", "Pass one seed on every rank"),
        ("model parallel", "Pass one seed on every rank"),
        ("data", "the data's fingerprint is"),
        ("options", "lanes is 2 on rank 0 but 4 on rank 1"),
        ("batch size", "batch_size is 8 on rank 0 but 9 on rank 1"),
        ("evaluation", "rows is 40 on rank 0 but 41 on rank 1"),
        ("state", "position is 0 on rank 0 but 8 on rank 1"),
        ("shard", "No rank takes shard=(1, 2)"),
    ],
)
def test_ranks_that_disagree_all_fail_at_their_first_step(runs, case, message):
    for rank in range(2):
        assert message in json.loads((runs[0] / f"disagree-{rank}.json").read_text())[case]


def test_a_loader_follows_the_group_unless_it_has_a_shard(runs):
    one, two = (json.loads((runs[0] / f"disagree-{rank}.json").read_text()) for rank in range(2))
    stream = rows_of(numbers(), 2)["index"]
    assert one["on one rank"] == stream[:8]
    assert one["restored"] + two["restored"] == stream[:4]
    assert one["used before the group"] + two["used before the group"] == stream[8:]


@pytest.mark.parametrize(("name", "world", "start"), [("lightning", 2, 0), ("resumed", 4, 4)])
def test_lightning_shares_the_stream_among_ranks_and_resumes_on_more(runs, name, world, start):
    ranks = [json.loads((runs[0] / f"{name}-{rank}.json").read_text()) for rank in range(world)]
    trained = np.hstack([np.reshape(rows, (-1, 8 // world)) for rows, _ in ranks])
    assert trained.ravel().tolist() == rows_of(numbers(24), 6)["index"][8 * start :]
    assert sorted(row for _, passes in ranks for row in passes[-1]) == list(range(13))
