"""CSV and TSV files, read in place."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.selection import Names, Selection
from towerfeed.datasets.tables import csv_cells, csv_records
from towerfeed.datasets.tables.arrow_columns import OBJECT_BYTES, Leaf, Survey, pa, pc
from towerfeed.datasets.tables.csv_cells import Cells
from towerfeed.datasets.tables.csv_index import index_csv, open_text, unzipping
from towerfeed.datasets.tables.csv_layout import Layout, Options
from towerfeed.datasets.tables.table_columns import ColumnPlan, TableFile, select
from towerfeed.datasets.tables.tables import Batches, Tables, indexed
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.lines import line_error
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

_DTYPES = {"bool": "bool", "int": "int64", "float": "float64", "text": "O"}


class _Sheet(NamedTuple):
    """A file's columns by name, each with its number."""

    path: str
    layout: Layout
    columns: dict[str, tuple[int, Cells]]


def _sheet(file: File, facts: dict[str, Any]) -> _Sheet:
    layout, columns = Layout(*facts.pop("layout")), dict[str, tuple[int, Cells]]()
    for number, (name, found) in enumerate(zip(layout.names, facts.pop("columns"), strict=True)):
        if name or found["filled"]:  # Spreadsheets save empty columns at the edges.
            unique = name if name and name not in columns else f"{name or 'column'}_{number + 1}"
            columns[unique] = number, Cells(**found)
    return _Sheet(file.path, layout, columns)


def _leaf(number: int, way: str) -> Leaf:
    dtype = _DTYPES[way.rstrip(".,")]
    return Leaf([str(number)], way, dtype, [], [], number)


def _ways(sheets: list[_Sheet], name: str) -> list[str]:
    """The ways of reading that fit a column in every file."""
    held = [sheet.columns[name][1] for sheet in sheets if name in sheet.columns]
    if not any(cells.filled for cells in held):
        return ["float.", "float,"]
    return [way for way in held[0].ways if all(way in cells.ways for cells in held)]


def _marks(ways: list[str]) -> set[str]:
    """The decimal marks that a column allows, if it has any such mark."""
    return set() if {"int", "bool"} & set(ways) else {way[-1] for way in ways}


def _way(name: str, sheets: list[_Sheet], marks: set[str], selection: Selection) -> str:
    """How a column is read. `marks` are the decimal marks that the table is known to have."""
    stored = selection.names[name]
    ways, overridden = _ways(sheets, stored), selection.is_overridden(name)
    held = [(sheet, sheet.columns[stored][1]) for sheet in sheets if stored in sheet.columns]
    wanted = selection.column(name, Column((), object))
    filled = any(cells.filled for _, cells in held)
    if wanted.is_text if overridden else not filled and isinstance(selection.fill.get(name), str):
        return "text"
    if not ways:
        odd = next(((sheet, cells.odd) for sheet, cells in held if cells.odd), None)
        if odd and not overridden:
            cause = f"{odd[1][1]!r} is no number, so all of {stored!r} is read as text"
            remedy = f"Correct it, or pass schema={{{name!r}: bytes}} to say so."
            warn(str(line_error(odd[0].path, odd[1][0], cause, remedy)))
        return "text"
    spaced = next(((sheet, cells.spaced) for sheet, cells in held if cells.spaced), None)
    if spaced and ways[0].startswith("int") and not overridden:
        cause = f"{spaced[1][1]!r} is read as one number, with spaces between its thousands"
        remedy = f"If it is a list, pass schema={{{name!r}: bytes}}; if not, give its dtype there."
        warn(str(line_error(spaced[0].path, spaced[1][0], cause, remedy)))
    marked = next(((sheet, cells.marked) for sheet, cells in held if cells.marked), None)
    if not marked:
        return ways[0]
    (sheet, (line, value)), own = marked, _marks(ways)
    # Only semicolons suggest decimal commas: elsewhere "1,2" may be a list. With them, 1.234 may
    # well be 1234.
    semicolons = all(each.layout.delimiter == ";" for each in sheets)
    likely = own if own == {"."} or (semicolons and own == {","}) else own & marks
    if not likely and not semicolons and "," not in value:
        likely = own & {"."}
    if len(likely) != 1:
        remedy = f"Pass decimal='.' or decimal=',', or schema={{{name!r}: bytes}} for text."
        raise line_error(sheet.path, line, f"{value!r} can be read in two ways", remedy)
    return next(way for way in ways if way[-1] in likely)


class Csv(Tables):
    kind = "CSV"
    if_huge = (
        "is gzip, and holds over 512 MiB. It is read in parts, and each part unpacks all that "
        "comes before it. For full speed, unpack it or cut it into smaller files."
    )

    def __init__(self, files: list[File], options: Options, decimal: Any, *choices: Any) -> None:
        kind = "csv2-" + fingerprint_of(options)[:12]
        files, found = indexed(files, kind, functools.partial(index_csv, options))
        sheets = [_sheet(file, index.facts) for file, index in zip(files, found, strict=True)]
        self._layouts = [sheet.layout for sheet in sheets]
        if notes := [layout.note for layout in self._layouts if layout.note]:
            warn(notes[0])
        names = dict.fromkeys(name for sheet in sheets for name in sheet.columns)
        if decimal:
            for cells in (cells for sheet in sheets for _, cells in sheet.columns.values()):
                cells.ways = [way for way in cells.ways if way[-1] in (decimal, "t", "l")]
        allowed = [_marks(_ways(sheets, name)) for name in names]
        marks = {decimal} if decimal else set().union(*(each for each in allowed if len(each) == 1))
        if not decimal and any(sheet.layout.delimiter != ";" for sheet in sheets):
            marks &= {"."}
        stand_in = TableFile("", {name: _leaf(0, "text") for name in names})
        selection = select([stand_in], describe(files), *choices)
        ways = {old: _way(new, sheets, marks, selection) for new, old in selection.names.items()}
        shards = [
            TableFile(
                sheet.path, {n: _leaf(c[0], ways[n]) for n, c in sheet.columns.items() if n in ways}
            )
            for sheet in sheets
        ]

        def surveys(name: str, _: bool) -> Iterator[Survey]:
            for sheet, index in zip(sheets, found, strict=True):
                cells, rows = sheet.columns.get(name, (0, Cells()))[1], index.facts["rows"]
                null = f"line {cells.missing}" if cells.missing and ways[name] != "text" else ""
                yield Survey(null=null, items=rows, size=cells.size + OBJECT_BYTES * rows)

        plan = ColumnPlan(shards, selection, lambda *asked: list(surveys(*asked)))
        self._blank_is_null = {
            old
            for new, old in selection.names.items()
            if new in selection.fill or not plan.schema[new].is_text
        }
        super().__init__(files, found, shards, plan)
        self.fingerprint = fingerprint_of(self.fingerprint, sorted(ways.items()))

    def whole_runs(self, shard: int) -> np.ndarray:
        starts = super().whole_runs(shard)
        return starts[[0, -1]] if self._indexes[shard].facts["zipped"] else starts

    @contextlib.contextmanager
    def reading(self, shard: int) -> Iterator[None]:
        with super().reading(shard), unzipping(self.files[shard]):
            yield

    def batches(self) -> Batches:
        unzipped = functools.lru_cache(1)(lambda shard: open_text(self.files[shard], True))

        def read(shard: int, number: int, leaves: dict[str, Leaf]) -> Iterator[Any]:
            file, layout, index = self.files[shard], self._layouts[shard], self._indexes[shard]
            start, stop = index.arrays["offsets"][number : number + 2].tolist()
            if index.facts["zipped"]:
                unzipped(shard).seek(start)
                run = unzipped(shard).read(stop - start)
            else:
                run = file.read(start, stop - start)
            has_blanks, columns = (
                index.arrays["blanks"][number],
                [x.number for x in leaves.values()],
            )
            table = csv_records.parse(run, layout, None if has_blanks else columns, file.path, 0)
            table = csv_records.without_blank_rows(table) if has_blanks else table
            typed = {
                leaf.path[0]: self._typed(table[leaf.path[0]].combine_chunks(), name, leaf, layout)
                for name, leaf in leaves.items()
            }
            yield pa.RecordBatch.from_arrays(list(typed.values()), list(typed))

        return read

    def _typed(self, cells: Any, name: str, leaf: Leaf, layout: Layout) -> Any:
        if leaf.kind != "text":
            return csv_cells.read(cells, leaf.kind)
        cells = pc.ascii_trim_whitespace(cells) if layout.padded else cells
        if name in self._blank_is_null:
            cells = pc.if_else(pc.binary_length(cells).cast(pa.bool_()), cells, pa.scalar(None))
        return cells


def from_csv(
    paths: Paths,
    keys: Names = None,
    *,
    schema: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | Sequence[str] | None = None,
    quotes: bool = True,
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
    files = expand(paths, (".csv", ".tsv"))
    return Csv(files, Options(delimiter, header, bool(quotes)), decimal, keys, schema, fill)
