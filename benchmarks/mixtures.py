"""A weighted mixture of packed token files, beside feeds of its parts."""

import functools
import os
from collections.abc import Iterator

import towerfeed
from benchmarks.measure import Figure, Rate, Settings, interleave, seconds_of
from benchmarks.sequences import LENGTH, ROWS, write_corpus

_WEIGHTS = {"web": 0.6731, "code": 0.2269, "books": 0.1}  # A cycle of all 10,000 turns


def _first_batch(feed: towerfeed.Feed, step: int) -> float:
    return seconds_of(lambda: next(feed.numpy(step)))


def weighted_mixture(work: str, settings: Settings) -> Iterator[Figure]:
    """A weighted mixture of packed rows, 64 a batch: millions of tokens a second, and ratios"""
    parts = {}
    for name in _WEIGHTS:
        write_corpus(path := os.path.join(work, f"mixed-{name}"), settings.rows(50_000))
        parts[name] = towerfeed.pack(towerfeed.from_token_file(path), LENGTH, targets=True)
    mixture = towerfeed.mix(parts, _WEIGHTS)
    for label, rows, lanes in (("", ROWS, None), (", 512 a batch in 64 lanes", 512, 64)):
        timed = {
            name: Rate(towerfeed.Feed(source, rows, seed=1, lanes=lanes), rows * LENGTH, settings)
            for name, source in (parts | {"mixture": mixture}).items()
        }
        rates = interleave(timed, settings.rounds)
        yield from (Figure(name + label, rate / 1e6) for name, rate in rates.items())
        of_parts = 1 / sum(weight / rates[name] for name, weight in _WEIGHTS.items())
        yield Figure(f"mixture / its parts{label}", rates["mixture"] / of_parts, 0.85)
    seek = functools.partial(_first_batch, towerfeed.Feed(mixture, ROWS, seed=1))
    times = interleave({"0": lambda: seek(0), "far": lambda: seek(10**12 // ROWS)}, settings.rounds)
    yield Figure("time to a first batch, at position 10^12 / at 0", times["far"] / times["0"])
