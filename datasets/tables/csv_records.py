"""Cutting a CSV file between its records, and parsing the runs with Arrow."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from towerfeed.datasets.tables.arrow_columns import pa, pc
from towerfeed.datasets.tables.csv_layout import BOM, Layout, count_lines, require_text
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.files.lines import line_error, quoted

arrow_csv: Any = optional("pyarrow.csv", "arrow")

MAX_RECORD_BYTES = 2**26


def runs(stream: IO[bytes], layout: Layout, size: int, name: str) -> Iterator[tuple[int, bytes]]:
    """Runs of whole records, of about `size` bytes, each with the number of its first line."""
    mark = re.escape(layout.delimiter.encode())
    field = rb'"[^"]*+(?:""[^"]*+)*+"'
    # As in Arrow, a quote opens a field only at its start. Arrow would also let it close anywhere.
    outside = re.compile(
        rb'[^"]*+(?:(?:(?<=[^%s\r\n])"|%s(?= *(?:[%s\r\n]|\Z)))[^"]*+)*+' % (mark, field, mark)
    )
    data, line, at = b"", layout.line, 0
    while True:
        more = stream.read(max(size, len(data)))
        data += more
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
                raise line_error(name, line + count_lines(data, at), cause, remedy)
            end = max(data.rfind(b"\n", 0, at), data.rfind(b"\r", 0, at)) + 1
        if end:
            run, data = data[:end], data[end:]
            require_text(run, name, line)
            yield line, run
            line += count_lines(run)
        elif len(data) > MAX_RECORD_BYTES:
            raise line_error(name, line, "a record is over 64 MiB", "Is a quote left open?")
        if not more:
            return


def parse(run: bytes, layout: Layout, columns: Sequence[int] | None, name: str, line: int) -> Any:
    """A table of strings, whose columns are named by their numbers."""
    names, bad = [str(number) for number in range(len(layout.names))], []

    def invalid(row: Any) -> str:
        if row.text.strip(layout.delimiter + " \t"):
            bad.append(row)
        return "error" if bad else "skip"

    if run.startswith(BOM):  # Arrow drops one at the start, wherever a run happens to begin.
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
    raise line_error(
        name,
        line + count_lines(run, found.start() if found else 0),
        f"{quoted(bad[0].text)} has {bad[0].actual_columns} values, and the header {len(names)}",
        f"Correct it, and quote values that hold {layout.delimiter!r}. If the table was misjudged, "
        "pass delimiter= or header=.",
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


def line_of(run: bytes, layout: Layout, row: int) -> int:
    """How many lines of a run come before a row that is not blank."""
    text = io.StringIO(run.decode(), "")
    quoting: Any = csv.QUOTE_MINIMAL if layout.quotes else csv.QUOTE_NONE
    reader, before = csv.reader(text, delimiter=layout.delimiter, quoting=quoting), 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            row -= any(map(str.strip, cells)) or (len(layout.names) == 1 and cells == [""])
            if row < 0:
                break
            before = reader.line_num
    return before
