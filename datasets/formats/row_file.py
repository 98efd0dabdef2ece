"""Files that are a header and then equally long rows, read in place."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_ROW_BYTES, MAX_ROWS
from towerfeed.inputs.columns.batches import pick
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files.raw_files import REPLACE, RawFile, drain
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.content import raw_files_key, source_key
from towerfeed.inputs.sources.derived import Mapped
from towerfeed.inputs.sources.parted import read_in_groups
from towerfeed.inputs.sources.source import Keys, Read, Source

_MOST_ZEROS = 2**22


class Header(NamedTuple):
    """A C-order array that starts at byte `offset`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @property
    def file_size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def read_exactly(stream: IO[bytes], size: int, name: str) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise DataError(f"{name} is cut short (an interrupted download or copy?). {REPLACE}")
    return data


class RowFile(Source):
    """The array that `header` describes, as a source with one column, `key`."""

    usual_zeros = 4096  # Fewer at the end, or fewer than two rows of them, may well be data.

    def __init__(self, file: RawFile, header: Header, key: str, layout: str | None = None) -> None:
        self._file, self._header, self._key = file, header, key
        self._column = Column(header.shape[1:], header.dtype, layout)
        size, most = self.file_size(), file.most_bytes
        if size > most or (size < most and not file.sequential):
            held = "too few" if file.sequential else most
            raise DataError(
                f"{file.name} is {'cut short' if size > most else 'too long'}, or its header is "
                f"damaged: shape {header.shape} needs {size} bytes, and it has {held}. "
                f"{file.remedy}"
            )
        if (
            not header.shape
            or not 0 < self._column.nbytes <= MAX_ROW_BYTES
            or header.shape[0] > MAX_ROWS
        ):
            raise DataError(
                f"{file.name} has shape {header.shape}. Its first axis must be rows, each of "
                f"1 byte to {MAX_ROW_BYTES >> 20} MiB. Save it in such a shape."
            )
        if not file.sequential:  # Nothing else shows that it was never filled.
            zeros = max(self.usual_zeros, 2 * self._column.nbytes)
            file.warn_of_zeros(min(zeros, _MOST_ZEROS))
        access = Access(threads=1, sequential=True) if file.sequential else None
        super().__init__(file.name, {key: self._column}, header.shape[0], access)
        self._pool = Pool(spare=2 * self.access.threads)

    def content_key(self) -> str:
        return source_key(self, raw_files_key([self._file]), list(self._header))

    def file_size(self) -> int:
        return self._header.file_size

    def read_run(self, stream: IO[bytes], first: int, count: int) -> np.ndarray:
        data = self.read_bytes(stream, first * self._column.nbytes, count * self._column.nbytes)
        return data.view(self._header.dtype).astype(self._column.dtype, copy=False)

    def read_bytes(self, stream: IO[bytes], start: int, size: int) -> np.ndarray:
        stream.seek(self._header.offset + start)
        # tf.distribute makes malloc give large blocks back at once, so `read` would get new pages.
        data = self._pool.empty((size,), np.uint8)
        if stream.readinto(data.data) < size:  # type: ignore[attr-defined]
            raise EOFError
        return data

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return blocks.starts(len(self), self.row_bytes)

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        def read(_: int, rows: np.ndarray) -> Batch:
            first = int(rows.min())
            with self._file.explaining():  # Here too, lest another open file take the blame.
                run = self.read_run(stream, first, int(rows.max()) + 1 - first)
            return pick({self._key: run.reshape(-1, *self._column.shape)}, rows - first)

        with self._file.open() as stream:
            yield lambda rows: read_in_groups(self._starts, rows, read)
            # A compressed file's checksum is at its end, and no row is to be trusted before it.
            if (
                self._file.sequential
                and (size := stream.tell() + drain(stream)) != self.file_size()
            ):
                raise DataError(
                    f"{self.name} unpacks to {size} bytes, and its header needs "
                    f"{self.file_size()}. {self._file.remedy}"
                )


class _Labels(RowFile):
    usual_zeros = 512


def header_of(file: RawFile, read_header: Callable[[IO[bytes], str], Header]) -> Header:
    with file.open() as stream:
        return read_header(stream, file.name)


def image_rows(file: RawFile, header: Header, layout: str) -> Source:
    """An `image` column. Rows with two axes get one channel."""
    if header.dtype != np.uint8 or len(header.shape) not in (3, 4):
        raise DataError(
            f"{file.name} holds {header.dtype} {list(header.shape)}, not uint8 images (is it "
            f"misnamed?). {file.remedy}"
        )
    return RowFile(file, header._replace(shape=(*header.shape, 1)[:4]), "image", layout)


def label_rows(file: RawFile, header: Header, num_classes: int) -> Source:
    """An int32 `label` column."""
    if header.dtype.kind not in "iu" or header.shape[1:] not in ((), (1,)):
        raise DataError(
            f"{file.name} holds {header.dtype} {list(header.shape)}, not labels (is it "
            f"misnamed?). {file.remedy}"
        )
    stored = _Labels(file, header._replace(shape=header.shape[:1]), "label")
    convert = functools.partial(_labels, num_classes, file)
    return Mapped(file.name, {"label": Column((), np.int32)}, convert, stored)


def _labels(num_classes: int, file: RawFile, batch: Batch) -> Batch:
    return {"label": checked_labels(batch["label"], num_classes, file)}


def checked_labels(labels: np.ndarray, num_classes: int, file: RawFile) -> np.ndarray:
    wrong = labels[(labels < 0) | (labels >= num_classes)]
    if len(wrong):
        raise DataError(
            f"{file.name} has the label {wrong[0]}, outside 0 to {num_classes - 1}, so it is "
            f"damaged or of another data set (see towerfeed.register). {file.remedy}"
        )
    return labels.astype(np.int32)
