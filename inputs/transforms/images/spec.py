"""What is known of the images at some point of a recipe, before any is read."""

from __future__ import annotations

import dataclasses

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.limits import MAX_CHANNELS
from towerfeed.inputs.columns.roles import column_with, image_key, stored_layout
from towerfeed.inputs.columns.schema import Column, Lengths, Role, describe
from towerfeed.inputs.transforms.transform import BindContext

_UINT8 = np.dtype(np.uint8)


@dataclasses.dataclass(frozen=True)
class ImageSpec:
    """The size, channels, type and layout of a column of images.

    Attributes:
        size: (height, width), or None if it may differ from row to row.
        moved: A step has moved pixels.
        by_chance: The size depends on a draw.
    """

    size: tuple[int, int] | None
    channels: int = 3
    dtype: np.dtype = _UINT8
    layout: str = "HWC"
    moved: bool = False
    by_chance: bool = False

    @classmethod
    def of(cls, name: str, column: Column) -> ImageSpec:
        """As stored. Files are decoded to RGB."""
        if column.is_text and not column.shape:
            return cls(None)
        shape = (*column.shape, 1) if len(column.shape) == 2 else column.shape
        layout = (column.layout or "HWC") if None in shape else stored_layout(column)
        if len(shape) == 3 and layout and not column.is_text:
            height, width, channels = (*shape[1:], shape[0]) if layout == "CHW" else shape
            if channels is not None and channels <= MAX_CHANNELS:
                size = (height, width) if height and width else None
                return cls(size, channels, column.dtype, layout)
        raise ValueError(
            f"Image steps take encoded files, or arrays with up to {MAX_CHANNELS} channels in a "
            f"known layout, but {name!r} has rows of {column}. {_remedy(name, column, layout)}"
        )

    @property
    def column(self) -> Column:
        sides = self.size or (None, None)
        shape = (self.channels, *sides) if self.layout == "CHW" else (*sides, self.channels)
        return Column(shape, self.dtype, self.layout)

    def resized(self, size: tuple[int, int] | None) -> ImageSpec:
        by_chance = self.by_chance and size is None
        return dataclasses.replace(self, size=size, moved=True, by_chance=by_chance)

    def check_channels(self, name: str, values: npt.ArrayLike | None) -> None:
        if (count := np.size(np.asarray(values))) not in (1, self.channels):
            raise ValueError(
                f"{name} has {count} numbers, and the images have {self.channels} channels. "
                "Give one number, or one for each channel."
            )


def _remedy(name: str, column: Column, layout: str | None) -> str:
    """For a column that image steps cannot take."""
    other = "choose another column with Compose(steps, key=...)."
    if len(column.shape) != 3 or column.is_text:
        return f"Make it an image in MapRows first, or {other}"
    ends = {"HWC": column.shape[2], "CHW": column.shape[0]}
    possible = [order for order, channels in ends.items() if 0 < (channels or 0) <= MAX_CHANNELS]
    if layout or not possible:
        return f"Crop or resize it yourself, in MapRows or MapBatch, or {other}"
    declared = f"towerfeed.Column({column.shape}, {column.dtype.name!r}, {possible[0]!r})"
    remedy = f"pass schema={{{name!r}: {declared}}} to the MapRows or the call that makes it"
    if column.lengths is Lengths.STORED:
        remedy = f"use from_arrays(..., layout={possible[0]!r}), or {remedy}"
    return f"To give its layout, {remedy}. Or {other}"


def image_of(context: BindContext) -> str:
    """The name of the column that an image step works on. Checks Compose's other names too."""
    key, masks = context.target.key, context.target.followers
    columns = {name: column for name, column in context.schema.items() if name != "index"}
    for name in masks if key is None else (key, *masks):
        if name not in columns:
            raise ValueError(f"Compose names {name!r}, but the columns are {describe(columns)}.")
    if (named := key or "image") in masks:
        raise ValueError(f"{named!r} is the image, so it cannot also follow it. Take it out.")
    video = key or column_with(columns, Role.VIDEO)
    if video and columns[video].role is Role.VIDEO:
        if columns[video].shape:
            return video
        if key or not column_with(columns, Role.IMAGE):
            raise ValueError(f"{video!r} holds video files. Put DecodeVideo before image steps.")
    try:
        return key or image_key({n: column for n, column in columns.items() if n not in masks})
    except ValueError:
        raise ValueError(
            f"A recipe needs one image column, and here there are {describe(columns)}. "
            "Name the column 'image', or say which it is: transforms.Compose(steps, key=...)."
        ) from None
