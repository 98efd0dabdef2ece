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

    takes_any_size = True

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

    takes_any_size = True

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


def _pictures(context: BindContext, image: str, before: Sequence[Transform]) -> list[str]:
    """The image, all pictures of any size, and those of the image's size that follow it."""
    schema, own = with_released_roles(before[-1].schema if before else context.schema), {image}
    own |= {*context.target.masks, *context.target.images}
    own |= {name for each in before if image in each.sized_by for name in each.sized_by}
    own |= {n for n, c in schema.items() if c.role in (Role.MASK, Role.INSTANCE_MASKS)}
    sized = {
        name: None if column.any_size else column.shape[_axis(column) :][:2]
        for name, column in schema.items()
        if free_axis(column) is not None or (name in own and len(column.shape) > 1)
    }
    if image not in sized:
        raise ValueError(
            f"PadImages takes pictures, but {image!r} has rows of {schema[image]}. Choose another "
            "column with Compose(steps, key=...), or pad sequences with PadSequences."
        )
    return [name for name, size in sized.items() if size in (None, sized[image])]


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
        self._planned = collections.defaultdict[_Origin, list[str]](list)
        sample = None if step.size else context.sample(*self._first.transforms)
        for name in _pictures(context, image, before):
            column = self.schema[name]
            sides = self._sides[name] = self._rule(name, column, context, before, sample)
            self._fills[name] = FILL if name in masks else 0
            if name in masks:
                dtype = np.promote_types(column.dtype, np.uint8)
                column = dataclasses.replace(column, dtype=dtype, role=Role.MASK, padding=FILL)
            elif normalize and name in given and column.dtype.name == normalize.dtype:
                was_float = given[name].dtype == column.dtype
                self._fills[name] = 0 if was_float else _black(normalize, column)
            shape = sides.shape(column.shape, sides.usual)
            fixed = not (sides.height.varies or sides.width.varies)
            self.schema[name] = (
                dataclasses.replace(column, shape=shape) if fixed else by_step(column, sides)
            )
        self._key = "image_size" if "image_size" not in given else f"{image}_size"
        if self._key in given:
            raise ValueError(f"PadImages adds {self._key!r} itself. Rename the column.")
        self.schema[self._key] = Column((2,), np.int64)
        plans = [_Largest(origin, names, context.place) for origin, names in self._planned.items()]
        self.needs = self._first.needs | Needs(plans=frozenset(plans))

    def _rule(
        self,
        name: str,
        column: Column,
        context: BindContext,
        before: Sequence[Transform],
        sample: Rows | None,
    ) -> Sides:
        axis, multiple = _axis(column), self._step.multiple
        if sample is None or not column.any_size:
            own = column.shape[axis : axis + 2]
            size: Any = self._step.size or tuple(-(-side // multiple) * multiple for side in own)
            return Sides(axis, Width(size[0]), Width(size[1]), size)
        rules = [Width(0, multiple, computed=(name,))] * 2
        if origin := _origin(name, context.stored, before):
            self._planned[origin].append(name)
            rules = [Width(0, multiple, stored=(key,)) for key in _keys(name, context.place)]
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
