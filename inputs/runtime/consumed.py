"""How many of a feed's positions belong to each part of its mixture. No row is read."""

from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.mixture_turns import NO_PAST, Name, Past, Turns, names_of, turns_of
from towerfeed.inputs.sampling.opening import open_stream
from towerfeed.inputs.sampling.stream import Order
from towerfeed.inputs.sampling.windows import before_lane
from towerfeed.inputs.sources.access import find_rows, rows_below


def consumed(schedule: Schedule, pool: int) -> dict[Name, int]:
    """Each part's rows before the schedule's step 0. `pool` is its stream's."""
    source, order, position = schedule.source, schedule.order, schedule.position
    if not source.mixture_parts:
        raise ValueError(
            f"consumed counts the parts of a mixture, and {source.name} is none. For its rows, "
            "multiply the steps by batch_size."
        )
    position = min(position, order.span.rows) if order.span else position
    names, sorting = names_of(source), position % (pool * order.repeats) if pool else 0
    if order.span:
        rows = _evaluated(schedule, position - sorting)
    else:
        past, turns = order.restored or NO_PAST, turns_of(source, order)
        rows = shown(names, turns, past, order, position - sorting)
    if sorting:  # Within a pool, only the rows' lengths say which have come.
        positions = np.arange(position - sorting, position)
        pieces = open_stream(source, order).pieces(positions, positions)
        stored = np.concatenate([piece.stored for piece in pieces])
        rows += [len(find_rows(part.rows, stored)[0]) for part in source.mixture_parts]
    return dict(zip(names, rows.tolist(), strict=True))


def shown(
    names: Sequence[Name], turns: Turns, past: Past, order: Order, position: int
) -> np.ndarray:
    """Each part's rows before a training `position` that is not within a pool, repeats included."""
    lanes, repeats = order.lanes or 1, order.repeats

    def before(position: int) -> np.ndarray:
        drawn, again = divmod(position // lanes, repeats)
        done, begun = (turns.counts((drawn + more) * lanes).sum(1) for more in (0, 1))
        return done * (repeats - again) + begun * again

    earlier = [past.parts[name].rows if name in past.parts else 0 for name in names]
    return before(position) - before(past.since) + earlier


def _evaluated(schedule: Schedule, position: int) -> np.ndarray:
    span, count = schedule.order.span, schedule.order.lanes or 1
    assert span is not None
    lanes = np.arange(count)
    starts = span.start + before_lane(span.rows, count, lanes)
    stops = starts - (lanes - position) // count
    parts = schedule.source.mixture_parts
    return np.array([(rows_below(p.rows, stops) - rows_below(p.rows, starts)).sum() for p in parts])
