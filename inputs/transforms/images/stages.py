"""What is done to a run of images. A run is an array [n, ...], or a list if sizes may differ."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.levels import Levels
from towerfeed.inputs.pictures.picture import MAX_PIXELS
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.masks import FILL

# Pairs of a geometry's columns.
CORNER, BOX, RESIZED, WINDOW = (
    slice(first, first + 2)
    for first in (batch.TOP, batch.HEIGHT, batch.RESIZED_HEIGHT, batch.WINDOW_TOP)
)


class Stage:
    """Holds its parameters for all rows of a Job."""

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        """The images of the rows `run` after it. Adds to `failures`, by place in the run."""
        raise NotImplementedError

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        """A row's mask after it. The one given is not changed."""
        return mask

    def absorb(self, following: Stage) -> bool:
        """Takes on the work of the next stage, if it can."""
        return False


@dataclasses.dataclass
class Render(Stage):
    """Decodes, crops, resizes, flips and normalises, in one pass."""

    geometry: np.ndarray
    sizes: np.ndarray
    interpolation: str
    levels: Levels | None
    form: Form
    empty: Allocate

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        sizes = self.sizes[run].tolist()
        if sizes.count(sizes[0]) == len(sizes):
            out = self.empty((len(sizes), *self._shape(*sizes[0])), self.form.dtype)
            return self.into(out, images, run, failures)
        outs = [np.empty(self._shape(*size), self.form.dtype) for size in sizes]
        for at, out in enumerate(outs):
            failed, row = batch.Failures(), run.start + at
            self.into(out[None], images[at : at + 1], slice(row, row + 1), failed)
            failures.update(dict.fromkeys([at], failed[0]) if failed else {})
        return outs

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        if height * width > MAX_PIXELS:
            raise DataError(
                f"A step would make an image of {height} x {width}, past the limit of {MAX_PIXELS} "
                "pixels. Give Resize a max_size, or crop straight after it."
            )
        channels = self.form.channels
        return (channels, height, width) if self.form.layout == "CHW" else (height, width, channels)

    def into(self, out: np.ndarray, images: Any, run: slice, failures: batch.Failures) -> Any:
        failures |= batch.render(
            images,
            self.geometry[run],
            out,
            interpolation=self.interpolation,
            levels=self.levels,
            layout=self.form.layout,
        )
        return out

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        top, left, height, width, tall, wide, down, across, flip = self.geometry[row].tolist()
        mask, (rows, columns) = mask[top : top + height, left : left + width], self.sizes[row]
        if (height, width) == (tall, wide):
            mask = mask[down : down + rows, across : across + columns]
        else:
            mask = mask[_nearest(height, tall, down + rows)[down:]]
            mask = mask.take(_nearest(width, wide, across + columns)[across:], 1)
        return mask[:, ::-1] if flip else mask


def _nearest(old: int, new: int, count: int) -> np.ndarray:
    """The pixels under the first `count` new centres. A running sum breaks ties as Pillow does."""
    steps = np.full(count, old / new)
    steps[0] /= 2
    return steps.cumsum().astype(np.intp)


@dataclasses.dataclass
class Pad(Stage):
    """`borders` is [rows, 2, 2]: above and below, left and right."""

    borders: np.ndarray
    fill: tuple[int, ...] = (0,)
    mode: Any = "constant"

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        borders = self.borders[run].tolist()
        if isinstance(images, np.ndarray) and borders.count(borders[0]) == len(borders):
            return self._padded(images, borders[0], self.fill)
        pairs = zip(images, borders, strict=True)
        return [self._padded(image[None], border, self.fill)[0] for image, border in pairs]

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        padded = self._padded(np.atleast_3d(mask)[None], self.borders[row].tolist(), (FILL,))[0]
        return padded if mask.ndim == 3 else padded[..., 0]

    def _padded(self, images: np.ndarray, border: Any, fill: tuple[int, ...]) -> np.ndarray:
        (top, bottom), (left, right) = border
        if not top + bottom + left + right:
            return images
        if self.mode != "constant":
            return np.pad(images, [(0, 0), *border, (0, 0)], self.mode)
        count, height, width, channels = images.shape
        line = np.full((left + width + right, channels), fill, images.dtype)
        out = np.empty((count, top + height + bottom, *line.shape), images.dtype)
        out[:] = line
        out[:, top : top + height, left : left + width] = images
        return out
