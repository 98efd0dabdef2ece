"""The interface of a recipe's steps. A Step is what users write; bound, it is a Transform."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.columns.schema import Schema
from towerfeed.inputs.rows.processes import ProcessPool
from towerfeed.inputs.transforms.rows import Rows, StepPlan


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a transform asks of the runtime, besides its rows.

    Attributes:
        all_cores: Threads for `rows.work.spread`, as it is slow enough to spread each step.
        partners: Each row's partner among the rows, for `rows.partners()`.
        longest: The source's ragged columns whose greatest length it finds in `rows.longest`.
        pools: Its processes, which iterators and loaders hold for as long as they last.
        plans: What finds the size of the whole global step's images, also for `rows.longest`.
    """

    all_cores: bool = False
    partners: bool = False
    longest: frozenset[str] = frozenset()
    pools: frozenset[ProcessPool] = frozenset()
    plans: frozenset[StepPlan] = frozenset()

    def __or__(self, other: Needs) -> Needs:
        return Needs(*map(operator.or_, vars(self).values(), vars(other).values()))


class Transform:
    """Gives output rows from rows and their positions. Threads share it, and it must pickle.

    Its output is the columns in `schema`, `index` among them. The last one may add `aliases`,
    {further key: the column that it repeats}, and `constants`, Python values for tower dicts.

    Attributes:
        sized_by: {each output whose sizes `sizes_after` gives: the one input that decides them}.
        size_keys: The other input columns that `sizes_after` reads.
    """

    schema: Schema
    needs = Needs()
    aliases: Mapping[str, str] = {}
    constants: Mapping[str, int] = {}
    sized_by: Mapping[str, str] = {}
    size_keys: tuple[str, ...] = ()

    def __call__(self, rows: Rows) -> Rows:
        raise NotImplementedError

    def sizes_after(self, rows: Rows, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """Heights and widths, [rows, 2], from the input's. The rows have only the `size_keys`."""
        raise NotImplementedError

    def for_sample(self) -> Transform:
        """One that gives the same rows, and costs less to start on a few."""
        return self

    def identity(self) -> dict[str, Any] | None:
        """Named options for a saved state, in place of the text of a recipe of this one step."""
        return None


class Target(NamedTuple):
    """The image column that a step works on (None finds it), and those that Compose names."""

    key: str | None = None
    masks: tuple[str, ...] = ()
    boxes: str | None = None
    box_format: str = "xyxy"
    keypoints: str | None = None
    keypoint_pairs: tuple[tuple[int, int], ...] | None = None
    objects: tuple[str, ...] = ()
    images: tuple[str, ...] = ()

    @property
    def followers(self) -> tuple[str, ...]:
        single = filter(None, (self.boxes, self.keypoints))
        return *self.masks, *single, *self.objects, *self.images


@dataclasses.dataclass(frozen=True)
class BindContext:
    """What a step is bound to. A Transform must not keep it.

    Attributes:
        schema: The input columns, with `index`.
        place: Numbers the steps of a recipe, from 0, so that each can have draws of its own.
        sample: Gives a few input rows (none, if all failed), at the cost of computing them.
            Their `work` has no threads left, so it takes any transforms that are to follow.
        keys: The columns that any step of the recipe is aimed at.
        seen: How many steps of each class have been bound. A step that draws by it adds itself.
        resized: Of a step's output columns, the pictures to which the steps that follow give one
            size, as columns of any size.
        stored: The source's columns.
        before: The transforms that come between those and this step.
        group_by: The key of the column that the feed is grouped by.
        sizes_may_differ: A later step pads images to one size, or a step has only one row.
    """

    schema: Schema
    evaluate: bool
    place: int
    sample: Callable[..., Rows]
    target: Target = dataclasses.field(default_factory=Target)
    keys: frozenset[str] = frozenset()
    seen: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    resized: Callable[[Schema], Schema] = lambda schema: {}
    stored: Schema = dataclasses.field(default_factory=dict)
    before: tuple[Transform, ...] = ()
    group_by: str | None = None
    sizes_may_differ: bool = False


class Step:
    """One step of a recipe, as a frozen dataclass whose fields decide the stream."""

    pads_images = False  # It gives each step's images one size, whatever theirs.
    takes_padded_images = False  # Their size may differ from step to step.

    @property
    def takes_any_size(self) -> bool:
        """Whether it takes images that differ in size."""
        return False

    @property
    def changes_only_its_image(self) -> bool:
        """Whether it touches no other row, and no column but the image and its masks."""
        return False

    @property
    def takes_whole_rows(self) -> bool:
        """Whether it hands all columns to the user's code, whatever its target."""
        return False

    def resized(self, context: BindContext) -> Schema:
        """The columns to which it would give one size whatever theirs, as columns of any size."""
        return {}

    def unpacked(self, target: Target) -> list[tuple[Step, Target]]:
        """The steps that are bound in its place."""
        return [(self, target)]

    def bind(self, context: BindContext) -> Transform | None:
        """Checks the step against its input. None skips it."""
        raise NotImplementedError

    def joined(self, following: Step) -> Step | None:
        """One step that does this and then `following`, if that is quicker than one by one."""
        return None
