"""A CSV file's delimiter and header, found from its first lines."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.lines import line_error, quoted

HEAD_BYTES = 2**18  # looked at to find the header, and more if its line is longer
_HEAD_ROWS = 64
BOM = b"\xef\xbb\xbf"
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_ENDING = re.compile(r"\.[A-Za-z]\w{1,3}$")


class Options(NamedTuple):
    """What the user said of the files. None is to be found out."""

    delimiter: str | None
    header: int | Sequence[str] | None
    quotes: bool


class Layout(NamedTuple):
    """It converts to JSON.

    Attributes:
        start, line: The offset and the line number at which the records start.
        padded: Whether a space follows each delimiter, as when people type.
        note: A doubt about the file, for a warning.
    """

    delimiter: str
    quotes: bool
    names: list[str]
    start: int
    line: int
    padded: bool
    note: str


class _Row(NamedTuple):
    cells: list[str]
    line: int  # its last

    @property
    def width(self) -> int:
        return max((n + 1 for n, cell in enumerate(self.cells) if cell.strip()), default=0)


def _rows(lines: list[bytes], delimiter: str, quotes: bool) -> list[_Row]:
    text = (line.decode(errors="replace").replace("\0", " ") for line in lines)
    reader = csv.reader(text, delimiter=delimiter, quoting=0 if quotes else csv.QUOTE_NONE)
    rows: list[_Row] = []
    with contextlib.suppress(csv.Error):  # It refuses long fields. The rows before one will do.
        rows.extend(_Row(cells, reader.line_num) for cells in itertools.islice(reader, _HEAD_ROWS))
    return rows


def _usual(values: list[int]) -> int:
    counts = collections.Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _header_place(rows: list[_Row]) -> int:
    """The first row that is no title. Spreadsheets pad a title's row with delimiters."""
    usual = _usual([row.width for row in rows if row.width])
    place = next((n for n, row in enumerate(rows) if row.width >= min(2, usual) > 0), 0)
    for number, row in enumerate(rows[:12]):  # Wider notes count only above an empty row.
        if row.width >= usual:
            break
        place = place if row.width else max(place, number + 1)
    return next((n for n in range(place, len(rows)) if rows[n].width >= min(2, usual)), place)


def _fit(rows: list[_Row]) -> tuple[bool, float, int]:
    """How well a delimiter explains its rows. A title that it needs counts against it."""
    table = [row for row in rows[_header_place(rows) :] if row.width]
    count, filled = len(table[0].cells) if table else 0, sum(row.width > 0 for row in rows)
    return count > 1, sum(len(row.cells) == count for row in table) / max(1, filled), count


def layout_of(head: bytes, name: str, options: Options) -> Layout:
    """From a file's first lines."""
    if head[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in head[:4]:
        raise DataError(f"{name} is not UTF-8 text (UTF-16?). Save it as CSV in UTF-8.")
    lines, delimiter, header = head.removeprefix(BOM).splitlines(True), *options[:2]
    hint = None
    if lines and (hint := re.fullmatch(rb'"?sep=([ -~\t])"?\s*', lines[0], re.I)):  # Excel's
        delimiter, lines[0] = delimiter or hint[1].decode(), b" " * (len(lines[0]) - 1) + b"\n"
    above = header - 1 if isinstance(header, int) else 0
    found = {mark: _rows(lines[above:], mark, options.quotes) for mark in delimiter or "\t;,"}
    delimiter = max(found, key=lambda mark: _fit(found[mark]))
    if len(found) > 1 and not _fit(found[delimiter])[0]:
        delimiter = ","
    rows, note, last = found[delimiter], "", 0
    if header is None or isinstance(header, int):
        place = _header_place(rows) if header is None else 0
        cells, last = rows[place] if place < len(rows) else ([], len(lines))
        last += above
        if header is None:
            below = [row.cells for row in rows[place + 1 :] if row.width]
            note = _doubt(name, cells, last, any(row.width for row in rows[:place]), below)
        require_text(b"".join(lines[:last]), name, 1)
    else:
        cells, last = list(header), int(bool(hint))
    start = sum(map(len, lines[:last])) + len(BOM) * head.startswith(BOM)
    padded = len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:] if cell)
    names = [cell.strip() for cell in cells]
    return Layout(delimiter, options.quotes, names, start, last + 1, padded, note)


def _like_its_values(cells: list[str], below: list[list[str]]) -> str | None:
    """A name that recurs in its column, ends as all its files' names do, or is among integers."""
    for name, *values in zip(cells, *below, strict=False):
        ending = _ENDING.search(name)
        if name.strip() and values and name in values:
            return name
        if ending and values and all(value.endswith(ending[0]) for value in values):
            return name
    integers = below and all(cell.isdigit() for row in [cells, *below] for cell in row)
    return cells[0] if integers else None


def _doubt(name: str, cells: list[str], line: int, titled: bool, below: list[list[str]]) -> str:
    named = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in named if _NUMBER.fullmatch(cell)]
    remedy = f"If that is the header, pass header={line}. If there is none, pass header=[names]."
    if numbers and numbers != list(map(str, range(max(2, len(numbers))))):  # pandas' own names
        cause = f"the header has a number, {quoted(numbers[0])}, for a name"
        if numbers == named:
            raise line_error(name, line, cause, remedy)
        return str(line_error(name, line, cause, remedy))
    if like := _like_its_values(cells, below):
        cause = f"{quoted(like)} is taken as a column's name, but is like the values below it"
        return str(line_error(name, line, cause, remedy))
    if titled:
        cause = "this is taken as the header, and what is above it as a title"
        return str(line_error(name, line, cause, "To say where the header is, pass header=line."))
    return ""


def count_lines(data: bytes, end: int | None = None) -> int:
    count = data.count(b"\n", 0, end)
    if b"\r" in data:
        count += data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
    return count


def require_text(data: bytes, name: str, line: int) -> None:
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError as error:
        cause = f"byte {data[error.start]:#x} is not UTF-8"
        line += count_lines(data, error.start)
        raise line_error(name, line, cause, "Save the file as CSV in UTF-8.") from None
