"""Every view's iterator goes on at the right step after an interrupt, and after a fork."""

import itertools
import json
import sys

import numpy as np
import pytest

from tests import support, tensors, warm  # noqa: F401  Towers need logical devices.
from tests.inputs.adapters.feeds import numbers
from towerfeed.inputs.adapters import jax as jax_steps
from towerfeed.inputs.adapters.tensorflow import towers

VIEWS = {
    "numpy": lambda feed: feed.numpy(),
    "torch": lambda feed: iter(feed.torch()),
    "jax": lambda feed: feed.jax(),
    "jax, ahead": lambda feed: feed.jax(),
    "towers": lambda feed: feed.towers(),
    "towers, ahead": lambda feed: feed.towers(),
}


def interrupted(steps, error, at):
    """The next step; or None if `error` came as the at-th of our functions began, as a signal's
    handler may raise it."""
    calls = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("towerfeed.")
        if event == "call" and ours and next(calls) == at:
            raise error

    try:
        sys.setprofile(profile)
        return next(steps)
    except error:
        return None
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("view", VIEWS)
def test_wherever_an_interrupt_comes_no_step_is_lost(short_calls, monkeypatch, view, error):
    if "ahead" in view:
        monkeypatch.setattr(jax_steps, "_copies", lambda _: True)
        monkeypatch.setattr(towers, "_is_cpu", lambda _: False)
    feed, rng, taken = numbers(8000), np.random.default_rng(0), []
    steps = VIEWS[view](feed)
    for _ in range(60):
        taken += [next(steps) for _ in range(rng.integers(1, 5))]
        taken.append(interrupted(steps, error, rng.integers(0, 9)))
    assert taken.count(None) > 5
    firsts = [int((s[0] if "towers" in view else s)["index"][0]) for s in taken if s is not None]
    assert firsts == [step["index"][0] for step in itertools.islice(feed, len(firsts))]


FORK = """
import itertools, json, os, signal, sys, threading, numpy, towerfeed
from towerfeed import transforms as T
towerfeed.write_records(towerfeed.from_arrays({"x": numpy.arange(4000)}), sys.argv[1])
source, recipe = towerfeed.from_records(sys.argv[1]), T.MapRows(lambda row, _: row)
feed = towerfeed.Feed(source, 8, seed=1, recipe=recipe, shuffle_bytes=2**12)
def firsts(steps, count):
    return [int(step["index"][0]) for step in itertools.islice(steps, count)]
steps = eval(sys.argv[2])
firsts(steps, 5)
if not os.fork():
    signal.alarm(60)
    try:
        print(json.dumps(firsts(steps, 100)), flush=True)
    except RuntimeError as error:
        print(json.dumps(str(error)), flush=True)
    os._exit(0)
os.wait()
print(json.dumps(firsts(steps, 100)))
print(json.dumps(firsts(feed.numpy(5), 100)))
"""


@pytest.mark.parametrize("view", ["feed.numpy()", "iter(feed.torch())"])
def test_child_and_parent_both_go_on_after_a_fork(tmp_path, view):
    out = support.python("-c", FORK, tmp_path, view)[0]
    child, parent, right = map(json.loads, out.splitlines())
    assert child == parent == right


@pytest.mark.parametrize("view", ["iter(feed.dataset())", "feed.map(lambda b, _: b).numpy()"])
def test_an_iterator_in_tensorflow_says_that_it_cannot_be_forked(tmp_path, view):
    child, parent, right = map(json.loads, warm.python("-c", FORK, tmp_path, view)[0].splitlines())
    assert "cannot be used after a fork" in child and parent == right
