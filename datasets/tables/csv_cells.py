"""What the cells of a CSV column are: judged by all of them, and then read so."""

import dataclasses
from collections.abc import Callable
from typing import Any

from towerfeed.datasets.tables.arrow_columns import pa, pc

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
TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64()}


def _first(mask: Any) -> int:
    """Where a mask is first true, or -1."""
    found = pc.indices_nonzero(mask)
    return found[0].as_py() if len(found) else -1


@dataclasses.dataclass
class Cells:
    """What a column's cells so far allow. It converts to JSON by `vars`.

    Attributes:
        ways: Those that fit every cell.
        missing: The line of the first cell that is empty or says NA, while there are ways.
        marked: The line and text of the first cell that is a number with a point or a comma.
        spaced, odd: The same for the first with a plain space, and the first word among numbers.
        filled, size: Whether any cell has a value, and the bytes of all.
    """

    ways: list[str] = dataclasses.field(default_factory=lambda: list(_WAYS))
    missing: int = 0
    marked: Any = None
    spaced: Any = None
    odd: Any = None
    filled: bool = False
    size: int = 0

    def add(self, cells: Any, line_of: Callable[[int], int]) -> None:
        self.size += pc.sum(pc.binary_length(cells)).as_py() or 0
        if not self.ways:
            return
        cells, whole = pc.unique(cells), cells  # In the order of their first rows.

        def place(item: int) -> list[Any]:
            return [line_of(pc.index(whole, cells[item]).as_py()), cells[item].as_py()[:60]]

        missing = pc.match_substring_regex(cells, _IS_MISSING)
        if not self.missing and missing.true_count:
            self.missing = place(_first(missing))[0]
        numbers = self.filled and self.ways != ["bool"]
        self.filled |= missing.false_count > 0
        self.ways = self._fitting(cells) if missing.false_count else self.ways
        if self.ways and "int" not in self.ways and not self.marked:
            marked = _first(pc.match_substring_regex(cells, "[.,]"))
            self.marked = place(marked) if marked >= 0 else None
        if self.ways and "int" not in self.ways and not self.spaced:
            spaced = _first(pc.match_substring_regex(cells, r"\d \d"))
            self.spaced = place(spaced) if spaced >= 0 else None
        if not self.ways:
            numeric = pc.match_substring_regex(whole, _LOOKS_NUMERIC).true_count
            word = _first(
                pc.invert(pc.or_(missing, pc.match_substring_regex(cells, _LOOKS_NUMERIC)))
            )
            if word >= 0 and (numbers or 2 * numeric > len(whole)):
                self.odd = place(word)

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


def read(cells: Any, way: str) -> Any:
    """Cells as numbers, with nulls for missing ones. Raises ArrowInvalid if one is no number."""
    kind = TYPES[way.rstrip(".,")]
    if way[-1] == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        cells = pc.if_else(pc.match_substring_regex(cells, _IS_MISSING), pa.scalar(None), cells)
        cells = pc.replace_substring_regex(cells, r"^\s*\+|[\s,'\x{2019}\x{a0}\x{202f}]", "")
        return pc.replace_substring(cells, "\N{MINUS SIGN}", "-").cast(kind)
