"""The steps that change colours, or blur."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import sides
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.filters import MAX_RADIUS
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.job import Job, between
from towerfeed.inputs.transforms.images.retouch import Retouch
from towerfeed.inputs.transforms.images.step import ImageStep

_JITTERS = ("brightness", "contrast", "saturation", "hue")
_SIGMAS = 5  # Weights further out than this add up to less than a thousandth of a level.


class ColourStep(ImageStep):
    def after(self, form: Form) -> Form:
        if form.channels not in (1, 3):
            raise ValueError(
                f"{type(self).__name__} takes RGB or grey images, and these have {form.channels} "
                "channels. Drop the step, or the further channels."
            )
        return super().after(form)


@dataclasses.dataclass(frozen=True)
class ColorJitter(ColourStep):
    """Changes brightness, contrast, saturation and hue, in a random order.

    Each is (low, high), or one number x. That means a factor from max(0, 1 - x) to 1 + x, or for
    `hue` a shift from -x to x, which is at most half a turn.
    """

    brightness: Any = None
    contrast: Any = None
    saturation: Any = None
    hue: Any = None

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
        draws, stage, drawn = job.draw(self, 8), Retouch(job, 4), {}
        turns = draws[:, 4:].argsort(1, kind="stable")
        for number, name in enumerate(_JITTERS):
            if (ends := getattr(self, name)) is not None:
                values = drawn[name] = between(draws[:, number], ends)
                term = (values * 255).astype(np.int64) if name == "hue" else values
                stage.order(name, (turns == number) & on[:, None], term[:, None])
        job.add(stage)

        def changes(row: int) -> list[tuple[str, float]]:
            names = [_JITTERS[number] for number in turns[row]]
            return [(name, float(drawn[name][row])) for name in names if name in drawn]

        job.note("jitter", on, lambda: map(changes, range(len(on))))


@dataclasses.dataclass(frozen=True)
class RandomGrayscale(ColourStep):
    """Makes a share `p` of the images grey. They keep their channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        arguments.store(self, p=arguments.number("p", self.p, 0, 1))

    def plan(self, job: Job, on: np.ndarray) -> None:
        grey, stage = job.draw(self, 1)[:, 0] < self.p, Retouch(job)
        stage.order("saturation", grey & on, 0.0)
        job.add(stage)
        job.note("grayscale", on, lambda: grey)


@dataclasses.dataclass(frozen=True)
class GaussianBlur(ImageStep):
    """Blurs, with the image reflected at its edges.

    Attributes:
        kernel_size: An odd side, or (width, height).
        sigma: The standard deviation in pixels, or the range of a uniform one.
    """

    kernel_size: Any
    sigma: Any = (0.1, 2.0)

    def __post_init__(self) -> None:
        size, sigma = sides("kernel_size", self.kernel_size), arguments.floats("sigma", self.sigma)
        if any(side % 2 == 0 or side // 2 > MAX_RADIUS for side in size):
            raise ValueError(
                f"kernel_size must be odd and at most {2 * MAX_RADIUS + 1}, not {self.kernel_size}."
            )
        sigma = arguments.interval("sigma", sigma * 2 if len(sigma) == 1 else sigma, 1e-6, 1e6)
        arguments.store(self, kernel_size=size, sigma=sigma)

    def plan(self, job: Job, on: np.ndarray) -> None:
        sigma, stage, terms = between(job.draw(self, 1), self.sigma), Retouch(job), []
        for side in self.kernel_size[::-1]:
            weights = np.exp(-0.5 * (np.arange(side // 2 + 1) / sigma) ** 2)
            weights = (weights / (2 * weights.sum(1, keepdims=True) - 1)).astype(np.float32)
            stage.held.append(weights)
            radius = np.minimum(side // 2, np.ceil(_SIGMAS * sigma[:, 0]).astype(np.int64))
            terms += [radius, weights.ctypes.data + weights.strides[0] * np.arange(len(on))]
        stage.order("blur", on, *terms)
        job.add(stage)
        job.note("blur", on, lambda: sigma[:, 0])
