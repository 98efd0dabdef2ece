"""Fills the places of a step that have no row: past an evaluation's end, or masked."""

from collections.abc import Callable

import numpy as np

from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.schema import Batch, Column, Schema, Take
from towerfeed.inputs.transforms.rows import Rows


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
    stand_in: Callable[[], Rows],
) -> Batch:
    """A row for each of `positions`: that of `rows` if there is one, else each column's `padding`.

    Args:
        known: Positions and their `index`, which a row keeps even if it was masked.
        stand_in: Gives a row from which to take shapes that vary from step to step.
    """
    slots, places = _matches(positions, rows.positions)
    empty = np.setdiff1d(np.arange(len(positions)), slots, assume_unique=True)
    varies = any(column.padded for column in schema.values())
    shaped = stand_in() if varies and not len(rows) else rows
    batch: Batch = {}
    for name, column in schema.items():
        if column.padded:
            shape = shaped[name].shape[1:] if len(shaped) else (1, *column.shape[1:])
            column = Column(shape, column.dtype, padding=column.padding)
        kind = kind_of(column)
        parts = [(Take(kind.blank(column, 1), np.zeros(len(empty), np.int64)), empty)]
        if len(slots):
            parts.append((Take(rows[name], places), slots))
        batch[name] = kind.assemble(column, parts, rows.work.empty)
        if column.padding:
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
