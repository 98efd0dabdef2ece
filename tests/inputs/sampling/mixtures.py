"""Weighted mixtures of numbered rows, and the code of docs/reference/mixtures.md."""

import dataclasses
import itertools
import json
import re
from types import SimpleNamespace

import numpy as np

import towerfeed
from tests.reference import order
from tests.support import ROOT
from towerfeed.inputs.sampling.opening import open_stream

_names = dict(vars(order))
_page = (ROOT / "docs/reference/mixtures.md").read_text()
exec("\n".join(re.findall(r"```python\n(.*?)```", _page, re.DOTALL)), _names)
documented = SimpleNamespace(**_names)

SIZES = {"a": 23, "b": 40, "c": 7, "d": 61, "e": 16}


def part(name):
    """`x` says whose row it is, and which."""
    rows = np.arange(SIZES[name])
    return towerfeed.from_arrays({"x": ord(name) * 1000 + rows, "size": rows * 7 % 11})


def mixture(weights):
    names = weights.get(0, weights)
    return towerfeed.mix({name: part(name) for name in names}, weights)


def steps(feed, count, **options):
    return list(itertools.islice(feed.numpy(**options), count))


def by_position(feed, count, lanes=1, key="x", **options):
    """A column of some steps, which list their rows lane by lane."""
    found = [batch[key].reshape(lanes, -1).T.ravel() for batch in steps(feed, count, **options)]
    return np.concatenate([np.zeros(0, int), *found])


def names_in(x):
    return [chr(value // 1000) for value in x.tolist()]


def own_order(name, seed, count, lanes=None, **options):
    """The first `count` positions of a feed of one part alone. A Feed takes only whole seeds."""
    feed = towerfeed.Feed(part(name), lanes or 1, seed=0, lanes=lanes, **options)
    schedule = feed._resolve().schedule
    stream = open_stream(schedule.source, dataclasses.replace(schedule.order, seed=seed))
    rows, positions = np.empty(count, int), np.arange(count)
    for piece in stream.pieces(positions, positions):
        rows[piece.slots] = piece.stored
    return ord(name) * 1000 + rows


def saved(feed, steps_done):
    return json.loads(json.dumps(feed.state(steps_done), sort_keys=True))


def text(x):
    return " ".join(f"{chr(value // 1000)}{value % 1000}" for value in x.tolist())
