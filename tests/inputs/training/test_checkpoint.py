import errno
import os

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import tests.tensors  # noqa: F401
import towerfeed
from tests.reference import stream_rows
from tests.support import flip_bit, python

FEED = towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(9)}), 2, seed=1)


def test_step_counts_from_the_start_of_training_and_a_bare_number_from_this_restart(tmp_path):
    def restart():
        return towerfeed.Checkpoint(tmp_path, FEED, [])

    restart().save(step=3)
    restart().save(step=5)
    assert restart().step == 5
    restart().save(2)
    restart().save(steps_done=1)
    assert restart().step == 8
    assert next(iter(restart().feed.dataset()))["x"].numpy().tolist() == [
        *stream_rows(1, 9, 18)[16:]
    ]
    with pytest.raises(ValueError, match="step must be an integer of 8 or more, not 2"):
        restart().save(step=2)
    for counts in ({}, {"steps_done": 1, "step": 9}):
        with pytest.raises(ValueError, match=r"save\(step=n\)"):
            restart().save(**counts)


def variables(scale):
    values = np.array([[1.5, -2, 3], [0.25, 5, 6]], np.float32) * scale
    tensor = torch.tensor(values)
    return [
        *(tf.Variable(tf.cast(values, kind)) for kind in ("float32", "bfloat16", "int64", "bool")),
        *(keras.Variable(values, dtype=kind) for kind in ("float32", "bfloat16")),
        *(tensor.to(kind, copy=True) for kind in (torch.half, torch.int8, torch.float8_e5m2)),
        torch.nn.Parameter(tensor.bfloat16().T),
        {"scalar": tensor[0, 0].bfloat16(), "nested": [tensor.clone()]},
        *(values.astype(kind) for kind in ("f8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)),
        values.copy()[:, ::2],
        np.array(7 * scale),
    ]


def test_variables_of_every_framework_get_their_values_back(tmp_path):
    def numbers(value):
        return value.tolist() if hasattr(value, "tolist") else value.numpy().tolist()

    towerfeed.Checkpoint(tmp_path, FEED, variables(1)).save(step=1)
    restored = variables(0)
    towerfeed.Checkpoint(tmp_path, FEED, restored)
    got, want = (list(map(numbers, tf.nest.flatten(v))) for v in (restored, variables(1)))
    assert got == want and got[1][0] == [1.5, -2, 3]


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_pytorch_run_resumes_to_the_same_weights(tmp_path, as_dict):
    def run(folder, seed, stop):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.BatchNorm1d(3)).bfloat16()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
        saved = [model.state_dict() if as_dict else model, optimizer, schedule]
        checkpoint = towerfeed.Checkpoint(tmp_path / folder, FEED, saved)
        steps = range(checkpoint.step + 1, stop + 1)
        for step, batch in zip(steps, checkpoint.feed.dataset(), strict=False):
            optimizer.zero_grad()
            rows = torch.tensor(batch["x"].numpy()[:, None], dtype=torch.bfloat16)
            (model(rows) - rows).square().mean().backward()
            optimizer.step()
            schedule.step()
            checkpoint.save(step=step)
        return model.state_dict(), optimizer.state_dict()

    run("broken", 1, 3)
    torch.testing.assert_close(run("broken", 2, 7), run("unbroken", 1, 7), rtol=0, atol=0)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_objects_state_comes_back_in_its_own_structure(tmp_path):
    state = {1: (None, "é", [2**70, np.inf]), "w": np.arange(3), "s": np.float32(2), "list": True}
    towerfeed.Checkpoint(tmp_path, FEED, Holder(state)).save(1)
    towerfeed.Checkpoint(tmp_path, FEED, holder := Holder({}))
    assert repr(holder.state) == repr(state)


@pytest.mark.parametrize(
    "make",
    [
        lambda: 3,
        lambda: "weight",
        lambda: np.float32(1),
        lambda: np.broadcast_to(1.0, 3),
        lambda: np.array([None]),
        lambda: tf.constant(1.0),
        lambda: tf.Variable("text"),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.nn.LazyLinear(2).weight,
        lambda: torch.nn.LazyLinear(2),
        lambda: torch.optim.Adam([torch.zeros(1)]).state_dict(),
        lambda: Holder({"f": print}),
    ],
)
def test_what_could_not_be_restored_is_refused_at_creation(tmp_path, make):
    with pytest.raises(ValueError, match=r"variables\[1\].* could not be restored"):
        towerfeed.Checkpoint(tmp_path, FEED, [np.zeros(1), make()])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"b": torch.zeros(2)}, "holds 3 variables and 0 state dicts, and here are 2"),
        ({"c": torch.zeros(2), "b": torch.zeros(2)}, "c stands where b was saved"),
        ({"b": torch.zeros(3), "c": torch.zeros(2)}, r"b was saved with shape \(2,\)"),
        ({"b": torch.zeros(2), "c": torch.zeros(2).half()}, "saved as bfloat16 but is float16"),
        ({"b": torch.zeros(2).int(), "c": torch.zeros(2)}, "saved as float32 but is int32"),
    ],
)
def test_other_variables_are_refused_before_any_is_changed(tmp_path, other, cause):
    saved = {"a": np.ones(1), "b": torch.ones(2), "c": torch.ones(2).bfloat16()}
    towerfeed.Checkpoint(tmp_path, FEED, saved).save(1)
    with pytest.raises(towerfeed.DataError, match=cause):
        towerfeed.Checkpoint(tmp_path, FEED, {"a": (first := np.zeros(1))} | other)
    assert first == 0


def test_a_flipped_bit_is_named_or_harmless(tmp_path):
    towerfeed.Checkpoint(tmp_path, FEED, [np.arange(3.0)]).save(3)
    path, refused = tmp_path / "checkpoint.npz", 0
    size = path.stat().st_size
    for offset in [*range(250), *range(size - 200, size)]:  # All but the middle of the JSON text.
        flip_bit(path, offset)
        try:
            step = towerfeed.Checkpoint(tmp_path, FEED, [values := np.zeros(3)]).step
        except towerfeed.DataError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert (step, values.tolist()) == (3, [0, 1, 2])
        flip_bit(path, offset)
    assert refused > 200


def test_a_full_disk_names_the_file_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoint = towerfeed.Checkpoint(tmp_path, FEED, [])
    checkpoint.save(3)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*checkpoint\.npz") as caught:
        checkpoint.save(4)
    assert caught.value.errno == errno.ENOSPC
    assert towerfeed.Checkpoint(tmp_path, FEED, []).step == 3


def test_a_checkpoint_imports_no_framework(tmp_path):
    script = """
import sys, numpy as np, towerfeed
feed = towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(9)}), 2, seed=1)
towerfeed.Checkpoint(sys.argv[1], feed, [np.ones(2)]).save(step=4)
step = towerfeed.Checkpoint(sys.argv[1], feed, [values := np.zeros(2)]).step
print(step, values, {"tensorflow", "keras", "torch", "jax"} & set(sys.modules))
"""
    assert python("-c", script, tmp_path)[0] == "4 [1. 1.] set()\n"
