"""prepare in one process."""

import numpy as np
import pytest
import torch
from accelerate import Accelerator, skip_first_batches

import towerfeed
from towerfeed import hf


def numbers(count=10):
    return towerfeed.from_arrays({"x": np.arange(count, dtype=np.int32)})


def test_load_state_passes_allow_and_leaves_evaluation_out(tmp_path):
    def prepared(weights, **options):
        data, accelerator = {name: numbers() for name in weights}, Accelerator(cpu=True)
        feed = towerfeed.Feed(towerfeed.mix(data, weights), 4, seed=1, shuffle=False)
        return accelerator, hf.prepare(accelerator, feed, long=True, **options)

    accelerator, loader = prepared({"a": 1, "b": 1})
    hf.prepare(accelerator, towerfeed.Feed(numbers(), 4, evaluate=True))
    assert next(iter(loader))["x"].dtype == torch.int64
    accelerator.save_state(tmp_path)
    with pytest.raises(ValueError, match='allow="mixture"'):
        prepared({"a": 1, "b": 0})[0].load_state(tmp_path)
    accelerator, loader = prepared({"a": 1, "b": 0}, allow="mixture")
    accelerator.load_state(tmp_path)
    assert next(iter(loader))["x"].tolist() == [2, 3, 4, 5]


def test_an_evaluation_within_an_epoch_leaves_accumulation_as_it_was():
    accelerator, synced = Accelerator(cpu=True, gradient_accumulation_steps=3), []
    test = hf.prepare(accelerator, towerfeed.Feed(numbers(), 4, evaluate=True))
    train = hf.prepare(accelerator, towerfeed.Feed(numbers(), 2, seed=1))
    for _ in range(2):
        for _ in train:
            assert sum(len(accelerator.gather_for_metrics(batch["x"])) for batch in test) == 10
            for _ in test:
                break
            with accelerator.accumulate():
                synced.append(accelerator.sync_gradients)
    assert synced == [False, False, True, False, True] * 2
    assert not accelerator.gradient_state.in_dataloader


def test_values_that_are_not_one_a_row_are_refused_beside_padding():
    accelerator = Accelerator(cpu=True)
    for _ in hf.prepare(accelerator, towerfeed.Feed(numbers(), 16, evaluate=True)):
        with pytest.raises(ValueError, match="got 32 values for 16 rows"):
            accelerator.gather_for_metrics(torch.zeros(32))
    with pytest.raises(ValueError, match=r"must be a towerfeed\.Feed"):
        hf.prepare(accelerator, numbers())


def test_skipping_batches_is_refused_with_the_way_to_resume():
    feed = towerfeed.Feed(numbers(), 2, seed=1)
    for loader in feed.torch(), hf.prepare(Accelerator(cpu=True), feed):
        with pytest.raises(TypeError, match="load_state"):
            skip_first_batches(loader, 2)
