"""A JSON file as runs of whole rows, one row to a line, whether it holds lines or an array."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_ROW_BYTES
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files.lines import line_error
from towerfeed.inputs.files.signatures import ZEROS

BOM = b"\xef\xbb\xbf"
BLANK = b" \t\r\n"
FETCH_AGAIN = "Fetch or write the file again."
RUN_BYTES = 2**19
_FIRST_BYTES = 2**14  # The first run is always parsed the slow way.
_MARKS = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_ONE_LINE = bytes.maketrans(b"\r\n", b"\t\r")
_UTF_16 = re.compile(rb"\xff\xfe|\xfe\xff|[\[{]\0.\0|\0[\[{]\0", re.DOTALL)


class Run(NamedTuple):
    """Whole rows, each of which ends in a newline.

    In an array, newlines stand for the commas between rows, and carriage returns for the file's own
    newlines. No byte moves, and the new ones are valid just where the old ones were.

    Attributes:
        offset, line: Where it starts in the unpacked file.
    """

    text: bytes
    in_array: bool
    offset: int = 0
    line: int = 1


class _ArraySplitter:
    """Turns the blocks that follow an array's "[" into a Run's text.

    Attributes:
        rest: What came after the last row, from the closing bracket on.
    """

    def __init__(self) -> None:
        self._escape, self._quotes, self._depth, self.rest = b"", 0, 1, b""

    def split(self, block: bytes) -> bytes:
        masked = (self._escape + block).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        masked = masked[len(self._escape) :]
        self._escape = b"\\" * masked.endswith(b"\\")
        at = np.flatnonzero(np.frombuffer(masked.translate(_MARKS), bool))
        marks = np.frombuffer(masked, np.uint8)[at]
        quotes = marks == ord('"')
        outside = (quotes.cumsum(dtype=np.uint8) & 1) == self._quotes
        self._quotes = (self._quotes + int(np.count_nonzero(quotes))) & 1
        at, marks = at[outside], marks[outside]
        depths = self._depth + _STEPS[marks].cumsum(dtype=np.int64)
        self._depth = depths.item(-1) if len(depths) else self._depth
        text = np.frombuffer(bytearray(block.translate(_ONE_LINE)), np.uint8)
        text[at[(depths == 1) & (marks == ord(","))]] = ord("\n")
        if len(closed := at[depths == 0]):
            self.rest, text = block[closed[0] :], text[: closed[0] + 1]
            text[-1] = ord("\n")
        return text.tobytes()


def run_of(stored: bytes, in_array: bool) -> Run:
    """A run again, from its bytes in the unpacked file."""
    return Run(_ArraySplitter().split(stored) if in_array else stored, in_array)


def _blocks(stream: Any) -> Iterator[bytes]:
    size = _FIRST_BYTES
    while block := stream.read(size):
        check_cancelled()
        yield block
        size = RUN_BYTES


def _count(text: bytes, byte: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(byte)))


def runs(stream: Any, name: str) -> Iterator[Run]:
    """All rows of an unpacked file, end to end. What lies inside them is left for a parser."""
    blocks, offset, line, block = _blocks(stream), 0, 1, b""
    for read in blocks:
        if not offset and _UTF_16.match(read):
            raise DataError(f"{name} is UTF-16 or UTF-32 text. Save it as UTF-8.")
        block = (read if offset else read.removeprefix(BOM)).lstrip(BLANK)
        skipped = len(read) - len(block)
        offset, line = offset + skipped, line + read.count(b"\n", 0, skipped)
        if block:
            break
    in_array, splitter = block.startswith(b"["), _ArraySplitter()
    run, held, size = Run(b"", in_array, offset + in_array, line), list[Any](), 0
    block = block[in_array:] or next(blocks, b"")
    while block:
        text = splitter.split(block) if in_array else block
        if size + (text.find(b"\n") + 1 or len(text)) > MAX_ROW_BYTES:
            remedy = "Break it up, or close a quote or bracket that it leaves open."
            raise line_error(name, run.line, "a row is over 256 MiB", remedy)
        # Zeros hold no newline, and the parser will report them.
        if cut := len(text) if text.endswith(b"\0") else text.rfind(b"\n") + 1:
            run = run._replace(text=b"".join([*held, memoryview(text)[:cut]]))
            held, size = [], 0
            if not (splitter.rest and run.offset == offset + 1 and run.text.isspace()):  # []
                yield run
            line = run.line + _count(run.text, b"\r" if in_array else b"\n")
            run = Run(b"", in_array, run.offset + len(run.text), line)
        if splitter.rest:
            return _check_end(splitter.rest, blocks, name, run.line)
        held.append(text[cut:])
        size += len(text) - cut
        block = next(blocks, b"")
    run = run._replace(text=b"".join(held))
    if run.text.strip(BLANK):
        yield run
    if in_array:
        line = run.line + run.text.count(b"\r")
        raise line_error(name, line, "the array is not closed, so it is cut short", FETCH_AGAIN)


def _check_end(rest: bytes, blocks: Iterator[bytes], name: str, line: int) -> None:
    rest = rest.removeprefix(b"]")
    while not (extra := rest.lstrip(BLANK)):
        line += rest.count(b"\n")
        if not (rest := next(blocks, b"")):
            return
    line += rest.count(b"\n", 0, len(rest) - len(extra))
    if extra.startswith(b"\0"):
        raise line_error(name, line, f"zeros follow, {ZEROS}", FETCH_AGAIN)
    remedy = "A file must hold one array, or one object on each line."
    raise line_error(name, line, "more follows the array's last row", remedy)
