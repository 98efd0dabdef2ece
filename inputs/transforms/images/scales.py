"""The steps that vary the scale of objects, and give each row a size of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.limits import MAX_SIDE
from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.transforms.draws import below, between
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation, Numbers, Size
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.images.step import ImageStep

_MOST_SCALE = 100
_MOST_TRIALS = 1000
_ROUNDS = 100  # With RandomIoUCrop's defaults, under one row in a million needs more.


def _scaled(sizes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiplies in the type of `factors`, which is to be the one that torchvision uses."""
    return (sizes.astype(factors.dtype) * factors).astype(np.int64)


class _Scaling(ImageStep):
    def after(self, spec: ImageSpec) -> ImageSpec:
        return super().after(spec).resized(None)


@dataclasses.dataclass(frozen=True)
class ScaleJitter(_Scaling):
    """Resizes to fit `target_size`, times a scale from `scale_range`. Evaluation has scale 1.

    `target_size` is (width, height), as torchvision takes it. The aspect is kept.
    """

    target_size: Size
    scale_range: tuple[float, float] = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        arguments.store(
            self,
            target_size=arguments.size(self.target_size),
            scale_range=arguments.interval("scale_range", self.scale_range, 0, _MOST_SCALE),
            **arguments.resizing(self.interpolation, self.antialias),
        )

    def plan(self, job: Job, on: np.ndarray) -> None:
        fit = (np.flip(self.target_size) / job.sizes).min(1, keepdims=True).astype(np.float32)
        scales = between(job.draw(self, 1), self.scale_range).astype(np.float32)
        job.resize(on, _scaled(job.sizes, fit * scales).clip(1), str(self.interpolation))
        job.note("size", on, lambda: job.sizes)

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return (dataclasses.replace(self, scale_range=(1, 1)),)


@dataclasses.dataclass(frozen=True)
class RandomShortestSize(_Scaling):
    """Resizes the short side to one of `min_size`, with the long one at most `max_size`.

    Evaluation takes the largest.
    """

    min_size: Size
    max_size: int | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
        given = np.ravel(np.asarray(self.min_size, object)).tolist() or [self.min_size]
        if self.max_size is not None:
            arguments.store(self, max_size=integer("max_size", self.max_size, 1))
        sides = tuple(integer("min_size", side, 1, MAX_SIDE) for side in given)
        arguments.store(self, min_size=sides)
        arguments.store(self, **arguments.resizing(self.interpolation, self.antialias))

    def plan(self, job: Job, on: np.ndarray) -> None:
        sides = np.take(self.min_size, below(job.draw(self, 1)[:, 0], np.size(self.min_size)))
        factors = np.minimum(sides / job.sizes.min(1), (self.max_size or np.inf) / job.sizes.max(1))
        job.resize(on, _scaled(job.sizes, factors[:, None]).clip(1), str(self.interpolation))
        job.note("size", on, lambda: job.sizes)

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return (dataclasses.replace(self, min_size=np.max(self.min_size)),)


@dataclasses.dataclass(frozen=True)
class RandomZoomOut(_Scaling):
    """Puts a share `p` of the images at a random place on a canvas of `fill`.

    The canvas's sides are the image's, times a number from `side_range`.
    """

    fill: Numbers | None = 0
    side_range: tuple[float, float] = (1.0, 4.0)
    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.store(
            self,
            fill=arguments.fill(self.fill),
            side_range=arguments.interval("side_range", self.side_range, 1, _MOST_SCALE),
            p=arguments.number("p", self.p, 0, 1),
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        return super().after(spec)

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws = job.draw(self, 4)
        on, factors = on & (draws[:, 0] < self.p), between(draws[:, 1:2], self.side_range)
        spare = (_scaled(job.sizes, factors.astype(np.float32)) - job.sizes).clip(0) * on[:, None]
        before = below(draws[:, 2:], spare)
        job.pad(np.dstack([before, spare - before]), self.fill)
        job.note("canvas", on, lambda: np.hstack([-before, job.sizes]))


@dataclasses.dataclass(frozen=True)
class RandomIoUCrop(_Scaling):
    """SSD's crop, which must overlap a box whose centre it holds. Other boxes become empty.

    Follow it with SanitizeBoundingBoxes, which drops those.

    Attributes:
        min_scale, max_scale: The range of each side's share of the image's.
        min_aspect_ratio, max_aspect_ratio: The range of the crop's width over its height.
        sampler_options: The least intersection over union is drawn from these. 1 means no crop.
        trials: The crops that are tried before that is drawn again.
    """

    min_scale: float = 0.3
    max_scale: float = 1.0
    min_aspect_ratio: float = 0.5
    max_aspect_ratio: float = 2.0
    sampler_options: Sequence[float] | None = None
    trials: int = 40

    needs_boxes = True

    def __post_init__(self) -> None:
        for name, most in (("scale", 1), ("aspect_ratio", 1e4)):
            names = f"min_{name}", f"max_{name}"
            ends = arguments.interval(", ".join(names), [getattr(self, n) for n in names], 0, most)
            arguments.store(self, **dict(zip(names, ends, strict=True)))
        given = self.sampler_options
        options = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1) if given is None else given
        arguments.store(
            self,
            sampler_options=arguments.floats("sampler_options", options, 0),
            trials=integer("trials", self.trials, 1, _MOST_TRIALS),
        )

    def _tried(self, draws: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Crops as [4, rows, trials]: left, top, right and bottom. And whether each is allowed."""
        draws, whole = draws.reshape(-1, self.trials, 4).transpose(2, 0, 1), sizes.T[..., None]
        shares = between(draws[:2], (self.min_scale, self.max_scale)).astype(np.float32)
        height, width = sides = _scaled(whole, shares)
        top, left = below(draws[2:], whole - sides)
        aspect = width / height.clip(1)
        allowed = (self.min_aspect_ratio <= aspect) & (aspect <= self.max_aspect_ratio)
        return np.array([left, top, left + width, top + height]), allowed

    def _crops(
        self, seeds: np.ndarray, sizes: np.ndarray, boxes: np.ndarray, owners: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's crop, as a box, and whether it has one. `owners` are the boxes' rows."""
        crops, found = np.hstack([0 * sizes, sizes[:, ::-1]]), np.zeros(len(sizes), bool)
        options, count = np.array(self.sampler_options), 1 + 4 * self.trials
        for first in range(0, _ROUNDS * count, count):
            if not len(owners):
                break
            rows, at = np.unique(owners, return_inverse=True)
            numbers = np.arange(first, first + count, dtype=np.uint64)
            draws = (hash64(seeds[rows, None], numbers) >> 32) * 2.0**-32
            least = options[below(draws[:, 0], len(options))]
            tried, allowed = self._tried(draws[:, 1:], sizes[rows])
            own, near = boxes.T[..., None], tried[:, at]
            box, trial = np.nonzero(_holds_centre(near, own) & (_iou(near, own) >= least[at, None]))
            fits = np.zeros_like(allowed)
            fits[at[box], trial] = True
            fits &= allowed & (least[:, None] < 1)
            done = np.flatnonzero(fits.any(1))
            crops[rows[done]], found[rows[done]] = tried[:, done, fits[done].argmax(1)].T, True
            waiting = ~found[owners] & (least[at] < 1)
            boxes, owners = boxes[waiting], owners[waiting]
        return crops, found

    def plan(self, job: Job, on: np.ndarray) -> None:
        objects, seeds = job.objects, below(job.draw(self, 1)[:, 0], 2**32).astype(np.uint64)
        assert objects is not None
        boxes, rows = objects.boxes, objects.rows
        counted = objects.kept & on[rows]
        crops, found = self._crops(seeds, job.sizes, boxes[counted], rows[counted])
        outside = found[rows] & ~_holds_centre(crops[rows].T, boxes.T)
        corners, ends = crops[:, [1, 0]], crops[:, [3, 2]]
        job.crop(found, corners, ends - corners)
        objects.boxes[outside] = 0
        job.note("crop", found, lambda: np.hstack([corners, job.sizes]))


def _holds_centre(crops: Any, boxes: Any) -> np.ndarray:
    """Both have left, top, right and bottom along their first axis."""
    centres = (boxes[:2] + boxes[2:]) / 2
    return ((crops[:2] < centres) & (centres < crops[2:])).all(0)


def _iou(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    def area(sides: np.ndarray) -> np.ndarray:
        return sides.clip(0).prod(0)

    shared = area(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]))
    return shared / (area(one[2:] - one[:2]) + area(other[2:] - other[:2]) - shared).clip(1e-9)
