"""A Parquet file's footer and column chunks, each fetched by its exact range."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from towerfeed.datasets.tables.arrow_columns import pa
from towerfeed.datasets.tables.fetched import Fetched
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import unreadable

pq: Any = optional("pyarrow.parquet", "arrow")

MAX_FOOTER_BYTES = 2**28
_FETCHED_BYTES = 2**26  # The most that is fetched at once. Larger row groups are streamed.
_STREAMED_BYTES = 2**22


def footer_size(file: File) -> int:
    end = file.read(file.size - 8) if file.size >= 12 else b""
    size = int.from_bytes(end[:4], "little") + 8
    if end[4:] == b"PARE":
        raise unreadable(file, "is encrypted", "parquet")
    if end[4:] != b"PAR1" or size > min(file.size - 4, MAX_FOOTER_BYTES):
        raise unreadable(file, "is cut short or is not Parquet: it has no footer", "parquet")
    return size


def parse_footer(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))


class _Reached(Exception):
    pass


class _Unread(Fetched):
    def read(self, size: int = -1) -> Any:
        raise _Reached


def check_chunks(file: File, metadata: Any) -> None:
    """Raises if a column chunk's description is damaged. It reads nothing.

    `RowGroupMetaData.column` would abort the process on one. Planning to read ahead looks at
    every chunk too, but raises.
    """
    reader = pq.ParquetFile(pa.PythonFile(_Unread(file), "r"), metadata=metadata, pre_buffer=True)
    with contextlib.suppress(_Reached):
        next(reader.iter_batches(1, use_threads=False), None)


class Reader:
    """One file, for one thread. Arrow reads on that thread, so nothing outlives a call."""

    def __init__(self, file: File, metadata: Any) -> None:
        self._file, self._metadata = file, metadata
        self._stream = Fetched(file)
        self._readers: dict[int, Any] = {}

    def _reader(self, buffer: int) -> Any:
        if buffer not in self._readers:
            self._readers[buffer] = pq.ParquetFile(
                pa.PythonFile(self._stream, "r"),
                metadata=self._metadata,
                buffer_size=buffer,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        return self._readers[buffer].reader

    @property
    def schema(self) -> Any:
        return self._reader(0).schema_arrow

    def batches(
        self, group: int, columns: Sequence[int], rows: int, buffer: int = 0
    ) -> Iterator[Any]:
        """Record batches of up to `rows`. With `buffer`, pages are read as they are reached."""
        chunks = map(self._metadata.row_group(group).column, columns)
        ranges = sorted((_start(chunk), chunk.total_compressed_size) for chunk in chunks)
        if not buffer and sum(size for _, size in ranges) > _FETCHED_BYTES:
            buffer = max(2**16, min(_STREAMED_BYTES, _FETCHED_BYTES // len(columns)))
        self._stream.fetch([] if buffer else ranges)
        return self._reader(buffer).iter_batches(rows, [group], list(columns), use_threads=False)


def _start(chunk: Any) -> int:
    return min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
