"""Which of some runs each of many shuffled places lies in."""

import numpy as np

from towerfeed.inputs.native.jit import Kernel, Value, Variable, compiled, repeat

_LANES = 8


def _at(k: Kernel, table: Value, index: Value) -> Value:
    """An int64 array's item, or one for each lane."""
    if not index.lanes:
        return k.load(table + index * 8)
    return repeat([k.load(table + index[lane] * 8) for lane in range(index.lanes)], 1)


def run_of(k: Kernel, starts: Value, runs: Value, place: Value) -> Value:
    """`search` for a place or a vector, or 0. Shuffled places would mispredict any branch."""
    low, left = Variable(place.like(0)), Variable(runs)
    with k.loop_while(lambda: left.get() > 1):
        half = left.get() >> 1
        beyond = (place - _at(k, starts, low.get() + half)).shift_signed(63)
        low.set(low.get() + (~beyond & half))
        left.set(left.get() - half)
    return low.get()


@compiled(6)
def _kernel(moved: bool, k: Kernel, *arguments: Value) -> None:
    out, places, count, starts, firsts, runs = arguments
    for i, lanes in k.vectors(count, _LANES):
        place = k.load(places + i * 8, lanes=lanes)
        found = run_of(k, starts, runs, place)
        if moved:
            found = place - _at(k, starts, found) + _at(k, firsts, found)
        k.store(out + i * 8, found)


def search(starts: np.ndarray, places: np.ndarray, firsts: np.ndarray | None = None) -> np.ndarray:
    """The last of the ascending `starts` that is at or before each place.

    With `firsts`, where each place would be if the runs started there.
    """
    given = places, starts, starts if firsts is None else firsts
    places, starts, moved = (np.ascontiguousarray(a, np.int64) for a in given)
    found = np.empty_like(places)
    _kernel(firsts is not None)(found, places, len(places), starts, moved, len(starts))
    return found
