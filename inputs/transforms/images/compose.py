"""Steps that hold others: to aim them at a column, to draw among them, or for several outputs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from towerfeed.inputs.columns.schema import RESERVED, Schema
from towerfeed.inputs.transforms.chain import Steps, steps_of
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.job import Draws
from towerfeed.inputs.transforms.images.mixing import CutMix, Mixing, MixUp
from towerfeed.inputs.transforms.images.spec import ImageSpec, image_of
from towerfeed.inputs.transforms.images.step import (
    ImageStep,
    ImageTransform,
    Sequential,
    resized_by,
)
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Step, Target, Transform
from towerfeed.inputs.transforms.user.nested import Branching, InView


@dataclasses.dataclass(frozen=True)
class Compose(Step):
    """Steps in turn, on the image column `key`.

    The columns in `masks`, arrays or encoded files, follow every crop, resize, flip and warp by
    nearest pixel, with 255 as fill. Inside another Compose, the defaults mean that one's columns.
    """

    steps: Steps
    key: str = "image"
    masks: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        masks = tuple(self.masks) if isinstance(self.masks, (list, tuple)) else (self.masks,)
        if not all(isinstance(name, str) for name in (self.key, *masks)):
            raise ValueError(
                f"key and masks must be names of columns, not {self.key!r} and {self.masks!r}."
            )
        arguments.store(self, steps=steps_of(self.steps), masks=tuple(dict.fromkeys(masks)))

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        if self.key not in ("image", target.key):
            target = Target(self.key)
        target = Target(target.key, tuple(dict.fromkeys((*target.masks, *self.masks))))
        return [pair for step in steps_of(self.steps) for pair in step.unpacked(target)]


def _held(steps: object, holder: str) -> tuple[Step, ...]:
    """The steps inside another, without the Composes round them."""
    unpacked = [pair for step in steps_of(steps) for pair in step.unpacked(Target())]
    if any(target != Target() for _, target in unpacked):
        raise ValueError(f"Put the Compose with `key` or `masks` round {holder}, not in it.")
    return tuple(step for step, _ in unpacked)


def _sequential(checked: Steps) -> Sequential:
    return Sequential(cast(Sequence[ImageStep], checked))


class _RandomBranch(ImageStep):
    """Each row goes through one of its `inner` steps."""

    def inner(self) -> Sequence[Sequential]:
        raise NotImplementedError

    def choose(self, job: Draws, on: np.ndarray) -> np.ndarray:
        """Draws the number of each row's branch."""
        raise NotImplementedError

    def plan(self, job: Draws, on: np.ndarray) -> None:
        choices = self.choose(job, on)
        for choice, branch in enumerate(self.inner()):
            branch.plan(job, on & (choices == choice))

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        own = any(step.takes_whole_rows for step in _within(self))
        return [(Branches(self) if own else self, target)]

    def _image_steps(self, steps: object) -> tuple[Step, ...]:
        name, found = type(self).__name__, []
        for step in _held(steps, name):
            if not isinstance(step, ImageStep) and not step.takes_whole_rows:
                raise ValueError(
                    f"{name} holds only image steps, MapRows and MapBatch, and "
                    f"{type(step).__name__} is none of them. Put it outside."
                )
            found.append(step)
        return tuple(found)

    def _check(self) -> None:
        inner = [
            step for step in _within(self) if not isinstance(step, (_RandomBranch, Sequential))
        ]
        if not inner:
            raise ValueError(f"{type(self).__name__} needs at least one step.")
        if len({isinstance(step, (MixUp, CutMix)) for step in inner}) > 1:
            raise ValueError(
                f"MixUp and CutMix draw for pairs of rows, so they cannot share a "
                f"{type(self).__name__} with other steps. Give them one of their own."
            )

    def after(self, spec: ImageSpec) -> ImageSpec:
        specs = [branch.after(spec) for branch in self.inner()]
        if any(after.dtype != spec.dtype for after in specs):
            raise ValueError(f"Every row needs Normalize. Put it after {type(self).__name__}.")
        if any(after.channels != spec.channels for after in specs):
            raise ValueError(
                f"Every row needs the same channels. Put Grayscale after {type(self).__name__}, or "
                f"give it num_output_channels={spec.channels}."
            )
        alike = len({after.size for after in specs}) == 1
        return dataclasses.replace(
            spec,
            size=specs[0].size if alike else None,
            moved=any(after.moved for after in specs),
            by_chance=not alike or any(after.by_chance for after in specs),
        )

    def bind(self, context: BindContext) -> Transform | None:
        return super().bind(context) if self.takes_any_size else Mixing(self, context)


@dataclasses.dataclass(frozen=True)
class RandomApply(_RandomBranch):
    """Takes a share `p` of the rows through all of `transforms`."""

    transforms: Steps
    p: float = 0.5

    def __post_init__(self) -> None:
        p = arguments.number("p", self.p, 0, 1)
        arguments.store(self, transforms=self._image_steps(self.transforms), p=p)
        self._check()

    def inner(self) -> Sequence[Sequential]:
        return _sequential(self.transforms), Sequential(())

    def choose(self, job: Draws, on: np.ndarray) -> np.ndarray:
        applied = job.draw(self, 1)[:, 0] < self.p
        job.note("apply", on, lambda: applied)
        return np.where(applied, 0, 1)


@dataclasses.dataclass(frozen=True)
class RandomChoice(_RandomBranch):
    """Takes each row through one of `transforms`, drawn in proportion to the weights `p`."""

    transforms: Sequence[Steps]
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, (list, tuple)):
            raise ValueError(f"RandomChoice takes a list of steps, not {self.transforms!r}.")
        arguments.store(self, transforms=tuple(map(self._image_steps, self.transforms)))
        self._check()
        count = len(self.transforms)
        p = arguments.floats("p", [1] * count if self.p is None else self.p, 0)
        if len(p) != count or not sum(p):
            raise ValueError(f"p must be {count} weights, not all of them 0, but is {self.p!r}.")
        arguments.store(self, p=p)

    def inner(self) -> Sequence[Sequential]:
        return [_sequential(steps) for steps in self.transforms]

    def choose(self, job: Draws, on: np.ndarray) -> np.ndarray:
        ends = np.cumsum(self.p or ())
        choices = (ends / ends[-1]).searchsorted(job.draw(self, 1)[:, 0], "right")
        job.note("choice", on, lambda: choices)
        return choices


def _within(step: Step) -> Iterator[Step]:
    """A step, and every step that it holds."""
    step = step.step if isinstance(step, Branches) else step
    yield step
    for inner in step.inner() if isinstance(step, ImageStep) else ():
        yield from _within(inner)


@dataclasses.dataclass(frozen=True)
class Branches(Step):
    """A RandomApply or RandomChoice that holds the user's code, which no image step fuses with."""

    step: _RandomBranch

    takes_any_size = True
    takes_whole_rows = True

    def bind(self, context: BindContext) -> Transform | None:
        if context.evaluate:  # The steps after it keep their numbers.
            context.seen.update(type(step).__name__ for step in _within(self))
            return None
        name = type(self.step).__name__
        choose = functools.partial(_choose, self.step, context.seen.copy())
        context.seen[name] += 1
        return Branching(name, [branch.steps for branch in self.step.inner()], choose, context)


def _choose(step: _RandomBranch, seen: collections.Counter[str], rows: Rows) -> np.ndarray:
    return step.choose(Draws(rows, seen, "", rows.positions), np.ones(len(rows), bool))


@dataclasses.dataclass(frozen=True, init=False)
class Views(Step):
    """Replaces the image with one column for each keyword, made by that keyword's steps.

    A file is decoded once, and each view has draws of its own. A mask `m` of a Compose round it
    becomes `<name>_m` for each view. MapRows and MapBatch in a view find its image and masks
    under their old names, and a new key `k` that they return becomes `<name>_k`.
    """

    views: tuple[tuple[str, tuple[Step, ...]], ...]

    def __init__(self, /, **views: Steps) -> None:
        if not views or views.keys() & set(RESERVED):
            raise ValueError(
                f"Views takes steps by name, as in Views(a=steps, b=steps), but not by {RESERVED}."
            )
        object.__setattr__(self, "views", tuple((n, _view_steps(s)) for n, s in views.items()))

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        """All views up to a Recipe or the user's code as one step, and then the rest of each."""
        before = target.key or "image", *target.masks
        columns = {name: (name, *(f"{name}_{m}" for m in target.masks)) for name, _ in self.views}
        heads, rest = {}, list[tuple[Step, Target]]()
        for name, steps in self.views:
            head: Any = tuple(itertools.takewhile(lambda step: isinstance(step, ImageStep), steps))
            heads[name], view = Sequential(head), Target(name, columns[name][1:])
            names = dict(zip(columns[name], before, strict=True))
            hidden = [column for other in columns.keys() - {name} for column in columns[other]]
            for step in steps[len(head) :]:
                shown = InView(step, name, names, hidden) if step.takes_whole_rows else step
                rest.append((shown, view))
        return [(_ViewHeads(heads), target), *rest]


def _view_steps(recipe: Any) -> tuple[Step, ...]:
    steps = _held(recipe, "Views")
    for step in steps:
        if not step.changes_only_its_image and not step.takes_whole_rows:
            raise ValueError(
                f"A view changes only its own image, so it cannot hold {type(step).__name__}. Put "
                "that before or after Views, in Compose(steps, key=name) if it is for one view."
            )
    return steps


@dataclasses.dataclass(frozen=True)
class _ViewHeads(Step):
    heads: dict[str, Any]

    takes_any_size = True

    def resized(self, context: BindContext) -> Schema:
        return resized_by(list(self.heads.values()), context)

    def bind(self, context: BindContext) -> Transform:
        return ImageTransform(context, image_of(context), self.heads, views=True)
