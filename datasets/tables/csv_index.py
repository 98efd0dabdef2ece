"""One pass over a CSV file: where its runs of records start, and what its columns hold."""

import contextlib
import functools
import gzip
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import xxhash

from towerfeed.datasets.tables import csv_records
from towerfeed.datasets.tables.arrow_columns import pa
from towerfeed.datasets.tables.csv_cells import Cells
from towerfeed.datasets.tables.csv_layout import HEAD_BYTES, Layout, Options, layout_of
from towerfeed.datasets.tables.tables import table_index
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_file import Index
from towerfeed.inputs.files.lines import line_error
from towerfeed.inputs.files.signatures import kind_of, unreadable

# These decide the units, so they are part of the order.
_RUN_BYTES = 2**16, 2**20  # The least and the most. Between them, a file has about `_RUNS`.
_RUNS = 256
_COLUMN_BYTES = 2**11  # The least of a run for each column, since each has a cost in every run.

_JUDGED_BYTES = 2**23  # at a time
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def open_text(file: File, zipped: bool) -> IO[bytes]:
    stream: Any = file.open(2**20)
    return gzip.GzipFile(fileobj=stream, mode="rb") if zipped else stream  # type: ignore[return-value]


@contextlib.contextmanager
def unzipping(file: File) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise unreadable(file, f"is cut short or damaged ({error})") from error


def _line(runs: list[tuple[int, bytes, Any]], layout: Layout, row: int) -> int:
    for line, run, table in runs:
        if row < len(table):
            return line + csv_records.line_of(run, layout, row)
        row -= len(table)
    raise IndexError(row)


def _judge(runs: list[tuple[int, bytes, Any]], layout: Layout, columns: list[Cells]) -> None:
    """Empties `runs`."""
    if runs:
        table = pa.concat_tables([table for _, _, table in runs])
        line_of = functools.cache(functools.partial(_line, runs, layout))
        for cells, column in zip(columns, table.columns, strict=True):
            cells.add(column.combine_chunks(), line_of)
    runs.clear()


def _totals(last: tuple[int, bytes, Any], layout: Layout, name: str) -> str:
    """A warning if the last row looks like a spreadsheet's sums. It could also be data."""
    cells = (column[-1].as_py().strip() for column in last[2].columns)
    if not _TOTAL.fullmatch(first := next(filter(None, cells), "")):
        return ""
    line, cause = _line([last], layout, len(last[2]) - 1), f"{first!r} is read as a row of data"
    return str(line_error(name, line, cause, "If it holds sums, delete it."))


def index_csv(options: Options, file: File) -> Index:
    if kind_of(file) not in (None, "gzip", "zlib", "empty"):
        raise unreadable(file, "is not CSV")
    zipped, digest = file.head(2) == b"\x1f\x8b", xxhash.xxh3_128()
    with unzipping(file):
        stream = open_text(file, zipped)
        head = stream.read(HEAD_BYTES) + stream.readline(HEAD_BYTES * 16)
        layout = layout_of(head, file.path, options)
        stream.seek(layout.start)
        size = max(int(np.clip(file.size // _RUNS, *_RUN_BYTES)), _COLUMN_BYTES * len(layout.names))
        columns, offsets, pending = [Cells() for _ in layout.names], [layout.start], []
        lengths, blanks, judged, last = [], [], 0, None
        for line, run in csv_records.runs(stream, layout, size, file.path) if columns else ():
            parsed = csv_records.parse(run, layout, None, file.path, line)
            table = csv_records.without_blank_rows(parsed)
            digest.update(run)
            offsets.append(offsets[-1] + len(run))
            lengths.append(len(table))
            blanks.append(len(table) < len(parsed))
            if len(table):
                pending.append(last := (line, run, table))
            if offsets[-1] - judged >= _JUDGED_BYTES:
                _judge(pending, layout, columns)
                judged = offsets[-1]
        _judge(pending, layout, columns)
    if last and (note := _totals(last, layout, file.path)):
        layout = layout._replace(note=f"{layout.note} {note}".strip())
    facts = {"layout": layout, "zipped": zipped, "hash": digest.hexdigest()}
    facts["columns"] = [vars(cells) for cells in columns]
    arrays = {"offsets": np.array(offsets, np.int64), "blanks": np.array(blanks, bool)}
    return table_index(lengths, offsets[-1], facts, **arrays)
