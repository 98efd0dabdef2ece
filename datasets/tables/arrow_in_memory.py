"""An Arrow table that is already open, or the one inside a Hugging Face Dataset."""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.datasets.shards.shards import split_rows
from towerfeed.datasets.tables.arrow_leaves import (
    Statistics,
    class_names,
    has_dictionary,
    leaves_of,
    pa,
    take,
)
from towerfeed.datasets.tables.column_plan import ColumnPlan, TableLeaves, select
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import join, pick
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.rows.identity import value_key
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES, Access, How
from towerfeed.inputs.sources.content import arrays_key, paths_key, source_key
from towerfeed.inputs.sources.fingerprint import Digest, fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source

_HASHED_BYTES = 2**22


def _is_dataset(data: Any) -> bool:
    return all(hasattr(type(data), name) for name in ("features", "cache_files"))


def _accepted(data: Any) -> Any:
    if _is_dataset(data):
        if data.format["type"] == "custom":
            raise ValueError(
                "This Dataset has a transform, which from_arrow would skip. Use "
                "towerfeed.from_dataset, or pass data.with_format(None)."
            )
        return data
    if hasattr(data, "__arrow_c_stream__"):
        return data if isinstance(data, pa.Table) else pa.table(data)
    remedy = "For a dict of arrays, use towerfeed.from_arrays."
    if isinstance(data, Mapping) and data and all(map(_is_dataset, data.values())):
        remedy = f"Pass one split, such as data[{next(iter(data))!r}]."
    raise ValueError(
        "from_arrow takes an Arrow table, a Hugging Face Dataset or paths, not a "
        f"{type(data).__name__}. {remedy}"
    )


def _block_key(block: Any) -> str:
    """A block of a Dataset is a file, with the steps taken since it was opened, or is memory."""
    if hasattr(block, "replays"):
        return value_key([paths_key([block.path]), pickle.dumps(block.replays)])
    return value_key([pickle.dumps(batch) for batch in block.to_batches()])


class _StoredRows:
    """The record batches, and which of their rows a Dataset's shuffle, select or filter kept."""

    def __init__(self, data: Any) -> None:
        is_dataset = _is_dataset(data)
        table = data.data.table if is_dataset else data
        self.schema = data.features.arrow_schema if is_dataset else table.schema
        self.batches = table.to_batches()
        self.starts = offsets_of(list(map(len, self.batches)))
        indices = data._indices if is_dataset else None  # It has no public name.
        self.kept = None if indices is None else indices.column(0).to_numpy().astype(np.int64)

    def stored(self, rows: Any) -> Any:
        return rows if self.kept is None else self.kept[rows]


class InMemoryTable(Source):
    """A Dataset is kept as it is, since it pickles as the names of its files."""

    def __init__(self, data: Any, *choices: Any) -> None:
        self._data = _accepted(data)
        name = "the Dataset" if _is_dataset(self._data) else "the Arrow table"
        if not len(self._data):
            raise DataError(f"There are no rows in {name}.")
        self._leaves = leaves_of(self._rows.schema)
        shards = [TableLeaves(name, self._leaves)]
        self._plan = ColumnPlan(shards, select(shards, name, *choices), self._statistics)
        length = len(self._data)
        size = max(1, self._plan.row_bytes(length))
        access = Access(How.ROWS, size)
        if size < SINGLE_ROW_BYTES:
            access = Access(How.UNITS, size, blocks.starts(length, size))
        super().__init__(name, self._plan.schema, length, access)
        if self._plan.labelled:
            self.classes = class_names(self._rows.schema)[self._plan.labelled[1]]

    @functools.cached_property
    def _rows(self) -> _StoredRows:
        return _StoredRows(self._data)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_rows"}

    def _statistics(self, name: str, shaped: bool) -> list[Statistics]:
        seen, leaf, rows = Statistics(), self._leaves[name], self._rows
        chosen: Any = zip(range(len(rows.batches)), itertools.repeat(None))
        if rows.kept is not None:
            chosen = split_rows(rows.starts, np.sort(rows.kept))
        for number, within in chosen:
            array = rows.batches[number].column(leaf.path[0])
            seen.add(array, leaf, int(rows.starts[number]), within)
        if rows.kept is not None:  # The numbers would be those of another order.
            seen.null, seen.gap = (place and "a row" for place in (seen.null, seen.gap))
        return [seen]

    def origin(self, row: int) -> str | None:
        if not (_is_dataset(self._data) and self._data.cache_files):
            return None
        stored, table = self._rows.stored(row), self._data.data
        parts = getattr(table, "blocks", [[table]])
        part = offsets_of([len(part[0]) for part in parts]).searchsorted(stored, "right") - 1
        return getattr(parts[part][0], "path", None)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the sizes, the order and a sample of rows."""
        count, kept = min(len(self), max(16, _HASHED_BYTES // self.row_bytes)), self._rows.kept
        runs = np.linspace(0, len(self) - -(-count // 16), 16, dtype=np.int64)
        sample = np.unique(runs[:, None] + np.arange(-(-count // 16)))
        digest = Digest(self.schema, len(self), self.row_bytes)
        digest.add(self._read(list(self.schema), sample))
        return fingerprint_of(digest.result(), self._plan.size, kept)

    def content_key(self) -> str:
        """Of the rows. A Dataset that lies in files, which may be huge, is known by those."""
        if _is_dataset(self._data) and self._data.cache_files:
            parts = getattr(self._data.data, "blocks", [[self._data.data]])
            stored = [list(map(_block_key, part)) for part in parts]
            features = self._rows.schema.serialize().to_pybytes()
            return source_key(self, stored, features, self._rows.kept, self._plan.selection.parts())
        runs = itertools.pairwise(blocks.starts(len(self), self.row_bytes).tolist())
        rows = (self._read(list(self.schema), np.arange(*run)) for run in runs)
        return source_key(self, list(map(arrays_key, rows)))

    def reader(self, keys: Keys) -> Reader:
        names = [name for name in self.schema if keys is None or name in keys]
        return contextlib.nullcontext(functools.partial(self._read, names))

    def _read(self, names: list[str], rows: np.ndarray) -> Batch:
        if not names:
            return {}
        held, leaves = self._rows, self._plan.leaves(names, 0)
        stored, places = np.unique(held.stored(rows), return_inverse=True)
        fields, parts = list({leaf.path[0] for leaf in leaves.values()}), []
        for number, within in split_rows(held.starts, stored):
            batch = held.batches[number]
            batch = batch if len(fields) == batch.num_columns else batch.select(fields)
            parts.append(take(batch, within))
        # Joining is quicker than decoding each, but it would merge whole dictionaries.
        if len(parts) > 2 and not any(map(has_dictionary, parts[0].schema.types)):
            parts = pa.Table.from_batches(parts).combine_chunks().to_batches()
        batches, done = [], 0
        for part in parts:
            try:
                batches.append(self._plan.decode(names, leaves, part, len(part)))
            except Misfit as error:
                row = rows[(places == done + error.row).argmax()]
                raise DataError(f"In {self.name}, row {row} {error.cause}.") from None
            done += len(part)
        return pick(join(batches), places)
