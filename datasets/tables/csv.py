"""CSV and TSV files, read in place after one pass that finds their runs of records."""

import functools
import gzip
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables import csv_syntax, csv_types
from towerfeed.datasets.tables.arrow_leaves import OBJECT_BYTES, Leaf, Statistics, pa, pc
from towerfeed.datasets.tables.column_plan import ColumnPlan, TableLeaves, select
from towerfeed.datasets.tables.csv_syntax import CsvLayout, CsvOptions
from towerfeed.datasets.tables.csv_types import CellStatistics
from towerfeed.datasets.tables.table_files import Batches, TableFiles, indexed, table_index
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.lines import line_error
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.signatures import kind_of, unreadable
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

# These decide the units, so they are part of the order.
_RUN_BYTES = 2**16, 2**20  # The least and the most. Between them, a file has about `_RUNS`.
_RUNS = 256
_COLUMN_BYTES = 2**11  # The least of a run for each column, since each has a cost in every run.

_JUDGED_BYTES = 2**23  # at a time
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def _open_text(file: File, zipped: bool) -> IO[bytes]:
    stream: Any = file.open(2**20)
    return gzip.GzipFile(fileobj=stream, mode="rb") if zipped else stream  # type: ignore[return-value]


class _Records(NamedTuple):
    """Whole records, from a line on, and the cells of those that are not blank."""

    line: int
    text: bytes
    table: Any


def _line(runs: list[_Records], layout: CsvLayout, row: int) -> int:
    for run in runs:
        if row < len(run.table):
            return run.line + csv_syntax.line_of(run.text, layout, row)
        row -= len(run.table)
    raise IndexError(row)


def _judge(runs: list[_Records], layout: CsvLayout, columns: list[CellStatistics]) -> None:
    """Empties `runs`."""
    if runs:
        table = pa.concat_tables([run.table for run in runs])
        line_of = functools.cache(functools.partial(_line, runs, layout))
        for cells, column in zip(columns, table.columns, strict=True):
            cells.add(column.combine_chunks(), line_of)
    runs.clear()


def _totals(last: _Records, layout: CsvLayout, name: str) -> str:
    """A warning if the last row looks like a spreadsheet's sums. It could also be data."""
    cells = (column[-1].as_py().strip() for column in last.table.columns)
    if not _TOTAL.fullmatch(first := next(filter(None, cells), "")):
        return ""
    line, cause = _line([last], layout, len(last.table) - 1), f"{first!r} is read as a row of data"
    return str(line_error(name, line, cause, "If it holds sums, delete it."))


def _index(options: CsvOptions, file: File) -> Index:
    if kind_of(file) not in (None, "gzip", "zlib", "empty"):
        raise unreadable(file, "is not CSV")
    zipped, digest = file.head(2) == b"\x1f\x8b", xxhash.xxh3_128()
    stream = _open_text(file, zipped)
    layout = csv_syntax.read_layout(stream, file.path, options)
    size = max(int(np.clip(file.size // _RUNS, *_RUN_BYTES)), _COLUMN_BYTES * len(layout.names))
    columns, offsets, pending = [CellStatistics() for _ in layout.names], [layout.start], []
    lengths, blanks, judged, last, stray = [], [], 0, None, 0
    for line, run in csv_syntax.runs(stream, layout, size, file.path) if columns else ():
        parsed = csv_syntax.parse(run, layout, None, file.path, line)
        table = csv_syntax.without_blank_rows(parsed)
        if not stray and (within := csv_syntax.swallowed(run, layout, len(parsed))):
            stray = line + within - 1
        digest.update(run)
        offsets.append(offsets[-1] + len(run))
        lengths.append(len(table))
        blanks.append(len(table) < len(parsed))
        if len(table):
            pending.append(last := _Records(line, run, table))
        if offsets[-1] - judged >= _JUDGED_BYTES:
            _judge(pending, layout, columns)
            judged = offsets[-1]
    _judge(pending, layout, columns)
    if last and (note := _totals(last, layout, file.path)):
        layout = layout._replace(note=f"{layout.note} {note}".strip())
    facts = {"layout": layout, "zipped": zipped, "hash": digest.hexdigest(), "stray": stray}
    facts["columns"] = [vars(cells) for cells in columns]
    arrays = {"offsets": np.array(offsets, np.int64), "blanks": np.array(blanks, bool)}
    return table_index(lengths, offsets[-1], facts, **arrays)


def _warn_of_quotes(file: File, index: Index) -> bool:
    if line := index.facts.get("stray"):
        warn(csv_syntax.stray_quote_warning(file.path, line))
    return bool(line)


def _is_early(index: Index) -> bool:
    """Release 09bda0f's indexes did not look for zeros, stray quotes or what floats cannot hold."""
    return "stray" not in index.facts


def _may_be_ids(column: dict[str, Any]) -> bool:
    ways = column["ways"]
    return bool(ways) and ways[0].startswith("float") and not column["marked"]


def _indexed(files: list[File], options: CsvOptions) -> tuple[list[File], list[Index]]:
    """Early indexes serve, unless they cannot tell a column's type."""
    key, build = fingerprint_of(options)[:12], functools.partial(_index, options)
    files, found = indexed(files, "CSV", f"csv2-{key}", build)
    columns = (column for index in found for column in index.facts["columns"])
    if any(map(_is_early, found)) and any(map(_may_be_ids, columns)):
        return indexed(files, "CSV", f"csv3-{key}", build)
    return files, found


def _named_columns(layout: CsvLayout, index: Index) -> dict[str, tuple[int, CellStatistics]]:
    """A file's columns, each with its number. It takes the fact "columns" from the index."""
    columns = dict[str, tuple[int, CellStatistics]]()
    for number, found in enumerate(index.facts.pop("columns")):
        if (name := layout.names[number]) or found["filled"]:  # Spreadsheets save empty edges.
            unique = name if name and name not in columns else f"{name or 'column'}_{number + 1}"
            columns[unique] = number, CellStatistics(**found)
    return columns


def _leaf(number: int, way: str) -> Leaf:
    return Leaf([str(number)], way, csv_types.dtype_of(way), [], [], number)


class CsvFiles(TableFiles):
    kind = "CSV"
    if_huge = (
        "is gzip, and holds over 512 MiB. It is read in parts, and each part unpacks all that "
        "comes before it. For full speed, unpack it or cut it into smaller files."
    )

    def __init__(self, files: list[File], options: CsvOptions, decimal: Any, *choices: Any) -> None:
        files, found = _indexed(files, options)
        any(map(_warn_of_quotes, files, found))  # The first is enough.
        self._options, self._unchecked = options, {n for n, i in enumerate(found) if _is_early(i)}
        self._layouts = [CsvLayout(*index.facts.pop("layout")) for index in found]
        for file, layout in zip(files, self._layouts, strict=True):
            if layout.note:  # It names the file where it was indexed, which a copy's index keeps.
                warn(layout.note.replace(layout.note.partition(", line ")[0], file.path))
                break
        tables = list(map(_named_columns, self._layouts, found))
        columns: dict[str, csv_types.Held] = {}
        for file, table in zip(files, tables, strict=True):
            for name, (_, cells) in table.items():
                columns.setdefault(name, []).append((file.path, cells))
        stand_in = TableLeaves("", dict.fromkeys(columns, _leaf(0, "text")))
        selection = select([stand_in], describe(files), *choices)
        semicolons = all(layout.delimiter == ";" for layout in self._layouts)
        ways = csv_types.choose_ways(columns, selection, decimal, semicolons)
        shards = [
            TableLeaves(file.path, {n: _leaf(table[n][0], ways[n]) for n in ways if n in table})
            for file, table in zip(files, tables, strict=True)
        ]

        def statistics(name: str, _: bool) -> Iterator[Statistics]:
            for table, index in zip(tables, found, strict=True):
                cells, rows = table.get(name, (0, CellStatistics()))[1], index.facts["rows"]
                null = f"line {cells.missing}" if cells.missing and ways[name] != "text" else ""
                yield Statistics(null=null, items=rows, size=cells.size + OBJECT_BYTES * rows)

        plan = ColumnPlan(shards, selection, statistics)
        names = selection.names.items()
        self._filled = {old for new, old in names if new in selection.fill}
        self._dtypes = {old: plan.schema[new].dtype for new, old in names}
        guessed = (old for new, old in names if not selection.is_overridden(new))
        self._floats = {name for name in guessed if ways[name].startswith("float")}
        super().__init__(files, found, plan)
        self.options = options, sorted(ways.items())
        self.fingerprint = fingerprint_of(self.fingerprint, sorted(ways.items()))

    def whole_runs(self, shard: int) -> np.ndarray:
        starts = super().whole_runs(shard)
        return starts[[0, -1]] if self._indexes[shard].facts["zipped"] else starts

    def batches(self) -> Batches:
        unzipped = functools.lru_cache(1)(lambda shard: _open_text(self.files[shard], True))

        def read(shard: int, number: int, leaves: dict[str, Leaf]) -> Iterator[Any]:
            file, layout, index = self.files[shard], self._layouts[shard], self._indexes[shard]
            start, stop = index.arrays["offsets"][number : number + 2].tolist()
            if index.facts["zipped"]:
                unzipped(shard).seek(start)
                run = unzipped(shard).read(stop - start)
            else:
                run = file.read(start, stop - start)
            has_blanks = index.arrays["blanks"][number]
            columns = None if has_blanks else [leaf.number for leaf in leaves.values()]
            parsed = csv_syntax.parse(run, layout, columns, file.path, 0)
            table = csv_syntax.without_blank_rows(parsed) if has_blanks else parsed
            cells = {name: table[leaf.path[0]].combine_chunks() for name, leaf in leaves.items()}
            typed = {n: self._typed(cells[n], n, leaf.kind, layout) for n, leaf in leaves.items()}
            if shard in self._unchecked:
                floats = {name: leaf for name, leaf in leaves.items() if name in self._floats}
                lost = (csv_types.first_lost(cells[n], typed[n], leaves[n].kind) for n in floats)
                if (
                    csv_syntax.has_zeros(run, stop == index.facts["bytes"])
                    or csv_syntax.swallowed(run, layout, len(parsed))
                    or any(lost)
                ):
                    self._check(shard, floats)
            yield pa.record_batch(list(typed.values()), [leaf.path[0] for leaf in leaves.values()])

        return read

    def _check(self, shard: int, floats: dict[str, Leaf]) -> None:
        """Says what an early index missed, once a run shows that there is something."""
        index = _index(self._options, file := self.files[shard])
        _warn_of_quotes(file, index)
        for name, leaf in floats.items():
            if lost := index.facts["columns"][leaf.number]["lost"]:
                csv_types.are_ids(name, (file.path, *lost), lost=True, marked=True)
        self._unchecked.discard(shard)

    def _typed(self, cells: Any, name: str, way: str, layout: CsvLayout) -> Any:
        if way != "text":
            return csv_types.read(cells, way)
        cells = pc.ascii_trim_whitespace(cells) if layout.padded else cells
        if not self._dtypes[name].hasobject:  # A schema makes numbers of it.
            return csv_types.missing_as_null(cells, nan=self._dtypes[name].kind in "iu")
        if name in self._filled:
            return pc.if_else(pc.binary_length(cells).cast(pa.bool_()), cells, pa.scalar(None))
        return cells


def from_csv(
    paths: Paths,
    keys: Names = None,
    *,
    schema: Declared | None = None,
    fill: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | Sequence[str] | None = None,
    quotes: bool = True,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Tables with a header, in UTF-8, plain or gzip. The first call reads them, to index them.

    All of a column's cells decide whether it is bool, int64, float64 or bytes. The first four
    arguments are as in `from_parquet`.

    Args:
        delimiter: By default a comma, a semicolon or a tab, whichever fits the first lines.
        decimal: "." or ",", where the numbers do not show which.
        header: The header's line, from 1, or the names for a file that has none. By default it is
            the first line below any title.
        quotes: False takes `"` as plain text.
    """
    if delimiter is not None and not (
        isinstance(delimiter, str) and len(delimiter.encode()) == 1 and delimiter not in '"\r\n'
    ):
        raise ValueError(f"delimiter must be one character, such as ';', not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    if isinstance(header, (list, tuple)) and header and all(isinstance(n, str) for n in header):
        header = list(header)
    elif header is not None:
        header = integer("header, if it is no list of names,", header, 1)
    paths = storage.located(paths, storage_options, download_dir, download_limit)
    files = expand(paths, (".csv", ".tsv"))
    return CsvFiles(files, CsvOptions(delimiter, header, bool(quotes)), decimal, keys, schema, fill)
