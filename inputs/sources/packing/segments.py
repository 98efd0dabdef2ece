"""Writes packed rows from the pieces of documents that fill them."""

import numpy as np

from towerfeed.inputs.columns.gather import STREAMED_BATCH, copy_runs
from towerfeed.inputs.native.jit import I32, Kernel, Value, compiled
from towerfeed.inputs.sources.packing.layout import Placements
from towerfeed.inputs.sources.spans import Spans

NO_TARGET = -100  # in `targets`, where there is no token to predict, padding rows included
_STREAMED_RUN = 256  # tokens on average. The lines at its ends are stored item by item.


class Segments:
    """The part of each placed document that lies in its row. Each method fills `out[slots]`.

    Each part of a mixture pays for this Python in every call, so most of it is in kernels. They
    stream where they can: such a part has rows all over `out`, which slows other stores.

    Attributes:
        misfits: The first placement whose document does not fill its room as it should, if any.
    """

    def __init__(self, placed: Placements, lengths: np.ndarray, length: int, count: int) -> None:
        found, self._filled = np.empty((4, len(lengths)), np.int64), np.zeros(count, np.int64)
        given = *placed[1:], lengths, len(lengths), length
        misfit = _cutting_kernel().call(found, self._filled, *given)
        self.misfits = [misfit - 1] if misfit else []
        self._columns, self._sizes, self._followed, self._numbers = found
        self._rows, self._length = placed.rows, length
        self._short = (self._filled < length).nonzero()[0]
        self._long = count * length >= _STREAMED_RUN * len(lengths)
        self._placed: tuple[np.ndarray | None, np.ndarray] = None, self._columns

    def _places(self, out: np.ndarray, slots: np.ndarray, padding: object) -> np.ndarray:
        """Pads the rows, and gives where each segment starts in `out`, counted in tokens."""
        if len(short := self._short):
            tokens, filled = out.reshape(-1, *out.shape[2:]), self._filled[short]
            blank = np.full((self._length, *out.shape[2:]), padding, out.dtype)
            firsts = slots[short] * self._length + filled
            copy_runs(tokens, firsts, blank, filled, self._length - filled)
        if (placed := self._placed)[0] is not slots:
            placed = self._placed = slots, (slots * self._length)[self._rows] + self._columns
        return placed[1]

    def _streams(self, out: np.ndarray) -> bool:
        return self._long and out.nbytes >= STREAMED_BATCH

    def _copy(
        self, parts: list[Spans], out: np.ndarray, places: np.ndarray, sizes: np.ndarray, by: int
    ) -> None:
        """Gives each segment `sizes` tokens of its document, from `by` after its own first."""
        for values, firsts, _, own in parts:
            copy_runs(out, places[own], values, firsts + by, sizes[own], self._streams(out))

    def tokens(
        self, parts: list[Spans], padding: object, out: np.ndarray, slots: np.ndarray
    ) -> None:
        places = self._places(out, slots, b"" if out.dtype.hasobject else padding)
        self._copy(parts, out.reshape(-1, *out.shape[2:]), places, self._sizes, 0)

    def targets(self, parts: list[Spans], out: np.ndarray, slots: np.ndarray) -> None:
        places, flat = self._places(out, slots, NO_TARGET), out.reshape(-1)
        self._copy(parts, flat, places, self._followed, 1)
        flat[(places + self._followed)[self._followed < self._sizes]] = NO_TARGET

    def segment_ids(self, out: np.ndarray, slots: np.ndarray) -> None:
        self._count(out, slots, 0)

    def positions(self, out: np.ndarray, slots: np.ndarray) -> None:
        self._count(out, slots, 1)

    def _count(self, out: np.ndarray, slots: np.ndarray, step: int) -> None:
        kernel, places = _count_kernel(self._streams(out)), self._places(out, slots, 0)
        kernel(out, places, self._sizes, self._numbers, len(places), step)


@compiled(8, brief=True)
def _cutting_kernel(k: Kernel, *arguments: Value) -> None:
    """For each placement: its column, its tokens in the row, those that have a successor, and its
    number there. It leaves with 1 more than the first misfit."""
    out, filled, rows, starts, rooms, lengths, count, length = arguments
    number = k.variable()
    for i in k.range(count):
        row, start, room, own = (k.load(a + i * 8) for a in (rows, starts, rooms, lengths))
        # Only a row's last document may have padding after it.
        k.leave_if((own > room) | ((own < room) & ((start + room) % length > 0)), i + 1)
        column, before = start.at_least(0), k.load(filled + row * 8)
        size = ((start + own).at_most(length) - column).at_least(0)
        number.set((before > 0).choose(number.get(), 0) + size.at_most(1))
        followed = (start + own - 1 - column).at_most(size).at_least(0)
        for n, field in enumerate([column, size, followed, number.get()]):
            k.store(out + (count * n + i) * 8, field)
        k.store(filled + row * 8, before + size)


@compiled(6)
def _count_kernel(streamed: bool, k: Kernel, *arguments: Value) -> None:
    """Fills each run of int32 with its number or, with a `step` of 1, with 0, 1 and so on."""
    out, places, sizes, numbers, count, step = arguments
    for i in k.range(count):
        place, size, number = (k.load(array + i * 8) for array in (places, sizes, numbers))
        target = out + place * 4
        for j, lanes, store in k.lines(target, size, 4, streamed):
            steps = k.numbers(range(lanes), I32) * step.to(I32)
            store(target + j * 4, steps + step.equals(0).choose(number, j).to(I32))
