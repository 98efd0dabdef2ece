"""The longest stored row of a global step, which decides its width on every rank."""

import weakref
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.runtime.fetching import Fetched, Fetcher
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.grouped import Grouping
from towerfeed.inputs.sampling.measures import by_length
from towerfeed.inputs.sampling.stream import Piece
from towerfeed.inputs.sources.source import Source

_tables: "weakref.WeakKeyDictionary[Grouping, dict[str, np.ndarray]]" = weakref.WeakKeyDictionary()
_measuring = Lock()


def longest_among(fetched: Sequence[Fetched], names: Sequence[str]) -> dict[str, int]:
    return {name: max(int(spans(takes[name])[1].max()) for takes, _ in fetched) for name in names}


def longest_unread(
    pieces: Sequence[Piece], names: Sequence[str], schedule: Schedule, fetcher: Fetcher
) -> dict[str, int]:
    """It reads the rows, unless that would load other lanes' windows and the feed is grouped.

    Such a feed has already paid for a pass over its source, and for a number a row.
    """
    grouping, windows = schedule.order.sampler, any(piece.window for piece in pieces)
    if not (isinstance(grouping, Grouping) and schedule.order.lanes and windows):
        return longest_among(fetcher.fetch(pieces, False, names), names)
    stored = np.concatenate([piece.stored for piece in pieces])
    return {name: int(_lengths(grouping, schedule.source, name)[stored].max()) for name in names}


def _lengths(grouping: Grouping, source: Source, name: str) -> np.ndarray:
    """Every row's, measured once for all of a feed's iterators."""
    if grouping.measure.identity == {"group_by_length": name}:
        return grouping.measure.values
    with _measuring:
        tables = _tables.setdefault(grouping, {})
        if name not in tables:
            tables[name] = by_length(source, name).values
        return tables[name]
