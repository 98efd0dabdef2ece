"""A feed that drew its own seed, in a job that may have several processes."""

import warnings

import pytest

from tests.contract import rows_of
from tests.inputs.adapters.feeds import numbers
from towerfeed.inputs.adapters import agreement

SLICED = {
    "numpy": lambda feed: next(feed.numpy(shard=(1, 2))),
    "torch": lambda feed: next(iter(feed.torch(shard=(1, 2)))),
    "mapped": lambda feed: next(feed.map(lambda batch, _: batch).numpy(shard=(1, 2))),
}
WHOLE = {
    "numpy": lambda feed: next(feed.numpy()),
    "torch": lambda feed: next(iter(feed.torch(shard=(0, 1)))),
    "jax": lambda feed: feed.jax(),
    "dataset": lambda feed: feed.dataset(),
}


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setattr(agreement, "torch_world", lambda: 4)


@pytest.mark.parametrize("view", SLICED)
def test_a_slice_is_refused_in_a_process_group(group, view):
    with pytest.raises(ValueError, match="Pass one seed on every rank"):
        SLICED[view](numbers(seed=None))


@pytest.mark.parametrize("view", SLICED)
def test_without_a_group_a_slice_comes_with_a_warning(view):
    feed = numbers(seed=None)
    with pytest.warns(UserWarning, match="each process draws its own seed"):
        assert SLICED[view](feed)["index"].tolist() == rows_of(feed, 1)["index"][4:]


@pytest.mark.parametrize("view", WHOLE)
def test_whole_steps_come_with_a_warning_in_a_process_group(group, view):
    with pytest.warns(UserWarning, match="each process draws its own seed"):
        WHOLE[view](numbers(seed=None))


def test_a_given_or_restored_seed_and_a_lone_process_hear_nothing(request):
    with warnings.catch_warnings(action="error", category=UserWarning):
        WHOLE["numpy"](numbers(seed=None))
        request.getfixturevalue("group")
        restored = numbers(seed=None).restore(numbers().state(0))
        for feed in (numbers(), restored):
            assert SLICED["numpy"](feed)["index"].tolist() == rows_of(numbers(), 1)["index"][4:]
        SLICED["numpy"](numbers(seed=None, evaluate=True))
