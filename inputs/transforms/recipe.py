"""Recipes: image augmentation as data."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer, sides
from towerfeed.inputs.base.limits import MAX_CHANNELS, MAX_SIDE
from towerfeed.inputs.columns.layouts import stored_layout
from towerfeed.inputs.columns.schema import Column


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Turns a stored image into float32. The steps run in the order of the fields.

    Attributes:
        pad: Width of a zero border.
        crop: Side, or (height, width), of a random window; the centre when evaluating.
        shift: A uniform shift in [-shift, shift] on each axis with zero fill, before the crop.
        flip: Whether to mirror half of the images, left to right.
        brightness: Adds a uniform value in [-brightness, brightness], on the 0-255 scale.
        contrast: (low, high) of a uniform factor about each channel's mean; c means (1-c, 1+c).
        normalize: "scale" (divide by 255), "standardize" (per image) or None.
        mean: Subtracted after `normalize`; one number, or one a channel.
        std: Divides after `mean`; one number, or one a channel.
        cutout: Side of a square of zeros whose centre is uniform over the output.
        layout: "HWC", "CHW", "flat" (HWC as one axis), or None for the stored layout.
        contrast_about: Take the contrast means over the "crop" or the whole stored "image".
    """

    pad: int = 0
    crop: int | tuple[int, int] | None = None
    shift: int = 0
    flip: bool = False
    brightness: float = 0.0
    contrast: float | tuple[float, float] | None = None
    normalize: str | None = "scale"
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    cutout: int = 0
    layout: str | None = None
    contrast_about: str = "crop"

    def __post_init__(self) -> None:
        # Equal recipes get equal fields, so that they compare, hash and save alike.
        fields: dict[str, Any] = {
            name: integer(name, getattr(self, name), 0, MAX_SIDE)
            for name in ("pad", "shift", "cutout")
        }
        fields |= {name: _numbers(name, getattr(self, name)) for name in ("mean", "std")}
        if self.crop is not None:
            fields["crop"] = sides("crop", self.crop)
        brightness = _numbers("brightness", self.brightness) or (0.0,)
        if len(brightness) != 1 or brightness[0] < 0:
            raise ValueError(f"brightness must be a number of 0 or more, not {self.brightness!r}.")
        contrast = _numbers("contrast", self.contrast) or (0.0,)
        if len(contrast) == 1:
            contrast = (1 - contrast[0], 1 + contrast[0])
        if len(contrast) != 2 or not 0 <= contrast[0] <= contrast[1]:
            raise ValueError(
                f"contrast must be (low, high) with 0 <= low <= high, not {self.contrast!r}."
            )
        if fields["std"] and min(fields["std"]) <= 0:
            raise ValueError(f"std must be positive, not {self.std!r}.")
        for name, known in _CHOICES.items():
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {known}, not {getattr(self, name)!r}.")
        fields |= {
            "flip": bool(self.flip),
            "brightness": brightness[0],
            "contrast": None if contrast == (1, 1) else contrast,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def for_evaluation(self) -> Recipe:
        """This recipe without its random steps. The caller centres the crop."""
        return dataclasses.replace(self, shift=0, flip=False, brightness=0, contrast=None, cutout=0)


_CHOICES = {
    "flip": (False, True),
    "normalize": ("scale", "standardize", None),
    "layout": ("HWC", "CHW", "flat", None),
    "contrast_about": ("crop", "image"),
}


def _numbers(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    items = list(np.ravel(np.asarray(value, object)))
    if not items or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in items):
        raise ValueError(f"{name} must be made of finite numbers, not {value!r}.")
    return tuple(map(float, items))


@dataclasses.dataclass(frozen=True)
class Plan:
    """A recipe checked against the images that it will run on."""

    recipe: Recipe
    centred: bool
    dtype: np.dtype
    channels: int
    height: int
    width: int
    planar_in: bool
    planar_out: bool
    out_height: int
    out_width: int

    @classmethod
    def make(cls, recipe: Recipe, column: Column, evaluate: bool = False) -> Plan:
        if not isinstance(recipe, Recipe):
            raise ValueError(f"recipe must be a towerfeed.Recipe, not {recipe!r}.")
        layout = stored_layout(column)
        if layout is None or column.dtype not in (np.uint8, np.float32):
            raise ValueError(
                f"A recipe takes uint8 or float32 images of a known layout, not rows of {column}. "
                "Convert them, or say where the channels are: from_arrays(..., layout='HWC')."
            )
        shape = column.shape if len(column.shape) == 3 else (*column.shape, 1)
        height, width, channels = (*shape[1:], shape[0]) if layout == "CHW" else shape
        framed = (height + 2 * recipe.pad, width + 2 * recipe.pad)
        if max(framed) > MAX_SIDE or channels > MAX_CHANNELS:
            raise ValueError(
                f"A recipe takes images up to {MAX_SIDE} pixels a side, with pad, and "
                f"{MAX_CHANNELS} channels; these are {framed} with {channels}. Make them smaller."
            )
        out = sides("crop", recipe.crop or framed)
        if out[0] > framed[0] or out[1] > framed[1]:
            raise ValueError(f"crop={out} is larger than the {framed} image. Lower it or add pad.")
        if recipe.shift >= min(framed):
            raise ValueError(
                f"shift={recipe.shift} would move a {framed} image wholly out of its frame. "
                f"Use less than {min(framed)}."
            )
        for name in ("mean", "std"):
            if np.size(getattr(recipe, name)) not in (1, channels):
                raise ValueError(
                    f"{name} must hold 1 number or one for each of {channels} channels."
                )
        recipe = dataclasses.replace(recipe, layout=recipe.layout or layout)
        return cls(
            recipe.for_evaluation() if evaluate else recipe,
            evaluate,
            column.dtype,
            channels,
            height,
            width,
            layout == "CHW" or channels == 1,
            recipe.layout == "CHW" or channels == 1,
            *out,
        )

    @property
    def output(self) -> Column:
        shape: tuple[int, ...] = (self.out_height, self.out_width, self.channels)
        if self.recipe.layout == "flat":
            return Column((math.prod(shape),), np.float32)
        if self.recipe.layout == "CHW":
            shape = (shape[2], *shape[:2])
        return Column(shape, np.float32, self.recipe.layout)
