"""The interface of an image step, and the Transform that runs consecutive ones as one."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Column, Role, Schema
from towerfeed.inputs.pictures import batch, picture
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.masks import masks_of, move_masks, warn_of_unnamed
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
        return ImageTransform(context, name, {name: self}, views=False)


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
        found = {mask.name: mask.column(None) for mask in masks_of(aimed, stored.size)}
    except ValueError:  # Binding the step will say so, unless one between them mends it.
        return {}
    found[name] = dataclasses.replace(stored, size=None).column
    found[name] = found[name] if len(given.shape) == 3 else Column((None, None), np.uint8)
    return {
        name: dataclasses.replace(context.schema[name], shape=column.shape, layout=column.layout)
        for name, column in found.items()
    }


class _Output:
    """One output image.

    Attributes:
        prefix: Of the names of its masks.
        seen: Counts the steps of each class that come before its own.
    """

    def __init__(
        self, name: str, prefix: str, step: ImageStep, stored: ImageSpec, context: BindContext
    ) -> None:
        start = dataclasses.replace(stored, layout="HWC") if stored.dtype == np.uint8 else stored
        trained, self.seen = step.after(start), step.count_in(context)
        self.step = Sequential(step.in_evaluation()) if context.evaluate else step
        self.name, self.prefix, self.spec = name, prefix, self.step.after(start)
        if trained.by_chance or self.spec.size != trained.size:
            raise ValueError(
                f"The size of {name!r} depends on a RandomApply or RandomChoice, which "
                "evaluation skips. Follow it with a step that gives one size, such as "
                "Resize((224, 224)) or CenterCrop(224)."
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
    """Replaces the column `name`, and its masks, with what each of `steps` makes of them.

    It plans all rows at once, and then takes each run of rows through every stage.
    """

    def __init__(
        self, context: BindContext, name: str, steps: dict[str, ImageStep], views: bool
    ) -> None:
        schema, stored = context.schema, ImageSpec.of(name, context.schema[name])
        outputs = [_Output(n, f"{n}_" * views, step, stored, context) for n, step in steps.items()]
        moves = any(output.spec.moved for output in outputs)
        self._unnamed = warn_of_unnamed(context, name, stored.size) if moves else None
        masks = masks_of(context, stored.size)
        self._name, self._stored, self._outputs, self._masks = name, stored, outputs, masks
        self._encoded, self._columns = schema[name].is_text, Schema()
        for output in outputs:
            self._columns[output.name] = output.spec.column
            self._columns |= {output.prefix + m.name: m.column(output.spec.size) for m in masks}
        inputs = {name, *(mask.name for mask in masks)}
        if taken := sorted(self._columns.keys() & schema.keys() - inputs):
            raise ValueError(f"There is already a column {taken[0]!r}. Give the view another name.")
        self._gone = tuple(inputs - self._columns.keys())
        self.schema = {n: c for n, c in schema.items() if n not in self._gone} | self._columns
        self._main = column_with(self.schema, Role.IMAGE)  # Its draws are noted without its name.
        specs = stored, *(output.spec for output in outputs)
        self._pixels = max(math.prod(spec.size or [math.inf]) for spec in specs)
        self.needs = Needs(all_cores=self._pixels >= _HEAVY_PIXELS)

    def __call__(self, rows: Rows) -> Rows:
        sizes, failures = self._sizes(rows)
        if failures:
            rows = rows.without_failed(self._errors(rows, failures))
            return self(rows) if len(rows) else rows
        if self._unnamed:
            self._unnamed.check(rows, sizes)
        images, jobs, pixels = self._images(rows), [], self._pixels
        if isinstance(images, list) and (sizes == sizes[0]).all():  # as they often are after all
            sides = sizes[0], *(output.spec.size or [math.inf] for output in self._outputs)
            pixels = max(map(math.prod, sides))
            images = np.stack(images) if pixels < _HEAVY_PIXELS else images
        outs = {name: _empty(rows, column) for name, column in self._columns.items()}
        for output in self._outputs:
            prefix = "" if output.name == self._main else f"{output.name}_"
            jobs.append(job := Job(rows, output.seen, prefix, sizes, self._stored))
            output.step.plan(job, np.ones(len(rows), bool))
            job.finish()
        for mask in self._masks:
            rows[mask.name]  # Gathered once, before threads ask for it.
        errors: dict[int, Exception] = {}
        moves = {output.prefix: job.move for output, job in zip(self._outputs, jobs, strict=True)}

        def run(start: int, stop: int) -> None:
            some, failed = images[start:stop], batch.Failures()
            if self._encoded and len(jobs) > 1:
                some, failed = batch.decode(some)
            for output, job in zip(self._outputs, jobs, strict=True):
                failed = job.run(some, start, stop, outs[output.name]) | failed
            failures.update({start + row: cause for row, cause in failed.items()})
            sound = (
                [row for row in range(start, stop) if row not in failures] if self._masks else []
            )
            errors.update(move_masks(self._masks, rows, sound, sizes, moves, outs))

        one_pass = sum(len(job.stages) for job in jobs) == 1 and not self._masks
        spread(rows.work, run, len(rows), pixels, _ONE_PASS_ROWS if one_pass else _RUN_ROWS)
        return rows.replace(outs, self._gone).without_failed(errors | self._errors(rows, failures))

    def _sizes(self, rows: Rows) -> tuple[np.ndarray, batch.Failures]:
        if self._encoded:
            return batch.sizes(rows[self._name])
        if self._stored.size:
            return np.tile(self._stored.size, (len(rows), 1)), {}
        sides = slice(1, 3) if self._stored.layout == "CHW" else slice(2)
        sizes = np.array([image.shape[sides] for image in rows[self._name]], np.int64)
        return sizes, dict.fromkeys(np.flatnonzero(sizes.min(1) == 0).tolist(), "it has no pixels")

    def _images(self, rows: Rows) -> Any:
        """Files, or arrays with an axis for channels, which is the last if they are uint8."""
        images, stored = rows[self._name], self._stored
        if self._encoded:
            return images
        turn = stored.layout == "CHW" and stored.dtype == np.uint8
        if stored.size:
            return np.moveaxis(images, 1, 3) if turn else images.reshape(-1, *stored.column.shape)
        return [np.moveaxis(image, 0, 2) if turn else np.atleast_3d(image) for image in images]

    def _errors(self, rows: Rows, failures: batch.Failures) -> dict[int, Exception]:
        return {
            row: picture.Unreadable(rows.describe(row), cause) for row, cause in failures.items()
        }


def _empty(rows: Rows, column: Column) -> np.ndarray:
    if column.any_size:
        return np.empty(len(rows), object)
    return rows.work.empty((len(rows), *column.shape), column.dtype)
