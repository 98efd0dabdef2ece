"""Spans of long records, which are read alone once their record has been checked whole."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Schema
from towerfeed.inputs.files.files import File, read_joined
from towerfeed.inputs.sources.spans import SpansByKey, in_bytes, item_bytes, merged

# Among fewer records, threads often meet a new one at the same time, so they take turns.
_FEW_RECORDS = 4096


class Checked(NamedTuple):
    """Whole records, end to end in `raw`.

    Attributes:
        files: The file of each, as it was before the record was read.
        contents: Where each column's values start and stop in `raw`.
        shifts: From places in `raw` to those in the files.
    """

    rows: np.ndarray
    files: list[File]
    raw: np.ndarray
    contents: dict[str, tuple[np.ndarray, np.ndarray]]
    shifts: np.ndarray


ReadWhole = Callable[[np.ndarray], Iterator[Checked]]


class KnownRecords:
    """Where the ragged numbers of the records that have been checked lie. Threads may share it.

    `starts` has the first row of each file, then the length.
    """

    def __init__(self, schema: Schema, starts: np.ndarray) -> None:
        self._schema, self._starts, count = schema, starts, int(starts[-1])
        keys = [name for name, column in schema.items() if column.ragged and not column.is_text]
        self._offsets = {key: np.zeros(count, np.uint32) for key in keys}
        self._lengths = {key: np.zeros(count, np.uint32) for key in keys}
        self._checked, self._files, self._lock = np.zeros(count, bool), dict[int, File](), Lock()

    def spans(
        self,
        keys: Sequence[str],
        rows: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        read: ReadWhole,
    ) -> SpansByKey:
        """`Source.spans`. Raises DataError also if a file has changed since it was checked."""
        turns = len(self._checked) < _FEW_RECORDS and not self._checked[rows].all()
        with self._lock if turns else contextlib.nullcontext():
            # A record that is wanted whole is checked every time.
            cut = (starts > 0) | (stops < self._lengths[keys[0]][rows])
            alone = cut & self._checked[rows]
            found = list(self._whole(keys, rows, starts, np.flatnonzero(~alone), read))
        if len(slots := np.flatnonzero(alone)):
            found.append((self._alone(keys, rows[slots], starts[slots], stops[slots]), slots))
        return merged(found)

    def _whole(
        self,
        keys: Sequence[str],
        rows: np.ndarray,
        starts: np.ndarray,
        slots: np.ndarray,
        read: ReadWhole,
    ) -> Iterator[tuple[SpansByKey, np.ndarray]]:
        slots = slots[np.argsort(rows[slots])]
        ascending = rows[slots]
        for run in read(np.unique(ascending)):
            self._note(run)
            own = slots[slice(*ascending.searchsorted([run.rows[0], run.rows[-1] + 1]))]
            places, found = run.rows.searchsorted(rows[own]), SpansByKey()
            for key in keys:
                column = self._schema[key]
                offsets = run.contents[key][0][places] + starts[own] * item_bytes(column)
                found[key] = in_bytes(run.raw, column, offsets, self._lengths[key][rows[own]])
            yield found, own

    def _note(self, run: Checked) -> None:
        for key in self._offsets:
            starts, stops = run.contents[key]
            self._offsets[key][run.rows] = starts + run.shifts
            self._lengths[key][run.rows] = (stops - starts) // item_bytes(self._schema[key])
        for number, file in zip(self._numbers(run.rows), run.files, strict=True):
            self._files.setdefault(number, file)
        self._checked[run.rows] = True

    def _numbers(self, rows: np.ndarray) -> list[int]:
        return self._starts[1:].searchsorted(rows, "right").tolist()

    def _alone(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        files, found = [self._files[number] for number in self._numbers(rows)], SpansByKey()
        for key in keys:
            column, lengths = self._schema[key], self._lengths[key][rows].astype(np.int64)
            first, stop = (np.minimum(at, lengths) * item_bytes(column) for at in (starts, stops))
            offsets, sizes = self._offsets[key][rows] + first, stop - first
            raw = read_joined(list(zip(files, offsets.tolist(), sizes.tolist(), strict=True)))
            found[key] = in_bytes(raw, column, offsets_of(sizes)[:-1], lengths)
        return found
