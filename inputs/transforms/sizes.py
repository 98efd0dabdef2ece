"""Where rows that may differ in more than their length become one array."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES, MAX_CHANNELS
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column, Lengths, Role, Schema
from towerfeed.inputs.columns.widths import Sides, Width
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import Needs, Step, Transform

GIVE_ONE_SIZE = (
    "Give the images one size, with RandomResizedCrop(224), Resize((224, 224)), or Resize(256) "
    "and then CenterCrop(224). Or end the recipe with PadImages()."
)
_RUN_BYTES = 2**21  # for a thread to copy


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
    if column.lengths is not Lengths.COMPUTED or can_be_resized(column) or _listed(column):
        return GIVE_ONE_SIZE
    return own_size_advice(name, one, other, column.dtype)


def _listed(column: Column) -> bool:
    """Whether a row is any number of pictures."""
    return column.role is Role.INSTANCE_MASKS and column.ragged


def free_axis(column: Column) -> int | None:
    """The axis of the height, if that and the width are all that varies in a picture."""
    first = int(column.role is Role.INSTANCE_MASKS)
    free = [axis for axis, side in enumerate(column.shape) if side is None and axis >= first]
    return free[0] if len(free) == 2 and free[1] == free[0] + 1 else None


def sizes_of(images: Any, axis: int) -> np.ndarray:
    """int64 [rows, 2]."""
    return np.array([image.shape[axis : axis + 2] for image in images], np.int64).reshape(-1, 2)


def by_step(column: Column, sides: Sides) -> Column:
    """The column of such pictures at the size of their step."""
    shape = sides.shape(column.shape, (None, None))
    lengths = column.lengths if _listed(column) else Lengths.PADDED
    return dataclasses.replace(column, shape=shape, lengths=lengths, sides=sides)


def dense(rows: Rows, name: str, column: Column, shape: tuple[Any, ...], fill: Any = 0) -> Any:
    """The pictures of `name`, each at the start of a row of `shape`, with `fill` after it.

    If `shape` begins with None, they become a Ragged. A picture that is larger is cut.
    """
    images, listed = list(rows[name]), shape[0] is None
    lengths = [len(image) if listed else 1 for image in images]
    whole = sum(lengths), *shape[listed:]
    if (size := int(np.prod(whole, dtype=float)) * column.dtype.itemsize) > MAX_BATCH_BYTES:
        largest = np.argmax([image.size for image in images])
        raise DataError(
            f"{name!r} would have the shape {whole}, past the limit of {MAX_BATCH_BYTES >> 30} GiB "
            f"a step. The largest is {rows.describe(largest)}. Resize first, or lower batch_size."
        )
    if not listed and (joined := _as_they_lie(images, shape, column.dtype)) is not None:
        return joined
    out = rows.work.empty(whole, column.dtype)
    values: Any = Ragged.from_lengths(lengths, out) if listed else out

    def write(start: int, stop: int) -> None:
        for image, slot in zip(images[start:stop], values[start:stop], strict=True):
            if image.shape == slot.shape:
                slot[...] = image
                continue
            inside = tuple(map(slice, map(min, image.shape, slot.shape)))
            slot[inside] = image[inside]
            for axis, side in enumerate(image.shape):
                rest = (*inside[:axis], slice(side, None))
                slot[rest] = np.broadcast_to(fill, slot.shape)[rest]

    if (grain := max(1, _RUN_BYTES * len(images) // max(1, size))) < len(images):
        rows.work.spread(write, len(images), grain)
    else:
        write(0, len(images))
    return values


def _as_they_lie(images: list[np.ndarray], shape: Any, dtype: np.dtype) -> np.ndarray | None:
    """The array that the images are the rows of, if there is one."""
    base = images[0] if len(images) == 1 else images[0].base
    if not isinstance(base, np.ndarray) or not base.flags.carray or base.dtype != dtype:
        return None
    if base.size != len(images) * np.prod(shape):
        return None
    joined = base.reshape(len(images), *shape)
    pairs = zip(images, joined, strict=True)
    same = all(own.__array_interface__ == row.__array_interface__ for own, row in pairs)
    return joined if same else None


class Stacking(Transform):
    """Joins images of any size that turn out to have one: that of the sample, or of their step.

    Args:
        steps: The columns whose size may change from step to step.
    """

    def __init__(self, schema: Schema, sample: Rows, steps: dict[str, Sides]) -> None:
        self._given = {name: column for name, column in schema.items() if column.any_size}
        self.schema, self._sampled = dict(schema), Schema()
        for name, given in self._given.items():
            shapes = sorted(set(self._shapes(sample, name))) if len(sample) else []
            column = dataclasses.replace(given, padding=0)
            if len(shapes) == 1:
                self.schema[name] = self._sampled[name] = dataclasses.replace(
                    column, shape=shapes[0]
                )
            if name in steps:
                self.schema[name] = by_step(column, steps[name])
            elif len(shapes) != 1:
                found = f"include {shapes[0]} and {shapes[-1]}" if shapes else "cannot be read"
                raise ValueError(
                    f"{name!r} has no fixed size, which a batch needs: its first rows {found}. "
                    + (_advice(name, given, shapes[0], shapes[-1]) if shapes else GIVE_ONE_SIZE)
                )

    def _shapes(self, rows: Rows, name: str) -> list[tuple[Any, ...]]:
        listed = _listed(self._given[name])
        return [(None, *image.shape[1:]) if listed else image.shape for image in rows[name]]

    def static(self) -> Stacking:
        """For a graph, which may rely on the shapes that all of the sample's rows have."""
        local = copy.copy(self)
        local.schema = self.schema | self._sampled
        return local

    def __call__(self, rows: Rows) -> Rows:
        stacked = {}
        for name, given in self._given.items():
            column, shapes = self.schema[name], self._shapes(rows, name)
            shape = shapes[0] if column.sides else column.shape
            if shapes.count(shape) < len(shapes):
                row = next(row for row, own in enumerate(shapes) if own != shape)
                others = "its step's first row gives" if column.sides else "the first rows gave"
                raise DataError(
                    f"{name!r} has no fixed size: {rows.describe(row)} gives {shapes[row]}, "
                    f"and {others} {shape}. " + _advice(name, given, shape, shapes[row])
                )
            stacked[name] = dense(rows, name, column, shape)
        return rows.replace(stacked)


def stacking(schema: Schema, needs: Needs, sample: Rows, batch_size: int | None) -> Stacking:
    """What makes images of any size dense: for a batch, or with None, for a step that follows.

    A batch's rows share a size of their own if there is only one, or if they have a bucket.
    """
    steps = {}
    for name, column in schema.items() if len(sample) else ():
        if not column.any_size or (axis := free_axis(column)) is None:
            continue
        usual = tuple(sizes_of(sample[name], axis)[0].tolist())
        if needs.plans and not batch_size:
            raise ValueError(
                f"After ResizeToBucket, {name!r} changes its size from step to step, and a later "
                "step needs one size for all. Put that step before ResizeToBucket, or use MapRows."
            )
        # Only a rank that has no real row goes by these rules.
        if needs.plans:
            rules = _bucket_rules(name, usual, needs, sample)
            steps[name] = Sides(axis, rules[0], rules[1], usual)
        elif batch_size == 1 and not needs.partners:
            steps[name] = Sides(axis, Width(usual[0]), Width(usual[1]), usual)
    return Stacking(schema, sample, steps)


def _bucket_rules(name: str, size: tuple[int, ...], needs: Needs, sample: Rows) -> list[Width]:
    """Those of the one bucket that has, in the sample, this `size` or a whole fraction of it."""
    found = []
    for plan in needs.plans:
        factor = size[0] // sample.longest[plan.sides[0]]
        if size == tuple(factor * sample.longest[side] for side in plan.sides):
            found.append([Width(stored=(side,), factor=factor) for side in plan.sides])
    return found[0] if len(found) == 1 else [Width(side, computed=(name,)) for side in size]


def check_may_follow(step: Step, schema: Schema) -> None:
    """Refuses a step that cannot take images at the size of their step."""
    padded = [name for name, column in schema.items() if column.sides]
    if padded and not step.takes_padded_images:
        raise ValueError(
            f"After PadImages, {padded[0]!r} changes its size from step to step, which "
            f"{type(step).__name__} cannot take. Put it before PadImages, or give that a `size`."
        )
