"""The interface of an image step. Those that follow one another are bound as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.transforms.compose import image_of
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.masks import Strays, masks_of
from towerfeed.inputs.transforms.images.pipeline import Branch, Pipeline
from towerfeed.inputs.transforms.transform import Setting, Step, Transform


class ImageStep(Step):
    @property
    def takes_any_size(self) -> bool:
        return True

    def after(self, form: Form) -> Form:
        """What it makes of such images. Raises ValueError if it cannot take them."""
        if form.dtype != np.uint8:
            raise ValueError(
                f"{type(self).__name__} takes uint8 images, and here they are {form.dtype}. Put it "
                "before Normalize or Recipe, which only erasing and mixing may follow. If the "
                "source holds such images, convert them to uint8."
            )
        return form

    def plan(self, job: Any, on: np.ndarray) -> None:
        """Draws, and tells the Job what to do to the rows where `on` is true."""
        raise NotImplementedError

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        """The steps that evaluation takes in its place."""
        return ()

    def walk(self) -> Iterator[ImageStep]:
        """Itself, and every step within it."""
        yield self

    def joined(self, following: Step) -> Step | None:
        fuses = isinstance(following, ImageStep) and following.takes_any_size
        return Series((self, following)) if fuses and self.takes_any_size else None  # type: ignore[arg-type]

    def bind(self, setting: Setting) -> Transform | None:
        name = image_of(setting)
        return pipeline(setting, name, {name: self}, views=False)


@dataclasses.dataclass(frozen=True)
class Series(ImageStep):
    steps: Sequence[ImageStep]

    @property
    def takes_any_size(self) -> bool:
        return all(step.takes_any_size for step in self.steps)

    def after(self, form: Form) -> Form:
        for step in self.steps:
            form = step.after(form)
        return form

    def plan(self, job: Any, on: np.ndarray) -> None:
        for step in self.steps:
            step.plan(job, on)

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return tuple(kept for step in self.steps for kept in step.in_evaluation())

    def walk(self) -> Iterator[ImageStep]:
        for step in self.steps:
            yield from step.walk()


def pipeline(setting: Setting, name: str, outputs: dict[str, ImageStep], views: bool) -> Pipeline:
    """Binds the steps that make each of `outputs` from the column `name`."""
    stored = Form.of(name, setting.schema[name])
    start = dataclasses.replace(stored, layout="HWC") if stored.dtype == np.uint8 else stored
    branches = []
    for output, step in outputs.items():
        form = trained = step.after(start)
        before = setting.seen.copy()
        setting.seen.update(type(inner).__name__ for inner in step.walk())
        if setting.evaluate:
            step = Series(step.in_evaluation())
            form = step.after(start)
        if trained.by_chance or form.size != trained.size:
            raise ValueError(
                f"The size of {output!r} depends on a RandomApply or RandomChoice, which "
                "evaluation skips. Follow it with a step that gives one size, such as "
                "Resize((224, 224)) or CenterCrop(224)."
            )
        branches.append(Branch(output, f"{output}_" if views else "", step.plan, form, before))
    moves = any(branch.form.moved for branch in branches)
    masks = masks_of(setting, name, stored.size, moves)
    strays = Strays(setting, name, stored.size) if moves else None
    return Pipeline(setting.schema, name, stored, tuple(branches), masks, strays)
