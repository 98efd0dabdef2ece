"""The file that marks a cache as finished, and joins its pieces' tables for quick opening."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.caching.layout import Layout
from towerfeed.inputs.caching.piece_file import Format
from towerfeed.inputs.caching.tables import Damaged, Tables, TableWriter, digest
from towerfeed.inputs.files.stores import REQUESTS, concurrently
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES

T = TypeVar("T")


def read_summary(layout: Layout) -> Tables | None:
    """The summary, if it and all pieces are there. A piece of another size is removed."""
    try:
        summary = Tables(layout.summary)
        sizes = summary.read("sizes").tolist()
        for name in ("rows", "hashes", "units", "kept hashes"):
            summary.read(name)
    except Damaged:
        return None
    if layout.is_remote:  # One listing, and not a request a piece. No upload is ever partial.
        return summary if layout.pieces() >= set(range(len(sizes))) else None
    whole = True
    for number, size in enumerate(sizes):
        try:
            if os.stat(path := layout.piece(number)).st_size != size:
                whole = False
                _remove(layout, path, "has another size than it was written with")
        except FileNotFoundError:
            whole = False
    return summary if whole else None


def _remove(layout: Layout, path: str, cause: object) -> None:
    layout.discard(path)
    log.warning("%s %s, and will be computed again.", path, cause)


def write_summary(layout: Layout, form: Format, count: int) -> None:
    """Writes none if some of the `count` pieces are missing or damaged. Those are removed."""
    listed: dict[str, list[int]] = collections.defaultdict(list)
    counts, content = collections.Counter[str](), collections.Counter[str]()
    gaps = False

    def opened(number: int) -> Tables | None:
        with contextlib.suppress(Damaged), _piece(layout, number) as piece:
            return piece
        return None

    for piece in filter(None, _in_order(layout, opened, count)):
        listed["sizes"].append(piece.file.size)
        listed["hashes"].append(piece.hash)
        listed["rows"].append(piece.facts["rows"])
        counts.update(piece.facts["counts"])
        content.update(piece.facts["bytes"])
        gaps |= "kept" in piece
    if len(listed["rows"]) < count:
        return
    rows = max(1, sum(listed["rows"]))
    tokens = sum(content[name] for name in form.spanned if form.schema[name].dtype.kind in "iu")
    singly = content.total() - tokens >= SINGLE_ROW_BYTES * rows

    def table(name: str, number: int) -> np.ndarray:
        with _piece(layout, number) as piece:
            if name == "kept" and name not in piece:
                return np.arange(piece.facts["rows"])
            return piece.read(name)[name == "records" :]

    def joined(name: str) -> Iterator[np.ndarray]:
        for part in _in_order(layout, functools.partial(table, name), count):
            if name == "kept":
                listed["kept hashes"].append(digest(part.astype("<u4").data))
            yield part

    tables = dict.fromkeys(["units", *(f"lengths/{name}" for name in form.measured)], "<u4")
    tables |= {"kept": "<u4"} if gaps else {}
    tables |= {"records": "<i8", "crcs": "<u4"} if singly else {}
    with contextlib.suppress(Damaged), layout.publish(layout.summary) as write:
        writer = TableWriter(write)
        for name, dtype in tables.items():
            writer.add(name, dtype, joined(name))
        for name in ("sizes", "hashes", "rows", "kept hashes"):
            writer.add(name, "<u8", [listed[name]])
        row_bytes = max(1, content.total() // rows)
        writer.finish({"row_bytes": row_bytes, "singly": singly, "counts": counts})


def _in_order(layout: Layout, call: Callable[[int], T], count: int) -> Iterator[T]:
    """`call` on each piece's number. Remote ones are read several at a time."""
    for first in range(0, count, step := REQUESTS if layout.is_remote else 1):
        yield from concurrently(call, range(first, min(first + step, count)))


@contextlib.contextmanager
def _piece(layout: Layout, number: int) -> Iterator[Tables]:
    check_cancelled()
    try:
        yield Tables(layout.piece(number))
    except Damaged as error:
        _remove(layout, layout.piece(number), error)
        raise
