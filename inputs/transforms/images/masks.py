"""Columns that follow an image's geometry, such as a class number for each pixel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.roles import column_with, stored_layout, with_released_roles
from towerfeed.inputs.columns.schema import Batch, Column, Role
from towerfeed.inputs.pictures import picture
from towerfeed.inputs.pictures.picture import SAMPLED_ROWS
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


def masks_of(context: BindContext, size: Size | None) -> tuple[Mask, ...]:
    """A step's masks, for images of this size."""
    return tuple(_mask(context, name, size) for name in context.target.masks)


def warn_of_unnamed(context: BindContext, image: str, size: Size | None) -> UnnamedMasks:
    """For a step that moves pixels: warns of columns that look like masks, and do not follow.

    Gives those of which only the values can tell.
    """
    # Pairs of digits move their second image themselves.
    known = {image, column_with(context.schema, Role.SPARE_IMAGE), *context.target.masks}
    unsure, left = UnnamedMasks(image, context.target, []), []
    for name, column in with_released_roles(context.schema).items():
        if name in known or name in context.keys:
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
                f"{', '.join(map(repr, left))}, so they will not line up. To move them together, "
                f"give Feed recipe=transforms.Compose(steps, {key}"
                f"masks={[*self.target.masks, *left]})."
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
