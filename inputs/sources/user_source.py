"""A user's own source."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.columns.batches import kind_of, mean_row_bytes
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES, Access, How, has_fixed_size
from towerfeed.inputs.sources.fingerprint import Digest
from towerfeed.inputs.sources.source import Keys, Reader, Source

_SAMPLED_ROWS = 16


class SourceLike(Protocol):
    """What is accepted as a source: a `Source`, or a user's own class with these."""

    @property
    def schema(self) -> Mapping[str, Any]: ...

    def __len__(self) -> int: ...

    def read(self, rows: np.ndarray, /) -> Mapping[str, Any]: ...


class _UserSource(Source):
    """What it returns is checked and copied, since native code will read it."""

    def __init__(self, source: Any) -> None:
        super().__init__(type(source).__name__, source.schema, len(source))
        self._source, self.classes = source, getattr(source, "classes", None)
        self._lock = Lock()  # It has not promised to be thread-safe.
        if len(self) and not has_fixed_size(self.schema):
            size = mean_row_bytes(self._sample(), self.schema)
            self.access = Access(How.ROWS if size >= SINGLE_ROW_BYTES else How.BLOCKS, size)
        # With more readers, a later window could take the lock before one that is awaited.
        self.access = dataclasses.replace(self.access, threads=1)

    def _sample(self) -> Batch:
        return self._read(np.unique(np.arange(_SAMPLED_ROWS) * len(self) // _SAMPLED_ROWS))

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        if not self.access.singly:
            return self.fingerprint
        digest = Digest(self.schema, len(self), self.row_bytes)
        digest.add(self._sample())
        return digest.result()

    def reader(self, keys: Keys) -> Reader:
        return contextlib.nullcontext(self._read)

    def _read(self, rows: np.ndarray) -> Batch:
        with self._lock:
            check_cancelled()
            given, batch = self._source.read(rows), {}
            for name, column in self.schema.items():
                value: Any = given.get(name) if isinstance(given, Mapping) else None
                batch[name] = kind_of(column).conform(value, column)
                if batch[name] is None or len(batch[name]) != len(rows):
                    dense = isinstance(value, np.ndarray)
                    found = f"{value.dtype} {list(value.shape)}" if dense else "no such rows"
                    raise DataError(
                        f"{self.name}.read gave {found} as {name!r} for {len(rows)} rows, but its "
                        f"schema says that a row is {column}. Make the two agree."
                    )
            return batch


def as_source(source: object) -> Source:
    """Accepts any object with `len()`, a `schema` and `read(rows)`."""
    if isinstance(source, Source):
        return source
    if not all(hasattr(source, name) for name in ("__len__", "schema", "read")):
        raise ValueError(
            f"A source needs len(), schema and read(rows), which a {type(source).__name__} lacks. "
            "For a dict of arrays, use towerfeed.from_arrays; for a DataFrame or an Arrow table, "
            "towerfeed.from_arrow; for anything else with len() and [i], towerfeed.from_dataset."
        )
    return _UserSource(source)
