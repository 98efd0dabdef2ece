"""The plan for one image column of some rows: every draw, and the stages that follow from them."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.levels import Levels
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.stages import BOX, CORNER, RESIZED, WINDOW, Render, Stage
from towerfeed.inputs.transforms.rows import Rows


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
        self, rows: Rows, seen: collections.Counter[str], prefix: str, sizes: np.ndarray, form: Form
    ) -> None:
        super().__init__(rows, seen, prefix, rows.positions)
        self.sizes, self.channels, self.dtype = sizes, form.channels, form.dtype
        self.stages: list[Stage] = []
        self._geometry, self._interpolation = batch.whole(sizes), "bilinear"
        self._pending = form.dtype == np.uint8
        self.layout = "HWC" if self._pending else form.layout

    def crop(self, on: np.ndarray, corners: np.ndarray, sizes: Any) -> None:
        sizes = np.where(on[:, None], sizes, self.sizes)
        corners = corners * on[:, None]
        mirrored = self.sizes[:, 1] - sizes[:, 1] - corners[:, 1]
        corners[:, 1] = np.where(self._geometry[:, batch.FLIP], mirrored, corners[:, 1])
        self._geometry[:, WINDOW] += corners
        self.sizes, self._pending = sizes, True

    def resize(self, on: np.ndarray, sizes: Any, interpolation: str) -> None:
        geometry = self._geometry
        resized = (geometry[:, BOX] != geometry[:, RESIZED]).any(1)
        waiting = resized if interpolation != self._interpolation else resized & on
        if waiting.any() or (geometry[:, batch.FLIP] * on).any():
            self.render()
        sizes = np.where(on[:, None], sizes, self.sizes)
        fresh = batch.whole(self.sizes)
        fresh[:, CORNER] = self._geometry[:, CORNER] + self._geometry[:, WINDOW]
        fresh[:, RESIZED] = sizes
        self._geometry = np.where(on[:, None], fresh, self._geometry)
        self.sizes, self._pending, self._interpolation = sizes, True, interpolation

    def flip(self, on: np.ndarray) -> None:
        self._geometry[:, batch.FLIP] ^= on
        self._pending = True

    def render(
        self, levels: Levels | None = None, dtype: Any = np.uint8, layout: str = "HWC"
    ) -> None:
        """Carries out what has gathered, into new memory."""
        self.dtype, self.layout = np.dtype(dtype), layout
        form = Form(None, self.channels, self.dtype, layout)
        empty = self.rows.work.empty
        self.stages.append(
            Render(self._geometry, self.sizes, self._interpolation, levels, form, empty)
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
        last = next((stage for stage in self.stages[::-1] if isinstance(stage, Render)), None)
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
