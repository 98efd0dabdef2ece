"""Where each row of a step came from, and what was drawn for it."""

from typing import Any

import numpy as np

from towerfeed.inputs.runtime.builder import BatchBuilder, Notes
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.opening import open_stream


def check_step(schedule: Schedule) -> None:
    if schedule.steps == 0:
        steps = -(
            -(schedule.order.span.padded if schedule.order.span else 0) // schedule.batch_size
        )
        raise ValueError(f"That step is past this evaluation's {steps} steps. They count from 0.")


def origins(schedule: Schedule, places: np.ndarray) -> dict[int, str | None]:
    """The file of each of these places of step 0, by its number among them. Padding has none."""
    positions, span = schedule.positions(0, 1, places), schedule.order.span
    real = np.arange(len(places)) if span is None else np.flatnonzero(positions < span.rows)
    stream = open_stream(schedule.source, schedule.order)
    return {
        slot: schedule.source.origin(row)
        for piece in (stream.pieces(positions[real], real) if len(real) else ())
        for slot, row in zip(piece.slots.tolist(), piece.stored.tolist(), strict=True)
    }


def explain(schedule: Schedule) -> list[dict[str, Any]]:
    """One dict for each row of step 0. Padding has the index -1, no origin and no draws."""
    check_step(schedule)
    places, notes = np.arange(schedule.batch_size), Notes()
    positions, files = schedule.positions(0, 1, places), origins(schedule, places)
    with BatchBuilder(schedule) as builder:
        index = builder.compute(positions, notes=notes)["index"].tolist()
    return [
        {"index": index[place], "origin": files.get(place), "draws": notes.get(position, {})}
        for place, position in enumerate(positions.tolist())
    ]
