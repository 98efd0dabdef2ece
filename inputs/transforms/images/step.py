"""The interface of an image step, and the Transform that runs consecutive ones as one."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from towerfeed.inputs.base.limits import MAX_PIXELS
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Batch, Column, Role, Schema, describe
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.transforms.images.clips import OnFrames, is_clip
from towerfeed.inputs.transforms.images.followers import object_columns
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.masks import (
    Instances,
    masks_of,
    move_masks,
    warn_of_unnamed,
)
from towerfeed.inputs.transforms.images.objects import ObjectColumns
from towerfeed.inputs.transforms.images.pairs import FurtherImage, ImageColumn
from towerfeed.inputs.transforms.images.spec import ImageSpec, image_of
from towerfeed.inputs.transforms.rows import Rows, Work
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

_RUN_ROWS = 16  # Their pixels stay in the cache from stage to stage.
_ONE_PASS_ROWS = 64  # A run costs about 100 microseconds of the GIL, whatever its length.
_HEAVY_PIXELS = 128 * 128
_RUN_PIXELS = 2**19  # of small images, whose runs are longer


class ImageStep(Step):
    needs_boxes = False  # Its plan reads `job.objects`.
    drops_objects = False
    adds: ClassVar[Schema] = {}  # further columns, which its plan puts in `job.added`

    @property
    def takes_any_size(self) -> bool:
        return all(step.takes_any_size for step in self.inner())

    @property
    def changes_only_its_image(self) -> bool:
        return self.takes_any_size  # Only mixing does neither.

    def inner(self) -> Sequence[ImageStep]:
        """The steps that it holds."""
        return ()

    def after(self, spec: ImageSpec) -> ImageSpec:
        """What it makes of such images. Raises ValueError if it cannot take them."""
        if spec.dtype != np.uint8:
            raise ValueError(
                f"{type(self).__name__} takes uint8 images, and here they are {spec.dtype}. Put it "
                "before Normalize or Recipe, which only erasing and mixing may follow. If the "
                "source holds such images, convert them to uint8."
            )
        return spec

    def object_names(self, schema: Schema) -> Sequence[str]:
        """The columns that it adds to Compose's `objects`."""
        return ()

    def needs(self, context: BindContext) -> Needs:
        return Needs()

    def plan(self, job: Any, on: np.ndarray) -> None:
        """Draws, and tells the Job what to do to the rows where `on` is true."""
        raise NotImplementedError

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        """The steps that evaluation takes in its place."""
        return ()

    def walk(self) -> Iterator[ImageStep]:
        """Itself, and every step within it."""
        yield self
        for step in self.inner():
            yield from step.walk()

    def count_in(self, context: BindContext) -> collections.Counter[str]:
        """Adds its steps to `context.seen`, and gives what that held before."""
        before = context.seen.copy()
        context.seen.update(type(step).__name__ for step in self.walk())
        return before

    def joined(self, following: Step) -> Step | None:
        fuses = isinstance(following, ImageStep) and following.takes_any_size
        return Sequential((self, following)) if fuses and self.takes_any_size else None  # type: ignore[arg-type]

    def resized(self, context: BindContext) -> Schema:
        return resized_by([self], context) if self.takes_any_size else {}

    def bind(self, context: BindContext) -> Transform | None:
        name = image_of(context)
        return on_images(context, name, {name: self}, views=False)


@dataclasses.dataclass(frozen=True)
class Sequential(ImageStep):
    steps: Sequence[ImageStep]

    def inner(self) -> Sequence[ImageStep]:
        return self.steps

    def after(self, spec: ImageSpec) -> ImageSpec:
        for step in self.steps:
            spec = step.after(spec)
        return spec

    def plan(self, job: Any, on: np.ndarray) -> None:
        for step in self.steps:
            step.plan(job, on)

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return tuple(kept for step in self.steps for kept in step.in_evaluation())


class DeterministicStep(ImageStep):
    """A step with no draws, which evaluation keeps."""

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return (self,)


def resized_by(steps: Sequence[ImageStep], context: BindContext) -> Schema:
    """`Step.resized`, for steps that each start from the target's image."""
    try:
        name = image_of(context)
        given = context.schema[name]
        stored = ImageSpec.of(name, given)
        free = dataclasses.replace(stored, size=None, layout="HWC")
        tried = [s for step in steps for s in (step, Sequential(step.in_evaluation()))]
        if given.dtype != np.uint8 or not all(step.after(free).size for step in tried):
            return {}
        arrays = [mask for mask in context.target.masks if not context.schema[mask].is_text]
        aimed = dataclasses.replace(context, target=context.target._replace(masks=tuple(arrays)))
        found = {mask.name: mask.column(None) for mask in masks_of(aimed, name, stored.size)}
        for other, column in object_columns(context, name).items():
            if column.role is Role.INSTANCE_MASKS and column.ragged and not column.is_text:
                found[other] = Column((None, None, None), column.dtype)
        for other in name, *context.target.images:
            if not (column := context.schema[other]).is_text or other == name:
                free = dataclasses.replace(ImageSpec.of(other, column), size=None)
                found[other] = free.column if len(column.shape) == 3 else Column((None, None), "u1")
    except ValueError:  # Binding the step will say so, unless one between them mends it.
        return {}
    return {
        name: dataclasses.replace(context.schema[name], shape=column.shape, layout=column.layout)
        for name, column in found.items()
    }


class _Output:
    """One output image.

    Attributes:
        prefix: Of the names of the columns that follow it.
        moved: Its pixels move, in training or in evaluation, whose columns are alike.
        seen: Counts the steps of each class that come before its own.
    """

    def __init__(
        self, name: str, prefix: str, step: ImageStep, stored: ImageSpec, context: BindContext
    ) -> None:
        start = dataclasses.replace(stored, layout="HWC") if stored.dtype == np.uint8 else stored
        trained, self.seen = step.after(start), step.count_in(context)
        self.step = Sequential(step.in_evaluation()) if context.evaluate else step
        self.name, self.prefix, self.spec = name, prefix, self.step.after(start)
        self.moved = trained.moved or self.spec.moved
        self.drops = any(inner.drops_objects for inner in self.step.walk())
        if trained.size is None:  # Evaluation may skip the step that draws sizes.
            self.spec = dataclasses.replace(self.spec, size=None)
        uneven = trained.by_chance or self.spec.size != trained.size
        if uneven and not getattr(context, "sizes_may_differ", False):
            raise ValueError(
                f"The size of {name!r} depends on a RandomApply or RandomChoice, which "
                "evaluation skips. Follow it with a step that gives one size, such as "
                "Resize((224, 224)) or CenterCrop(224), or with PadImages()."
            )


def spread(
    work: Work,
    function: Callable[[int, int], object],
    count: int,
    pixels: float,
    most: int = _RUN_ROWS,
) -> None:
    """Calls `function` on runs of images of this many pixels: of `most`, if they are large."""
    if pixels >= _HEAVY_PIXELS:
        return work.spread(function, count, max(1, min(most, -(-count // work.threads))))
    grain = int(_RUN_PIXELS // pixels)  # The runtime gives each core whole steps of these.
    for start in range(0, count, grain):
        function(start, min(start + grain, count))


class ImageTransform(Transform):
    """Replaces the column `name`, and all that follows it, with what each of `steps` makes of them.

    It plans all rows at once, and then takes each run of rows through every stage.
    """

    def __init__(
        self, context: BindContext, name: str, steps: dict[str, ImageStep], views: bool
    ) -> None:
        schema, target = context.schema, context.target
        more = [n for own in steps.values() for s in own.walk() for n in s.object_names(schema)]
        context = dataclasses.replace(
            context, target=target._replace(objects=(*target.objects, *more))
        )
        image = ImageColumn(context, image_of(context) if more else name)
        stored, objects = image.stored, ObjectColumns(context, name)
        outputs = [_Output(n, f"{n}_" * views, step, stored, context) for n, step in steps.items()]
        inner = [step for output in outputs for step in output.step.walk()]
        for step in inner:
            if (step.needs_boxes or step.drops_objects) and not objects.boxes:
                raise ValueError(
                    f"{type(step).__name__} needs the boxes of {name!r}. Say which column holds "
                    f"them, with Compose(steps, boxes=...). There are {describe(schema)}."
                )
        self._drops = any(output.drops for output in outputs)
        if self._drops:
            objects.check_dropping(context, name)
        moves = any(output.spec.moved for output in outputs)
        self._unnamed = warn_of_unnamed(context, name, stored.size) if moves else None
        self._image, self._outputs, self._objects = image, outputs, objects
        self._masks = masks_of(context, name, stored.size)
        self._further = [FurtherImage(context, other, image) for other in context.target.images]
        self._columns, self._factors, added = Schema(), dict[str, tuple[int, int]](), Schema()
        for number, output in enumerate(outputs):
            self._describe(number, output)
            added |= {output.prefix + n: c for s in output.step.walk() for n, c in s.adds.items()}
        if not views and schema[name].role is Role.IMAGE:
            self._columns[name] = dataclasses.replace(self._columns[name], role=Role.IMAGE)
        inputs = {name, *context.target.followers, *objects.columns}
        if taken := sorted(self._columns.keys() & schema.keys() - inputs):
            raise ValueError(f"There is already a column {taken[0]!r}. Give the view another name.")
        self._gone = tuple(inputs - self._columns.keys())
        kept = {n: c for n, c in schema.items() if n not in self._gone}
        self.schema, self.sized_by = (
            kept | self._columns | added,
            dict.fromkeys(self._factors, name),
        )
        self.size_keys = (str(objects.boxes),) * any(step.needs_boxes for step in inner)
        self._main = column_with(self.schema, Role.IMAGE)  # Its draws are noted without its name.
        specs = stored, *(output.spec for output in outputs)
        self._pixels = max(math.prod(spec.size or [math.inf]) for spec in specs)
        needs = Needs(all_cores=self._pixels >= _HEAVY_PIXELS)
        self.needs = functools.reduce(operator.or_, [s.needs(context) for s in inner], needs)

    def _describe(self, number: int, output: _Output) -> None:
        """Adds an output's columns. `_factors` has (number, factor) for those that have sides."""
        size, prefix = output.spec.size, output.prefix
        columns = {mask.name: mask.column(size) for mask in self._masks}
        columns |= {other.name: other.after(size).column for other in self._further}
        factors = dict.fromkeys([*columns, *self._objects.instances], 1)
        factors |= {other.name: other.factor for other in self._further}
        for name, column in self._objects.after(size, output.moved, output.drops).items():
            columns[name] = dataclasses.replace(column, picture=output.name)
        self._columns[output.name], self._factors[output.name] = output.spec.column, (number, 1)
        self._columns |= {prefix + name: column for name, column in columns.items()}
        self._factors |= {prefix + name: (number, factor) for name, factor in factors.items()}

    def _plan(self, rows: Rows, sizes: np.ndarray) -> list[Job]:
        jobs = []
        for output in self._outputs:
            prefix = "" if output.name == self._main else f"{output.name}_"
            objects = self._objects.read(rows, sizes)
            jobs.append(job := Job(rows, output.seen, prefix, sizes, self._image.stored, objects))
            output.step.plan(job, np.ones(len(rows), bool))
            job.finish()
        return jobs

    def sizes_after(self, rows: Rows, sizes: np.ndarray) -> dict[str, np.ndarray]:
        jobs = self._plan(rows, sizes)
        return {name: jobs[at].sizes * factor for name, (at, factor) in self._factors.items()}

    def __call__(self, rows: Rows) -> Rows:
        image, (sizes, failures) = self._image, self._image.sizes(rows)
        errors = self._objects.errors(rows, self._drops)
        for other in self._further:
            errors |= other.misfits(rows, sizes)
        if errors := errors | image.errors(rows, failures):
            rows = rows.without_failed(errors)
            return self(rows) if len(rows) else rows
        if self._unnamed:
            self._unnamed.check(rows, sizes)
        images, pixels = image.images(rows), self._pixels
        if isinstance(images, list) and (sizes == sizes[0]).all():  # as they often are after all
            sides = sizes[0], *(output.spec.size or [math.inf] for output in self._outputs)
            pixels = max(map(math.prod, sides))
            images = np.stack(images) if pixels < _HEAVY_PIXELS else images
        jobs, outs = self._plan(rows, sizes), Batch()
        followers = [
            follower
            for output, job in zip(self._outputs, jobs, strict=True)
            for follower in self._prepare(rows, sizes, output, job, outs)
        ]
        moves = {output.prefix: job.move for output, job in zip(self._outputs, jobs, strict=True)}

        def run(start: int, stop: int) -> None:
            some, failed = images[start:stop], batch.Failures()
            if image.encoded and len(jobs) > 1:
                some, failed = batch.decode(some)
            for output, job in zip(self._outputs, jobs, strict=True):
                failed = job.run(some, start, stop, outs[output.name]) | failed
            failures.update({start + row: cause for row, cause in failed.items()})
            sound = (
                [row for row in range(start, stop) if row not in failures] if self._masks else []
            )
            errors.update(move_masks(self._masks, rows, sound, sizes, moves, outs))
            for follower in followers:
                errors.update(follower(start, stop))

        one_pass = sum(len(job.stages) for job in jobs) == 1 and not (self._masks or followers)
        spread(rows.work, run, len(rows), pixels, _ONE_PASS_ROWS if one_pass else _RUN_ROWS)
        for name in self._factors:
            if self._columns[name].any_size:
                outs[name] = np.fromiter(outs[name], object, len(rows))
        return rows.replace(outs, self._gone).without_failed(errors | image.errors(rows, failures))

    def _prepare(
        self, rows: Rows, sizes: np.ndarray, output: _Output, job: Job, outs: Batch
    ) -> Iterator[Callable[[int, int], dict[int, Exception]]]:
        """Puts an output's columns in `outs`. Gives what fills in runs of some, with its errors."""
        prefix, objects = output.prefix, self._objects
        written = objects.write(rows, job.objects, output.moved, output.drops) | job.added
        outs |= {prefix + name: values for name, values in written.items()}
        outs[output.name] = _empty(rows, self._columns[output.name], job.sizes)
        for mask in self._masks:
            rows[mask.name]  # Gathered once, before threads ask for it.
            outs[prefix + mask.name] = _empty(rows, self._columns[prefix + mask.name], job.sizes)
        for other in self._further:
            own = other.repeat(job, sizes)
            out = _empty(rows, self._columns[prefix + other.name], own.sizes)
            outs[prefix + other.name] = out
            yield functools.partial(other.run, own, other.images(rows), out)
        for name in objects.instances:
            kept = objects.kept(rows, job.objects, name, output.drops)
            moving = Instances(rows, name, kept, self._columns[prefix + name], job.sizes)
            outs[prefix + name] = moving.out
            yield functools.partial(moving.run, sizes, job.move)


def on_frames(
    context: BindContext, name: str, steps: dict[str, ImageStep], views: bool
) -> OnFrames:
    return OnFrames(context, name, list(steps), lambda c: ImageTransform(c, name, steps, views))


def on_images(
    context: BindContext, name: str, steps: dict[str, ImageStep], views: bool
) -> Transform:
    """An ImageTransform, which takes the frames of each row if `name` holds clips."""
    bind = on_frames if is_clip(context.schema[name]) else ImageTransform
    return bind(context, name, steps, views)


def _empty(rows: Rows, column: Column, sizes: np.ndarray) -> np.ndarray:
    """One array if the rows have one size, even by chance, and otherwise one of objects."""
    shape = column.shape
    if column.any_size:
        if (sizes != sizes[0]).any() or sizes[0].prod() > MAX_PIXELS:  # Its stage refuses that.
            return np.empty(len(rows), object)
        sides = iter(sizes[0].tolist())
        shape = tuple(side or next(sides) for side in shape)
    return rows.work.empty((len(rows), *shape), column.dtype)
