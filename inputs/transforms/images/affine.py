"""The steps that turn, shift, scale and shear."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.transforms.draws import between
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation, Numbers
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.kernels import KernelStage
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.images.step import ImageStep

_MOST_SHEAR = 89
_FARTHEST = 2**20


def _angles(name: str, given: Any, most: float) -> tuple[float, float]:
    if not np.ndim(given):
        reach = arguments.number(name, given, 0, most)
        given = 0 - reach, reach
    return arguments.interval(name, given, -most, most)


def _pair(name: str, given: Any, low: float, high: float) -> tuple[float, float] | None:
    if given is not None and np.shape(given) != (2,):
        raise ValueError(f"{name} must be (x, y) or None, not {given!r}.")
    return None if given is None else arguments.floats(name, given, low, high)


class _Warping(ImageStep):
    degrees: Numbers
    interpolation: Interpolation
    fill: Numbers | None
    center: Numbers | None

    def __post_init__(self) -> None:
        known = "nearest", "bilinear", "bicubic"
        arguments.store(
            self,
            degrees=_angles("degrees", self.degrees, _FARTHEST),
            interpolation=arguments.interpolation(self.interpolation, *known),
            fill=arguments.fill(self.fill),
            center=_pair("center", self.center, -_FARTHEST, _FARTHEST),
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        return super().after(spec).resized(spec.size)

    def _inverse(
        self, job: Job, clockwise: np.ndarray, shift: Any = 0, scale: Any = 1, shear: Any = (0, 0)
    ) -> np.ndarray:
        """[rows, 2, 3], from an output's (x, y, 1) to the input's. Angles are in degrees."""
        turn, (across, down) = np.radians(clockwise), np.radians(shear)
        a, c = np.cos(turn - down) / np.cos(down), np.sin(turn - down) / np.cos(down)
        b, d = -a * np.tan(across) - np.sin(turn), np.cos(turn) - c * np.tan(across)
        linear = (np.array([d, -b, -c, a]) / scale).round(15).T.reshape(-1, 2, 2)
        centre = job.sizes[:, ::-1] / 2 if self.center is None else np.array([self.center])
        return np.dstack([linear, centre - (linear * (centre + shift)[:, None]).sum(2)])

    def _warp(self, job: Job, on: np.ndarray, inverse: np.ndarray) -> None:
        stage = KernelStage(job)
        stage.warp(str(self.interpolation), on, inverse, self.fill)
        job.add(stage)


@dataclasses.dataclass(frozen=True)
class RandomRotation(_Warping):
    """Turns anticlockwise by an angle in the range `degrees`, or within ± one number.

    Attributes:
        interpolation: "nearest", "bilinear" or "bicubic".
        expand: Makes the image large enough to hold all of itself, if it turns about its middle.
        center: The (x, y) to turn about; the middle by default.
        fill: The level of what is uncovered, or one for each channel.
    """

    degrees: Numbers
    interpolation: Interpolation = "nearest"
    expand: bool = False
    center: Numbers | None = None
    fill: Numbers | None = 0

    def after(self, spec: ImageSpec) -> ImageSpec:
        return super().after(spec).resized(None if self.expand else spec.size)

    def plan(self, job: Job, on: np.ndarray) -> None:
        angles = between(job.draw(self, 1)[:, 0], self.degrees)
        job.note("angle", on, lambda: angles)
        inverse, sides = self._inverse(job, -(angles % 360)), job.sizes[:, ::-1]
        if not self.expand:
            return self._warp(job, on, inverse)
        linear, origin = inverse[..., :2], inverse[..., 2]
        reach = linear * sides[:, None]
        low, high = origin + reach.clip(max=0).sum(2), origin + reach.clip(0).sum(2)
        grown = np.ceil(high) - np.floor(low)
        if self.center is None:  # A quarter turn only swaps the sides, as in Pillow.
            grown = np.where(angles[:, None] % 90, grown, np.rint(high - low))
        origin -= (linear * (grown - sides)[:, None] / 2).sum(2)
        sizes = grown[:, ::-1].astype(np.int64)
        lack = (sizes - job.sizes).clip(0) * on[:, None]
        job.pad(np.dstack([0 * lack, lack]), self.fill)  # A warp keeps the size.
        self._warp(job, on, inverse)
        job.crop(on, 0 * sizes, sizes)


@dataclasses.dataclass(frozen=True)
class RandomAffine(_Warping):
    """Shears, scales and turns clockwise about `center`, and then shifts. The size is kept.

    Attributes:
        translate: The largest shift, as shares of the width and the height.
        scale: The range of the scale.
        shear: Degrees along x, as `degrees` is given, or four numbers: the ranges along x and y.

    The other arguments are as for RandomRotation.
    """

    degrees: Numbers
    translate: Numbers | None = None
    scale: tuple[float, float] | None = None
    shear: Numbers | None = None
    interpolation: Interpolation = "nearest"
    fill: Numbers | None = 0
    center: Numbers | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shear: Any = 0 if self.shear is None else self.shear
        shears = (shear[:2], shear[2:]) if np.shape(shear) == (4,) else (shear, 0)
        arguments.store(
            self,
            translate=_pair("translate", self.translate, 0, 1) or (0.0, 0.0),
            scale=arguments.interval(
                "scale", (1, 1) if self.scale is None else self.scale, 0.01, 100
            ),
            shear=tuple(end for ends in shears for end in _angles("shear", ends, _MOST_SHEAR)),
        )

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws = job.draw(self, 6)
        angles, scales = between(draws[:, 0], self.degrees), between(draws[:, 3], self.scale)
        shifts = np.rint((2 * draws[:, 1:3] - 1) * (job.sizes[:, ::-1] * self.translate))
        shears = between(draws[:, 4:], np.array(self.shear).reshape(2, 2).T)
        self._warp(job, on, self._inverse(job, angles, shifts, scales, shears.T))
        job.note("affine", on, lambda: np.column_stack([angles, shifts, scales, shears]))
