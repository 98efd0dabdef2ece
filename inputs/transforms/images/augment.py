"""RandAugment, timm's too, and TrivialAugment: random picks from a list of operations."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.transforms.draws import below
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation, Numbers
from towerfeed.inputs.transforms.images.job import Job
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
_KERNELS = {
    **_BLENDS,
    **{name: name.lower() for name in _OPS[-4:]},
    "Invert": "solarize",  # from level 0 on
    "SolarizeAdd": "solarize_add",
}
_FILTERS = ("nearest", "bilinear", "bicubic")
_IMAGENET_MEAN = (124, 116, 104)
_MOST_OPS, _MOST_BINS, _MOST_MAGNITUDE = 64, 2**16, 1000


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
        bins = integer("num_magnitude_bins", self.num_magnitude_bins, 2, _MOST_BINS)
        arguments.store(
            self,
            num_magnitude_bins=bins,
            interpolation=arguments.interpolation(self.interpolation, *_FILTERS),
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
        amounts |= dict.fromkeys(("Identity", "AutoContrast", "Equalize"))
        _apply(job, on, chosen, amounts, {str(self.interpolation): True}, self.fill)


def _apply(
    job: Job,
    on: np.ndarray,
    chosen: dict[str, np.ndarray],
    amounts: dict[str, Any],
    filters: dict[str, Any],
    fill: Numbers | None,
) -> None:
    """Plans operations by name. All values broadcast to [rows, turns].

    `chosen` says where each is applied, and `filters` where a warp would use each interpolation.
    """
    warped = np.any([chosen[name] for name in _WARPS], 0)
    stage = KernelStage(job, warped.shape[1])
    for name in chosen.keys() & _KERNELS.keys():
        stage.call(_KERNELS[name], chosen[name], 0 if amounts[name] is None else amounts[name])
    matrix = _matrix(job.sizes, *(amounts[name] * chosen[name] for name in _WARPS))
    for interpolation, where in filters.items():
        stage.warp(interpolation, warped & where, matrix, fill)
    job.add(stage)

    def picked(row: int) -> list[tuple[str, Any]]:
        return [
            (name, np.broadcast_to(amounts[name], warped.shape).item(row, turn))
            for turn in range(warped.shape[1])
            for name in chosen
            if chosen[name][row, turn]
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

    @staticmethod
    def timm(
        config: str, *, interpolation: Interpolation = "random", fill: Numbers = _IMAGENET_MEAN
    ) -> TimmRandAugment:
        """timm's RandAugment, from its string, such as "rand-m9-mstd0.5-inc1".

        It has other operations than torchvision's, and its magnitude is of 10, not of 30. With
        "random", each warp is bilinear or bicubic. timm's `fill` is the data's mean, of 255.
        """
        return TimmRandAugment(**_timm_sections(config), interpolation=interpolation, fill=fill)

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


@dataclasses.dataclass(frozen=True)
class TimmRandAugment(ColourStep):
    """What `RandAugment.timm` gives. The first fields are the sections of timm's string."""

    m: int = 10
    n: int = 2
    p: float = 0.5
    mstd: float = 0.0
    mmax: int = 10
    inc: bool = False
    interpolation: Interpolation = "random"
    fill: Numbers | None = _IMAGENET_MEAN

    def __post_init__(self) -> None:
        arguments.store(
            self,
            m=integer("m", self.m, 0, _MOST_MAGNITUDE),
            n=integer("n", self.n, 0, _MOST_OPS),
            p=arguments.number("p", self.p, 0, 1),
            mstd=arguments.number("mstd", self.mstd, 0, math.inf),
            mmax=integer("mmax", self.mmax, 0, _MOST_MAGNITUDE) or 10,
            inc=bool(integer("inc", self.inc or 0)),
            interpolation=arguments.interpolation(self.interpolation, "random", *_FILTERS),
            fill=arguments.fill(self.fill),
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        spec.check_channels("fill", self.fill)
        return super().after(spec).resized(spec.size)

    def plan(self, job: Job, on: np.ndarray) -> None:
        draws = job.draw(self, 6 * self.n).reshape(len(on), self.n, 6)
        pick, chance, side, smooth, radius, angle = np.moveaxis(draws, 2, 0)
        normal = np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)
        magnitude = self.m * radius if self.mstd > 100 else self.m + self.mstd * normal
        level = magnitude.clip(0, self.mmax) / 10
        signed = np.where(side < 0.5, -level, level)
        bits, levels, added = (below(level, reach) for reach in (4, 256, 110))
        blend = np.maximum(0.1, 1 + signed * 0.9) if self.inc else level * 1.8 + 0.1
        amounts = {  # Their order is stream data.
            **dict.fromkeys(("AutoContrast", "Equalize", "Invert")),
            "Rotate": signed * 30,
            "Posterize": (4 - bits if self.inc else bits).clip(0, 8),
            "Solarize": (256 - levels if self.inc else levels).clip(0, 256),
            "SolarizeAdd": np.minimum(added, 128),
            **dict.fromkeys(("Color", "Contrast", "Brightness", "Sharpness"), blend),
            **dict.fromkeys(("ShearX", "ShearY"), signed * 0.3),
            "TranslateX": signed * 0.45 * job.sizes[:, 1:],
            "TranslateY": signed * 0.45 * job.sizes[:, :1],
        }
        ops, applied = below(pick, len(amounts)), (chance < self.p) & on[:, None]
        chosen = {name: (ops == number) & applied for number, name in enumerate(amounts)}
        filters: dict[str, Any] = {str(self.interpolation): True}
        if self.interpolation == "random":
            filters = {"bilinear": smooth < 0.5, "bicubic": smooth >= 0.5}
        _apply(job, on, chosen, amounts, filters, self.fill)


def _timm_sections(config: object) -> dict[str, Any]:
    """The fields of a TimmRandAugment that such a string gives."""
    kind, *sections = str(config).split("-")
    found: dict[str, Any] = {}
    for section in sections if kind == "rand" else [""]:
        match = re.fullmatch(r"(m|n|mmax|inc)(\d+)|(p|mstd)(\d+\.?\d*)", section)
        if not match or (name := match[1] or match[3]) in found:
            raise ValueError(
                f"RandAugment.timm cannot take {section or kind!r} in {config!r}. Write 'rand' and "
                "then, once each, any of m, n, mmax and inc with a whole number, and p and mstd "
                "with any number: 'rand-m9-mstd0.5-inc1'. For timm's other policies and sets of "
                "operations, call timm in MapRows(fn, processes=2)."
            )
        found[name] = int(match[2]) if match[1] else float(match[4])
    return found
