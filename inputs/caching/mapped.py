"""A cache's pieces, mapped into memory, from which spans are copied straight into a batch."""

import collections
import functools
import weakref
from collections.abc import Callable

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.caching.piece_file import PieceFile
from towerfeed.inputs.caching.tables import reading
from towerfeed.inputs.files import mapping
from towerfeed.inputs.files.stores import concurrently

InPiece = Callable[[int, Callable[[PieceFile], None]], None]

MAX_MAPPED = 2**14  # pieces, over all of a process's caches: the system limits its mappings
_live: weakref.WeakSet["MappedPieces"] = weakref.WeakSet()
_listing = Lock()


class _Space(mapping.Space):
    """Room for all pieces.

    Attributes:
        pieces: The byte at which each piece starts, or -1 if it is not mapped.
        records: Where its table of records does, counted in int64.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        super().__init__(sizes.tolist())
        self.pieces, self.records = np.full(len(sizes), -1), np.full(len(sizes), -1)


class MappedPieces:
    """A piece is mapped, and a unit read and checked, when a row of it is first asked for.

    Threads may share it.

    Args:
        starts, units: The first row of each piece, and of each unit, then the length.
        sizes: Each piece's bytes.
    """

    def __init__(self, starts: np.ndarray, units: np.ndarray, sizes: np.ndarray) -> None:
        self._starts, self._units, self._sizes = starts, units, sizes
        self._pieces = starts.searchsorted(units[:-1], "right") - 1  # of each unit
        self._checked, self._lock = np.zeros(len(units) - 1, bool), Lock()
        self._space = _Space(sizes)
        with _listing:
            _live.add(self)

    def find(
        self, rows: np.ndarray, in_piece: InPiece, threads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """An array of uint8, and where each row's record starts in it.

        `in_piece(number, use)` calls `use` on that piece, and says what is wrong with it.
        """
        units = self._units.searchsorted(rows, "right") - 1
        space, pieces = self._space, self._pieces[units]
        if not self._checked[units].all() or space.records[pieces].min() < 0:
            with self._lock:  # Other threads mostly want the same units, and would read them too.
                space = self._prepare(np.unique(units), in_piece, threads)
        entries = space.records[pieces] + rows - self._starts[pieces]
        return space.bytes, space.pieces[pieces] + space.bytes.view("<i8")[entries]

    def _prepare(self, units: np.ndarray, in_piece: InPiece, threads: int) -> _Space:
        with _listing:
            counts = [each._space.count for each in _live]
        if sum(counts) > MAX_MAPPED and self._space.count > MAX_MAPPED // len(counts):
            self._space = _Space(self._sizes)  # The old one goes when no batch needs it.
        space = self._space
        units = units[~self._checked[units] | (space.records[self._pieces[units]] < 0)]
        by_piece = collections.defaultdict[int, list[int]](list)
        for unit, number in zip(units.tolist(), self._pieces[units].tolist(), strict=True):
            by_piece[number].append(unit)

        def prepare(number: int) -> None:
            in_piece(number, functools.partial(self._check, space, number, by_piece[number]))

        concurrently(prepare, list(by_piece), threads)
        return space

    def _check(self, space: _Space, number: int, units: list[int], piece: PieceFile) -> None:
        if space.records[number] < 0:
            records = piece.offset_of("records")
            with reading():
                space.pieces[number] = place = space.add(piece.file)
            space.records[number] = (place + records) // 8
        mapped, first = space.bytes[space.pieces[number] :], self._starts[number]
        for unit in units:
            if not self._checked[unit]:
                piece.check(mapped, self._units[unit] - first, self._units[unit + 1] - first)
                self._checked[unit] = True
