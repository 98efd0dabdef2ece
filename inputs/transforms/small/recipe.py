"""Recipes: image augmentation as data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer, sides
from towerfeed.inputs.base.limits import MAX_SIDE
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.followers import refuse_followers
from towerfeed.inputs.transforms.images.masks import FILL, masks_of, move_masks, warn_of_unnamed
from towerfeed.inputs.transforms.images.spec import image_of
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.small.kernel import Plan, draws, run_plan
from towerfeed.inputs.transforms.transform import BindContext, Step, Transform


@dataclasses.dataclass(frozen=True)
class Recipe(Step):
    """Turns a stored image into float32.

    The steps run in this order: pad, shift, crop, flip, brightness, contrast, normalize, mean,
    std, cutout, layout.

    Attributes:
        pad: Width of a zero border.
        crop: Side, or (height, width), of a random window; the centre when evaluating.
        shift: A uniform shift in [-shift, shift] on each axis, with zero fill.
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

    changes_only_its_image = True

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
        arguments.choice("normalize", self.normalize, "scale", "standardize", None)
        arguments.choice("layout", self.layout, "HWC", "CHW", "flat", None)
        arguments.choice("contrast_about", self.contrast_about, "crop", "image")
        fields |= {
            "flip": bool(arguments.choice("flip", self.flip, False, True)),
            "brightness": brightness[0],
            "contrast": None if contrast == (1, 1) else contrast,
        }
        arguments.store(self, **fields)

    def for_evaluation(self) -> Recipe:
        """This recipe without its random steps. The caller centres the crop."""
        return dataclasses.replace(self, shift=0, flip=False, brightness=0, contrast=None, cutout=0)

    def bind(self, context: BindContext) -> RecipeTransform:
        name = image_of(context)
        plan = Plan.make(self, context.schema[name], context.evaluate)
        if plan.dtype == np.float32 and self.normalize == "scale" and len(rows := context.sample()):
            low, high = rows[name].min(), rows[name].max()
            if low < high and low >= -1 and high <= 1:
                warn(
                    f"{name!r} holds floats from {low:.3g} to {high:.3g}, and the recipe divides "
                    "them by 255. If they are already scaled, pass Recipe(normalize=None)."
                )
        size, kept = (plan.height, plan.width), plan.recipe
        resized = size != (plan.out_height, plan.out_width)
        if resized or kept.flip or kept.shift or (kept.pad and not plan.centred):
            remedy = "Crop and flip with RandomCrop and RandomHorizontalFlip, before it."
            refuse_followers(context, name, "A Recipe that crops, shifts or flips", remedy)
            warn_of_unnamed(context, name, size)
        return RecipeTransform(plan, name, context)


class RecipeTransform(Transform):
    """Runs a Recipe on the column `name`, straight from where its rows lie."""

    def __init__(self, plan: Plan, name: str, context: BindContext) -> None:
        self.plan, self._name, self.schema = plan, name, context.schema | {name: plan.output}
        self._masks = masks_of(context, name, (plan.height, plan.width))
        self.schema |= {m.name: m.column((plan.out_height, plan.out_width)) for m in self._masks}
        self._purpose = ("draws", context.place) if context.place else ("draws",)

    def __call__(self, rows: Rows) -> Rows:
        out = rows.work.empty((len(rows), *self.plan.output.shape), np.float32)
        key = rows.work.key(*self._purpose)
        for take, slots in rows.parts(self._name):
            run_plan(self.plan, [(out, take)], slots, rows.positions[slots], key)
        if rows.notes is not None:
            for name, values in draws(self.plan, rows.positions, key).items():
                rows.note(name, values)
        rows = rows.replace({self._name: out})
        return self._with_masks(rows, key) if self._masks else rows

    def _with_masks(self, rows: Rows, key: int) -> Rows:
        plan, drawn = self.plan, draws(self.plan, rows.positions, key)
        still = np.zeros((len(rows), 2), np.int64)
        corners = (drawn.get("crop", still) - drawn.get("shift", still) - plan.recipe.pad).tolist()
        flips = drawn.get("flip", still[:, 0])

        def move(mask: np.ndarray, row: int) -> np.ndarray:
            top, left = corners[row]
            out = np.full((plan.out_height, plan.out_width, *mask.shape[2:]), FILL, mask.dtype)
            shown, kept = out[max(0, -top) :, max(0, -left) :], mask[max(0, top) :, max(0, left) :]
            height, width = map(min, shown.shape[:2], kept.shape[:2])
            shown[:height, :width] = kept[:height, :width]
            return out[:, ::-1] if flips[row] else out

        columns = {mask.name: self.schema[mask.name] for mask in self._masks}
        moved = {n: rows.work.empty((len(rows), *c.shape), c.dtype) for n, c in columns.items()}
        sizes = np.tile((plan.height, plan.width), (len(rows), 1))
        errors = move_masks(self._masks, rows, range(len(rows)), sizes, {"": move}, moved)
        return rows.replace(moved).without_failed(errors)

    def identity(self) -> dict[str, Any]:
        recipe, default = dataclasses.asdict(self.plan.recipe), dataclasses.asdict(Recipe())
        return {name: value for name, value in recipe.items() if value != default[name]}


def _numbers(name: str, value: Any) -> tuple[float, ...] | None:
    return None if value is None else arguments.floats(name, value)
