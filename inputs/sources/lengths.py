"""The length of every row of a source, from a pass that keeps nothing else."""

import functools
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.sources.memory import in_memory, is_loaded, run_starts
from towerfeed.inputs.sources.source import Source

_RUN_BYTES = 2**26  # of a resident source, whose `take` may copy them
_RUN_ROWS = 2**17


@functools.singledispatch
def row_lengths(source: Source, keys: Sequence[str]) -> np.ndarray:
    """The lengths that the ragged columns `keys` share, or the bytes in each row of a text column.

    They are uint32 if they fit. A source that can keep them between runs registers a way here.
    """
    starts = run_starts(source)
    if is_loaded(source):
        step = min(max(1, _RUN_BYTES // source.row_bytes), _RUN_ROWS)
        source, starts = in_memory(source), np.append(np.arange(0, len(source), step), len(source))
    return measured(source, keys, starts, source.access.threads)


def measured(source: Source, keys: Sequence[str], starts: np.ndarray, threads: int) -> np.ndarray:
    """`row_lengths` of the runs that begin at `starts`, whose last is the end."""
    lengths, runs = np.empty(starts[-1] - starts[0], np.uint32), len(starts) - 1
    long: dict[int, int] = {}

    def measure(first: int, stop: int) -> None:
        with source.open(keys) as read:
            for run in range(first, stop):
                check_cancelled()
                rows = np.arange(starts[run], starts[run + 1])
                if source.access.resident:
                    takes = source.take(rows)
                else:
                    takes = {name: Take(values, None) for name, values in read(rows).items()}
                found, places = _shared(source, keys, takes, rows), rows - starts[0]
                lengths[places] = found
                long.update((places[at], found[at]) for at in np.flatnonzero(found >> 32))

    with Threads(threads, "read") as pool:
        pool.spread(measure, runs, max(1, -(-runs // threads)))
    if not long:
        return lengths
    wide = lengths.astype(np.int64)
    wide[list(long)] = list(long.values())
    return wide


def _shared(
    source: Source, keys: Sequence[str], takes: dict[str, Take], rows: np.ndarray
) -> np.ndarray:
    first, *others = (
        spans(takes[key])[1] if source.schema[key].ragged else text.lengths(takes[key].values())
        for key in keys
    )
    for key, other in zip(keys[1:], others, strict=True):
        if len(wrong := np.flatnonzero(other != first)):
            raise DataError(
                f"Row {rows[wrong[0]]} of {source.name} has {first[wrong[0]]} {keys[0]!r} but "
                f"{other[wrong[0]]} {key!r}. Ragged columns are packed alike, so they need equal "
                "lengths: leave one of them out."
            )
    return first
