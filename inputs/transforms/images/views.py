"""Several outputs from one image."""

import dataclasses
import itertools
from typing import Any

from towerfeed.inputs.columns.schema import RESERVED
from towerfeed.inputs.transforms.chain import steps_of
from towerfeed.inputs.transforms.compose import image_of
from towerfeed.inputs.transforms.images.step import ImageStep, Series, pipeline
from towerfeed.inputs.transforms.small.recipe import Recipe
from towerfeed.inputs.transforms.transform import Setting, Step, Target, Transform


@dataclasses.dataclass(frozen=True, init=False)
class Views(Step):
    """Replaces the image with one column for each keyword, made by that keyword's steps.

    A file is decoded once, and each view has draws of its own. A mask `m` of a Compose round it
    becomes `<name>_m` for each view.
    """

    views: tuple[tuple[str, tuple[Step, ...]], ...]

    def __init__(self, /, **views: Any) -> None:
        if not views or views.keys() & set(RESERVED):
            raise ValueError(
                f"Views takes steps by name, as in Views(a=steps, b=steps), but not by {RESERVED}."
            )
        object.__setattr__(self, "views", tuple((n, _checked(s)) for n, s in views.items()))

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        """All views up to a Recipe as one step, and then the rest of each."""
        heads, rest = {}, list[tuple[Step, Target]]()
        for name, steps in self.views:
            head: Any = tuple(itertools.takewhile(lambda step: isinstance(step, ImageStep), steps))
            view = Target(name, tuple(f"{name}_{mask}" for mask in target.masks))
            heads[name] = Series(head)
            rest += [(step, view) for step in steps[len(head) :]]
        return [(_Branching(heads), target), *rest]


def _checked(recipe: Any) -> tuple[Step, ...]:
    unpacked = [pair for step in steps_of(recipe) for pair in step.unpacked(Target())]
    for step, target in unpacked:
        if target != Target():
            raise ValueError("Put the Compose with `key` or `masks` round Views, not in it.")
        if not (isinstance(step, Recipe) or (isinstance(step, ImageStep) and step.takes_any_size)):
            raise ValueError(
                f"A view changes only its own image, so it cannot hold {type(step).__name__}. Put "
                "that before or after Views, in Compose(steps, key=name) if it is for one view."
            )
    return tuple(step for step, _ in unpacked)


@dataclasses.dataclass(frozen=True)
class _Branching(Step):
    heads: dict[str, Any]

    @property
    def takes_any_size(self) -> bool:
        return True

    def bind(self, setting: Setting) -> Transform:
        return pipeline(setting, image_of(setting), self.heads, views=True)
