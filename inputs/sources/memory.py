"""Holding a source, or a few of its columns, in memory."""

from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_LISTED_ROWS
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.batches import blank, declared
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.filling import Filling
from towerfeed.inputs.sources.source import Keys, Source
from towerfeed.inputs.sources.table import Table


def fits_in_memory(source: Source) -> bool:
    computed = source.access.how is How.COMPUTED
    return computed or len(source) * source.row_bytes <= blocks.MEMORY_LIMIT


def is_loaded(source: Source) -> bool:
    return source.access.resident or source._held is not None


def in_memory(source: Source) -> Source:
    """A resident source with the same rows. They are loaded once, and stay with `source`."""
    if source.access.resident:
        return source
    with source._holding:
        if source._held is None:
            source._held = Table(_load(source, None), source.schema, source.name)
        return source._held


def run_starts(source: Source) -> np.ndarray:
    """The runs in which a source is best read: the first row of each, then its length."""
    if source.access.units is not None:
        return source.access.units
    return blocks.starts(len(source), source.row_bytes)


def check_listable(source: Source, purpose: str) -> None:
    if len(source) > MAX_LISTED_ROWS:
        raise DataError(
            f"{purpose} keeps a number for each row, so it takes up to {MAX_LISTED_ROWS} rows, "
            f"and {source.name} has {len(source)}. Use it on fewer files."
        )


def read_columns(source: Source, names: Sequence[str]) -> Batch:
    """Every row of a few small columns."""
    check_listable(source, f"Reading {' and '.join(names)} whole")
    if not is_loaded(source):
        return declared(_load(source, names), source.schema)
    with source.open(names) as read:
        batch = read(np.arange(len(source))) if len(source) else blank(source.schema, 0)
    return declared({name: batch[name] for name in names}, source.schema)


def _load(source: Source, keys: Keys) -> Batch:
    if not len(source):
        return blank({n: c for n, c in source.schema.items() if keys is None or n in keys}, 0)
    starts = run_starts(source)
    filling = Filling(source, starts[:-1], np.diff(starts), keys=keys)
    shares = filling.shares
    with Threads(len(shares), "read") as threads:
        threads.spread(lambda number, _: shares[number](), len(shares))
    return filling.finish()
