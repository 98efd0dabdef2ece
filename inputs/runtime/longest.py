"""What all ranks know of a global step: its longest stored rows, and the size of its images."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.runtime.fetching import Fetched, Fetcher
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling import measures
from towerfeed.inputs.sampling.grouped import Grouping
from towerfeed.inputs.sampling.stream import Piece
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.rows import Rows, Unread, Work

_MOST_MEASURED_BYTES, _LEAST_ROW_BYTES = 2**36, 2**12  # for a pass that no one has asked for

_tables: "weakref.WeakKeyDictionary[Source, dict[object, np.ndarray]]" = weakref.WeakKeyDictionary()
_measuring = Lock()


def longest(
    schedule: Schedule, positions: np.ndarray, step: Sequence[Fetched], fetcher: Fetcher, work: Work
) -> dict[str, int]:
    """`Rows.longest` of a step whose real rows have these `positions`.

    Args:
        step: Its pieces, each with its columns, or with none if they have not been read.
    """
    source, needs, pieces = schedule.source, schedule.chain.needs, [piece for _, piece in step]
    stored = np.empty(len(positions), np.int64)
    for piece in pieces:
        stored[piece.slots] = piece.stored
    plans, unread = sorted(needs.plans, key=lambda plan: plan.place), not step[0][0]
    images = {plan.image for plan in plans if plan.image}
    sizes = {n: t[stored] for n in images if (t := _sizes(schedule, n, pieces, unread)) is not None}
    tables = {name: _lengths(schedule, name, pieces) for name in needs.longest if unread}
    found = {name: int(table[stored].max()) for name, table in tables.items() if table is not None}
    names = (needs.longest - found.keys()) | (images - sizes.keys())
    names = names.union(*(plan.keys for plan in plans))
    fetched = fetcher.fetch(pieces, False, sorted(names)) if unread and names else step

    def column(name: str) -> Unread:
        return Unread(source.schema[name], [(takes[name], p.slots) for takes, p in fetched])

    for name in needs.longest - found.keys():
        found[name] = max(int(spans(take)[1].max()) for take, _ in column(name).parts)
    for name in images - sizes.keys():
        sizes[name] = np.empty(len(positions), np.int64)
        for take, slots in column(name).parts:
            sizes[name][slots] = measures.header_sizes(take.values())
    for plan in plans:
        own = measures.unpacked(sizes[plan.image]) if plan.image else np.ones((len(stored), 2), int)
        rows = Rows({key: column(key) for key in plan.keys}, positions, stored, work, None, found)
        readable = np.flatnonzero(own[:, 0])
        found |= zip(plan.sides, plan(rows.select(readable), own[readable]), strict=True)
    return found


def _in_other_lanes(schedule: Schedule, pieces: Sequence[Piece]) -> bool:
    """Whether reading them may load windows that this process has no other use for."""
    return bool(schedule.order.lanes) and any(piece.window for piece in pieces)


def _lengths(schedule: Schedule, name: str, pieces: Sequence[Piece]) -> np.ndarray | None:
    """Every row's, if reading is costly and the feed is grouped.

    Such a feed has already paid for a pass over its source, and for a number a row.
    """
    grouping, source = schedule.order.sampler, schedule.source
    if not (isinstance(grouping, Grouping) and _in_other_lanes(schedule, pieces)):
        return None
    if grouping.measure.identity == {"group_by_length": name}:
        return grouping.measure.values
    return _once(source, name, lambda: measures.by_length(source, name).values)


def _sizes(
    schedule: Schedule, name: str, pieces: Sequence[Piece], unread: bool
) -> np.ndarray | None:
    """Every row's, if grouping has them, or if a pass spares reading other ranks' files."""
    grouping, source = schedule.order.sampler, schedule.source
    if isinstance(grouping, Grouping) and grouping.measure.identity == {"group_by": name}:
        return grouping.measure.sizes
    costly = _in_other_lanes(schedule, pieces) or any(p.source.access.singly for p in pieces)
    small = len(source) * max(source.row_bytes, _LEAST_ROW_BYTES) <= _MOST_MEASURED_BYTES
    if not (unread and costly and small):
        return None
    # Annotations give a size even to a file that a rank which reads it will mask.
    fact = measures.sizes_fact(name, recorded=not schedule.mask_errors)
    return _once(source, (name, fact.name), lambda: source.fact(fact))


def _once(source: Source, key: object, measure: Callable[[], np.ndarray]) -> np.ndarray:
    """For all of a source's iterators."""
    with _measuring:
        tables = _tables.setdefault(source, {})
        if key not in tables:
            tables[key] = measure()
        return tables[key]
