"""A source whose rows Python code makes, chunk by chunk."""

import contextlib
import functools
import itertools
import pickle
import random
import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.columns.schema import Batch, Column, Schema, check_schema
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.arrays import as_array
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import PartedSource, Read, Source, part_in_memory

CHUNKS_PER_WINDOW = 8  # Part of the order. More would keep the first batch waiting.
MAX_CHUNK_BYTES = 2**32

_serial_lock = threading.RLock()  # One for all sources, since what they share may be global.

Generate = Callable[[Any], Iterable[Mapping[str, Any]]]


class GeneratorError(RuntimeError):
    """The user's function raised. `__cause__` is its exception."""


def _rows(fn: Generate, chunk: Any) -> Iterator[Mapping[str, Any]]:
    try:
        for row in fn(chunk):
            if not isinstance(row, Mapping):
                raise TypeError(f"it yielded a {type(row).__name__}, where a dict is needed")
            yield row
    except Exception as error:
        raise GeneratorError(
            f"The generator failed in chunk {_name(chunk)}: {type(error).__name__}: {error}"
        ) from error


def _name(chunk: Any) -> str:
    return repr(chunk) if len(repr(chunk)) < 300 else reprlib.repr(chunk)


def _probe(fn: Generate, chunk: Any) -> tuple[Batch, bool]:
    """A chunk's first row, and whether two runs of `fn` at once would disturb each other."""

    def global_random() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    runs, states = [_rows(fn, chunk) for _ in range(2)], [global_random()]
    rows: list[Any] = []
    for run in runs:
        rows += itertools.islice(run, 1)
        states.append(global_random())
    if len(rows) < 2:
        raise DataError(
            f"Chunk {_name(chunk)} yielded nothing on one of two runs. fn must give the same rows "
            "every time that it is called."
        )
    one, two = rows
    first = {name: as_array(name, value).copy() for name, value in one.items()}
    shared = any(
        np.may_share_memory(value, two.get(name))
        if isinstance(value, np.ndarray)
        else isinstance(value, (list, bytearray)) and value is two.get(name)
        for name, value in one.items()
    )
    return first, one is two or shared or len(set(states)) > 1


class _Generated(PartedSource):
    volatile = True

    def __init__(
        self, fn: Generate, chunks: list[Any], lengths: list[int], schema: Schema | None
    ) -> None:
        self._first, self._serial = _probe(fn, chunks[0])
        if self._serial:
            log.warning(
                "The generator's calls share a buffer or the global random state, so its chunks "
                "run one at a time. Give each call its own to run them in parallel."
            )
        inferred = {name: Column(v.shape, v.dtype) for name, v in self._first.items()}
        super().__init__("a generator", schema or inferred, lengths)
        self._fn, self._chunks, self._lengths = fn, chunks, lengths
        self._turn: Any = _serial_lock if self._serial else contextlib.nullcontext()
        if max(lengths) * self.row_bytes > MAX_CHUNK_BYTES:
            raise ValueError(
                f"A chunk of {max(lengths)} rows passes the limit of {MAX_CHUNK_BYTES >> 30} GiB. "
                "Use more, shorter chunks."
            )

    def block_starts(self) -> np.ndarray:
        return self.part_starts

    def blocks_per_window(self, shuffle_bytes: int) -> int:
        fit = shuffle_bytes // (max(self._lengths) * self.row_bytes)
        return max(1, min(fit, CHUNKS_PER_WINDOW))

    @property
    def threads(self) -> int:
        return 1 if self._serial else CHUNKS_PER_WINDOW

    def open_part(self, part: int) -> contextlib.AbstractContextManager[Read]:
        chunk, length, count = self._chunks[part], self._lengths[part], 0
        batch = {n: np.empty((length, *c.shape), c.dtype) for n, c in self.schema.items()}
        with self._turn:
            for count, row in enumerate(_rows(self._fn, chunk), 1):
                blocks.check_cancelled()
                if count > length:
                    break
                if problem := _copy(row, batch, count - 1):
                    raise DataError(
                        f"Row {count - 1} of chunk {_name(chunk)} {problem}. Yield rows that are "
                        "all like the first, or declare them with from_generator(..., schema=)."
                    )
        if count != length:
            found = f"more than {length}" if count > length else count
            raise DataError(
                f"Chunk {_name(chunk)} yielded {found} rows, but its length is given as {length}. "
                "Correct `lengths` or the generator."
            )
        return part_in_memory(batch)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        # Hashing the rows would mean running every chunk.
        first = [item for name in sorted(self._first) for item in (name, self._first[name])]
        numbered = [chunk for chunk in self._chunks if type(chunk) is int]
        return fingerprint_of("generator", self._lengths, numbered, *first)


def _copy(row: Mapping[str, Any], batch: Batch, at: int) -> str:
    """Copies a row into a batch, or says why it does not fit."""
    if row.keys() != batch.keys():
        return f"has the keys {list(row)}, not {list(batch)}"
    for name, column in batch.items():
        value = as_array(name, row[name])
        if value.shape != column.shape[1:]:
            return f"has a {name!r} of shape {value.shape}, not {column.shape[1:]}"
        fits = value.dtype == column.dtype
        if fits or (value.dtype.kind == "S") == (column.dtype.kind == "S"):
            column[at] = value
            # Floats may round. Nothing else may change.
            fits = fits or column.dtype.kind in "fc" or np.array_equal(column[at], value)
        if not fits:
            return f"has a {name!r} of {value.dtype} that {column.dtype} cannot hold"
    return ""


def from_generator(
    fn: Generate,
    chunks: Iterable[Any],
    lengths: int | Sequence[int],
    *,
    schema: Mapping[str, Any] | None = None,
) -> Source:
    """A source of the row dicts that `fn(chunk)` yields, for each chunk in turn.

    `lengths` holds each chunk's row count, or one count for all. Shapes and types come from the
    first row, or from `schema`, {name: (shape, dtype)}. `fn` must give the same rows on every
    call: it runs again each epoch, on several threads.
    """
    chunks = list(chunks)
    counts = list(lengths) if isinstance(lengths, Iterable) else [lengths] * len(chunks)
    if not chunks or len(counts) != len(chunks):
        raise ValueError(
            f"There are {len(chunks)} chunks and {len(counts)} lengths. Give at least one chunk, "
            "and one length for each."
        )
    counts = [integer("Each of lengths", count, 1) for count in counts]
    return _Generated(fn, chunks, counts, None if schema is None else check_schema(schema))
