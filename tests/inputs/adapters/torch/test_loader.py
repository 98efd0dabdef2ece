import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.contract import rows_of
from tests.inputs.adapters.feeds import numbers, pictures


def indices(steps, count=None):
    return rows_of(steps, count).get("index", [])


def test_each_for_goes_on_to_the_next_multiple_of_len():
    feed = numbers(37)
    loader, stream = feed.torch(), indices(feed, 15)
    assert len(loader) == len(iter(loader)) == 5
    assert indices(loader) == stream[:40]
    assert indices(loader, 2) == stream[40:56]
    assert (loader.step, loader.epoch) == (7, 1)
    assert indices(loader) == stream[56:80]
    finished = iter(loader)
    assert indices(finished) == stream[80:]
    assert not indices(finished)
    assert feed.stats()["steps"] == 15


def test_a_restored_feed_finishes_its_epoch_first():
    feed = numbers()
    loader = numbers(seed=9).restore(feed.state(7)).torch()
    assert (loader.step, loader.epoch) == (7, 1)
    assert [indices(loader), indices(loader)] == [
        indices(feed.numpy(7), 3),
        indices(feed.numpy(10), 5),
    ]
    assert loader.state_dict() == feed.state(15)


ACTIONS = ["for", "break", "iter", "pickle", "copy", "reload", "close", "world"]


@given(st.lists(st.sampled_from(ACTIONS), max_size=12), st.sampled_from([None, 2]))
def test_no_use_of_the_loaders_skips_or_repeats_a_row(actions, lanes):
    feed = numbers(37, lanes=lanes)
    loaders, seen = [feed.torch()], []
    for number, action in enumerate([*actions, "for"]):
        if action in ("for", "break"):
            steps = itertools.islice(zip(*loaders, strict=True), None if action == "for" else 2)
            seen += indices(part for step in steps for part in step)
            assert action == "break" or len(seen) % 40 == 0
        elif action in ("pickle", "copy"):
            loaders = pickle.loads(pickle.dumps(loaders)) if number % 2 else copy.deepcopy(loaders)
        elif action in ("reload", "world"):
            state, world = json.dumps(loaders[-1].state_dict()), 2 ** (number % 3)
            if action == "world":
                other = numbers(37, lanes=lanes, seed=number)
                loaders = [other.torch(shard=(rank, world)) for rank in range(world)]
            for loader in loaders:
                loader.load_state_dict(json.loads(state))
        else:
            for loader in loaders:
                iter(loader) if action == "iter" else loader.close()
    assert seen == indices(feed, len(seen) // 8)
    assert loaders[0].state_dict() == feed.state(len(seen) // 8)


def test_a_state_goes_back_too_and_reaches_an_iterator_made_before_it():
    feed = numbers()
    loader = feed.torch()
    steps = iter(loader)
    assert indices(steps, 4) == indices(feed, 4)
    loader.load_state_dict(feed.state(1))
    assert list(map(len, [indices(steps), indices(steps)])) == [32, 0]
    assert feed.stats()["steps"] == 4
    assert loader.state_dict() == feed.state(5)


def test_a_state_loads_at_another_batch_size():
    loader = numbers(batch_size=4).torch()
    loader.load_state_dict(numbers().state(3))
    assert indices(loader) == indices(numbers().numpy(3), 2)


def test_a_state_of_other_data_is_refused_and_changes_nothing():
    loader = numbers().torch()
    with pytest.raises(ValueError, match="rows is 41 saved but 40 here"):
        loader.load_state_dict(numbers(41).state(2))
    assert indices(loader) == indices(numbers(), 5)


def test_set_epoch_only_skips_ahead():
    feed = numbers()
    loader = feed.torch()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert indices(loader) == indices(feed.numpy(5 * epoch), 5)
    loader.sampler.set_epoch(0)
    assert indices(loader, 1) == indices(feed.numpy(10), 1)
    loader.sampler.set_epoch(2)
    assert loader.step == 11
    loader.sampler.set_epoch(7)
    assert indices(loader) == indices(feed.numpy(35), 5)


def test_a_state_counts_for_more_than_an_epochs_number():
    loader, steps = numbers().torch(), []
    loader.load_state_dict(numbers().state(7))
    for epoch in (4, 4, 5, 6):
        loader.set_epoch(epoch)
        steps.append(loader.step)
    assert steps == [7, 7, 10, 10]


@pytest.mark.parametrize("lanes", [None, 4])
def test_each_evaluation_is_a_whole_pass_that_counts_each_row_once(lanes):
    feed = numbers(17, evaluate=True, lanes=lanes)
    loaders = [feed.torch(shard=(rank, 4)) for rank in range(4)]
    for loader in loaders:
        next(iter(loader))
        assert loader.state_dict() == feed.state(1)
        loader.load_state_dict(loader.state_dict())
        loader.set_epoch(3)
    for _ in range(2):
        passes = [list(loader) for loader in loaders]
        assert {len(steps) for steps in passes} == {len(loaders[0])} == {3}
        real = torch.cat([step["index"][step["mask"] > 0] for steps in passes for step in steps])
        assert sorted(real.tolist()) == list(range(17))
    one, two = zip(*zip(loaders[0], loaders[0], strict=True), strict=True)
    assert indices(one) == indices(two) == indices(passes[0])


def test_a_restored_evaluation_gives_the_rest():
    feed = numbers(17, evaluate=True)
    for done, left in ((1, 2), (3, 0)):
        loader = feed.restore(feed.state(done)).torch()
        assert len(loader) == left
        assert indices(loader) == indices(feed.numpy(done))


def test_it_has_what_scripts_read_of_a_data_loader():
    feed = numbers(37)
    loader = feed.torch("cpu", (1, 4))
    assert (len(loader.dataset), loader.batch_size, len(loader.sampler)) == (37, 2, 10)
    assert (loader.sampler.rank, loader.sampler.num_replicas) == loader.shard == (1, 4)
    assert not (loader.drop_last or loader.pin_memory or loader.num_workers)
    assert "at step 0" in repr(loader)


def test_a_checkpoint_restores_a_loader_among_its_variables(tmp_path):
    for start in (0, 3):
        feed, weight = numbers(), torch.zeros(1)
        loader = feed.torch()
        checkpoint = towerfeed.Checkpoint(tmp_path, feed, [weight, loader])
        assert loader.step == checkpoint.step == start
        assert indices(loader, 2) + indices(loader, 1) == indices(feed.numpy(start), 3)
        checkpoint.save(step=loader.step)
    assert np.array_equal(next(checkpoint.feed.numpy())["x"], next(feed.numpy(3))["x"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shard": (0, 3)}, "batch_size=8 does not divide into 3"),
        ({"shard": (2, 2)}, "rank"),
        ({"shard": 1}, r"must be \(rank, world\)"),
        ({"device": (0, 2)}, "device must be a torch.device"),
        ({"device": "gpu"}, "device must be a torch.device"),
        ({"device": "cuda"}, "PyTorch sees 0 GPUs"),
        ({"device": 0}, "device is cuda:0"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        numbers().torch(**arguments)


def test_a_state_loads_on_another_recipe_only_if_that_is_allowed():
    before, after = pictures(), pictures(recipe=towerfeed.Recipe(shift=1))
    loader = after.torch()
    with pytest.raises(ValueError, match="recipe"):
        loader.load_state_dict(before.state(2))
    loader.load_state_dict(before.state(2), allow="recipe")
    np.testing.assert_array_equal(next(iter(loader))["image"], next(after.numpy(2))["image"])
