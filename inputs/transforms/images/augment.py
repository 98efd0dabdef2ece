"""RandAugment and TrivialAugment: random picks from one list of operations."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation, Numbers
from towerfeed.inputs.transforms.images.job import Job, below
from towerfeed.inputs.transforms.images.kernels import KernelStage
from towerfeed.inputs.transforms.images.pixels import ColourStep
from towerfeed.inputs.transforms.images.spec import ImageSpec

_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_OPS = ("Identity", *_WARPS, *_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")
_MOST_OPS, _MOST_BINS = 64, 2**16


class _Limits(NamedTuple):
    """The magnitudes of the last bin. `shift` is pixels: one number, or [rows, 2] for y and x."""

    shear: float
    shift: Any
    degrees: float
    blend: float
    bits: int


class _Augment(ColourStep):
    num_magnitude_bins: int
    interpolation: Interpolation
    fill: Numbers | None

    def __post_init__(self) -> None:
        known = "nearest", "bilinear", "bicubic"
        bins = integer("num_magnitude_bins", self.num_magnitude_bins, 2, _MOST_BINS)
        arguments.store(
            self,
            num_magnitude_bins=bins,
            interpolation=arguments.interpolation(self.interpolation, *known),
            fill=arguments.fill(self.fill),
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        return super().after(spec).resized(spec.size)

    def _plan(
        self, job: Job, on: np.ndarray, draws: np.ndarray, bins: Any, limits: _Limits
    ) -> None:
        """`draws` is [rows, turns, 2 or more]: for the operation, and for its sign."""
        ops, last = below(draws[..., 0], len(_OPS)), self.num_magnitude_bins - 1
        chosen = {name: (ops == number) & on[:, None] for number, name in enumerate(_OPS)}
        signed = np.where(draws[..., 1] < 0.5, -1, 1) * bins / last
        shift = np.broadcast_to(limits.shift, job.sizes.shape)
        amounts = {
            "ShearX": signed * limits.shear,
            "ShearY": signed * limits.shear,
            # The small addition keeps a whole number of pixels whole.
            "TranslateX": np.trunc(signed * (shift[:, 1:] + 1e-9)),
            "TranslateY": np.trunc(signed * (shift[:, :1] + 1e-9)),
            "Rotate": signed * limits.degrees,
            **dict.fromkeys(_BLENDS, 1 + signed * limits.blend),
            "Posterize": np.rint(8 - bins * limits.bits / last).astype(np.int64),
            "Solarize": 255 - 255 * bins // last,
        }
        stage = KernelStage(job, ops.shape[1])
        for name, kernel in _BLENDS.items():
            stage.call(kernel, chosen[name], amounts[name])
        for name in _OPS[-4:]:
            stage.call(name.lower(), chosen[name], amounts.get(name, 0))
        matrix = _matrix(job.sizes, *(amounts[name] * chosen[name] for name in _WARPS))
        warped = np.any([chosen[name] for name in _WARPS], 0)
        stage.warp(str(self.interpolation), warped, matrix, self.fill)
        job.add(stage)

        def picked(row: int) -> list[tuple[str, Any]]:
            names = enumerate(_OPS[number] for number in ops[row])
            return [
                (name, np.broadcast_to(amounts.get(name), ops.shape).item(row, turn))  # type: ignore[arg-type]
                for turn, name in names
            ]

        job.note("ops", on, lambda: map(picked, range(len(on))))


def _matrix(sizes: np.ndarray, *amounts: np.ndarray) -> np.ndarray:
    """Shears are about the top left corner, and turns about the centre. One amount is used."""
    shear_x, shear_y, right, down, degrees = amounts
    cos, sin = np.cos(np.radians(degrees)).round(15), np.sin(np.radians(degrees)).round(15)
    x, y = sizes[:, 1:] / 2, sizes[:, :1] / 2
    first = [cos, shear_x - sin, x - cos * x + sin * y - right]
    second = [shear_y + sin, cos, y - sin * x - cos * y - down]
    return np.stack([*first, *second], -1).reshape(*cos.shape, 2, 3)


@dataclasses.dataclass(frozen=True)
class RandAugment(_Augment):
    """`num_ops` random operations, each at bin `magnitude` of `num_magnitude_bins`.

    Warps use `interpolation` ("nearest", "bilinear" or "bicubic"), and `fill` what they uncover.
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Numbers | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.store(
            self,
            num_ops=integer("num_ops", self.num_ops, 0, _MOST_OPS),
            magnitude=integer("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1),
        )

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws = job.draw(self, 2 * self.num_ops).reshape(len(on), self.num_ops, 2)
        self._plan(job, on, draws, self.magnitude, _Limits(0.3, job.sizes * 150 / 331, 30, 0.9, 4))


@dataclasses.dataclass(frozen=True)
class TrivialAugmentWide(_Augment):
    """One of RandAugment's operations, at a random magnitude from a wider range."""

    num_magnitude_bins: int = 31
    interpolation: Interpolation = "nearest"
    fill: Numbers | None = None

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws = job.draw(self, 3)[:, None]
        bins = below(draws[..., 2], self.num_magnitude_bins)
        self._plan(job, on, draws, bins, _Limits(0.99, 32, 135, 0.99, 6))
