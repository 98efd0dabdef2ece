"""Pads images of any size to one: a given one, or their step's largest."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_SIDE
from towerfeed.inputs.columns.roles import stored_layout, with_released_roles
from towerfeed.inputs.columns.schema import Column, Lengths, Role, Schema
from towerfeed.inputs.columns.widths import Sides, Width
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.levels import Normalization
from towerfeed.inputs.transforms.chain import Chain, bind_within
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Size
from towerfeed.inputs.transforms.images.geometry import Decode
from towerfeed.inputs.transforms.images.masks import FILL
from towerfeed.inputs.transforms.images.pixels import Normalize
from towerfeed.inputs.transforms.images.spec import image_of
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.sizes import by_step, dense, free_axis, sizes_of
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform


@dataclasses.dataclass(frozen=True)
class PadImages(Step):
    """Pads at the bottom and right with zeros, and masks of classes with 255.

    It adds `image_size`: int64, the height and width before.

    Attributes:
        size: The height and width of every step. With None, they are the greatest among the step's
            rows, rounded up to a `multiple`: on any rank if they follow from headers and draws, and
            in this process if a function makes the images.
    """

    size: Size | None = None
    multiple: int = 32

    takes_any_size = pads_images = True

    def __post_init__(self) -> None:
        size = None if self.size is None else arguments.size(self.size)
        arguments.store(self, size=size, multiple=integer("multiple", self.multiple, 1, MAX_SIDE))

    def joined(self, following: Step) -> Step | None:
        return _PadAndNormalize(self, following) if isinstance(following, Normalize) else None

    def bind(self, context: BindContext) -> Transform:
        return _Padding(self, context, None)


@dataclasses.dataclass(frozen=True)
class _PadAndNormalize(Step):
    """It normalises first, and pads with what black becomes."""

    pad: PadImages
    normalize: Normalize

    takes_any_size = pads_images = True

    def bind(self, context: BindContext) -> Transform:
        return _Padding(self.pad, context, self.normalize)


class _Origin(NamedTuple):
    """How a column's sizes come about: from a column's headers, or its one `size`, by `path`."""

    start: str
    size: tuple[int, ...] | None
    path: tuple[Transform, ...]


def _origin(name: str, stored: Schema, transforms: Sequence[Transform]) -> _Origin | None:
    """None if only computing reveals the sizes."""
    schemas, path = [stored, *(transform.schema for transform in transforms)], list[Transform]()
    for transform, given in zip(transforms[::-1], schemas[-2::-1], strict=True):
        column = transform.schema[name]
        if not column.any_size and not column.is_text:
            break
        if name in transform.sized_by:
            keys = transform.size_keys
            if any(given[k] is not stored.get(k) or _computed(given[k]) for k in keys):
                return None
            name, path = transform.sized_by[name], [transform, *path]
        elif given.get(name) is not column and column.lengths is not Lengths.PADDED:
            return None
    else:
        column = stored[name]
    if column.is_text:
        return None if _computed(column) else _Origin(name, None, tuple(path))
    return _Origin(name, column.shape[_axis(column) :][:2], tuple(path))


def _computed(column: Column) -> bool:
    return column.lengths is Lengths.COMPUTED


def _axis(column: Column) -> int:
    """That of a picture's height."""
    if (axis := free_axis(column)) is not None:
        return axis
    if column.role is Role.INSTANCE_MASKS or len(column.shape) == 2:
        return len(column.shape) - 2
    return len(column.shape) - 3 + ((column.layout or stored_layout(column)) == "CHW")


def _keys(name: str, place: int) -> tuple[str, str]:
    return f"{name} height {place}", f"{name} width {place}"


class _Largest:
    """The StepPlan that finds the greatest height and width of columns of one origin."""

    def __init__(self, origin: _Origin, names: Sequence[str], place: int) -> None:
        self._origin, self._names, self.place = origin, names, place
        self.image = None if origin.size else origin.start
        self.keys = sorted({key for transform in origin.path for key in transform.size_keys})
        self.sides = [key for name in names for key in _keys(name, place)]

    def __call__(self, rows: Rows, sizes: np.ndarray) -> list[int]:
        if not len(rows):
            return [1] * len(self.sides)
        start, size, path = self._origin
        known = {start: np.tile(size, (len(rows), 1)) if size else sizes}
        for transform in path:
            known |= transform.sizes_after(rows, known[next(iter(transform.sized_by.values()))])
        return [side for name in self._names for side in known[name].max(0).tolist()]


def _pictures(
    context: BindContext, image: str, before: Sequence[Transform], sample: Rows
) -> dict[str, int]:
    """The image, what follows it and all pictures of any size, each as a factor of the image."""
    schema = with_released_roles(before[-1].schema if before else context.schema)
    if len(schema[image].shape) < 2 or (schema[image].ragged and free_axis(schema[image]) is None):
        raise ValueError(
            f"PadImages takes pictures, but {image!r} has rows of {schema[image]}. Choose another "
            "column with Compose(steps, key=...), or pad sequences with PadSequences."
        )
    own = {image, *context.target.masks, *context.target.images}
    own |= {name for each in before if image in each.sized_by for name in each.sized_by}
    own |= {n for n, c in schema.items() if c.role in (Role.MASK, Role.INSTANCE_MASKS)}

    def sizes(name: str) -> np.ndarray:
        return sizes_of(sample[name], _axis(schema[name])) if len(sample) else np.ones((1, 2), int)

    factors = {name: 1 for name, column in schema.items() if free_axis(column) is not None}
    for name in [name for name in schema if name in own and len(schema[name].shape) > 1]:
        factor = int(sizes(name)[0, 0] // sizes(image)[0, 0])
        factors |= {name: factor} if (sizes(name) == factor * sizes(image)).all() else {}
    return factors


def _black(normalize: Normalize, column: Column) -> np.ndarray:
    """What `normalize` makes of a black pixel, with the axes of a row of `column`."""
    channels = column.shape[-3 if column.layout == "CHW" else -1]
    out, levels = np.empty((1, 1, 1, channels), column.dtype), (normalize.mean, normalize.std)
    whole = batch.whole(np.ones((1, 2), np.int64))
    batch.render(np.zeros(out.shape, np.uint8), whole, out, levels=Normalization(*levels))
    return out.reshape(-1, 1, 1) if column.layout == "CHW" else out.ravel()


class _Padding(Transform):
    def __init__(self, step: PadImages, context: BindContext, normalize: Normalize | None) -> None:
        image, given, self._step = image_of(context), context.schema, step
        aimed = image, *context.target.masks, *context.target.images
        first = normalize or (Decode() if any(given[name].is_text for name in aimed) else None)
        self._first = bind_within([first], context) if first else Chain(given)
        self.schema, before = dict(self._first.schema), (*context.before, *self._first.transforms)
        masks = {*context.target.masks} | {
            name
            for schema in (context.stored, given, *(each.schema for each in before))
            for name, column in with_released_roles(schema).items()
            if column.role is Role.MASK
        }
        self._image, self._sides, self._fills = image, dict[str, Sides](), dict[str, Any]()
        planned = collections.defaultdict[_Origin, list[str]](list)
        sample = context.sample(*self._first.transforms)
        for name, factor in _pictures(context, image, before, sample).items():
            column, origin = self.schema[name], _origin(name, context.stored, before)
            sides = self._sides[name] = self._rule(name, factor, origin, context.place, sample)
            if sides.height.stored and origin:
                planned[origin].append(name)
            self._fills[name] = _black(normalize, column) if normalize and name == image else 0
            if name in masks and column.role is not Role.INSTANCE_MASKS:
                self._fills[name], dtype = FILL, np.promote_types(column.dtype, np.uint8)
                column = dataclasses.replace(column, dtype=dtype, role=Role.MASK, padding=FILL)
            shape = sides.shape(column.shape, sides.usual)
            fixed = not (sides.height.varies or sides.width.varies)
            self.schema[name] = (
                dataclasses.replace(column, shape=shape) if fixed else by_step(column, sides)
            )
        self._key = "image_size" if "image_size" not in given else f"{image}_size"
        if self._key in given:
            raise ValueError(f"PadImages adds {self._key!r} itself. Rename the column.")
        self.schema[self._key] = Column((2,), np.int64)
        plans = [_Largest(origin, names, context.place) for origin, names in planned.items()]
        self.needs = self._first.needs | Needs(plans=frozenset(plans))

    def _rule(
        self, name: str, factor: int, origin: _Origin | None, place: int, sample: Rows
    ) -> Sides:
        column, multiple = self.schema[name], factor * self._step.multiple
        axis = _axis(column)
        if self._step.size or not column.any_size:
            if self._step.size:
                size = tuple(factor * side for side in arguments.size(self._step.size))
            else:
                size = tuple(-(-side // multiple) * multiple for side in column.shape[axis:][:2])
            return Sides(axis, Width(size[0]), Width(size[1]), size)
        stored = [Width(0, multiple, stored=(key,)) for key in _keys(name, place)]
        rules = stored if origin else [Width(0, multiple, computed=(name,))] * 2
        usual = sizes_of(sample[name] if len(sample) else (), axis).max(0, initial=multiple)
        return Sides(axis, rules[0], rules[1], tuple(usual.tolist()))

    def __call__(self, rows: Rows) -> Rows:
        rows, columns = self._first(rows), {}
        for name, sides in self._sides.items() if len(rows) else ():
            column, sizes = self.schema[name], sizes_of(rows[name], sides.axis)
            size = sides.of(rows.longest, sizes)
            # Without `size`, only a partner from another step can be larger, and it is dropped.
            if self._step.size and len(large := np.flatnonzero((sizes > size).any(1))):
                raise DataError(
                    f"The {name!r} of {rows.describe(large[0])} has the height and width "
                    f"{tuple(sizes[large[0]].tolist())}, more than PadImages(size={size}). Resize "
                    "first, raise `size`, or leave it out to pad to each step's largest."
                )
            shape = sides.shape(column.shape, size)
            if not column.ragged:  # PadSequences may have given the masks this step's length.
                shape = (shape[0] or len(rows[name][0]), *shape[1:])
            columns[name] = dense(rows, name, column, shape, self._fills[name])
            columns |= {self._key: sizes} if name == self._image else {}
        return rows.replace(columns)
