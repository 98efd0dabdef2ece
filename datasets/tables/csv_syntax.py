"""CSV text as cells: a file's delimiter and header, its runs of records, and their parsing."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from towerfeed.datasets.tables.arrow_leaves import pa, pc
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.lines import line_error, quoted
from towerfeed.inputs.files.signatures import RESTORE, ZEROS

arrow_csv: Any = optional("pyarrow.csv", "arrow")

MAX_RECORD_BYTES = 2**26
_HEAD_BYTES = 2**18  # looked at to find the header, and more if its line is longer
_HEAD_ROWS = 64
_BLOCK_BYTES = 4096  # The least that a file system leaves unwritten.
_BOM = b"\xef\xbb\xbf"
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_ENDING = re.compile(r"\.[A-Za-z]\w{1,3}$")


class CsvOptions(NamedTuple):
    """What the user said of the files. None is to be found out."""

    delimiter: str | None
    header: int | Sequence[str] | None
    quotes: bool


class CsvLayout(NamedTuple):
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


def _rows(lines: Iterable[bytes], delimiter: str, quotes: bool) -> Iterator[_Row]:
    """Unlike Arrow's parser, this one takes rows of any width, and counts lines."""
    text = (line.decode(errors="replace").replace("\0", " ") for line in lines)
    reader = csv.reader(text, delimiter=delimiter, quoting=0 if quotes else csv.QUOTE_NONE)
    with contextlib.suppress(csv.Error):  # It refuses long fields. The rows before one will do.
        yield from (_Row(cells, reader.line_num) for cells in reader)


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


def read_layout(stream: IO[bytes], name: str, options: CsvOptions) -> CsvLayout:
    """From a file's first lines."""
    head = stream.read(_HEAD_BYTES) + stream.readline(_HEAD_BYTES * 16)
    if head[:2] in (b"\xff\xfe", b"\xfe\xff") or 0 < head[:4].count(0) < len(head[:4]):
        raise DataError(f"{name} is not UTF-8 text (UTF-16?). Save it as CSV in UTF-8.")
    _refuse_zeros(head, len(head) < _HEAD_BYTES, name, 1)
    lines, delimiter, header = head.removeprefix(_BOM).splitlines(True), *options[:2]
    hint = None
    if lines and (hint := re.fullmatch(rb'"?sep=([ -~\t])"?\s*', lines[0], re.I)):  # Excel's
        delimiter, lines[0] = delimiter or hint[1].decode(), b" " * (len(lines[0]) - 1) + b"\n"
    above = header - 1 if isinstance(header, int) else 0
    found = {
        mark: list(itertools.islice(_rows(lines[above:], mark, options.quotes), _HEAD_ROWS))
        for mark in delimiter or "\t;,"
    }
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
        _require_text(b"".join(lines[:last]), name, 1)
    else:
        cells, last = list(header), int(bool(hint))
    start = sum(map(len, lines[:last])) + len(_BOM) * head.startswith(_BOM)
    padded = len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:] if cell)
    names = [cell.strip() for cell in cells]
    layout = CsvLayout(delimiter, options.quotes, names, start, last + 1, padded, note)
    stray = swallowed(b"".join(lines[:last]), layout, 1)
    return layout._replace(note=stray_quote_warning(name, stray)) if stray else layout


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
    remedy = f"If that is the header, pass header={line}. If there is none, pass header=[names]"
    remedy += ", and delete the lines above this one." if titled else "."
    if numbers and numbers != list(map(str, range(max(2, len(numbers))))):  # pandas' own names
        cause = f"the header has a number, {quoted(numbers[0])}, for a name"
        if numbers == named:
            raise line_error(name, line, cause, remedy)
    elif like := _like_its_values(cells, below):
        cause = f"{quoted(like)} is taken as a column's name, but is like the values below it"
    elif titled:
        cause = "this is taken as the header, and what is above it as a title"
        remedy = "To say where the header is, pass header=line."
    else:
        return ""
    return str(line_error(name, line, cause, remedy))


def _count_lines(data: bytes, end: int | None = None) -> int:
    count = data.count(b"\n", 0, end)
    if b"\r" in data:
        count += data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
    return count


def _require_text(data: bytes, name: str, line: int) -> None:
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError as error:
        cause = f"byte {data[error.start]:#x} is not UTF-8"
        line += _count_lines(data, error.start)
        raise line_error(name, line, cause, "Save the file as CSV in UTF-8.") from None


def has_zeros(data: bytes, last: bool) -> bool:
    """Whether a part was never written. `last` is true at the file's end. A cell may hold a few."""
    return b"\0" in data and (bytes(_BLOCK_BYTES) in data or (last and data.endswith(b"\0")))


def _refuse_zeros(data: bytes, last: bool, name: str, line: int) -> None:
    if has_zeros(data, last):
        before = (data + bytes(_BLOCK_BYTES)).partition(bytes(_BLOCK_BYTES))[0]
        # A binary file is not damaged. The zeros may also have cut a character.
        _require_text(before.rstrip(bytes(range(128, 256))), name, line)
        cause = f"it is damaged: zeros follow, {ZEROS}"
        raise line_error(name, line + _count_lines(before), cause, RESTORE)


def swallowed(run: bytes, layout: CsvLayout, records: int) -> int:
    """The first of a run's lines, from 1, from which stray quotes may join rows. Or else 0.

    A file that quotes has lines that are no rows by themselves. Here each is one.
    """
    if not layout.quotes or b'"' not in run or _count_lines(run.rstrip()) < records:
        return 0
    lines, mark = run.splitlines(True), layout.delimiter.encode()
    if any(line.count(mark) != len(layout.names) - 1 and line.strip() for line in lines):
        return 0
    ends = [0, *(row.line for row in _rows(lines, layout.delimiter, True)), len(lines)]
    return next((end + 1 for end, after in itertools.pairwise(ends) if after > end + 1), 0)


def stray_quote_warning(name: str, line: int) -> str:
    cause = "a quoted value spans lines that would each be a row without it"
    remedy = "If quotes are plain text in this file, rows are lost: pass quotes=False."
    return str(line_error(name, line, cause, remedy))


def runs(stream: IO[bytes], layout: CsvLayout, size: int, name: str) -> Iterator[tuple[int, bytes]]:
    """Runs of whole records, of about `size` bytes, each with the number of its first line."""
    mark = re.escape(layout.delimiter.encode())
    field = rb'"[^"]*+(?:""[^"]*+)*+"'
    # As in Arrow, a quote opens a field only at its start. Arrow would also let it close anywhere.
    outside = re.compile(
        rb'[^"]*+(?:(?:(?<=[^%s\r\n])"|%s(?= *(?:[%s\r\n]|\Z)))[^"]*+)*+' % (mark, field, mark)
    )
    data, line = b"", layout.line
    stream.seek(layout.start)
    while True:
        more = stream.read(max(size, len(data)))
        data += more
        _refuse_zeros(data, not more, name, line)
        end = len(data)
        if more:  # The last byte could be the first half of a line's end.
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, end - 1)) + 1
        while layout.quotes and end and data.find(b'"', 0, end) >= 0:
            at = outside.match(data, 0, end).end()  # type: ignore[union-attr]
            if at == end:
                break
            if not more or re.compile(field).match(data, at, end):
                cause = "a quoted value does not end with its closing quote"
                remedy = "Is the file cut short? If quotes are plain text in it, pass quotes=False."
                raise line_error(name, line + _count_lines(data, at), cause, remedy)
            end = max(data.rfind(b"\n", 0, at), data.rfind(b"\r", 0, at)) + 1
        if end:
            run, data = data[:end], data[end:]
            _require_text(run, name, line)
            yield line, run
            line += _count_lines(run)
        elif len(data) > MAX_RECORD_BYTES:
            remedy = "Shorten it. If a quote that is plain text opens it, pass quotes=False."
            raise line_error(name, line, "a record is over 64 MiB", remedy)
        if not more:
            return


def parse(
    run: bytes, layout: CsvLayout, columns: Sequence[int] | None, name: str, line: int
) -> Any:
    """A table of strings, whose columns are named by their numbers."""
    names, bad = [str(number) for number in range(len(layout.names))], []

    def invalid(row: Any) -> str:
        if row.text.strip(layout.delimiter + " \t"):
            bad.append(row)
        return "error" if bad else "skip"

    if run.startswith(_BOM):  # Arrow drops one at the start, wherever a run happens to begin.
        run, line = b"\n" + run, line - 1
    try:
        return arrow_csv.read_csv(
            pa.BufferReader(run),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(run) + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char='"' if layout.quotes else False,
                newlines_in_values=True,
                invalid_row_handler=invalid,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[number] for number in columns or ()],
            ),
        )
    except pa.ArrowInvalid:
        if not bad:
            raise
    found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(bad[0].text.encode()), run)
    stray = layout.quotes and '"' in bad[0].text
    raise line_error(
        name,
        line + _count_lines(run, found.start() if found else 0),
        f"{quoted(bad[0].text)} has {bad[0].actual_columns} values, and the header {len(names)}",
        f"Correct it, and quote values that hold {layout.delimiter!r}. If the table was misjudged, "
        "pass delimiter= or header=." + " If quotes are plain text, pass quotes=False." * stray,
    )


def without_blank_rows(table: Any) -> Any:
    """Spreadsheets save an empty row as delimiters alone."""
    if table.num_columns == 1:  # Arrow has skipped empty lines, so this "" was written as a value.
        return table.filter(pc.invert(pc.ascii_is_space(table.column(0))))
    blank = None
    for column in table.columns:
        empty = pc.invert(pc.binary_length(pc.ascii_trim_whitespace(column)).cast(pa.bool_()))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return table
    return table.filter(pc.invert(blank))


def line_of(run: bytes, layout: CsvLayout, row: int) -> int:
    """How many lines of a run come before a row that is not blank."""
    before = 0
    for record in _rows(run.splitlines(True), layout.delimiter, layout.quotes):
        row -= bool(record.width) or (len(layout.names) == 1 and record.cells == [""])
        if row < 0:
            break
        before = record.line
    return before
