"""Which of some runs each of many shuffled places lies in."""

import numpy as np

from towerfeed.inputs.native.jit import Kernel, Value, Variable, compiled


def run_of(k: Kernel, starts: Value, runs: Value, place: Value) -> Value:
    """`search` for one place, or 0. It has no branches, which shuffled places would mispredict."""
    low, left = k.variable(), Variable(runs)
    with k.loop_while(lambda: left.get() > 1):
        half = left.get() >> 1
        beyond = (place - k.load(starts + (low.get() + half) * 8)).shift_signed(63)
        low.set(low.get() + (half & ~beyond))
        left.set(left.get() - half)
    return low.get()


@compiled(6)
def _kernel(moved: bool, k: Kernel, *arguments: Value) -> None:
    out, places, count, starts, firsts, runs = arguments
    for i in k.range(count):
        place = k.load(places + i * 8)
        found = run_of(k, starts, runs, place)
        at = found * 8
        k.store(out + i * 8, place - k.load(starts + at) + k.load(firsts + at) if moved else found)


def search(starts: np.ndarray, places: np.ndarray, firsts: np.ndarray | None = None) -> np.ndarray:
    """The last of the ascending `starts` that is at or before each place.

    With `firsts`, where each place would be if the runs started there.
    """
    given = places, starts, starts if firsts is None else firsts
    places, starts, moved = (np.ascontiguousarray(a, np.int64) for a in given)
    found = np.empty_like(places)
    _kernel(firsts is not None)(found, places, len(places), starts, moved, len(starts))
    return found
