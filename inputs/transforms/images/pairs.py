"""A column of pictures as steps read it, and further ones that repeat its moves."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.pictures import batch, picture
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.kernels import KernelStage
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext


class ImageColumn:
    def __init__(self, context: BindContext, name: str) -> None:
        self.name, self.encoded = name, context.schema[name].is_text
        self.stored = ImageSpec.of(name, context.schema[name])

    def sizes(self, rows: Rows) -> tuple[np.ndarray, batch.Failures]:
        if self.encoded:
            return batch.sizes(rows[self.name])
        if self.stored.size:
            return np.tile(self.stored.size, (len(rows), 1)), {}
        sides = slice(1, 3) if self.stored.layout == "CHW" else slice(2)
        sizes = np.array([image.shape[sides] for image in rows[self.name]], np.int64)
        return sizes, dict.fromkeys(np.flatnonzero(sizes.min(1) == 0).tolist(), "it has no pixels")

    def images(self, rows: Rows) -> Any:
        """Files, or arrays with an axis for channels, which is the last if they are uint8."""
        images, stored = rows[self.name], self.stored
        if self.encoded:
            return images
        turn = stored.layout == "CHW" and stored.dtype == np.uint8
        if stored.size:
            return np.moveaxis(images, 1, 3) if turn else images.reshape(-1, *stored.column.shape)
        return [np.moveaxis(image, 0, 2) if turn else np.atleast_3d(image) for image in images]

    def errors(self, rows: Rows, failures: batch.Failures) -> dict[int, Exception]:
        return {row: picture.Unreadable(self.named(rows, row), c) for row, c in failures.items()}

    def named(self, rows: Rows, row: int) -> str:
        return rows.describe(row)


class FurtherImage(ImageColumn):
    """One of Compose's `images`. Its sides are `factor` times those of the `main` one."""

    def __init__(self, context: BindContext, name: str, main: ImageColumn) -> None:
        super().__init__(context, name)
        self._main, self.factor = main.name, 1
        if self.stored.dtype != np.uint8:
            raise ValueError(
                f"`images` are uint8 or encoded, but {name!r} has rows of {context.schema[name]}. "
                "Normalise it after the Compose, or put it in `masks`, which take any numbers."
            )
        if len(rows := context.sample()):
            (own, failed), (sizes, unread) = self.sizes(rows), main.sizes(rows)
            for row in sorted(set(range(len(rows))) - failed.keys() - unread.keys())[:1]:
                self.factor = max(1, int(own[row, 0] // sizes[row, 0]))
                if error := self.misfits(rows, sizes).get(row):
                    raise ValueError(str(error))

    def named(self, rows: Rows, row: int) -> str:
        return f"The {self.name!r} of {rows.describe(row)}"

    def misfits(self, rows: Rows, sizes: np.ndarray) -> dict[int, Exception]:
        """The errors of rows whose pictures do not suit main ones of these sizes."""
        own, failures = self.sizes(rows)
        errors: dict[int, Exception] = {
            row: DataError(
                f"{self.named(rows, row)} has the height and width {tuple(own[row].tolist())}, and "
                f"its {self._main!r} has {tuple(sizes[row].tolist())}. Each of `images` must be "
                "larger by one whole factor, or of the same size, in all rows. Make the smaller "
                "picture the `key`, or crop the larger to a multiple of it."
            )
            for row in np.flatnonzero((own != sizes * self.factor).any(1)).tolist()
        }
        return errors | self.errors(rows, failures)

    def after(self, size: tuple[int, int] | None) -> ImageSpec:
        own = size and (size[0] * self.factor, size[1] * self.factor)
        return dataclasses.replace(self.stored, size=own, layout="HWC")

    def repeat(self, main: Job, sizes: np.ndarray) -> Job:
        """The moves of `main`, which began with these sizes, without its changes of colour."""
        factor = self.factor
        job = Job(main.rows, collections.Counter(), "", sizes * factor, self.stored)
        for move in main.moves:
            match move:
                case "crop", on, corners, size:
                    job.crop(on, corners * factor, np.multiply(size, factor))
                case "pad", borders, fill, mode:
                    job.pad(borders * factor, self._fill(fill), mode)
                case "resize", on, size, interpolation:
                    job.resize(on, np.multiply(size, factor), interpolation)
                case "flip", on, vertical:
                    job.flip(on, vertical)
                case "warp", interpolation, on, matrix, fill:
                    stage = KernelStage(job)
                    stage.warp(interpolation, on, matrix * (1, 1, factor), self._fill(fill))
                    job.add(stage)
        job.finish()
        return job

    def run(
        self, job: Job, images: Any, out: np.ndarray, start: int, stop: int
    ) -> dict[int, Exception]:
        failed = job.run(images[start:stop], start, stop, out)
        return self.errors(job.rows, {start + row: cause for row, cause in failed.items()})

    def _fill(self, fill: Any) -> Any:
        return fill if np.size(fill) in (1, self.stored.channels) else (round(np.mean(fill)),)
