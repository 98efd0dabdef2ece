"""The stages that take a run of images to their output, and the gathering of moves into few.

A run is an array [n, ...], or a list if sizes may differ.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_PIXELS
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.fused import BOX_MIRRORED, MIRRORED, UPSIDE_DOWN
from towerfeed.inputs.pictures.levels import Normalization
from towerfeed.inputs.transforms.images.masks import FILL
from towerfeed.inputs.transforms.images.spec import ImageSpec

# Pairs of a geometry's columns.
_CORNER, _BOX, _RESIZED, _WINDOW = (
    slice(first, first + 2)
    for first in (batch.TOP, batch.HEIGHT, batch.RESIZED_HEIGHT, batch.WINDOW_TOP)
)


class Stage:
    """Holds its parameters for all rows of a Job."""

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        """The images of the rows `run` after it. Adds to `failures`, by place in the run."""
        raise NotImplementedError

    def move(self, mask: np.ndarray, row: int, fill: int = FILL) -> np.ndarray:
        """A row's mask after it. The one given is not changed."""
        return mask

    def absorb(self, following: Stage) -> bool:
        """Takes on the work of the next stage, if it can."""
        return False


@dataclasses.dataclass
class _RenderStage(Stage):
    """Decodes, crops, resizes, flips, pads and normalises, in one pass."""

    geometry: np.ndarray
    sizes: np.ndarray
    interpolation: str
    fill: tuple[int, ...] | None
    levels: Normalization | None
    spec: ImageSpec
    empty: Allocate

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        sizes = self.sizes[run].tolist()
        if sizes.count(sizes[0]) == len(sizes):
            out = self.empty((len(sizes), *self._shape(*sizes[0])), self.spec.dtype)
            return self.into(out, images, run, failures)
        outs = [np.empty(self._shape(*size), self.spec.dtype) for size in sizes]
        for at, out in enumerate(outs):
            failed, row = batch.Failures(), run.start + at
            self.into(out[None], images[at : at + 1], slice(row, row + 1), failed)
            if failed:
                failures[at] = failed[0]
        return outs

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        if height * width > MAX_PIXELS:
            raise DataError(
                f"A step would make an image of {height} x {width}, past the limit of {MAX_PIXELS} "
                "pixels. Give Resize a max_size, or crop straight after it."
            )
        channels = self.spec.channels
        return (channels, height, width) if self.spec.layout == "CHW" else (height, width, channels)

    def into(self, out: np.ndarray, images: Any, run: slice, failures: batch.Failures) -> Any:
        failures |= batch.render(
            images,
            self.geometry[run],
            out,
            interpolation=self.interpolation,
            fill=self.fill,
            levels=self.levels,
            layout=self.spec.layout,
        )
        return out

    def move(self, mask: np.ndarray, row: int, fill: int = FILL) -> np.ndarray:
        top, left, height, width, tall, wide, down, across, flip = self.geometry[row].tolist()
        mask, (rows, columns) = mask[top : top + height, left : left + width], self.sizes[row]
        mask = mask[:, ::-1] if flip & BOX_MIRRORED else mask
        y, y_stop = max(0, down), max(0, min(tall, down + rows))
        x, x_stop = max(0, across), max(0, min(wide, across + columns))
        if (height, width) == (tall, wide):
            mask = mask[y:y_stop, x:x_stop]
        else:
            mask = mask[_nearest(height, tall, y_stop)[y:]]
            mask = mask.take(_nearest(width, wide, x_stop)[x:], 1)
        if mask.shape[:2] != (rows, columns):
            part, mask = mask, np.full((rows, columns, *mask.shape[2:]), fill, mask.dtype)
            mask[y - down :, x - across :][: len(part), : part.shape[1]] = part
        return mask[:: -1 if flip & UPSIDE_DOWN else 1, :: -1 if flip & MIRRORED else 1]


def _nearest(old: int, new: int, count: int) -> np.ndarray:
    """The pixels under the first `count` new centres. A running sum breaks ties as Pillow does."""
    steps = np.full(count, old / new)
    steps[:1] /= 2
    return steps.cumsum().astype(np.intp)


@dataclasses.dataclass
class _PadStage(Stage):
    """A border made of the image's own pixels, by a `mode` of np.pad."""

    borders: np.ndarray
    mode: Any

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        borders = self.borders[run].tolist()
        if isinstance(images, np.ndarray) and borders.count(borders[0]) == len(borders):
            return np.pad(images, [(0, 0), *borders[0], (0, 0)], self.mode)
        return [self.move(image, row) for row, image in enumerate(images, run.start)]

    def move(self, mask: np.ndarray, row: int, fill: int = FILL) -> np.ndarray:
        return np.pad(mask, [*self.borders[row], (0, 0)][: mask.ndim], self.mode)


class Stages:
    """Crops, a resize, flips and borders gather in one geometry, until a stage needs the pixels.

    They gather only where that changes no pixel, so no row depends on those beside it.

    Attributes:
        sizes: Each row's (height, width) after the steps so far.
    """

    def __init__(self, sizes: np.ndarray, spec: ImageSpec, empty: Allocate) -> None:
        self.sizes, self.channels, self.dtype = sizes, spec.channels, spec.dtype
        self.stages: list[Stage] = []
        self._geometry, self._interpolation, self._empty = batch.whole(sizes), "bilinear", empty
        self._fill: tuple[int, ...] | None = None  # of the borders that have gathered
        self._pending = spec.dtype == np.uint8
        self.layout = "HWC" if self._pending else spec.layout

    def crop(self, on: np.ndarray, corners: np.ndarray, sizes: Any) -> None:
        self._shift(corners * on[:, None], np.where(on[:, None], sizes, self.sizes))

    def _shift(self, corners: np.ndarray, sizes: np.ndarray) -> None:
        turned = self._geometry[:, batch.FLIP, None] & (UPSIDE_DOWN, MIRRORED)
        self._geometry[:, _WINDOW] += np.where(turned, self.sizes - sizes - corners, corners)
        self.sizes, self._pending = sizes, True

    def _beyond(self) -> np.ndarray:
        """[rows, 4]: how far each edge of the window lies outside the resized image."""
        window = self._geometry[:, _WINDOW]
        return np.hstack([-window, window + self.sizes - self._geometry[:, _RESIZED]])

    def pad(
        self, borders: np.ndarray, fill: tuple[int, ...] = (0,), mode: str = "constant"
    ) -> None:
        """`borders` is [rows, 2, 2]: above and below, left and right."""
        if not borders.any():
            return
        sizes = self.sizes + borders.sum(2)
        if mode != "constant":
            self.finish()
            self.stages.append(_PadStage(borders, mode))
            self.sizes, self._geometry, self._pending = sizes, batch.whole(sizes), True
            return
        # A wider window would bring back what a crop has cut off.
        if self._fill not in (None, fill) or (self._beyond()[borders.any((1, 2))] < 0).any():
            self.render()
        self._fill = fill
        self._shift(-borders[:, :, 0], sizes)

    def resize(self, on: np.ndarray, sizes: Any, interpolation: str) -> None:
        geometry = self._geometry
        resized = (geometry[:, _BOX] != geometry[:, _RESIZED]).any(1)
        waiting = resized | (geometry[:, batch.FLIP] & (UPSIDE_DOWN | BOX_MIRRORED) != 0)
        if self._fill is not None:
            waiting |= (self._beyond() > 0).any(1)
        if (waiting & on).any() or (interpolation != self._interpolation and resized.any()):
            self.render()
        sizes = np.where(on[:, None], sizes, self.sizes)
        fresh = batch.whole(self.sizes)
        fresh[:, _CORNER] = self._geometry[:, _CORNER] + self._geometry[:, _WINDOW]
        fresh[:, _RESIZED] = sizes
        fresh[:, batch.FLIP] = self._geometry[:, batch.FLIP] * BOX_MIRRORED
        self._geometry = np.where(on[:, None], fresh, self._geometry)
        self.sizes, self._pending, self._interpolation = sizes, True, interpolation

    def flip(self, on: np.ndarray, vertical: bool = False) -> None:
        self._geometry[:, batch.FLIP] ^= on * (UPSIDE_DOWN if vertical else MIRRORED)
        self._pending = True

    def render(
        self, levels: Normalization | None = None, dtype: Any = np.uint8, layout: str = "HWC"
    ) -> None:
        """Carries out what has gathered, into new memory."""
        self.dtype, self.layout = np.dtype(dtype), layout
        spec = ImageSpec(None, self.channels, self.dtype, layout)
        moves = self._geometry, self.sizes, self._interpolation, self._fill
        self.stages.append(_RenderStage(*moves, levels, spec, self._empty))
        self._geometry, self._fill, self._pending = batch.whole(self.sizes), None, False

    def add(self, stage: Stage) -> None:
        """A stage that changes pixels in place."""
        self.finish()
        if not (self.stages and self.stages[-1].absorb(stage)):
            self.stages.append(stage)

    def finish(self) -> None:
        if self._pending:
            self.render()

    def run(self, images: Any, start: int, stop: int, out: np.ndarray) -> batch.Failures:
        """Writes these rows of `out`, which holds objects if their sizes may differ."""
        failures, run, fixed = batch.Failures(), slice(start, stop), not out.dtype.hasobject
        last = next((stage for stage in self.stages[::-1] if isinstance(stage, _RenderStage)), None)
        if last is None and fixed:
            out[run] = images
            images = out[run]
        elif last is None:
            images = [image.copy() for image in images]
        for stage in self.stages:
            if stage is last and last and fixed:
                images = last.into(out[run], images, run, failures)
            else:
                images = stage(images, run, failures)
        for row, image in enumerate(() if fixed else images, start):
            out[row] = image
        return failures

    def move(self, mask: np.ndarray, row: int, fill: int = FILL) -> np.ndarray:
        for stage in self.stages:
            mask = stage.move(mask, row, fill)
        return mask
