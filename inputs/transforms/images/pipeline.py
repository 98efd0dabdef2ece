"""Runs image steps: plans all rows at once, then takes each run of rows through every stage."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Column, Role, Schema
from towerfeed.inputs.pictures import batch, picture
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.masks import Mask, Strays
from towerfeed.inputs.transforms.rows import Rows, Work
from towerfeed.inputs.transforms.sizes import any_size
from towerfeed.inputs.transforms.transform import Needs, Transform

_RUN_ROWS = 16  # Their pixels stay in the cache from stage to stage.
_ONE_PASS_ROWS = 64  # A run costs about 100 microseconds of the GIL, whatever its length.
_HEAVY_PIXELS = 128 * 128
_RUN_PIXELS = 2**19  # of small images, whose runs are longer


@dataclasses.dataclass(frozen=True)
class Branch:
    """One output image.

    Attributes:
        prefix: Of the names of its masks.
        seen: Counts the steps of each class that come before its own.
    """

    name: str
    prefix: str
    plan: Callable[[Job, np.ndarray], None]
    form: Form
    seen: collections.Counter[str]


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


class Pipeline(Transform):
    """Replaces the column `name`, and its masks, with those of each branch."""

    def __init__(
        self,
        schema: Schema,
        name: str,
        stored: Form,
        branches: tuple[Branch, ...],
        masks: tuple[Mask, ...],
        strays: Strays | None,
    ) -> None:
        self._strays = strays
        self._name, self._stored, self._branches, self._masks = name, stored, branches, masks
        self._encoded, self._outputs = schema[name].is_text, Schema()
        for branch in branches:
            self._outputs[branch.name] = branch.form.column
            self._outputs |= {branch.prefix + m.name: m.column(branch.form.size) for m in masks}
        inputs = {name, *(mask.name for mask in masks)}
        if taken := sorted(self._outputs.keys() & schema.keys() - inputs):
            raise ValueError(f"There is already a column {taken[0]!r}. Give the view another name.")
        self._gone = tuple(inputs - self._outputs.keys())
        self.schema = {n: c for n, c in schema.items() if n not in self._gone} | self._outputs
        self._main = column_with(self.schema, Role.IMAGE)  # Its draws are noted without its name.
        forms = stored, *(branch.form for branch in branches)
        self._pixels = max(math.prod(form.size or [math.inf]) for form in forms)
        self.needs = Needs(all_cores=self._pixels >= _HEAVY_PIXELS)

    def __call__(self, rows: Rows) -> Rows:
        sizes, failures = self._sizes(rows)
        if failures:
            rows = rows.without_failed(self._errors(rows, failures))
            return self(rows) if len(rows) else rows
        if self._strays:
            self._strays.check(rows, sizes)
        images, jobs = self._images(rows), []
        outs = {name: _empty(rows, column) for name, column in self._outputs.items()}
        for branch in self._branches:
            prefix = "" if branch.name == self._main else f"{branch.name}_"
            jobs.append(job := Job(rows, branch.seen, prefix, sizes, self._stored))
            branch.plan(job, np.ones(len(rows), bool))
            job.finish()
        for mask in self._masks:
            rows[mask.name]  # Gathered once, before threads ask for it.
        errors: dict[int, Exception] = {}

        def run(start: int, stop: int) -> None:
            some, failed = images[start:stop], batch.Failures()
            if self._encoded and len(jobs) > 1:
                some, failed = _decoded(some, sizes[start:stop])
            for branch, job in zip(self._branches, jobs, strict=True):
                failed = job.run(some, start, stop, outs[branch.name]) | failed
            failures.update({start + row: cause for row, cause in failed.items()})
            for row in range(start, stop) if self._masks else ():
                try:
                    if row not in failures:
                        self._follow(rows, row, tuple(sizes[row].tolist()), jobs, outs)
                except DataError as error:
                    errors[row] = error

        one_pass = sum(len(job.stages) for job in jobs) == 1 and not self._masks
        spread(rows.work, run, len(rows), self._pixels, _ONE_PASS_ROWS if one_pass else _RUN_ROWS)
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

    def _follow(
        self, rows: Rows, row: int, size: Any, jobs: list[Job], outs: dict[str, np.ndarray]
    ) -> None:
        for mask in self._masks:
            follow = functools.partial(mask.follow, rows, row, size)
            for branch, job in zip(self._branches, jobs, strict=True):
                outs[branch.prefix + mask.name][row] = follow(job.move)

    def _errors(self, rows: Rows, failures: batch.Failures) -> dict[int, Exception]:
        return {
            row: picture.Unreadable(rows.work.describe(rows.stored[row]), cause)
            for row, cause in failures.items()
        }


def _empty(rows: Rows, column: Column) -> np.ndarray:
    if any_size(column):
        return np.empty(len(rows), object)
    return rows.work.empty((len(rows), *column.shape), column.dtype)


def _decoded(files: Any, sizes: np.ndarray) -> tuple[list[np.ndarray], batch.Failures]:
    """A file that fails is black, at the size that was planned for."""
    images, failed = batch.decode(files)
    for row in failed:
        images[row] = np.zeros((*sizes[row], 3), np.uint8)
    return images, failed
