"""Columns that follow an image's geometry, such as a class number for each pixel."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.roles import column_with, stored_layout, with_released_roles
from towerfeed.inputs.columns.schema import Batch, Column, Role, Schema
from towerfeed.inputs.pictures import picture
from towerfeed.inputs.pictures.picture import SAMPLED_ROWS
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import Setting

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
        return Column(shape, self.dtype, self.layout)

    def read(self, rows: Rows, row: int, size: Size) -> np.ndarray:
        """A row's mask, height and width first.

        Raises DataError unless it can be read and has its image's `size`.
        """

        def named() -> str:
            return f"The {self.name!r} of {rows.work.describe(rows.stored[row])}"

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
    masks: Sequence[Mask], rows: Rows, sizes: Mapping[int, Size], moves: Moves, outs: Batch
) -> dict[int, Exception]:
    """Writes the masks of the rows in `sizes` to `outs`. Gives the errors of those that fail."""
    errors: dict[int, Exception] = {}
    for (row, size), mask in itertools.product(sizes.items(), masks):
        try:
            stored = mask.read(rows, row, size)
        except DataError as error:
            errors.setdefault(row, error)
            continue
        for prefix, move in moves.items():
            moved = move(stored, row)
            planar = mask.layout == "CHW"
            outs[prefix + mask.name][row] = np.moveaxis(moved, -1, 0) if planar else moved
    return errors


def masks_of(setting: Setting, image: str, size: Size | None, moves: bool) -> tuple[Mask, ...]:
    """A step's masks. If it `moves` pixels, warns of columns that look like masks and are not."""
    left = [n for n, c in _others(setting, image).items() if _looks_like(c, size)]
    if moves and left:
        _warn_of(left, image, setting.target.masks)
    return tuple(_mask(setting, name, size) for name in setting.target.masks)


class UnnamedMasks:
    """Columns of which only the values can tell whether they are masks that are left behind."""

    def __init__(self, setting: Setting, image: str, size: Size | None) -> None:
        self._image, self._masks = image, setting.target.masks
        self._names = [
            name
            for name, column in _others(setting, image).items()
            if len(column.shape) in ((0,) if column.is_text else (2, 3))
            and (size is None or column.is_text or None in column.shape)
            and not _looks_like(column, size)
        ]

    def check(self, rows: Rows, sizes: np.ndarray) -> None:
        """Warns of those that have their images' `sizes` in the first rows that come."""
        names, self._names = self._names, []
        if not names:
            return
        first = list(enumerate(map(tuple, sizes[:SAMPLED_ROWS].tolist())))
        if left := [n for n in names if all(_has_size(rows[n][row], size) for row, size in first)]:
            _warn_of(left, self._image, self._masks)


def _has_size(value: Any, size: tuple[int, ...]) -> bool:
    if not isinstance(value, bytes):
        return size in (value.shape[:2], value.shape[-2:])
    try:
        return picture.size(value) == size
    except picture.Unreadable:
        return False


def _others(setting: Setting, image: str) -> Schema:
    # Pairs of digits transform their second image themselves.
    known = {
        image,
        column_with(setting.schema, Role.SPARE_IMAGE),
        *setting.target.masks,
        *setting.keys,
    }
    return {n: c for n, c in with_released_roles(setting.schema).items() if n not in known}


def _warn_of(left: list[str], image: str, masks: tuple[str, ...]) -> None:
    warn(
        f"The recipe moves the pixels of {image!r} but not those of {', '.join(map(repr, left))}, "
        "so they will not line up. To move them together, give Feed "
        f"recipe=transforms.Compose(steps, masks={[*masks, *left]})."
    )


def _looks_like(column: Column, size: Size | None) -> bool:
    if size is None or column.is_text:
        return column.role is Role.MASK
    return len(column.shape) in (2, 3) and size in (column.shape[:2], column.shape[-2:])


def _mask(setting: Setting, name: str, size: Size | None) -> Mask:
    column = setting.schema[name]
    if column.is_text and not column.shape:
        rows = setting.sample()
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
