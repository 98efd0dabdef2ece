"""The type of a CSV column: judged by all its cells in all files, and then read so.

A way to read cells is "text", "bool", "int", or a kind of number with its decimal mark: "float,".
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from towerfeed.datasets.shards.selection import Selection
from towerfeed.datasets.tables.arrow_leaves import pa, pc
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.files.lines import line_error

_MISSING = r"(|NA|N/A|n/a|#N/A|<NA>|NULL|null|None|\\N)"
_WHOLE = r"(0|[1-9]\d{0,17})"  # Leading zeros, or more digits than a number keeps, make a code.


def _grouped(mark: str) -> str:
    return rf"[1-9]\d{{0,2}}([{mark} \x{{a0}}\x{{202f}}'\x{{2019}}]\d{{3}}){{1,5}}"


def _real(point: str, group: str) -> str:
    fraction, exponent = rf"[{point}]\d+", r"[eE][-+]?\d+"
    mixed = rf"(0|[1-9]\d*|{_grouped(group)})[{point}]\d*|{fraction}"
    return rf"({mixed}|{_WHOLE})({exponent})?|{_grouped(group)}|(?i:nan|inf|infinity)"


# The ways to read a column, most exact first. The last character is the decimal mark they assume.
_WAYS = {
    "bool": "(?i:true|false)",
    "int": r"0|[1-9]\d{0,18}",
    "int.": f"{_WHOLE}|{_grouped(',')}",
    "int,": f"{_WHOLE}|{_grouped('.')}",
    "float.": _real(".", ","),
    "float,": _real(",", "."),
}
_SIGN = r"[-+\x{2212}]?"
_PATTERNS = {
    way: rf"^\s*({'' if way == 'bool' else _SIGN}({pattern})|{_MISSING})\s*$"
    for way, pattern in _WAYS.items()
}
_IS_MISSING = rf"^\s*{_MISSING}\s*$"
_LOOKS_NUMERIC = r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"
_CODE = r"^\s*(\d{4,}[eE]\d+|\d+[eE]\d{4,})\s*$"  # as hexadecimal ids are, and numbers hardly
_DTYPES = {"bool": "bool", "int": "int64", "float": "float64", "text": "O"}


@dataclasses.dataclass
class CellStatistics:
    """What a column's cells so far allow. It converts to JSON by `vars`.

    Attributes:
        ways: Those that fit every cell.
        missing: The line of the first cell that is empty or says NA, while there are ways.
        marked: The line and text of the first cell that is a number with a point or a comma.
        spaced, odd: The same for the first with a plain space, and the first word among numbers.
        lost, code: The same for the first that float64 cannot hold, and the first like 1234e567.
        filled, size: Whether any cell has a value, and the bytes of all.
    """

    ways: list[str] = dataclasses.field(default_factory=lambda: list(_WAYS))
    missing: int = 0
    marked: Any = None
    spaced: Any = None
    odd: Any = None
    lost: Any = None
    code: Any = None
    filled: bool = False
    size: int = 0

    def add(self, cells: Any, line_of: Callable[[int], int]) -> None:
        self.size += pc.sum(pc.binary_length(cells)).as_py() or 0
        if not self.ways:
            return
        cells, whole = pc.unique(cells), cells  # In the order of their first rows.

        def place(mask: Any) -> Any:
            """The line and text of the first of `cells` in a mask, or None."""
            if not len(found := cells.filter(mask)):
                return None
            return [line_of(pc.index(whole, found[0]).as_py()), found[0].as_py()[:60]]

        missing = pc.match_substring_regex(cells, _IS_MISSING)
        if not self.missing and missing.true_count:
            self.missing = place(missing)[0]
        numbers = self.filled and self.ways != ["bool"]
        self.filled |= missing.false_count > 0
        self.ways = self._fitting(cells) if missing.false_count else self.ways
        if self.ways and "int" not in self.ways:
            self.marked = self.marked or place(pc.match_substring_regex(cells, "[.,]"))
            self.spaced = self.spaced or place(pc.match_substring_regex(cells, r"\d \d"))
            if not self.marked:
                self.code = self.code or place(pc.match_substring_regex(cells, _CODE))
        way = next((way for way in self.ways if way.startswith("float")), None)
        short = "int" in self.ways and pc.max(pc.binary_length(cells)).as_py() < 16
        if way and not (self.lost or short) and (lost := first_lost(cells, read(cells, way), way)):
            self.lost = place(pc.equal(cells, lost))
        if not self.ways:
            numeric = pc.match_substring_regex(whole, _LOOKS_NUMERIC).true_count
            words = pc.invert(pc.or_(missing, pc.match_substring_regex(cells, _LOOKS_NUMERIC)))
            self.odd = place(words) if numbers or 2 * numeric > len(whole) else None

    def _fitting(self, cells: Any) -> list[str]:
        if "int" in self.ways and not _matches(cells, "int").false_count:
            try:
                read(cells, "int")
            except pa.ArrowInvalid:  # It overflows.
                return []
            return [way for way in self.ways if way != "bool"]
        # Most ways fail within a few cells.
        ways = (way for way in self.ways if not _matches(cells[:16], way).false_count)
        return [way for way in ways if not _matches(cells, way).false_count]


def _matches(cells: Any, way: str) -> Any:
    return pc.match_substring_regex(cells, _PATTERNS[way])


def first_lost(cells: Any, numbers: Any, way: str) -> str | None:
    """The first cell that became infinite or 0 in `numbers`, or is whole and became another."""
    sizes = np.abs(numbers.to_numpy(False))
    if not len(doubtful := np.flatnonzero((sizes >= 2**53) | (sizes == 0))):
        return None
    cells = cells.take(doubtful)
    long = pc.match_substring_regex(cells, rf"^[^{way[-1]}eE]{{16,}}$|\d{{300}}|[eE][-+]?\d{{3}}")
    for text, size in zip(cells.filter(long), sizes[doubtful][long.to_numpy(False)], strict=True):
        mantissa, _, exponent = text.as_py().lower().partition("e")
        digits = re.sub(r"\D", "", mantissa).lstrip("0")
        whole = not exponent and way[-1] not in mantissa
        if digits and (size in (0, np.inf) or (whole and digits != str(int(size)))):
            return text.as_py()
    return None


def missing_as_null(cells: Any, nan: bool = False) -> Any:
    """With `nan`, "NaN" is missing too."""
    pattern = _IS_MISSING + r"|(?i:^\s*nan\s*$)" * nan
    return pc.if_else(pc.match_substring_regex(cells, pattern), pa.scalar(None), cells)


def dtype_of(way: str) -> str:
    return _DTYPES[way.rstrip(".,")]


def read(cells: Any, way: str) -> Any:
    """Cells as numbers, with nulls for missing ones. Raises ArrowInvalid if one is no number."""
    kind = pa.from_numpy_dtype(dtype_of(way))
    if way[-1] == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        cells = missing_as_null(cells)
        cells = pc.replace_substring_regex(cells, r"^\s*\+|[\s,'\x{2019}\x{a0}\x{202f}]", "")
        return pc.replace_substring(cells, "\N{MINUS SIGN}", "-").cast(kind)


Held = list[tuple[str, CellStatistics]]  # A column, in each file that has it, with the path.


def _fitting(held: Held, decimal: str | None) -> list[str]:
    """The ways that fit a column in every file."""
    if not any(cells.filled for _, cells in held):
        return ["float.", "float,"]
    ways = [way for way in _WAYS if not decimal or way[-1] in (decimal, "t", "l")]
    return [way for way in ways if all(way in cells.ways for _, cells in held)]


def _marks(ways: list[str]) -> set[str]:
    """The decimal marks that a column allows, if it has any such mark."""
    return set() if {"int", "bool"} & set(ways) else {way[-1] for way in ways}


def _first(held: Held, fact: str) -> Any:
    """The path, line and text of the first cell that a CellStatistics attribute notes, or None."""
    return next(((path, *vars(cells)[fact]) for path, cells in held if vars(cells)[fact]), None)


def _why_text(held: Held, decimal: str | None) -> str:
    """For a column that fits no way: where it stops being numbers, if it partly is."""
    if odd := _first(held, "odd"):
        return f"{odd[0]}, line {odd[1]}: {odd[2]!r} is no number"
    if decimal and _fitting(held, None) and (marked := _first(held, "marked")):
        return f"{marked[0]}, line {marked[1]}: {marked[2]!r} does not fit decimal={decimal!r}"
    typed = [(path, cells) for path, cells in held if cells.filled and cells.ways]
    if typed and (other := next((p for p in held if not _fitting([typed[0], p], None)), None)):
        return f"{other[0]} has values of another type than {typed[0][0]}"
    return ""


def are_ids(name: str, cell: Any, lost: bool, marked: bool) -> bool:
    """Warns of a cell in a column of floats, and says whether the column is better read as text.

    `lost` is whether float64 cannot hold the cell, and `marked` whether any has a decimal mark.
    """
    path, line, value = cell
    ids = lost and not marked and not re.search("[eE][-+]", value)
    if ids:
        cause = f"float64 cannot hold {value!r}, so all of {name!r} is read as text"
    elif lost:
        cause = f"{name!r} is read as float64, which cannot hold {value!r}"
    else:
        cause = f"{value!r} looks like an id, but is read as a number"
    remedy = f"Pass schema={{{name!r}: bytes}} for ids, or 'float64' there for numbers."
    warn(str(line_error(path, line, cause, remedy)))
    return ids


def choose_ways(
    columns: dict[str, Held], selection: Selection, decimal: str | None, semicolons: bool
) -> dict[str, str]:
    """How each selected column is read, by stored name. `semicolons` is true of all files."""
    fitting = {name: _fitting(held, decimal) for name, held in columns.items()}
    known = {mark for marks in map(_marks, fitting.values()) if len(marks) == 1 for mark in marks}
    known = {decimal} if decimal else known if semicolons else known & {"."}

    def choose(name: str, stored: str) -> str:
        held, ways, overridden = columns[stored], fitting[stored], selection.is_overridden(name)
        as_text, blank = f"schema={{{name!r}: bytes}}", not any(cells.filled for _, cells in held)
        wanted, fill = selection.column(name, Column((), object)), selection.fill.get(name)
        if wanted.is_text if overridden else blank and isinstance(fill, (str, bytes)):
            return "text"
        if not ways:
            if not overridden and (doubt := _why_text(held, decimal)):
                remedy = f"Correct it, or pass {as_text} to say so."
                warn(f"{doubt}, so all of {stored!r} is read as text. {remedy}")
            return "text"
        if ways[0].startswith("int") and not overridden and (spaced := _first(held, "spaced")):
            cause = f"{spaced[2]!r} is read as one number, with spaces between its thousands"
            remedy = f"If it is a list, pass {as_text}; if not, give its dtype there."
            warn(str(line_error(spaced[0], spaced[1], cause, remedy)))
        marked, lost = _first(held, "marked"), _first(held, "lost")
        if ways[0].startswith("float") and (doubt := lost or _first(held, "code")):
            if lost and not marked and overridden and wanted.dtype.kind in "iu":
                return "text"  # Its digits then become integers without passing through floats.
            if not overridden and are_ids(name, doubt, bool(lost), bool(marked)):
                return "text"
        if not marked:
            return ways[0]
        (path, line, value), own = marked, _marks(ways)
        # Only semicolons suggest decimal commas: elsewhere "1,2" may be a list. With them, 1.234
        # may well be 1234.
        likely = own if own == {"."} or (semicolons and own == {","}) else own & known
        if not likely and not semicolons and "," not in value:
            likely = own & {"."}
        if len(likely) != 1:
            marks = " or ".join(f"decimal={mark!r}" for mark in ".," if mark in own)
            remedy = f"Pass {marks}, or {as_text} for text."
            raise line_error(path, line, f"{value!r} can be read in two ways", remedy)
        return next(way for way in ways if way[-1] in likely)

    return {stored: choose(name, stored) for name, stored in selection.names.items()}
