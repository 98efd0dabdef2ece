"""The steps that crop, pad, resize and flip."""

import dataclasses
import math
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.transforms.draws import below, between
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation, Numbers, Size
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.images.step import DeterministicStep, ImageStep

TRIES = 10
_CROP_SHARE = 0.875


@dataclasses.dataclass(frozen=True)
class Decode(DeterministicStep):
    """Decodes files to upright RGB. Other image steps do so by themselves."""

    def plan(self, job: Job, on: np.ndarray) -> None:
        pass


class _Resizing(DeterministicStep):
    interpolation: Interpolation

    def sizes(self, sizes: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def after(self, spec: ImageSpec) -> ImageSpec:
        size = spec.size and tuple(self.sizes(np.array([spec.size]))[0].tolist())
        return super().after(spec).resized(size)

    def plan(self, job: Job, on: np.ndarray) -> None:
        job.resize(on, self.sizes(job.sizes), str(self.interpolation))


@dataclasses.dataclass(frozen=True)
class Resize(_Resizing):
    """Resizes to `size`: (height, width), or the short side, with the long one at most `max_size`.

    `interpolation` is "nearest", or "bilinear", "bicubic" or "lanczos", which are antialiased.
    """

    size: Size | None
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = True

    def __post_init__(self) -> None:
        size: Any = self.size
        pair = isinstance(size, (list, tuple)) and len(size) == 2
        if size is not None or self.max_size is None:
            size = arguments.size(size) if pair else arguments.size(size)[0]
        if self.max_size is not None:
            if pair:
                raise ValueError("max_size goes only with a size of one number. Drop it.")
            arguments.store(self, max_size=integer("max_size", self.max_size, (size or 0) + 1))
        arguments.store(self, size=size, **arguments.resizing(self.interpolation, self.antialias))

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec = super().after(spec)
        return spec.resized(self.size) if isinstance(self.size, tuple) else spec

    def sizes(self, sizes: np.ndarray) -> np.ndarray:
        if isinstance(self.size, tuple):
            return np.array([self.size])
        if isinstance(self.size, int):
            sizes = self.size * sizes // sizes.min(1, keepdims=True)
        if self.max_size is not None:
            long = sizes.max(1, keepdims=True)
            shrinks = (long > self.max_size) | (self.size is None)
            sizes = np.where(shrinks, np.maximum(1, self.max_size * sizes // long), sizes)
        return sizes


@dataclasses.dataclass(frozen=True)
class _Cover(_Resizing):
    """The least resize that keeps the aspect and covers `size`. For a square, Resize(side).

    The other side is cut to a whole number, unless it is to be `rounded`.
    """

    size: tuple[int, int]
    interpolation: str
    rounded: bool = False

    def sizes(self, sizes: np.ndarray) -> np.ndarray:
        if self.rounded:
            return np.rint(sizes / (sizes / self.size).min(1, keepdims=True)).astype(np.int64)
        return np.maximum(*(self.size[axis] * sizes // sizes[:, [axis]] for axis in range(2)))


@dataclasses.dataclass(frozen=True)
class CenterCrop(DeterministicStep):
    """The middle `size` of the image, with black round one that is smaller."""

    size: Size

    def __post_init__(self) -> None:
        arguments.store(self, size=arguments.size(self.size))

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec = super().after(spec)
        return spec if spec.size == self.size else spec.resized(arguments.size(self.size))

    def plan(self, job: Job, on: np.ndarray) -> None:
        lack = np.maximum(0, self.size - job.sizes) * on[:, None]
        if lack.any():
            job.pad(np.stack([lack // 2, (lack + 1) // 2], 2))
        job.crop(on, np.rint((job.sizes - self.size) / 2).astype(np.int64), self.size)


def _border(padding: Any) -> np.ndarray:
    left, top, right, bottom = padding
    return np.array([[top, bottom], [left, right]])


@dataclasses.dataclass(frozen=True)
class Pad(DeterministicStep):
    """Adds a border. Its arguments are those of RandomCrop's."""

    padding: Size
    fill: Numbers | None = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        arguments.store(self, **arguments.padding(self.padding, self.fill, self.padding_mode))

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        size = spec.size and tuple((spec.size + _border(self.padding).sum(1)).tolist())
        return super().after(spec).resized(size)

    def plan(self, job: Job, on: np.ndarray) -> None:
        job.pad(_border(self.padding) * on[:, None, None], self.fill, self.padding_mode)


@dataclasses.dataclass(frozen=True)
class RandomCrop(ImageStep):
    """A random window of `size`. Evaluation takes `CenterCrop(size)`.

    Attributes:
        padding: A border added first: one width, (sides, top and bottom), or (left, top, right,
            bottom).
        pad_if_needed: Pads an image that is too small, on both sides, by what it lacks.
        fill: The border's level, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".
    """

    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Numbers | None = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        padding = arguments.padding(self.padding, self.fill, self.padding_mode)
        arguments.store(self, size=arguments.size(self.size), **padding)

    def _too_small(self, what: str, size: Any) -> str:
        return (
            f"RandomCrop{self.size} is larger than {what}, of {tuple(size.tolist())} with padding. "
            "Resize first, or pass pad_if_needed=True."
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        if spec.size and not self.pad_if_needed:
            framed = spec.size + _border(self.padding).sum(1)
            if (framed < self.size).any():
                raise ValueError(self._too_small("the images", framed))
        return super().after(spec).resized(arguments.size(self.size))

    def plan(self, job: Job, on: np.ndarray) -> None:
        framed = job.sizes + _border(self.padding).sum(1)
        lack = np.maximum(0, self.size - framed) * on[:, None]
        if lack.any() and not self.pad_if_needed:
            row = lack.any(1).argmax()
            raise DataError(self._too_small(job.rows.describe(row), framed[row]))
        borders = (_border(self.padding) + lack[:, :, None]) * on[:, None, None]
        if borders.any():
            job.pad(borders, self.fill, self.padding_mode)
        corners = below(job.draw(self, 2), job.sizes - self.size + 1)
        job.crop(on, corners, self.size)
        job.note("crop", on, lambda: np.hstack([corners - borders[:, :, 0], job.sizes]))

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return (CenterCrop(self.size),)


def tried_sides(draws: np.ndarray, sizes: np.ndarray, scale: Any, ratio: Any) -> Any:
    """For each of TRIES boxes, the side that the ratio shortens and the one that it lengthens."""
    area = between(draws[:, :TRIES], scale) * (sizes[:, :1] * sizes[:, 1:])
    aspect = np.exp(between(draws[:, TRIES : 2 * TRIES], np.log(ratio)))
    return np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))


def first_fit(fits: np.ndarray, heights: np.ndarray, widths: np.ndarray) -> Any:
    """Each row's first box that fits, as [rows, 2], and whether any does."""
    first = np.arange(len(fits)), fits.argmax(1)
    return np.stack([heights[first], widths[first]], 1).astype(np.int64), fits[first]


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop(ImageStep):
    """A random box, resized to `size`. Evaluation resizes to `size / 0.875` and takes the centre.

    Attributes:
        scale: The range of the box's share of the area.
        ratio: The range of its width over its height.
        crop_pct: Makes evaluation timm's, which resizes to `floor(size / crop_pct)`.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    crop_pct: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.crop_pct is not None:
            arguments.store(self, crop_pct=arguments.number("crop_pct", self.crop_pct, 0.01, 2))
        arguments.store(
            self,
            size=arguments.size(self.size),
            scale=arguments.interval("scale", self.scale, 0, 100),
            ratio=arguments.interval("ratio", self.ratio, 1e-4, 1e4),
            **arguments.resizing(self.interpolation, self.antialias),
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        return super().after(spec).resized(arguments.size(self.size))

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws, sizes = job.draw(self, 2 * TRIES + 2), job.sizes
        heights, widths = tried_sides(draws, sizes, self.scale, self.ratio)
        fits = (heights > 0) & (heights <= sizes[:, :1]) & (widths > 0) & (widths <= sizes[:, 1:])
        boxes, found = first_fit(fits, heights, widths)
        corners = below(draws[:, -2:], sizes - boxes + 1)
        if not found.all():  # The largest central box whose ratio is allowed.
            widest = np.rint(sizes[:, ::-1] * [1.0, self.ratio[1]] / [self.ratio[0], 1.0])
            central = widest.astype(np.int64).clip(1, sizes)
            boxes = np.where(found[:, None], boxes, central)
            corners = np.where(found[:, None], corners, (sizes - central) // 2)
        job.crop(on, corners, boxes)
        job.resize(on, self.size, str(self.interpolation))
        job.note("crop", on, lambda: np.hstack([corners, boxes]))

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        share, whole = (self.crop_pct, math.floor) if self.crop_pct else (_CROP_SHARE, round)
        height, width = (max(1, whole(side / share)) for side in arguments.size(self.size))
        rounded = self.crop_pct is not None and height != width
        return _Cover((height, width), str(self.interpolation), rounded), CenterCrop(self.size)


@dataclasses.dataclass(frozen=True)
class _RandomFlip(ImageStep):
    p: float = 0.5
    _vertical = False

    def __post_init__(self) -> None:
        arguments.store(self, p=arguments.number("p", self.p, 0, 1))

    def after(self, spec: ImageSpec) -> ImageSpec:
        return super().after(spec).resized(spec.size)

    def plan(self, job: Job, on: np.ndarray) -> None:
        flips = job.draw(self, 1)[:, 0] < self.p
        job.flip(flips & on, self._vertical)
        job.note("vertical_flip" if self._vertical else "flip", on, lambda: flips)


@dataclasses.dataclass(frozen=True)
class RandomHorizontalFlip(_RandomFlip):
    """Mirrors a share `p` of the images, left to right."""


@dataclasses.dataclass(frozen=True)
class RandomVerticalFlip(_RandomFlip):
    """Mirrors a share `p` of the images, top to bottom."""

    _vertical = True
