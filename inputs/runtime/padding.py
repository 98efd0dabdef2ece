"""Fills the places of a step that have no row: past an evaluation's end, or masked."""

import dataclasses
from collections.abc import Callable

import numpy as np

from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Schema, Take
from towerfeed.inputs.transforms.rows import Rows

_NO_SIZES = np.empty((0, 2), np.int64)


def _matches(wanted: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `wanted` are among `present`, ascending, and their places there."""
    _, slots, places = np.intersect1d(wanted, present, assume_unique=True, return_indices=True)
    order = np.argsort(slots)
    return slots[order], places[order]


def padded(
    rows: Rows,
    positions: np.ndarray,
    known: tuple[np.ndarray, np.ndarray],
    schema: Schema,
) -> Batch:
    """A row for each of `positions`: that of `rows` if there is one, else each column's `padding`.

    Args:
        known: Positions and their `index`, which a row keeps even if it was masked.
    """
    slots, places = _matches(positions, rows.positions)
    empty = np.setdiff1d(np.arange(len(positions)), slots, assume_unique=True)
    batch: Batch = {}
    for name, column in schema.items():
        values = rows[name] if len(slots) else None
        if rule := column.width:  # Partners, and rows that were masked later, may have widened it.
            own = [int(rows.lengths[key][places].max()) for key in rule.computed if len(slots)]
            width = rule.of(rows.longest, own)
            column = dataclasses.replace(column, shape=(width, *column.shape[1:]))
            values = None if values is None else rule.cut(values, width)
        if sides := column.sides:
            held = values.values[None] if isinstance(values, Ragged) else values
            size = (
                sides.of(rows.longest, _NO_SIZES) if held is None else held.shape[1 + sides.axis :]
            )
            column = dataclasses.replace(column, shape=sides.shape(column.shape, size[:2]))
        kind = kind_of(column)
        parts = [(Take(kind.blank(column, 1), np.zeros(len(empty), np.int64)), empty)]
        if values is not None:
            parts.append((Take(values, places), slots))
        batch[name] = kind.assemble(column, parts, rows.work.empty)
        if column.padding and column.even:
            batch[name][empty] = column.padding
    found, places = _matches(positions, known[0])
    batch["index"][found] = known[1][places]
    batch["mask"] = np.ones(len(positions), np.float32)
    batch["mask"][empty] = 0
    return batch


def lend_bytes(batch: Batch, size: int, names: list[str], stand_in: Callable[[], Rows]) -> None:
    """In each step of `size` rows, gives padding the bytes of its first real row, or of another."""
    steps = batch["mask"].reshape(-1, size)
    for step in np.flatnonzero(steps.min(1) == 0):
        empty, real = (np.flatnonzero(steps[step] == value) + step * size for value in (0, 1))
        lender, row = (batch, real[0]) if len(real) else (stand_in(), 0)
        for name in names if len(lender) else ():
            batch[name][empty] = lender[name][row : row + 1]
