"""Costly facts of sources that are not shards, stored in pieces that ranks share as indexes."""

from collections.abc import Callable

import numpy as np

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.files import index_cache
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.fingerprint import fingerprint_of

_PIECES = 128  # at most
_LEAST_ROWS = 64


def in_pieces(
    key: str | None,
    access: Access,
    threads: int,
    compute: Callable[[np.ndarray, int], np.ndarray],
    quiet: bool,
) -> np.ndarray:
    """A value for each row. With no `key`, nothing is stored. `quiet` shows no progress.

    `compute(runs, threads)` gives those of the runs that begin at `runs`, whose last is the end.
    """
    runs = access.runs
    if access.resident or access.singly:  # Any rows are a run.
        count = min(_PIECES, -(-access.length // _LEAST_ROWS))
        runs = np.arange(count + 1) * access.length // count
    count = min(_PIECES, len(runs) - 1)
    cuts = np.arange(count + 1) * (len(runs) - 1) // count
    each = -(-threads // min(count, cores()))

    def build(piece: int) -> Index:
        return Index({}, {"values": compute(runs[cuts[piece] : cuts[piece + 1] + 1], each)})

    if key is None:
        found = concurrently(build, range(count), cores())
    else:
        sizes = (np.diff(runs[cuts]) * access.row_bytes).tolist()
        found = index_cache.by_key(fingerprint_of(key, runs[cuts]), sizes, "fact1", build, quiet)
    return np.concatenate([index.arrays["values"] for index in found])
