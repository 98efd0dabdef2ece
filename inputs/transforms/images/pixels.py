"""The steps that change pixels without moving them: colour, blur, erasing and Normalize."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.checks import integer, sides
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.levels import FLOATS, Normalization
from towerfeed.inputs.transforms.draws import below, between
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Numbers, Size
from towerfeed.inputs.transforms.images.geometry import TRIES, first_fit, tried_sides
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.kernels import MAX_RADIUS, KernelStage
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.images.stages import Stage
from towerfeed.inputs.transforms.images.step import DeterministicStep, ImageStep

if TYPE_CHECKING:
    import tensorflow as tf
    import torch

_JITTERS = ("brightness", "contrast", "saturation", "hue")
_CHANNEL_ORDERS = np.array(list(itertools.permutations(range(3))))
_SIGMAS = 5  # Weights further out than this add up to less than a thousandth of a level.


class ColourStep(ImageStep):
    def after(self, spec: ImageSpec) -> ImageSpec:
        if spec.channels not in (1, 3):
            raise ValueError(
                f"{type(self).__name__} takes RGB or grey images, and these have {spec.channels} "
                "channels. Drop the step, or the further channels."
            )
        return super().after(spec)


def _jitter(stage: KernelStage, name: str, where: np.ndarray, values: np.ndarray) -> None:
    term = (values * 255).astype(np.int64) if name == "hue" else values
    stage.call(name, where, term[:, None])


@dataclasses.dataclass(frozen=True)
class ColorJitter(ColourStep):
    """Changes brightness, contrast, saturation and hue, in a random order.

    Each is (low, high), or one number x. That means a factor from max(0, 1 - x) to 1 + x, or for
    `hue` a shift from -x to x, which is at most half a turn.
    """

    brightness: Numbers | None = None
    contrast: Numbers | None = None
    saturation: Numbers | None = None
    hue: Numbers | None = None

    def __post_init__(self) -> None:
        for name in _JITTERS:
            given = getattr(self, name)
            middle, low, high = (0, -0.5, 0.5) if name == "hue" else (1, 0, 1e6)
            if not np.ndim(given):
                reach = arguments.number(name, given or 0, 0, high)
                given = max(low, middle - reach), middle + reach
            ends = arguments.interval(name, given, low, high)
            arguments.store(self, **{name: None if ends == (middle, middle) else ends})

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws, stage, drawn = job.draw(self, 8), KernelStage(job, 4), {}
        turns = draws[:, 4:].argsort(1, kind="stable")
        for number, name in enumerate(_JITTERS):
            if (ends := getattr(self, name)) is not None:
                values = drawn[name] = between(draws[:, number], ends)
                _jitter(stage, name, (turns == number) & on[:, None], values)
        job.add(stage)

        def changes(row: int) -> list[tuple[str, float]]:
            names = [_JITTERS[number] for number in turns[row]]
            return [(name, float(drawn[name][row])) for name in names if name in drawn]

        job.note("jitter", on, lambda: map(changes, range(len(on))))


@dataclasses.dataclass(frozen=True)
class RandomPhotometricDistort(ColourStep):
    """SSD's colour changes, each with the chance `p`, and with that chance a shuffle of channels.

    Each is the (low, high) of a factor, or for `hue` of a shift in turns. Contrast comes before
    saturation or after hue, with even chances.
    """

    brightness: tuple[float, float] = (0.875, 1.125)
    contrast: tuple[float, float] = (0.5, 1.5)
    saturation: tuple[float, float] = (0.5, 1.5)
    hue: tuple[float, float] = (-0.05, 0.05)
    p: float = 0.5

    def __post_init__(self) -> None:
        for name in _JITTERS:
            limits = (-0.5, 0.5) if name == "hue" else (0, 1e6)
            arguments.store(self, **{name: arguments.interval(name, getattr(self, name), *limits)})
        arguments.store(self, p=arguments.number("p", self.p, 0, 1))

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws, names = job.draw(self, 11), (*_JITTERS, "channels")
        turns = np.where(draws[:, 9:10] < 0.5, [0, 1, 2, 3, 4], [0, 2, 3, 1, 4])
        used = np.take_along_axis(draws[:, 4:9] < self.p, turns, 1) & on[:, None]
        stage, drawn = KernelStage(job, 5), []
        for number, name in enumerate(_JITTERS):
            drawn.append(between(draws[:, number], getattr(self, name)))
            _jitter(stage, name, (turns == number) & used, drawn[number])
        drawn.append(orders := _CHANNEL_ORDERS[below(draws[:, 10], 6)])
        stage.call("permute", (turns == 4) & used, *orders.T[..., None])
        job.add(stage)

        def changes(row: int) -> list[tuple[str, Any]]:
            return [(names[n], drawn[n][row].tolist()) for n in turns[row, used[row]]]

        job.note("distort", on, lambda: map(changes, range(len(on))))


@dataclasses.dataclass(frozen=True)
class RandomSolarize(ColourStep):
    """Inverts the levels from `threshold` (of 255) on, in a share `p` of the images."""

    threshold: float
    p: float = 0.5

    def __post_init__(self) -> None:
        threshold = arguments.number("threshold", self.threshold, 0, 256)
        if 0 < threshold < 1:
            raise ValueError(
                f"threshold={threshold} is on the scale of 0 to 1, but RandomSolarize takes uint8 "
                "images. Multiply it by 255."
            )
        arguments.store(self, threshold=threshold, p=arguments.number("p", self.p, 0, 1))

    def plan(self, job: Job, on: np.ndarray) -> None:
        solarized, stage = job.draw(self, 1)[:, 0] < self.p, KernelStage(job)
        stage.call("solarize", solarized & on, math.ceil(self.threshold))
        job.add(stage)
        job.note("solarize", on, lambda: solarized)


@dataclasses.dataclass(frozen=True)
class Grayscale(ColourStep, DeterministicStep):
    """Makes every image grey, in 1 channel or in 3 equal ones."""

    num_output_channels: int = 1

    def __post_init__(self) -> None:
        count = integer("num_output_channels", self.num_output_channels, None)
        arguments.choice("num_output_channels", count, 1, 3)
        arguments.store(self, num_output_channels=count)

    def after(self, spec: ImageSpec) -> ImageSpec:
        return dataclasses.replace(super().after(spec), channels=self.num_output_channels)

    def plan(self, job: Job, on: np.ndarray) -> None:
        stage = KernelStage(job)
        stage.call("saturation", on, 0.0)
        job.add(stage)
        if job.channels != self.num_output_channels:
            job.add(_GreyStage(self.num_output_channels))
            job.channels = self.num_output_channels
            job.render()  # Only a render writes the output.


@dataclasses.dataclass
class _GreyStage(Stage):
    """Gives grey images another number of channels."""

    channels: int

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        if isinstance(images, np.ndarray):
            return np.stack([images[..., 0]] * self.channels, -1)
        return [self(image, run, failures) for image in images]


@dataclasses.dataclass(frozen=True)
class RandomGrayscale(ColourStep):
    """Makes a share `p` of the images grey. They keep their channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        arguments.store(self, p=arguments.number("p", self.p, 0, 1))

    def plan(self, job: Job, on: np.ndarray) -> None:
        grey, stage = job.draw(self, 1)[:, 0] < self.p, KernelStage(job)
        stage.call("saturation", grey & on, 0.0)
        job.add(stage)
        job.note("grayscale", on, lambda: grey)


@dataclasses.dataclass(frozen=True)
class GaussianBlur(ImageStep):
    """Blurs, with the image reflected at its edges.

    Attributes:
        kernel_size: An odd side, or (width, height).
        sigma: The standard deviation in pixels, or the range of a uniform one.
    """

    kernel_size: Size
    sigma: Numbers = (0.1, 2.0)

    def __post_init__(self) -> None:
        size, sigma = sides("kernel_size", self.kernel_size), arguments.floats("sigma", self.sigma)
        if any(side % 2 == 0 or side // 2 > MAX_RADIUS for side in size):
            raise ValueError(
                f"kernel_size must be odd and at most {2 * MAX_RADIUS + 1}, not {self.kernel_size}."
            )
        sigma = arguments.interval("sigma", sigma * 2 if len(sigma) == 1 else sigma, 1e-6, 1e6)
        arguments.store(self, kernel_size=size, sigma=sigma)

    def plan(self, job: Job, on: np.ndarray) -> None:
        sigma, stage, terms = between(job.draw(self, 1), self.sigma), KernelStage(job), []
        for side in np.flip(self.kernel_size).tolist():
            weights = np.exp(-0.5 * (np.arange(side // 2 + 1) / sigma) ** 2)
            weights = (weights / (2 * weights.sum(1, keepdims=True) - 1)).astype(np.float32)
            stage.held.append(weights)
            radius = np.minimum(side // 2, np.ceil(_SIGMAS * sigma[:, 0]).astype(np.int64))
            terms += [radius, weights.ctypes.data + weights.strides[0] * np.arange(len(on))]
        stage.call("blur", on, *terms)
        job.add(stage)
        job.note("blur", on, lambda: sigma[:, 0])


@dataclasses.dataclass(frozen=True)
class RandomErasing(ImageStep):
    """Overwrites a random box in a share `p` of the images. Masks keep their values.

    Attributes:
        scale: The range of the box's share of the area.
        ratio: The range of its height over its width.
        value: One number, one for each channel, or "random" for standard normal noise.
        inplace: Changes nothing.
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: Numbers | str = 0
    inplace: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        noise = isinstance(self.value, str) and self.value == "random"
        arguments.store(
            self,
            p=arguments.number("p", self.p, 0, 1),
            scale=arguments.interval("scale", self.scale, 0, 1),
            ratio=arguments.interval("ratio", self.ratio, 1e-4, 1e4),
            value="random" if noise else arguments.floats("value, unless 'random',", self.value),
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        if self.value != "random":
            spec.check_channels("value", self.value)
        if spec.dtype == np.uint8 and not set(np.ravel(self.value).tolist()) <= set(range(256)):
            raise ValueError(
                f"RandomErasing cannot write {self.value!r} into uint8 images. Put it after "
                "Normalize, or give whole numbers from 0 to 255."
            )
        return spec

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws, sizes = job.draw(self, 2 * TRIES + 4), job.sizes
        widths, heights = tried_sides(draws, sizes, self.scale, self.ratio)
        fits = (heights < sizes[:, :1]) & (widths < sizes[:, 1:])
        boxes, found = first_fit(fits, heights, widths)
        boxes = np.hstack([below(draws[:, -4:-2], sizes - boxes + 1), boxes])
        erased, seeds = on & found & (draws[:, -2] < self.p), below(draws[:, -1], 2**32)
        line = None
        if self.value != "random":  # NumPy is slow to repeat a single pixel.
            line = np.tile(np.array(self.value, job.dtype), (sizes[:, 1].max(), 1))
            line = np.broadcast_to(line, (len(line), job.channels))
            line = line.copy("F" if job.layout == "CHW" else "C")
        job.add(_EraseStage((boxes * erased[:, None]).tolist(), seeds, line, job.layout))
        job.note("erase", erased, lambda: boxes)


@dataclasses.dataclass
class _EraseStage(Stage):
    boxes: list[list[int]]
    seeds: np.ndarray
    line: np.ndarray | None
    layout: str

    def __call__(self, images: Any, run: slice, failures: batch.Failures) -> Any:
        for at, (top, left, height, width) in enumerate(self.boxes[run]):
            if height:
                image = images[at].transpose(1, 2, 0) if self.layout == "CHW" else images[at]
                box = image[top : top + height, left : left + width]
                if self.line is None:
                    rng = np.random.default_rng(self.seeds[run.start + at])
                    box[:] = rng.standard_normal(box.shape, np.float32)
                else:
                    box[:] = self.line[:width]
        return images


def _type(name: Any) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # This can take two seconds.

    return np.dtype(ml_dtypes.bfloat16)


@dataclasses.dataclass(frozen=True)
class Normalize(DeterministicStep):
    """`(x / 255 - mean) / std`, with one number for all channels or one for each.

    `dtype` is "float32", "float16" or "bfloat16", and `layout` is "HWC" or "CHW".
    """

    mean: Numbers = 0
    std: Numbers = 1
    dtype: npt.DTypeLike | tf.DType | torch.dtype = "float32"
    layout: str = "HWC"

    def __post_init__(self) -> None:
        mean, std = arguments.floats("mean", self.mean), arguments.floats("std", self.std)
        if min(std) < 1e-6:
            raise ValueError(f"std must be positive, not {self.std!r}.")
        if max(mean) > 1:
            raise ValueError(
                f"mean={self.mean!r} is on the scale of 0 to 255, but Normalize divides the pixels "
                "by 255 first. Divide mean and std by 255."
            )
        if min(mean) > 0 and min(std) > 2:
            raise ValueError(
                f"std={self.std!r} is on the scale of 0 to 255, and mean is not. Normalize divides "
                "the pixels by 255 first, so divide std by 255."
            )
        # The types of NumPy, TensorFlow, JAX and PyTorch each keep their name in another place.
        name = getattr(self.dtype, "name", getattr(self.dtype, "__name__", str(self.dtype)))
        dtype = arguments.choice("dtype", name.removeprefix("torch."), *FLOATS)
        arguments.choice("layout", self.layout, "HWC", "CHW")
        arguments.store(self, mean=mean, std=std, dtype=dtype)

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("mean", self.mean)
        spec.check_channels("std", self.std)
        if spec.dtype != np.uint8:
            raise ValueError(
                f"Normalize takes uint8 images, and here they are {spec.dtype}. Normalise only "
                "once. For a source of float32, use towerfeed.Recipe(normalize=None, mean=, std=)."
            )
        return dataclasses.replace(spec, dtype=_type(self.dtype), layout=self.layout)

    def plan(self, job: Job, on: np.ndarray) -> None:
        job.render(Normalization(self.mean, self.std), _type(self.dtype), self.layout)
