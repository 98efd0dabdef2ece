"""Where each row of a step came from, and what was drawn for it."""

from typing import Any

import numpy as np

from towerfeed.inputs.runtime.builder import BatchBuilder, Notes
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.opening import open_stream
from towerfeed.inputs.sources.access import find_rows


def check_step(schedule: Schedule) -> None:
    if schedule.steps == 0:
        steps = -(
            -(schedule.order.span.padded if schedule.order.span else 0) // schedule.batch_size
        )
        raise ValueError(f"That step is past this evaluation's {steps} steps. They count from 0.")


def _stored_rows(schedule: Schedule, places: np.ndarray) -> dict[int, int]:
    """The source's row at each of these places of step 0, by its number among them."""
    positions, span = schedule.positions(0, 1, places), schedule.order.span
    real = np.arange(len(places)) if span is None else np.flatnonzero(positions < span.rows)
    stream = open_stream(schedule.source, schedule.order)
    return {
        slot: row
        for piece in (stream.pieces(positions[real], real) if len(real) else ())
        for slot, row in zip(piece.slots.tolist(), piece.stored.tolist(), strict=True)
    }


def origins(schedule: Schedule, places: np.ndarray) -> dict[int, str | None]:
    """The file of each of these places of step 0, by its number among them. Padding has none."""
    rows = _stored_rows(schedule, places)
    return {slot: schedule.source.origin(row) for slot, row in rows.items()}


def _part_names(schedule: Schedule, places: np.ndarray) -> dict[int, str | None]:
    """As `origins`, the names of a mixture's parts."""
    stored = _stored_rows(schedule, places)
    slots, rows = np.array(list(stored), np.int64), np.array(list(stored.values()), np.int64)
    return {
        slot: part.name
        for part in schedule.source.mixture_parts
        for slot in slots[find_rows(part.rows, rows)[0]].tolist()
    }


def explain(schedule: Schedule) -> list[dict[str, Any]]:
    """One dict for each row of step 0. Padding has the index -1, no origin and no draws.

    Where a mixture's parts have names, `part` is the row's, or None for padding.
    """
    check_step(schedule)
    places, notes = np.arange(schedule.batch_size), Notes()
    positions, files = schedule.positions(0, 1, places), origins(schedule, places)
    with BatchBuilder(schedule) as builder:
        index = builder.compute(positions, notes=notes)["index"].tolist()
    rows = [
        {"index": index[place], "origin": files.get(place), "draws": notes.get(position, {})}
        for place, position in enumerate(positions.tolist())
    ]
    if any(part.name for part in schedule.source.mixture_parts):
        names = _part_names(schedule, places)
        return [row | {"part": names.get(place)} for place, row in enumerate(rows)]
    return rows
