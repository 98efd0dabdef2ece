"""Where a shard's rows lie: in spans of bytes that hold one large row, or many small ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from towerfeed.inputs.files.index_cache import Index

SPAN_BYTES = 2**16
_OWN_SPAN_BYTES = 2**12  # Where rows are this large on average, each has a span.
_REQUEST_BYTES = 2**22  # Neighbouring spans are read together, up to about this size.


def narrow(numbers: np.ndarray) -> np.ndarray:
    """Numbers that are not negative, in the least width that holds them."""
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))))


def group_starts(offsets: np.ndarray, size: int) -> np.ndarray:
    """Which of the ascending `offsets` start a new stretch of `size` bytes, then the last."""
    starts = np.unique(offsets[:-1].astype(np.int64) // size, return_index=True)[1]
    return np.append(starts, len(offsets) - 1)


class Spans(NamedTuple):
    """Span s is the bytes from `offsets[s]` to `offsets[s + 1]`, and starts at row `firsts[s]`.

    `firsts` ends with the number of rows. It is None where each span is one row.
    """

    offsets: np.ndarray
    firsts: np.ndarray | None = None

    @classmethod
    def of(cls, index: Index) -> Spans:
        return cls(index.arrays["offsets"], index.arrays.get("firsts"))

    def arrays(self) -> dict[str, np.ndarray]:
        """For an index. Small spans are merged, so that small rows take next to no memory."""
        offsets, count = self.offsets, len(self.offsets) - 1
        firsts = np.arange(count + 1) if self.firsts is None else self.firsts
        if offsets[-1] - offsets[0] < _OWN_SPAN_BYTES * count:
            kept = group_starts(offsets, SPAN_BYTES)
            offsets, firsts = offsets[kept], firsts[kept]
        single = firsts[-1] == len(firsts) - 1
        return {"offsets": narrow(offsets)} | ({} if single else {"firsts": narrow(firsts)})

    def units(self, size: int) -> np.ndarray:
        """The first row of each run of spans of about `size` bytes."""
        starts = group_starts(self.offsets, size)[:-1]
        return starts if self.firsts is None else self.firsts[starts].astype(np.int64)

    def cover(self, rows: np.ndarray) -> tuple[list[tuple[int, int]], np.ndarray]:
        """The (offset, size) ranges that hold ascending `rows`, and all the rows in them."""
        if self.firsts is None:
            spans, held = rows.tolist(), rows
        else:
            cuts = self.firsts.searchsorted(rows[[0, -1]].astype(self.firsts.dtype), "right")
            bounds = self.firsts[cuts[0] - 1 : cuts[1] + 1].astype(np.int64)
            used, lengths = np.diff(rows.searchsorted(bounds)) > 0, np.diff(bounds)
            spans = (np.flatnonzero(used) + (cuts[0] - 1)).tolist()
            skipped = np.repeat(np.cumsum(lengths * ~used)[used], lengths[used])
            held = np.arange(bounds[0], bounds[0] + len(skipped)) + skipped
        offset = self.offsets.item
        return merged([(offset(span), offset(span + 1) - offset(span)) for span in spans]), held


def merged(ranges: list[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """Ascending (offset, size) ranges, with those that are at most `gap` apart made one."""
    result = ranges[:1]
    for offset, size in ranges[1:]:
        start, length = result[-1]
        if 0 <= offset - start - length <= gap and length < _REQUEST_BYTES:
            result[-1] = start, offset + size - start
        else:
            result.append((offset, size))
    return result
