"""Masks that follow an image's geometry: a class for each pixel, or the pixels of each object."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import (
    OBJECT_ROLES,
    column_with,
    stored_layout,
    with_released_roles,
)
from towerfeed.inputs.columns.schema import Batch, Column, Role
from towerfeed.inputs.pictures import coco_masks, picture
from towerfeed.inputs.pictures.picture import SAMPLED_ROWS
from towerfeed.inputs.transforms.images.followers import (
    object_columns,
    warn_of_unnamed_objects,
)
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Target

FILL = 255
Size = tuple[int, int]
Moves = Mapping[str, Callable[[np.ndarray, int], np.ndarray]]  # {prefix of a name: move(mask, row)}


@dataclasses.dataclass(frozen=True)
class Mask:
    """One such column. Its `dtype` can hold FILL, and `planes` is () or its channels."""

    name: str
    dtype: np.dtype
    planes: tuple[int, ...] = ()
    layout: str | None = None

    def column(self, size: Size | None) -> Column:
        sides = size or (None, None)
        shape = (*self.planes, *sides) if self.layout == "CHW" else (*sides, *self.planes)
        return Column(shape, self.dtype, self.layout, role=Role.MASK)

    def read(self, rows: Rows, row: int, size: Size) -> np.ndarray:
        """A row's mask, height and width first.

        Raises DataError unless it can be read and has its image's `size`.
        """

        def named() -> str:
            return f"The {self.name!r} of {rows.describe(row)}"

        mask = rows[self.name][row]
        if isinstance(mask, bytes):
            try:
                mask = picture.decode_mask(mask)
            except picture.Unreadable as error:
                raise picture.Unreadable(named(), error.cause) from None
            if mask.dtype != self.dtype and (mask != mask.astype(self.dtype)).any():
                raise DataError(
                    f"{named()} holds numbers up to {mask.max()}, but the first masks have 8 bits. "
                    "Save all masks with the same depth."
                )
        mask = np.moveaxis(mask, 0, -1) if self.layout == "CHW" else mask
        if mask.shape[:2] != size:
            raise DataError(
                f"{named()} has the height and width {mask.shape[:2]}, but its upright image has "
                f"{size}. Save the two at one size."
            )
        return mask.astype(self.dtype, copy=False)


def move_masks(
    masks: Sequence[Mask], rows: Rows, which: Iterable[int], sizes: Any, moves: Moves, outs: Batch
) -> dict[int, Exception]:
    """Writes the masks of some rows to `outs`, by their images' `sizes`. Gives the rows' errors."""
    errors: dict[int, Exception] = {}
    for row, mask in itertools.product(which, masks):
        try:
            stored = mask.read(rows, row, tuple(sizes[row].tolist()))
        except DataError as error:
            errors.setdefault(row, error)
            continue
        for prefix, move in moves.items():
            moved = move(stored, row)
            planar = mask.layout == "CHW"
            outs[prefix + mask.name][row] = np.moveaxis(moved, -1, 0) if planar else moved
    return errors


class Instances:
    """Moves the column `name` of some rows, which has a mask or COCO's JSON for each object.

    Attributes:
        out: For each row, the masks at its places in `kept`, at its height and width in `sizes`.
    """

    def __init__(
        self, rows: Rows, name: str, kept: list[np.ndarray], column: Column, sizes: np.ndarray
    ) -> None:
        self._rows, self._name, self._kept = rows, name, kept
        shapes = np.column_stack([list(map(len, kept)), sizes])
        each = shapes.prod(1, float) * column.dtype.itemsize
        if each.sum() > MAX_BATCH_BYTES:
            raise DataError(
                f"{name!r} would take more than {MAX_BATCH_BYTES >> 30} GiB a step, with "
                f"{tuple(shapes[each.argmax()].tolist())} for {rows.describe(each.argmax())}. "
                "Resize the images, or lower batch_size."
            )
        if column.any_size:
            self.out: Any = [rows.work.empty(tuple(s), column.dtype) for s in shapes.tolist()]
        else:
            values = rows.work.empty((int(shapes[:, 0].sum()), *column.shape[1:]), column.dtype)
            self.out = Ragged.from_lengths(shapes[:, 0], values)

    def run(
        self, sizes: np.ndarray, move: Callable[..., np.ndarray], start: int, stop: int
    ) -> dict[int, Exception]:
        """`sizes` are those before `move(mask, row, fill)`. Gives the rows' errors."""
        errors: dict[int, Exception] = {}
        for row in range(start, stop):
            check_cancelled()
            try:
                self._move(row, tuple(sizes[row].tolist()), move)
            except ValueError as error:
                errors[row] = DataError(
                    f"One of the {self._name!r} of {self._rows.describe(row)} cannot be used: "
                    f"{error}. Correct it, or drop the object."
                )
        return errors

    def _move(self, row: int, size: Size, move: Callable[..., np.ndarray]) -> None:
        masks, kept, out = self._rows[self._name][row], self._kept[row], self.out[row]
        if masks.dtype.kind not in "SO":
            if len(masks) and masks.shape[1:] != size:
                raise ValueError(f"its size is {masks.shape[1:]}, but the upright image has {size}")
            for place, moved in zip(kept, out, strict=True):
                moved[:] = move(masks[place], row, 0)
            return
        for first in range(0, len(kept), 8):  # Eight move as the bits of one.
            bits = np.zeros(size, np.uint8, "F")
            for bit, text in enumerate(masks[kept[first : first + 8]]):
                coco_masks.paint(bits, text, 1 << bit)
            bits = np.ascontiguousarray(move(np.ascontiguousarray(bits), row, 0))
            for bit, moved in enumerate(out[first : first + 8]):
                np.not_equal(np.bitwise_and(bits, 1 << bit, out=moved), 0, out=moved.view(bool))


def masks_of(context: BindContext, image: str, size: Size | None) -> tuple[Mask, ...]:
    """A step's masks of classes, for images of this size."""
    objects = object_columns(context, image)
    return tuple(_mask(context, name, size) for name in context.target.masks if name not in objects)


def warn_of_unnamed(context: BindContext, image: str, size: Size | None) -> UnnamedMasks:
    """For a step that moves pixels: warns of columns that look as if they should follow.

    Gives those of which only the values can tell.
    """
    # Pairs of digits move their second image themselves.
    known = {image, column_with(context.schema, Role.SPARE_IMAGE), *context.target.followers}
    known |= warn_of_unnamed_objects(context, image)
    unsure, left = UnnamedMasks(image, context.target, []), []
    for name, column in with_released_roles(context.schema).items():
        if name in known or name in context.keys or column.role in OBJECT_ROLES:
            continue
        has_sides = len(column.shape) in ((0,) if column.is_text else (2, 3))
        unsized = size is None or column.is_text
        if column.role is Role.MASK if unsized else has_sides and _has_size(column, size):
            left.append(name)
        elif has_sides and (unsized or None in column.shape):
            unsure.names.append(name)
    unsure.warn(left)
    return unsure


@dataclasses.dataclass
class UnnamedMasks:
    """Columns that may be masks of `image`, though they are not among those of `target`."""

    image: str
    target: Target
    names: list[str]

    def check(self, rows: Rows, sizes: np.ndarray) -> None:
        """Warns of those that have their images' `sizes` in the first rows that come."""
        names, self.names = self.names, []
        first = list(enumerate(map(tuple, sizes[:SAMPLED_ROWS].tolist()))) if names else []
        self.warn([n for n in names if all(_has_size(rows[n][row], size) for row, size in first)])

    def warn(self, left: list[str]) -> None:
        if left:
            key = f"key={self.target.key!r}, " if self.target.key else ""
            warn(
                f"The recipe moves the pixels of {self.image!r} but not those of "
                f"{', '.join(map(repr, left))}, so they will not line up. A further picture goes "
                "in Compose's `images`. To move masks, give Feed recipe=transforms.Compose(steps, "
                f"{key}masks={[*self.target.masks, *left]})."
            )


def _has_size(value: np.ndarray | Column | bytes, size: object) -> bool:
    if not isinstance(value, bytes):
        return size in (value.shape[:2], value.shape[-2:])
    try:
        return picture.size(value) == size
    except picture.Unreadable:
        return False


def _mask(context: BindContext, name: str, size: Size | None) -> Mask:
    column = context.schema[name]
    if column.is_text and not column.shape:
        rows = context.sample()
        return Mask(name, np.result_type(np.uint8, *map(_depth, rows[name] if len(rows) else ())))
    if len(column.shape) not in (2, 3) or column.dtype.kind not in "biuf":
        raise ValueError(
            f"A mask is an encoded image, or numbers with a height and a width, but {name!r} has "
            f"rows of {column}. Take it out of `masks`."
        )
    dtype = np.promote_types(column.dtype, np.uint8)
    last, first = column.shape[:2] == size, column.shape[-2:] == size
    if size and not (last or first or None in column.shape):
        raise ValueError(
            f"The mask {name!r} has rows of {column}, but its images have the height and width "
            f"{size}. Store the two at one size."
        )
    if len(column.shape) == 2:
        return Mask(name, dtype)
    if first == last:
        first = column.layout == "CHW" if None in column.shape else stored_layout(column) == "CHW"
    if first:
        return Mask(name, dtype, column.shape[:1], "CHW")
    return Mask(name, dtype, column.shape[2:], column.layout)


def _depth(file: bytes) -> Any:
    try:
        return picture.decode_mask(file).dtype
    except picture.Unreadable:  # It is reported when its row comes.
        return np.uint8
