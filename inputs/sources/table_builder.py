"""Reading runs of a source's rows into one table, in shares that threads can take at once."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.interleaved import InterleavedColumns
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.sources.access import Access

Read = Callable[[np.ndarray], Batch]
Reader = contextlib.AbstractContextManager[Read]
Keys = Collection[str] | None


class Readable(Protocol):
    schema: Schema

    @property
    def access(self) -> Access: ...

    def open(self, keys: Keys = None) -> Reader: ...
    def lend(self, keys: Keys = None) -> Reader: ...


class TableBuilder:
    """The rows of ascending runs, given by their `firsts` and `lengths`, end to end.

    Unless it is `private`, the table may be handed to users. See `Source.lend`.

    Attributes:
        shares: Functions to call, on any threads, before `finish`.
    """

    def __init__(
        self,
        source: Readable,
        firsts: np.ndarray,
        lengths: np.ndarray,
        allocate: Allocate = np.empty,
        keys: Keys = None,
        private: bool = True,
    ) -> None:
        self._open = source.lend if private else source.open
        self._source, self._keys, self._room = source, keys, allocate
        self._firsts, self._lengths, groups = _by_unit(firsts, lengths, source.access.units)
        self._offsets = offsets_of(self._lengths)
        self._names = [name for name in source.schema if keys is None or name in keys]
        self._columns = self._allocate(int(self._offsets[-1]), allocate)
        self._others: list[Batch] = [{}] * len(self._firsts)
        # Each thread takes consecutive runs, so that a gzip file is only ever read forwards.
        shares = np.array_split(groups, min(source.access.threads, len(groups)))
        self._shares = np.split(np.arange(len(self._firsts)), [s[0] for s in shares[1:]])

    @property
    def shares(self) -> list[Callable[[], None]]:
        return [functools.partial(self._fill, share) for share in self._shares]

    def _allocate(self, count: int, allocate: Allocate) -> Any:
        return InterleavedColumns(
            {name: self._source.schema[name] for name in self._names}, count, allocate
        )

    def _fill(self, share: np.ndarray) -> None:
        with self._open(self._keys) as read:
            for run in share:
                check_cancelled()
                first, count, at = self._firsts[run], self._lengths[run], self._offsets[run]
                batch = read(np.arange(first, first + count))
                self._columns.put(at, at + count, batch)
                self._others[run] = {
                    name: _alone(batch[name]) for name in self._names if name not in self._columns
                }

    def finish(self) -> Batch:
        columns = self._columns
        columns.update(join(self._others, self._room))
        for name in self._names:  # into the schema's order
            columns[name] = columns.pop(name)
        return columns


def _alone(values: Any) -> Any:
    """A view would keep the whole of what it was read from."""
    return values.copy() if isinstance(values, np.ndarray) and values.base is not None else values


def _by_unit(
    firsts: np.ndarray, lengths: np.ndarray, units: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The runs cut where units meet, and the first run in each unit: none is opened twice."""
    if units is None:
        return firsts, lengths, np.arange(len(firsts))
    stops = firsts + lengths
    inner = units[units.searchsorted(firsts[0], "right") : units.searchsorted(stops[-1])]
    inner = inner[inner < stops[firsts.searchsorted(inner, "right") - 1]]
    firsts, stops = np.union1d(firsts, inner), np.union1d(stops, inner[~np.isin(inner, firsts)])
    groups = np.unique(units.searchsorted(firsts, "right"), return_index=True)[1]
    return firsts, stops - firsts, groups
