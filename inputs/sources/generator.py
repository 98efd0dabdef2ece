"""A source whose rows Python code makes, chunk by chunk."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.values import as_array, column_of
from towerfeed.inputs.rows.collecting import collect, converted
from towerfeed.inputs.rows.failures import CallError, Misfit, naming
from towerfeed.inputs.rows.identity import value_key
from towerfeed.inputs.rows.schemas import Declared, guess_column, guess_schema
from towerfeed.inputs.sources.access import CHUNKS_PER_WINDOW, Access, How
from towerfeed.inputs.sources.content import paths_key, source_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.parted import PartedSource, part_in_memory
from towerfeed.inputs.sources.source import Keys, Reader, Source

MAX_CHUNK_BYTES = 2**32
_SAMPLED_ROWS = 16
_EMPTY = "Leave it out of `chunks`, or correct the generator."

_serial_lock = Lock()  # One for all sources, since what they share may be global.

Chunk = TypeVar("Chunk")
Generate = Callable[[Chunk], Iterable[Mapping[str, object]]]


def _rows(fn: Generate[Any], chunk: Any) -> Iterator[Mapping[str, Any]]:
    count = 0
    try:
        for row in fn(chunk):
            if not isinstance(row, Mapping):
                raise TypeError(f"it yielded a {type(row).__name__}, where a dict is needed")
            yield row
            count += 1
    except Exception as error:
        raise CallError(count, repr(error)) from error


def _name(chunk: Any) -> str:
    return repr(chunk) if len(repr(chunk)) < 300 else reprlib.repr(chunk)


def _naming(chunk: Any) -> contextlib.AbstractContextManager[None]:
    return naming(lambda row: f"For row {row} of chunk {_name(chunk)}, the generator")


def _paths_in(chunk: Any) -> list[str]:
    """The files that a chunk names, as in `path` or `(path, start, stop)`."""
    if isinstance(chunk, (list, tuple, Mapping)):
        items = chunk.values() if isinstance(chunk, Mapping) else chunk
        return [path for item in items for path in _paths_in(item)]
    is_file = isinstance(chunk, (str, os.PathLike)) and os.path.isfile(chunk)
    return [os.path.abspath(os.fsdecode(chunk))] if is_file else []


def _copied(row: Mapping[str, Any]) -> Batch:
    return {name: np.array(converted(0, as_array, name, value)) for name, value in row.items()}


def _probe(fn: Generate[Any], chunk: Any) -> tuple[list[Batch], bool]:
    """A chunk's first rows, and whether two runs of `fn` at once would disturb each other."""

    def global_random() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    runs, states = [_rows(fn, chunk) for _ in range(2)], [global_random()]
    rows: list[Any] = []
    for run in runs:
        rows += itertools.islice(run, 1)
        states.append(global_random())
    if not rows:
        raise DataError(f"Chunk {_name(chunk)} yielded no rows. {_EMPTY}")
    if len(rows) < 2:
        raise DataError(
            f"Chunk {_name(chunk)} yielded nothing on one of two runs. fn must give the same rows "
            "every time that it is called."
        )
    one, two = rows
    sample = [_copied(one)]
    shared = any(
        np.may_share_memory(value, two.get(name))
        if isinstance(value, np.ndarray)
        else isinstance(value, (list, bytearray)) and value is two.get(name)
        for name, value in one.items()
    )
    if any(value.ndim in (1, 2) or value.dtype.hasobject for value in sample[0].values()):
        # Only more rows can show that lengths vary. Their errors come when they are read.
        with contextlib.suppress(CallError, Misfit):
            for row in itertools.islice(runs[1], _SAMPLED_ROWS - 1):
                sample.append(_copied(row))
    return sample, one is two or shared or len(set(states)) > 1


def _column(name: str, arrays: list[np.ndarray]) -> Column:
    """It has the type of its first value, and so has text its width, if the others fit in that."""
    column = guess_column(name, arrays)
    dtype = text.narrowest(next((array for array in arrays if array.size), arrays[0]))
    if column.is_text and (
        column.ragged or not all(np.can_cast(text.narrowest(array), dtype) for array in arrays)
    ):
        return column
    return dataclasses.replace(column, dtype=dtype)


def _row_bytes(sample: list[Batch], schema: Schema) -> int:
    """The decoded size of a row, with the mean of `sample` for columns in which it varies."""
    varying = [row[n] for n, c in schema.items() if not c.nbytes for row in sample if n in row]
    fixed = sum(column.nbytes for column in schema.values())
    return max(1, fixed + sum(map(text.TEXT.size, varying)) // len(sample))


class _Generated(PartedSource):
    def __init__(
        self, fn: Generate[Any], chunks: list[Any], lengths: list[int], given: Declared | None
    ) -> None:
        with _naming(chunks[0]):
            sample, self._serial = _probe(fn, chunks[0])
        if self._serial:
            log.warning(
                "The generator's calls share a buffer or the global random state, so its chunks "
                "run one at a time. Give each call its own to run them in parallel."
            )
        found = guess_schema(sample, given, f"chunk {_name(chunks[0])}", _column)
        schema = {name: found[name] for name in dict(given or {}) | found}  # in the given order
        threads = 1 if self._serial else CHUNKS_PER_WINDOW
        access = Access(How.CHUNKS, _row_bytes(sample, schema), offsets_of(lengths), threads)
        super().__init__("a generator", schema, lengths, access)
        self._fn, self._chunks, self._lengths, self._first = fn, chunks, lengths, sample[0]
        if max(lengths) * self.row_bytes > MAX_CHUNK_BYTES:
            raise ValueError(
                f"A chunk of {max(lengths)} rows passes the limit of {MAX_CHUNK_BYTES >> 30} GiB. "
                "Use more, shorter chunks."
            )

    def _counted(self, chunk: Any, length: int) -> Iterator[Mapping[str, Any]]:
        rows, count = _rows(self._fn, chunk), 0
        for row in itertools.islice(rows, length):
            yield row
            count += 1
        if count < length or next(rows, None) is not None:
            found = count if count < length else f"more than {length}"
            remedy = "Correct `lengths` or the generator." if count else _EMPTY
            raise DataError(
                f"Chunk {_name(chunk)} yielded {found} rows, but its length is given as {length}. "
                + remedy
            )

    def open_part(self, part: int, keys: Keys) -> Reader:
        chunk, length = self._chunks[part], self._lengths[part]
        with _serial_lock if self._serial else contextlib.nullcontext(), _naming(chunk):
            check_cancelled()
            rows = self._counted(chunk, length)
            batch = collect(rows, length, self.schema, lambda n, v, _: as_array(n, v))
        return part_in_memory(batch)

    def content_key(self) -> str:
        """Of the files that the function reads, only those that a chunk names are known."""
        made = value_key([self._fn, self._chunks], "the generator")
        named = [path for chunk in self._chunks for path in _paths_in(chunk)]
        return source_key(self, made, self._lengths, paths_key(named))

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        # Hashing the rows would mean running every chunk.
        first: list[Any] = []
        for name, value in sorted(self._first.items()):
            column = column_of(value[None])
            first += [name, *kind_of(column).hashed(value[None], column)]
        numbered = [chunk for chunk in self._chunks if type(chunk) is int]
        return fingerprint_of("generator", self._lengths, numbered, *first)


def from_generator(
    fn: Generate[Chunk],
    chunks: Iterable[Chunk],
    lengths: int | Sequence[int],
    *,
    schema: Declared | None = None,
) -> Source:
    """A source of the row dicts that `fn(chunk)` yields, for each chunk in turn.

    `lengths` holds each chunk's row count, or one count for all. Shapes and types come from the
    first rows, or from `schema`, {name: a dtype, or (shape, dtype)}, where a shape that starts
    with None varies in length. `fn` must give the same rows on every call: it runs again each
    epoch, on several threads.
    """
    chunks = list(chunks)
    counts = list(lengths) if isinstance(lengths, Iterable) else [lengths] * len(chunks)
    if not chunks or len(counts) != len(chunks):
        raise ValueError(
            f"There are {len(chunks)} chunks and {len(counts)} lengths. Give at least one chunk, "
            "and one length for each."
        )
    counts = [integer("Each of lengths", count, 1) for count in counts]
    return _Generated(fn, chunks, counts, schema)
