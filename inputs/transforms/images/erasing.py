"""Random erasing."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.pictures import batch
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.geometry import TRIES, first_fit, tried_sides
from towerfeed.inputs.transforms.images.job import Job, below
from towerfeed.inputs.transforms.images.stages import Stage
from towerfeed.inputs.transforms.images.step import ImageStep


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
    value: Any = 0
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

    def after(self, form: Form) -> Form:
        if self.value != "random":
            form.check_channels("value", self.value)
        if form.dtype == np.uint8 and not set(self.value) <= set(range(256)):
            raise ValueError(
                f"RandomErasing cannot write {self.value!r} into uint8 images. Put it after "
                "Normalize, or give whole numbers from 0 to 255."
            )
        return form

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
        job.add(_Erase((boxes * erased[:, None]).tolist(), seeds, line, job.layout))
        job.note("erase", erased, lambda: boxes)


@dataclasses.dataclass
class _Erase(Stage):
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
