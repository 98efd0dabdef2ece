"""Where rows that may differ in more than their length become one array."""

import dataclasses

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_CHANNELS
from towerfeed.inputs.columns.schema import Column, Lengths, Schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import Needs, Step, Transform

GIVE_ONE_SIZE = (
    "Give the images one size, with RandomResizedCrop(224), Resize((224, 224)), or Resize(256) "
    "and then CenterCrop(224)."
)


def can_be_resized(column: Column) -> bool:
    """Whether image steps take this column, whose height and width are None."""
    channels = [side for side in column.shape if side is not None]
    sides = len(column.shape) - len(channels)
    few = len(channels) < 2 and sum(channels) <= MAX_CHANNELS
    return column.dtype == np.uint8 and sides == 2 and few


def own_size_advice(
    name: str, one: tuple[int, ...], other: tuple[int, ...], dtype: np.dtype
) -> str:
    """For a user's function that gave rows of both shapes, which no step can resize."""
    advice = "Make the rows alike: resize, crop or pad them in the function."
    varying = [axis for axis, side in enumerate(one) if side != other[axis]]
    if len(varying) != 1:
        return advice
    moved = f"return np.moveaxis(x, {varying[0]}, 0) in place of x, with" if varying[0] else "pass"
    shape = (None, *(side for axis, side in enumerate(one) if axis not in varying))
    return (
        f"{advice} Or make each a sequence, whose first axis may vary, for PadSequences: {moved}"
        f" schema={{{name!r}: {shape, dtype.name}}}."
    )


def _advice(name: str, column: Column, one: tuple[int, ...], other: tuple[int, ...]) -> str:
    if column.lengths is not Lengths.COMPUTED or can_be_resized(column):
        return GIVE_ONE_SIZE
    return own_size_advice(name, one, other, column.dtype)


class Stacking(Transform):
    """Gives images of any size the one that they have in the sample, if they have only one."""

    def __init__(self, schema: Schema, sample: Rows) -> None:
        self._given = {name: column for name, column in schema.items() if column.any_size}
        self.schema = dict(schema)
        for name, column in self._given.items():
            shapes = sorted({image.shape for image in sample[name]}) if len(sample) else []
            if len(shapes) != 1:
                found = f"include {shapes[0]} and {shapes[-1]}" if shapes else "cannot be read"
                raise ValueError(
                    f"{name!r} has no fixed size, which a batch needs: its first rows {found}. "
                    + (_advice(name, column, shapes[0], shapes[-1]) if shapes else GIVE_ONE_SIZE)
                )
            self.schema[name] = dataclasses.replace(column, shape=shapes[0], padding=0)

    def __call__(self, rows: Rows) -> Rows:
        stacked = {}
        for name, given in self._given.items():
            shape = self.schema[name].shape
            out = stacked[name] = rows.work.empty((len(rows), *shape), given.dtype)
            for row, image in enumerate(rows[name]):
                if image.shape != shape:
                    raise DataError(
                        f"{name!r} has no fixed size: {rows.describe(row)} gives {image.shape}, "
                        f"and the first rows gave {shape}. "
                        + _advice(name, given, shape, image.shape)
                    )
                out[row] = image
        return rows.replace(stacked)


def stacking(schema: Schema, needs: Needs, sample: Rows, last: bool, single: bool) -> Transform:
    """What makes images of any size dense, for a step or, if `last`, for the batch."""
    return Stacking(schema, sample)


def check_may_follow(step: Step, schema: Schema) -> None:
    """Refuses a step that cannot take images at the size of their step."""
