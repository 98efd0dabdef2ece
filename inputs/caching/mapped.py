"""A cache's pieces, mapped into memory, from which spans are copied straight into a batch."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.caching.tables import Damaged, Tables, digest, reading
from towerfeed.inputs.files import mapping
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.native.search import search

Open = Callable[[int], Tables]
Blame = Callable[[int, Damaged], DataError]

MAX_MAPPED = 2**14  # pieces, over all of a process's caches: the system limits its mappings
_live: weakref.WeakSet["MappedPieces"] = weakref.WeakSet()
_listing = Lock()


class _Extents(NamedTuple):
    mapped: np.ndarray
    bounds: list[int]
    hashes: list[int]

    def check(self) -> None:
        data = self.mapped.data
        if [digest(data[a:b]) for a, b in itertools.pairwise(self.bounds)] != self.hashes:
            raise Damaged("is damaged")


class _Space(mapping.Space):
    """Room for all pieces.

    Attributes:
        pieces: The byte at which each piece starts, or -1 if it is not mapped.
        records: Where its table of records does, counted in int64.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        large = sizes.max() >= mapping.HUGE_PAGE
        super().__init__(sizes.tolist(), mapping.HUGE_PAGE if large else mapping.ALIGNMENT)
        self.pieces, self.records = np.full(len(sizes), -1), np.full(len(sizes), -1)
        self._tables: dict[int, list[np.ndarray]] = {}

    def add_piece(self, number: int, piece: Tables) -> None:
        """After this, the piece's file is not needed."""
        with reading():
            place = self.add(piece.file)
        mapped = self.bytes[place : place + piece.file.size]
        self._tables[number] = [piece.within(mapped, n) for n in ("records", "extents", "hashes")]
        self.pieces[number] = place
        self.records[number] = (self._tables[number][0].ctypes.data - self.bytes.ctypes.data) // 8

    def extents(self, number: int, first: int, stop: int) -> _Extents:
        """Those that hold these rows of a piece."""
        records, cuts, hashes = self._tables[number]
        low, high = cuts.searchsorted(records[first], "right") - 1, cuts.searchsorted(records[stop])
        cuts = cuts[low : high + 1]
        mapped = self.bytes[self.pieces[number] :][cuts[0] : cuts[-1]]
        return _Extents(mapped, (cuts - cuts[0]).tolist(), hashes[low:high].tolist())

    def check_end(self, number: int) -> None:
        """Finds a file that has been cut since it was mapped. Its tables come last."""
        _require(mapping.load(self._tables[number][-1][-1:].view(np.uint8)))


def _require(loaded: bool) -> None:
    if not loaded:
        raise Damaged("is cut short or cannot be read")


class MappedPieces:
    """A piece is mapped, and a unit read and checked, when a row of it is first asked for.

    Threads may share it.

    Args:
        starts, units: The first row of each piece, and of each unit, then the length.
        sizes: Each piece's bytes.
        threads: How many may load units.
    """

    def __init__(
        self, starts: np.ndarray, units: np.ndarray, sizes: np.ndarray, threads: int
    ) -> None:
        self._starts, self._units, self._sizes, self._threads = starts, units, sizes, threads
        self._pieces = starts.searchsorted(units[:-1], "right") - 1  # of each unit
        self._checked, self._lock = np.zeros(len(units) - 1, bool), Lock()
        self._space = _Space(sizes)
        with _listing:
            _live.add(self)

    def find(
        self, rows: np.ndarray, open_piece: Open, blame: Blame
    ) -> tuple[np.ndarray, np.ndarray]:
        """An array of uint8, and where each row's record starts in it.

        Both functions take a piece's number. `blame` gives the error for a damaged one.
        """
        units = search(self._units, rows)
        space, pieces = self._space, self._pieces[units]
        if not self._checked[units].all() or space.records[pieces].min() < 0:
            with self._lock:  # Other threads mostly want the same units, and would read them too.
                space = self._prepare(units, open_piece, blame)
        entries = space.records[pieces] + rows - self._starts[pieces]
        return space.bytes, space.pieces[pieces] + space.bytes.view("<i8")[entries]

    def _prepare(self, units: np.ndarray, open_piece: Open, blame: Blame) -> _Space:
        """Only loading is spread over threads. In the rest, they would mostly pass the GIL."""
        with _listing:
            counts = [each._space.count for each in _live]
        if sum(counts) > MAX_MAPPED and self._space.count > MAX_MAPPED // len(counts):
            self._space = _Space(self._sizes)  # The old one goes when no batch needs it.
        space = self._space
        units = np.unique(units[~self._checked[units] | (space.records[self._pieces[units]] < 0)])
        found: dict[int, _Extents] = {}
        try:
            for number, own in itertools.groupby(units.tolist(), self._pieces.item):
                check_cancelled()
                if space.records[number] < 0:
                    space.add_piece(number, open_piece(number))
                else:
                    space.check_end(number)
                for unit in itertools.filterfalse(self._checked.item, own):
                    rows = self._units[unit : unit + 2] - self._starts[number]
                    found[unit] = space.extents(number, *rows.tolist())
            loaded = concurrently(mapping.load, [e.mapped for e in found.values()], self._threads)
            for (unit, extents), whole in zip(found.items(), loaded, strict=True):
                check_cancelled()
                number = self._pieces.item(unit)
                _require(whole)
                extents.check()
                self._checked[unit] = True
        except Damaged as error:
            raise blame(number, error) from error
        return space
