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
from towerfeed.inputs.base.errors import DataError, GeneratorError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Schema, check_schema
from towerfeed.inputs.columns.values import column_of
from towerfeed.inputs.rows.collecting import Collector, copied, infer_schema, sampled_row_bytes
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.parted import PartedSource, part_in_memory
from towerfeed.inputs.sources.source import Keys, Reader, Source

CHUNKS_PER_WINDOW = 8  # Part of the order. More would keep the first batch waiting.
MAX_CHUNK_BYTES = 2**32
_SAMPLED_ROWS = 16

_serial_lock = threading.RLock()  # One for all sources, since what they share may be global.

Generate = Callable[[Any], Iterable[Mapping[str, Any]]]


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


def _probe(fn: Generate, chunk: Any) -> tuple[list[Batch], bool]:
    """A chunk's first rows, and whether two runs of `fn` at once would disturb each other."""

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
    sample = [copied(one)]
    shared = any(
        np.may_share_memory(value, two.get(name))
        if isinstance(value, np.ndarray)
        else isinstance(value, (list, bytearray)) and value is two.get(name)
        for name, value in one.items()
    )
    if any(value.ndim in (1, 2) or value.dtype.hasobject for value in sample[0].values()):
        # Only more rows can show that lengths vary. Their errors come when they are read.
        with contextlib.suppress(GeneratorError, ValueError):
            for row in itertools.islice(runs[1], _SAMPLED_ROWS - 1):
                sample.append(copied(row))
    return sample, one is two or shared or len(set(states)) > 1


class _Generated(PartedSource):
    def __init__(
        self, fn: Generate, chunks: list[Any], lengths: list[int], schema: Schema | None
    ) -> None:
        sample, self._serial = _probe(fn, chunks[0])
        if self._serial:
            log.warning(
                "The generator's calls share a buffer or the global random state, so its chunks "
                "run one at a time. Give each call its own to run them in parallel."
            )
        schema = schema or infer_schema(sample)
        threads = 1 if self._serial else CHUNKS_PER_WINDOW
        access = Access(How.CHUNKS, sampled_row_bytes(sample, schema), offsets_of(lengths), threads)
        super().__init__("a generator", schema, lengths, access)
        self._fn, self._chunks, self._lengths, self._first = fn, chunks, lengths, sample[0]
        if max(lengths) * self.row_bytes > MAX_CHUNK_BYTES:
            raise ValueError(
                f"A chunk of {max(lengths)} rows passes the limit of {MAX_CHUNK_BYTES >> 30} GiB. "
                "Use more, shorter chunks."
            )

    def open_part(self, part: int, keys: Keys) -> Reader:
        chunk, length, count = self._chunks[part], self._lengths[part], 0
        collector = Collector(self.schema, length)
        with _serial_lock if self._serial else contextlib.nullcontext():
            check_cancelled()
            for count, row in enumerate(_rows(self._fn, chunk), 1):
                check_cancelled()
                if count > length:
                    break
                if problem := collector.put(count - 1, row):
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
        return part_in_memory(collector.batch())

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
    fn: Generate,
    chunks: Iterable[Any],
    lengths: int | Sequence[int],
    *,
    schema: Mapping[str, Any] | None = None,
) -> Source:
    """A source of the row dicts that `fn(chunk)` yields, for each chunk in turn.

    `lengths` holds each chunk's row count, or one count for all. Shapes and types come from the
    first rows, or from `schema`, {name: (shape, dtype)}, where a shape that starts with None
    varies in length. `fn` must give the same rows on every call: it runs again each epoch, on
    several threads.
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
