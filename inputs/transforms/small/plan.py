"""A Recipe checked against the images that it will run on."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import sides
from towerfeed.inputs.base.limits import MAX_CHANNELS, MAX_SIDE
from towerfeed.inputs.columns.roles import stored_layout
from towerfeed.inputs.columns.schema import Column


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that the kernel is compiled for."""

    recipe: Any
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
    def make(cls, recipe: Any, column: Column, evaluate: bool = False) -> Plan:
        layout = stored_layout(column)
        if layout is None or column.dtype not in (np.uint8, np.float32) or column.ragged:
            raise ValueError(
                f"A recipe takes uint8 or float32 images of a known layout, not rows of {column}. "
                "Convert them, or say where the channels are: from_arrays(..., layout='HWC'). "
                "Encoded images need a step that gives them one size first, such as Resize."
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
