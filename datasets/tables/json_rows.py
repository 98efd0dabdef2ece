"""Parsing a run of JSON rows. The standard library says what it holds, and Arrow is quicker.

Arrow is always given the types, so it guesses none. What it refuses, Python parses.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerfeed.datasets.tables.arrow_leaves import pa
from towerfeed.datasets.tables.json_runs import BLANK, BOM, FETCH_AGAIN, Run
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.lines import line_error, quoted
from towerfeed.inputs.files.signatures import ZEROS

arrow_json: Any = optional("pyarrow.json", "arrow")

MAX_DEPTH = 64
TOO_DEEP = f"it nests over {MAX_DEPTH} levels deep", "Store such a value as a string."
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_SPACES = np.array([byte in b" \t\r" for byte in range(256)])
_MOST_SPACES = 32  # around a row that Arrow may judge
_TO_LINES = "For indented objects, use `jq -c .`; for a list inside one, `jq -c '.name[]'`."


class RowParser:
    """Parses as `json.loads` does, but a lone surrogate, which UTF-8 cannot hold, becomes U+FFFD.

    Attributes:
        surrogate, repeated: The first line with a lone surrogate, or with a key twice; or 0.
    """

    def __init__(self, name: str) -> None:
        self._name, self._line, self.surrogate, self.repeated = name, 0, 0, 0
        self._decode = json.JSONDecoder(object_pairs_hook=self._object).decode

    def rows(self, run: Run) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row, after the line on which it starts."""
        line, texts = run.line, run.text.removesuffix(b"\n").split(b"\n")
        for stored in texts:
            text = stored.removeprefix(BOM).lstrip(BLANK)  # `cat` leaves such marks inside.
            self._line = line + run.in_array * stored.count(b"\r", 0, len(stored) - len(text))
            if text or run.in_array:
                yield self._line, self._row(text, run.in_array)
            line += stored.count(b"\r") if run.in_array else 1

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(made := dict(pairs)) < len(pairs):
            self.repeated = self.repeated or self._line
        return made

    def _row(self, text: bytes, in_array: bool) -> dict[str, Any]:
        try:
            row = self._decode(text.decode())
            if _ESCAPED_SURROGATE.search(text):
                mended, count = _SURROGATE.subn("\ufffd", json.dumps(row, ensure_ascii=False))
                if count:
                    row, self.surrogate = self._decode(mended), self.surrogate or self._line
        except RecursionError:
            raise line_error(self._name, self._line, *TOO_DEEP) from None
        except ValueError as error:
            raise self._broken(error, text, in_array) from None
        if type(row) is not dict:
            cause = f"{quoted(text[:200].decode(errors='ignore').strip())} is not an object"
            raise line_error(self._name, self._line, cause, 'Write each row as {"name": value}.')
        return row

    def _broken(self, error: ValueError, text: bytes, in_array: bool) -> DataError:
        if (at := text.find(b"\0")) >= 0 and not text[at : at + 8].strip(b"\0"):
            cause, remedy = f"zeros follow, {ZEROS}", FETCH_AGAIN
        elif not text:
            at, cause, remedy = 0, "the array has a comma too many", "Delete it."
        elif isinstance(error, UnicodeDecodeError):
            at, remedy = error.start, "Save the file in UTF-8 or, if it was cut, fetch it again."
            cause = f"byte {text[at]:#x} is not UTF-8"
        elif isinstance(error, json.JSONDecodeError):
            at, there = len(error.doc[: error.pos].encode()), error.doc[error.pos :].strip()
            cause = f"this is not JSON ({error.msg.removesuffix(' at')} at "
            cause += f"{quoted(there.splitlines()[0]) if there else 'the end of the row'})"
            remedy = "Correct it or, if the file was cut, fetch it again."
            if not in_array and b"\r{" in text:
                remedy = "End each row with LF or CRLF, and not with CR alone."
            elif not in_array and text.rstrip().endswith((b"{", b"[", b",")):
                remedy = f"Put each row on one line, with no comma after it. {_TO_LINES}"
                remedy += " If the file holds no rows, pass a glob that leaves it out."
        else:
            at, cause, remedy = 0, "a number has too many digits", "Store it as a string."
        line = self._line + in_array * text.count(b"\r", 0, at)
        return line_error(self._name, line, cause, remedy)


def arrow_rows(run: Run, fields: Any, others: str) -> Any:
    """A record batch of a struct type's `fields`, or None. `others` is "ignore" or "error"."""
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(run.text) + 1)
    schema = pa.schema(list(fields))  # Given the struct itself, it cuts names short at a zero.
    parsing = arrow_json.ParseOptions(schema, unexpected_field_behavior=others)
    try:
        table = arrow_json.read_json(pa.BufferReader(run.text), reading, parsing)
        table.validate(full=True)  # Some versions pass bad UTF-8, or miscount a list of nulls.
    except pa.ArrowException:
        return None
    batches = table.combine_chunks().to_batches()
    return batches[0] if len(batches) == 1 else None


def count_objects(run: Run) -> int:
    """The lines that are not blank, if each starts with "{" and ends with "}". Otherwise 0.

    Arrow ignores where lines end. If it finds this many rows, then each line is one.
    """
    text = np.frombuffer(run.text if run.text.endswith(b"\n") else run.text + b"\n", np.uint8)
    ends = np.flatnonzero(text == ord("\n"))
    beyond = functools.partial(_beyond_spaces, text)
    firsts, lasts = beyond(np.append(0, ends[:-1] + 1), 1), beyond(ends - 1, -1)
    blank = (firsts == ord("\n")) & (not run.in_array)
    whole = (firsts == ord("{")) & (lasts == ord("}"))
    return int(whole.sum()) if (whole | blank).all() else 0


def _beyond_spaces(text: np.ndarray, at: np.ndarray, step: int) -> np.ndarray:
    for _ in range(_MOST_SPACES):
        if not (spaces := _SPACES[text[at]]).any():
            break
        at += step * spaces
    return text[at]
