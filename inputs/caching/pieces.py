"""The rule that cuts a source into pieces. It is stream data: see docs/reference/cache.md."""

import math

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.sources.source import Source

MAX_PIECES = 2**22
_FEWEST_PIECES, _PIECE_BYTES = 64, 2**26


def piece_rows(source: Source) -> int:
    """The most rows in a piece. With more rows, pieces grow both in number and in size."""
    rows = len(source)
    return max(1, min(rows // _FEWEST_PIECES, math.isqrt(rows), _PIECE_BYTES // source.row_bytes))


def whole_runs(source: Source) -> np.ndarray:
    """The first row of each unit, or without units of each shard, then the length."""
    units = source.access.units
    return np.union1d(source.shard_starts, source.shard_starts if units is None else units)


def piece_starts(source: Source) -> np.ndarray:
    """The first row of each piece, then the length."""
    most, shards, edges = piece_rows(source), source.shard_starts, whole_runs(source)
    if len(source) > most * MAX_PIECES:
        raise DataError(
            f"{source.name} has {len(source)} rows, which pass the limit of {MAX_PIECES} pieces "
            f"of {most} rows in one cache. Cache fewer files at a time, and concat the results."
        )
    starts = [0]
    while (first := starts[-1]) < len(source):
        limit = min(first + most, shards.item(shards.searchsorted(first, "right")))
        at = int(edges.searchsorted(limit, "right"))
        if edges[at - 1] > first:
            starts.append(edges.item(at - 1))
        else:
            length = edges.item(at) - first
            count = -(-length // most)
            starts += [first + length * n // count for n in range(1, count + 1)]
    return np.array(starts)
