"""The plan for one image column of some rows: every draw, and the stages that follow from them.

A stage works on a run of images: an array [n, ...], or a list if sizes may differ.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_PIXELS
from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.levels import Normalization
from towerfeed.inputs.transforms.images.masks import FILL
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.rows import Rows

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

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        """A row's mask after it. The one given is not changed."""
        return mask

    def absorb(self, following: Stage) -> bool:
        """Takes on the work of the next stage, if it can."""
        return False


@dataclasses.dataclass
class _RenderStage(Stage):
    """Decodes, crops, resizes, flips and normalises, in one pass."""

    geometry: np.ndarray
    sizes: np.ndarray
    interpolation: str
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
            levels=self.levels,
            layout=self.spec.layout,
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
class PadStage(Stage):
    """`borders` is [rows, 2, 2]: above and below, left and right."""

    borders: np.ndarray
    fill: Any = 0
    mode: Any = "constant"

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        borders = self.borders[run].tolist()
        if isinstance(images, np.ndarray) and borders.count(borders[0]) == len(borders):
            return self._padded(images, borders[0], self.fill)
        pairs = zip(images, borders, strict=True)
        return [self._padded(image[None], border, self.fill)[0] for image, border in pairs]

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        padded = self._padded(np.atleast_3d(mask)[None], self.borders[row].tolist(), FILL)[0]
        return padded if mask.ndim == 3 else padded[..., 0]

    def _padded(self, images: np.ndarray, border: Any, fill: Any) -> np.ndarray:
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


class Draws:
    """Random numbers for the steps of a recipe, which must ask in their order."""

    def __init__(
        self, rows: Rows, seen: collections.Counter[str], prefix: str, positions: np.ndarray
    ) -> None:
        self.rows, self._seen, self._prefix = rows, seen.copy(), prefix
        self._positions = positions.astype(np.uint64)[:, None]

    def draw(self, step: object, count: int) -> np.ndarray:
        """[rows, count] multiples of 2**-32 in [0, 1), by the step's class and its number in it."""
        kind = type(step).__name__
        keys = hash64(self.rows.work.key(kind, self._seen[kind]), self._positions)
        self._seen[kind] += 1
        return (hash64(keys, np.arange(count, dtype=np.uint64)) >> 32) * 2.0**-32

    def note(self, name: str, on: np.ndarray, draws: Callable[[], Iterable[Any]]) -> None:
        """For `feed.explain`, which alone pays for `draws()`."""
        if self.rows.notes is not None:
            values = found.tolist() if isinstance(found := draws(), np.ndarray) else found
            noted = [value if used else None for value, used in zip(values, on, strict=True)]
            self.rows.note(self._prefix + name, noted)


def between(draws: np.ndarray, ends: Any) -> np.ndarray:
    return ends[0] + (ends[1] - ends[0]) * draws


def below(draws: np.ndarray, limit: Any) -> np.ndarray:
    return (draws * limit).astype(np.int64)


class Job(Draws):
    """Crops, a resize and flips gather in one geometry, until a stage needs the pixels.

    They gather only where that changes no pixel, so no row depends on those beside it.

    Attributes:
        sizes: Each row's (height, width) after the steps so far.
    """

    def __init__(
        self,
        rows: Rows,
        seen: collections.Counter[str],
        prefix: str,
        sizes: np.ndarray,
        spec: ImageSpec,
    ) -> None:
        super().__init__(rows, seen, prefix, rows.positions)
        self.sizes, self.channels, self.dtype = sizes, spec.channels, spec.dtype
        self.stages: list[Stage] = []
        self._geometry, self._interpolation = batch.whole(sizes), "bilinear"
        self._pending = spec.dtype == np.uint8
        self.layout = "HWC" if self._pending else spec.layout

    def crop(self, on: np.ndarray, corners: np.ndarray, sizes: Any) -> None:
        sizes = np.where(on[:, None], sizes, self.sizes)
        corners = corners * on[:, None]
        mirrored = self.sizes[:, 1] - sizes[:, 1] - corners[:, 1]
        corners[:, 1] = np.where(self._geometry[:, batch.FLIP], mirrored, corners[:, 1])
        self._geometry[:, _WINDOW] += corners
        self.sizes, self._pending = sizes, True

    def resize(self, on: np.ndarray, sizes: Any, interpolation: str) -> None:
        geometry = self._geometry
        resized = (geometry[:, _BOX] != geometry[:, _RESIZED]).any(1)
        waiting = resized if interpolation != self._interpolation else resized & on
        if waiting.any() or (geometry[:, batch.FLIP] * on).any():
            self.render()
        sizes = np.where(on[:, None], sizes, self.sizes)
        fresh = batch.whole(self.sizes)
        fresh[:, _CORNER] = self._geometry[:, _CORNER] + self._geometry[:, _WINDOW]
        fresh[:, _RESIZED] = sizes
        self._geometry = np.where(on[:, None], fresh, self._geometry)
        self.sizes, self._pending, self._interpolation = sizes, True, interpolation

    def flip(self, on: np.ndarray) -> None:
        self._geometry[:, batch.FLIP] ^= on
        self._pending = True

    def render(
        self, levels: Normalization | None = None, dtype: Any = np.uint8, layout: str = "HWC"
    ) -> None:
        """Carries out what has gathered, into new memory."""
        self.dtype, self.layout = np.dtype(dtype), layout
        spec = ImageSpec(None, self.channels, self.dtype, layout)
        empty = self.rows.work.empty
        self.stages.append(
            _RenderStage(self._geometry, self.sizes, self._interpolation, levels, spec, empty)
        )
        self._geometry, self._pending = batch.whole(self.sizes), False

    def add(self, stage: Stage, sizes: np.ndarray | None = None) -> None:
        """A stage that changes pixels in place, or that gives new images of these `sizes`."""
        self.finish()
        if not (self.stages and self.stages[-1].absorb(stage)):
            self.stages.append(stage)
        if sizes is not None:
            self.sizes, self._geometry, self._pending = sizes, batch.whole(sizes), True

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

    def move(self, mask: np.ndarray, row: int) -> np.ndarray:
        for stage in self.stages:
            mask = stage.move(mask, row)
        return mask
