"""The steps that crop, resize and flip."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_SIDE
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation, Numbers, Size
from towerfeed.inputs.transforms.images.job import Job, below, between
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.images.step import DeterministicStep, ImageStep

TRIES = 10
_CROP_SHARE = 0.875
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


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

    `interpolation` is "bilinear" or "bicubic". It is always antialiased.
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
    """The least resize that keeps the aspect and covers `size`. For a square, Resize(side)."""

    size: tuple[int, int]
    interpolation: str

    def sizes(self, sizes: np.ndarray) -> np.ndarray:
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
        given = self.padding if isinstance(self.padding, (list, tuple)) else [self.padding or 0]
        if len(given) not in (1, 2, 4):
            raise ValueError(f"padding must be 1, 2 or 4 widths, not {self.padding!r}.")
        arguments.choice("padding_mode", self.padding_mode, *_PADDING_MODES)
        padding = tuple(integer("padding", width, 0, MAX_SIDE) for width in given)
        arguments.store(
            self,
            size=arguments.size(self.size),
            padding=padding * (4 // len(padding)),
            fill=arguments.fill(self.fill),
        )

    def _too_small(self, what: str, size: Any) -> str:
        return (
            f"RandomCrop{self.size} is larger than {what}, of {tuple(size.tolist())} with padding. "
            "Resize first, or pass pad_if_needed=True."
        )

    def _border(self) -> np.ndarray:
        left, top, right, bottom = np.asarray(self.padding)
        return np.array([[top, bottom], [left, right]])

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        if spec.size and not self.pad_if_needed:
            framed = spec.size + self._border().sum(1)
            if (framed < self.size).any():
                raise ValueError(self._too_small("the images", framed))
        return super().after(spec).resized(arguments.size(self.size))

    def plan(self, job: Job, on: np.ndarray) -> None:
        framed = job.sizes + self._border().sum(1)
        lack = np.maximum(0, self.size - framed) * on[:, None]
        if lack.any() and not self.pad_if_needed:
            row = lack.any(1).argmax()
            raise DataError(self._too_small(job.rows.describe(row), framed[row]))
        borders = (self._border() + lack[:, :, None]) * on[:, None, None]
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
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True

    def __post_init__(self) -> None:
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
        height, width = (round(side / _CROP_SHARE) for side in arguments.size(self.size))
        return _Cover((height, width), str(self.interpolation)), CenterCrop(self.size)


@dataclasses.dataclass(frozen=True)
class RandomHorizontalFlip(ImageStep):
    """Mirrors a share `p` of the images, left to right."""

    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.store(self, p=arguments.number("p", self.p, 0, 1))

    def after(self, spec: ImageSpec) -> ImageSpec:
        return super().after(spec).resized(spec.size)

    def plan(self, job: Job, on: np.ndarray) -> None:
        flips = job.draw(self, 1)[:, 0] < self.p
        job.flip(flips & on)
        job.note("flip", on, lambda: flips)
