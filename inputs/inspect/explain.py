"""Where each row of a step came from, and what was drawn for it."""

from typing import Any

import numpy as np

from towerfeed.inputs.runtime.builder import BatchBuilder, Notes
from towerfeed.inputs.runtime.schedule import Schedule


def check_step(schedule: Schedule) -> None:
    if schedule.steps == 0:
        steps = -(
            -(schedule.order.span.padded if schedule.order.span else 0) // schedule.batch_size
        )
        raise ValueError(f"That step is past this evaluation's {steps} steps. They count from 0.")


def explain(schedule: Schedule) -> list[dict[str, Any]]:
    """One dict for each row of step 0. Padding has the index -1, no origin and no draws."""
    check_step(schedule)
    positions, notes = schedule.positions(0, 1, np.arange(schedule.batch_size)), Notes()
    with BatchBuilder(schedule) as builder:
        index = builder.compute(positions, notes=notes)["index"].tolist()
        real = builder.real(positions)
        origins = {
            position: schedule.source.origin(row)
            for piece in (builder.stream.pieces(real, real) if len(real) else ())
            for position, row in zip(piece.slots.tolist(), piece.stored.tolist(), strict=True)
        }
    return [
        {"index": row, "origin": origins.get(position), "draws": notes.get(position, {})}
        for row, position in zip(index, positions.tolist(), strict=True)
    ]
