"""Where each document lies in packed rows. It follows from the documents' lengths alone."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.base.seeds import derive_key, hash64
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.mapped_index import mapped_index
from towerfeed.inputs.native.jit import Kernel, Value, Variable, compiled
from towerfeed.inputs.native.permutation import permute, permute_each
from towerfeed.inputs.native.search import search
from towerfeed.inputs.sources.fingerprint import fingerprint_of

_CHUNK = 2**17  # documents at a time, so that no temporary array grows with the data


class Placements(NamedTuple):
    """Documents that may reach into some rows: for each, which of the rows, and where it starts.

    A start is counted from the row's first token, so it is negative for a document that was cut.
    """

    documents: np.ndarray
    rows: np.ndarray
    starts: np.ndarray
    room: np.ndarray  # before the next document starts


@dataclasses.dataclass(frozen=True, eq=False)
class Shuffle:
    """The document at each place: units follow each other, and each run of them is shuffled.

    Attributes:
        runs: The first place of each run, then their number.
        units: Each unit's first document and first place, unless they are in stored order.
    """

    seed: int | None
    runs: np.ndarray
    units: tuple[np.ndarray, np.ndarray] | None = None

    def documents(self, places: np.ndarray) -> np.ndarray:
        if self.seed is None:
            return places
        if self.units is None and len(self.runs) == 2:
            return permute(places, int(self.runs[1]), _first_key(self.seed))
        run = search(self.runs, places)
        keys, firsts = hash64(derive_key(self.seed, "pack"), run.view(np.uint64)), self.runs[run]
        places = firsts + permute_each(places - firsts, self.runs[run + 1] - firsts, keys)
        return places if self.units is None else search(self.units[1][:-1], places, self.units[0])


@functools.lru_cache(64)
def _first_key(seed: int) -> int:
    return hash64(derive_key(seed, "pack"), np.zeros(1, np.uint64)).item()


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Each run of the shuffle starts a new row.

    Attributes:
        starts: Where the document at each place starts, in tokens over all rows; then the end.
        run_rows: The first row of each run, then their number.
        order: The document at each place, if that is not left to the shuffle.
    """

    length: int
    whole: bool
    shuffle: Shuffle
    starts: np.ndarray
    run_rows: np.ndarray
    order: np.ndarray | None = None

    def placements(self, rows: np.ndarray) -> Placements:
        lefts = rows.astype(np.int64, copy=False) * self.length
        firsts = search(self.starts, lefts)
        given = self.starts, len(self.starts) - 1, self.length, lefts, firsts, len(rows)
        found = np.empty((4, _placing_kernel().call(*given, 0, 0)), np.int64)
        _placing_kernel().call(*given, found, found.shape[1])
        places = found[0]
        documents = self.shuffle.documents(places) if self.order is None else self.order[places]
        return Placements(documents.astype(np.int64, copy=False), *found[1:])


@compiled(8, brief=True)
def _placing_kernel(k: Kernel, *arguments: Value) -> None:
    """Counts the places that reach into the rows. With an `out`, it lists them and their fields."""
    starts, places, length, lefts, firsts, rows, out, count = arguments
    found = k.variable()
    for row in k.range(rows):
        left, place = k.load(lefts + row * 8), Variable(k.load(firsts + row * 8))

        def reaches(place: Variable = place, left: Value = left) -> Value:
            return (place.get() < places) & (k.load(starts + place.get() * 8) < left + length)

        with k.loop_while(reaches):
            start, stop = k.fields(starts + place.get() * 8, 2)
            with k.when(out.differs(0)):
                for n, field in enumerate([place.get(), row, start - left, stop - start]):
                    k.store(out + (count * n + found.get()) * 8, field)
            place.add(1)
            found.add(1)
    k.leave(found.get())


class RunRule(NamedTuple):
    """Units join until each run, but the last, has so many tokens.

    Attributes:
        units: The first document of each, then their number.
        scattered: They are shuffled first.
    """

    units: np.ndarray
    tokens: int
    scattered: bool


def lay_out(
    lengths: np.ndarray, length: int, whole: bool, seed: int | None, runs: RunRule, name: str
) -> Layout:
    """The tables of many documents are built once, and mapped."""
    units, order = None, np.arange(len(runs.units) - 1)
    if runs.scattered and seed is not None:
        order = permute(order, len(order), derive_key(seed, "pack units"))
        units = runs.units[order], offsets_of(np.diff(runs.units)[order])

    def key() -> str:
        return fingerprint_of(lengths, lengths.dtype.str, length, whole, seed, *runs)

    def build() -> Index:
        shuffle = Shuffle(seed, _run_starts(runs, order, lengths), units)
        tables = (_best_fit if whole else _end_to_end)(lengths, length, shuffle)
        return Index({}, tables | {"runs": shuffle.runs})

    tables = mapped_index(len(lengths), key, "packing1", f"packing {name}", build).arrays
    return Layout(length, whole, Shuffle(seed, tables.pop("runs"), units), **tables)


def _run_starts(runs: RunRule, order: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The first place of each run, then their number, with the units in that `order`."""
    pairs = itertools.pairwise(runs.units.tolist())
    totals = offsets_of(np.array([lengths[a:b].sum(dtype=np.int64) for a, b in pairs])[order])
    cuts = [0]
    while cuts[-1] < len(order):
        cuts.append(min(int(totals.searchsorted(totals[cuts[-1]] + runs.tokens)), len(order)))
    return offsets_of(np.diff(runs.units)[order])[cuts]


def _end_to_end(lengths: np.ndarray, length: int, shuffle: Shuffle) -> dict[str, np.ndarray]:
    """Documents follow each other, and are cut where a row ends."""
    starts, rows = np.empty(len(lengths) + 1, np.int64), [0]
    # Shuffled units and their short runs take several times as long to compute as to look up.
    listed = {"order": np.empty(len(lengths), np.uint32)} if shuffle.units else {}
    for first, stop in itertools.pairwise(shuffle.runs.tolist()):
        end = rows[-1] * length
        for low in range(first, stop, _CHUNK):
            documents = shuffle.documents(np.arange(low, high := min(low + _CHUNK, stop)))
            offsets = offsets_of(lengths[documents]) + end
            starts[low:high], end = offsets[:-1], int(offsets[-1])
            if listed:
                listed["order"][low:high] = documents
        rows.append(-(-end // length))
    starts[-1] = rows[-1] * length
    return {"starts": starts, "run_rows": np.array(rows)} | listed


def _best_fit(lengths: np.ndarray, length: int, shuffle: Shuffle) -> dict[str, np.ndarray]:
    """No document is cut: longest first, each goes to the fullest row that has room for it.

    Rows, and the documents in each, then take the order of the shuffle.
    """
    orders, starts, rows = [], [], [0]
    for first, stop in itertools.pairwise(shuffle.runs.tolist()):
        documents = shuffle.documents(np.arange(first, stop))
        documents = documents[lengths[documents] > 0]
        sizes = lengths[documents].astype(np.int64)
        longest_first, bins = np.argsort(-sizes, kind="stable"), np.empty_like(sizes)
        bins[longest_first] = _bins(sizes[longest_first], length)
        leaders = np.unique(bins, return_index=True)[1]
        row = np.argsort(np.argsort(leaders))[bins]
        by_row = np.argsort(row, kind="stable")
        row, offsets = row[by_row], offsets_of(sizes[by_row])[:-1]
        orders.append(documents[by_row].astype(np.uint32))
        starts.append((rows[-1] + row) * length + offsets - offsets[row.searchsorted(row)])
        rows.append(rows[-1] + len(leaders))
    every = np.concatenate([*starts, [rows[-1] * length]])
    return {"starts": every, "run_rows": np.array(rows), "order": np.concatenate(orders)}


def _bins(sizes: np.ndarray, length: int) -> np.ndarray:
    """The bin of each of the descending `sizes`."""
    bins, below = np.empty_like(sizes), np.empty_like(sizes)
    tops, bits = np.full(length + 1, -1, np.int64), np.zeros(length // 64 + 1, np.uint64)
    _bins_kernel()(bins, sizes, len(sizes), length, tops, below, bits)
    return bins


@compiled(7)
def _bins_kernel(k: Kernel, *arguments: Value) -> None:
    """Bins with equal room form a stack. `bits` marks each amount of room that some bin has."""
    bins, sizes, count, length, tops, below, bits = arguments
    one, opened = k.constant(1), k.variable()
    for i in k.range(count):
        size = k.load(sizes + i * 8)
        word = Variable(size >> 6)
        marks = Variable(k.load(bits + word.get() * 8) >> (size & 63) << (size & 63))
        with k.loop_while(lambda w=word, m=marks: m.get().equals(0) & (w.get() < length >> 6)):  # type: ignore[misc]
            word.set(word.get() + 1)
            marks.set(k.load(bits + word.get() * 8))
        room, chosen = Variable(length), Variable(opened.get())
        with k.when(marks.get().equals(0)):
            opened.set(opened.get() + 1)
        with k.when(marks.get().differs(0)):
            room.set(word.get() * 64 + marks.get().trailing_zeros())
            chosen.set(k.load(tops + room.get() * 8))
            under, at = k.load(below + chosen.get() * 8), bits + word.get() * 8
            k.store(tops + room.get() * 8, under)
            with k.when(under < 0):
                k.store(at, k.load(at) ^ (one << (room.get() & 63)))
        left = room.get() - size
        k.store(bins + i * 8, chosen.get())
        k.store(below + chosen.get() * 8, k.load(tops + left * 8))
        k.store(tops + left * 8, chosen.get())
        k.store(bits + (left >> 6) * 8, k.load(bits + (left >> 6) * 8) | (one << (left & 63)))
