"""Writes packed rows from the pieces of documents that fill them."""

import numpy as np

from towerfeed.inputs.columns.gather import copy_runs, suits_streaming
from towerfeed.inputs.native.jit import I32, Kernel, Value, compiled
from towerfeed.inputs.sources.packing.layout import Placements
from towerfeed.inputs.sources.spans import Spans

NO_TARGET = -100  # in `targets`, where there is no token to predict, padding rows included


class Segments:
    """The part of each placed document that lies in its row. Each method fills `out[slots]`.

    They stream where they can: a mixture's part has rows all over `out`, which slows other stores.
    """

    def __init__(self, placed: Placements, lengths: np.ndarray, length: int, count: int) -> None:
        ends = placed.starts + lengths
        sizes = ends.clip(max=length) - placed.starts.clip(0)
        kept = np.flatnonzero(sizes > 0)
        self._rows, starts, self._sizes = placed.rows[kept], placed.starts[kept], sizes[kept]
        self._columns, self._last, self._length = starts.clip(0), ends[kept] <= length, length
        self._numbers = np.full(len(sizes), -1)  # of each document's segment
        self._numbers[kept] = np.arange(len(kept))
        self._filled = np.bincount(self._rows, self._sizes, count).astype(np.int64)
        self._short = np.flatnonzero(self._filled < length)

    def _places(self, out: np.ndarray, slots: np.ndarray, padding: object) -> np.ndarray:
        """Pads the rows, and gives where each segment starts in `out`, counted in tokens."""
        if len(short := self._short):
            tokens, filled = out.reshape(-1, *out.shape[2:]), self._filled[short]
            blank = np.full((self._length, *out.shape[2:]), padding, out.dtype)
            firsts = slots[short] * self._length + filled
            copy_runs(tokens, firsts, blank, filled, self._length - filled)
        return slots[self._rows] * self._length + self._columns

    def _copy(
        self, parts: list[Spans], out: np.ndarray, places: np.ndarray, sizes: np.ndarray, by: int
    ) -> None:
        """Gives each segment `sizes` tokens of its document, from `by` after its own first."""
        for values, firsts, _, slots in parts:
            own = self._numbers[slots]
            if len(self._rows) < len(self._numbers):
                firsts, own = firsts[own >= 0], own[own >= 0]
            copy_runs(
                out, places[own], values, firsts + by, sizes[own], suits_streaming(out, sizes)
            )

    def tokens(
        self, parts: list[Spans], padding: object, out: np.ndarray, slots: np.ndarray
    ) -> None:
        places = self._places(out, slots, b"" if out.dtype.hasobject else padding)
        self._copy(parts, out.reshape(-1, *out.shape[2:]), places, self._sizes, 0)

    def targets(self, parts: list[Spans], out: np.ndarray, slots: np.ndarray) -> None:
        places, flat = self._places(out, slots, NO_TARGET), out.reshape(-1)
        self._copy(parts, flat, places, self._sizes - self._last, 1)
        flat[(places + self._sizes - 1)[self._last]] = NO_TARGET

    def segment_ids(self, out: np.ndarray, slots: np.ndarray) -> None:
        numbers = np.arange(1, len(self._rows) + 1) - self._rows.searchsorted(self._rows)
        self._count(out, slots, numbers, 0)

    def positions(self, out: np.ndarray, slots: np.ndarray) -> None:
        self._count(out, slots, np.zeros_like(self._sizes), 1)

    def _count(self, out: np.ndarray, slots: np.ndarray, firsts: np.ndarray, step: int) -> None:
        kernel = _count_kernel(step, suits_streaming(out, self._sizes))
        kernel(out, self._places(out, slots, 0), self._sizes, firsts, len(firsts))


@compiled(5)
def _count_kernel(step: int, streamed: bool, k: Kernel, *arguments: Value) -> None:
    """Fills each run of int32 with `first`, `first + step` and so on."""
    out, places, sizes, firsts, count = arguments
    for i in k.range(count):
        place, size, first = (k.load(array + i * 8) for array in (places, sizes, firsts))
        target = out + place * 4
        for j, lanes, store in k.lines(target, size, 4, streamed):
            steps = k.numbers([lane * step for lane in range(lanes)], I32)
            store(target + j * 4, steps + (first + j * step).to(I32))
