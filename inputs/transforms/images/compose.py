"""Steps that hold others: to aim them at a column, to draw among them, or for several outputs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.schema import RESERVED, Schema
from towerfeed.inputs.transforms.chain import Steps, steps_of
from towerfeed.inputs.transforms.draws import Draws
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.mixing import CutMix, Mixing, MixUp
from towerfeed.inputs.transforms.images.spec import ImageSpec, image_of
from towerfeed.inputs.transforms.images.step import (
    DeterministicStep,
    ImageStep,
    Sequential,
    on_images,
    resized_by,
)
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Step, Target, Transform
from towerfeed.inputs.transforms.user.nested import Branching, InView

_LISTS = "masks", "objects", "images"


@dataclasses.dataclass(frozen=True)
class Compose(Step):
    """Steps in turn, on the image column `key`.

    The columns in `masks`, arrays or encoded files, follow every crop, resize, flip and warp by
    nearest pixel, with 255 as fill. So do masks for each object, with 0. Inside another Compose,
    the defaults mean that one's columns. Those of from_coco and the like need no naming.

    Attributes:
        boxes: Rows of [objects, 4] or [4], in pixels. They are clipped, and keep their format.
        box_format: "xyxy", "xywh" or "cxcywh".
        keypoints: Rows of [..., 3], each x, y and a visibility, or of [..., 2].
        objects: Columns with an entry for each box, which SanitizeBoundingBoxes drops with it.
        images: Further pictures, of the image's size or a whole multiple of it. They share its
            moves and their filters, but no change of colour, nor Normalize.
        keypoint_pairs: The points that change places in a mirror. By default they are the
            source's, or for 17 points, COCO's.
    """

    steps: Steps
    key: str = "image"
    masks: str | Sequence[str] = ()
    boxes: str | None = None
    box_format: str = "xyxy"
    keypoints: str | None = None
    objects: str | Sequence[str] = ()
    images: str | Sequence[str] = ()
    keypoint_pairs: Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        for field in "key", "boxes", "keypoints", *_LISTS:
            given = getattr(self, field)
            names = given if field in _LISTS and isinstance(given, (list, tuple)) else [given]
            unset = given is None and field in ("boxes", "keypoints")
            if not unset and not all(isinstance(name, str) for name in names):
                wanted = "names of columns" if field in _LISTS else "the name of a column"
                raise ValueError(f"{field} must be {wanted}, not {given!r}.")
            if field in _LISTS:
                arguments.store(self, **{field: tuple(dict.fromkeys(names))})
        spelt = str(getattr(self.box_format, "value", self.box_format)).lower()  # torchvision's
        box_format = arguments.choice("box_format", spelt, "xyxy", "xywh", "cxcywh")
        if box_format != "xyxy" and not self.boxes:
            raise ValueError("box_format describes the column `boxes`. Name that too.")
        arguments.store(self, steps=steps_of(self.steps), box_format=box_format)
        if (pairs := self.keypoint_pairs) is not None:
            points = [integer("keypoint_pairs", point, 0) for point in np.ravel(pairs).tolist()]
            if np.shape(pairs) not in ((0,), (len(set(points)) / 2, 2)):
                raise ValueError(f"keypoint_pairs must be pairs of different points, not {pairs}.")
            arguments.store(self, keypoint_pairs=tuple(zip(points[::2], points[1::2], strict=True)))

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        if self.key not in ("image", target.key):
            target = Target(self.key)
        own: dict[str, Any] = {
            field: tuple(dict.fromkeys((*getattr(target, field), *getattr(self, field))))
            for field in _LISTS
        }
        own |= {"boxes": self.boxes, "box_format": self.box_format} if self.boxes else {}
        own |= {
            f: v for f in ("keypoints", "keypoint_pairs") if (v := getattr(self, f)) is not None
        }
        target = target._replace(**own)
        moving = target._replace(objects=()).followers
        if twice := [name for name in moving if moving.count(name) > 1]:
            raise ValueError(f"Compose names {twice[0]!r} twice. Say once what it holds.")
        return [pair for step in steps_of(self.steps) for pair in step.unpacked(target)]


@dataclasses.dataclass(frozen=True)
class SanitizeBoundingBoxes(DeterministicStep):
    """Drops each box with a side under `min_size` or an area under `min_area`.

    Its entry goes from every column of objects: masks, points, and Compose's `objects`.
    `labels_getter` may name more of those.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: str | Sequence[str] | None = "default"

    drops_objects = True

    def __post_init__(self) -> None:
        given = () if self.labels_getter in (None, "default") else self.labels_getter
        names = tuple(given) if isinstance(given, (list, tuple)) else (given,)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"labels_getter must name columns, not be {self.labels_getter!r}.")
        least = {
            n: arguments.number(n, getattr(self, n), 0, 2**40) for n in ("min_size", "min_area")
        }
        arguments.store(self, **least, **({"labels_getter": names} if names else {}))

    def after(self, spec: ImageSpec) -> ImageSpec:
        return spec

    def plan(self, job: Job, on: np.ndarray) -> None:
        if objects := job.objects:
            sides = objects.boxes[:, 2:] - objects.boxes[:, :2]
            large = (sides >= self.min_size).all(1) & (sides.prod(1) >= self.min_area)
            objects.kept &= (large & sides.all(1)) | ~on[objects.rows]

    def object_names(self, schema: Schema) -> Sequence[str]:
        if self.labels_getter != "default":
            return self.labels_getter or ()
        return ["labels"] if "labels" in schema and schema["labels"].ragged else []


def _held(steps: object, holder: str) -> tuple[Step, ...]:
    """The steps inside another, without the Composes round them."""
    unpacked = [pair for step in steps_of(steps) for pair in step.unpacked(Target())]
    if any(target != Target() for _, target in unpacked):
        raise ValueError(f"Put the Compose that names columns round {holder}, not in it.")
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

    A file is decoded once, and each view has draws of its own. A column `m` that follows the
    image becomes `<name>_m` for each view. MapRows and MapBatch in a view find its columns under
    their old names, and a new key `k` that they return becomes `<name>_k`.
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
        followers = target.followers
        before = target._replace(key=target.key or "image")
        columns = {name: (name, *(f"{name}_{f}" for f in followers)) for name, _ in self.views}
        heads, rest = {}, list[tuple[Step, Target]]()
        for name, steps in self.views:
            head: Any = tuple(itertools.takewhile(lambda step: isinstance(step, ImageStep), steps))
            heads[name], view = Sequential(head), _in_view(target, name)
            names = dict(zip(columns[name], (str(before.key), *followers), strict=True))
            hidden = [column for other in columns.keys() - {name} for column in columns[other]]
            for step in steps[len(head) :]:
                shown = InView(step, name, names, hidden, before) if step.takes_whole_rows else step
                rest.append((shown, view))
        return [(_ViewHeads(heads), target), *rest]


def _in_view(target: Target, view: str) -> Target:
    """Boxes and points need no names there, since they have their roles by then."""
    lists: Any = {f: tuple(f"{view}_{name}" for name in getattr(target, f)) for f in _LISTS}
    return Target(view, **lists)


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
        return on_images(context, image_of(context), self.heads, views=True)
