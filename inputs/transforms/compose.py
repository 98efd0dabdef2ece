"""Aims steps at a column."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from towerfeed.inputs.columns.roles import image_key
from towerfeed.inputs.columns.schema import describe
from towerfeed.inputs.transforms.chain import steps_of
from towerfeed.inputs.transforms.transform import Setting, Step, Target


@dataclasses.dataclass(frozen=True)
class Compose(Step):
    """Steps in turn, on the image column `key`.

    The columns in `masks`, arrays or encoded files, follow every crop, resize, flip and warp by
    nearest pixel, with 255 as fill. Inside another Compose, the defaults mean that one's columns.
    """

    steps: Any
    key: str = "image"
    masks: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        masks = tuple(self.masks) if isinstance(self.masks, (list, tuple)) else (self.masks,)
        if not all(isinstance(name, str) for name in (self.key, *masks)):
            raise ValueError(
                f"key and masks must be names of columns, not {self.key!r} and {self.masks!r}."
            )
        object.__setattr__(self, "steps", steps_of(self.steps))
        object.__setattr__(self, "masks", tuple(dict.fromkeys(masks)))

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        if self.key not in ("image", target.key):
            target = Target(self.key)
        target = Target(target.key, tuple(dict.fromkeys((*target.masks, *self.masks))))
        return [pair for step in self.steps for pair in step.unpacked(target)]


def image_of(setting: Setting) -> str:
    """The name of the column that an image step works on. Checks its masks' names too."""
    key, masks = setting.target
    columns = {name: column for name, column in setting.schema.items() if name != "index"}
    for name in masks if key is None else (key, *masks):
        if name not in columns:
            raise ValueError(f"Compose names {name!r}, but the columns are {describe(columns)}.")
    if (named := key or Compose.key) in masks:
        raise ValueError(f"{named!r} is the image, so it cannot be one of `masks`. Take it out.")
    try:
        return key or image_key({n: column for n, column in columns.items() if n not in masks})
    except ValueError:
        raise ValueError(
            f"A recipe needs one image column, and here there are {describe(columns)}. "
            "Name the column 'image', or say which it is: transforms.Compose(steps, key=...)."
        ) from None
