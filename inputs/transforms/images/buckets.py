"""Gives all of a step's images one size, of about their own aspect."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np

from towerfeed.inputs.base import checks
from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.transforms.draws import below
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.arguments import Interpolation
from towerfeed.inputs.transforms.images.job import Job
from towerfeed.inputs.transforms.images.spec import ImageSpec, image_of
from towerfeed.inputs.transforms.images.step import ImageStep
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs

_PAIR = Column((2,), np.int64)


@dataclasses.dataclass(frozen=True)
class ResizeToBucket(ImageStep):
    """Resizes each image to cover its step's size, and crops it: at random, or the centre.

    The Feed must `group_by` the image. It adds `original_size`, unless the rows have one, and
    `crop_offset`, the crop's top and left in the resized image.

    Attributes:
        sizes: (height, width) of each bucket. A step takes the first that is nearest, in log
            aspect, to the lower median of its stored images, over all ranks.
    """

    sizes: Sequence[Sequence[int]]
    interpolation: Interpolation = "bilinear"

    adds: ClassVar[Schema] = {"original_size": _PAIR, "crop_offset": _PAIR}

    def __post_init__(self) -> None:
        given: Any = self.sizes.tolist() if isinstance(self.sizes, np.ndarray) else self.sizes
        listed = isinstance(given, (list, tuple)) and len(given)
        if not listed or not all(isinstance(s, (list, tuple)) and len(s) == 2 for s in given):
            raise ValueError(
                "sizes must be a list of (height, width), such as [(512, 512), (448, 576)], not "
                f"{self.sizes!r}."
            )
        arguments.store(
            self,
            sizes=tuple(checks.sides("sizes", size) for size in given),
            interpolation=arguments.resizing(self.interpolation, True)["interpolation"],
        )

    def after(self, spec: ImageSpec) -> ImageSpec:
        only = arguments.size(self.sizes[0]) if len(self.sizes) == 1 else None
        return dataclasses.replace(super().after(spec).resized(only), by_chance=False)

    def needs(self, context: BindContext) -> Needs:
        key, stored = context.group_by, context.stored
        files = [name for name, column in stored.items() if column.is_text and not column.shape]
        image = image_of(context)
        if key is None or key not in files or (image in files and key != image):
            wanted = image if image in files else None
            raise ValueError(
                "ResizeToBucket needs steps whose images are alike in aspect. "
                + (
                    f"Pass Feed(..., group_by={wanted!r})."
                    if wanted
                    else "It takes no clips. Give Feed encoded images, and their key as `group_by`."
                )
            )
        return Needs(plans=frozenset([_Bucket(self.sizes, key)]))

    def plan(self, job: Job, on: np.ndarray) -> None:
        size = np.array([job.rows.longest[side] for side in _sides(self.sizes)])
        before, known = job.sizes, job.rows.columns.get("original_size") is not None
        if known and (own := job.rows["original_size"]).shape == before.shape:
            before = own.astype(np.int64)
        covers = (size[axis] * job.sizes // job.sizes[:, [axis]] for axis in range(2))
        job.resize(on, np.maximum(*covers), str(self.interpolation))
        corners = self._corners(job, job.sizes - size) * on[:, None]
        job.crop(on, corners, size)
        job.added |= {"original_size": before.copy(), "crop_offset": corners}
        job.note("crop", on, lambda: np.hstack([corners, job.sizes]))

    def _corners(self, job: Job, slack: np.ndarray) -> np.ndarray:
        return below(job.draw(self, 2), slack + 1)

    def in_evaluation(self) -> tuple[ImageStep, ...]:
        return (_Central(self.sizes, self.interpolation),)


class _Central(ResizeToBucket):
    def _corners(self, job: Job, slack: np.ndarray) -> np.ndarray:
        return np.rint(slack / 2).astype(np.int64)


def _sides(sizes: Sequence[Sequence[int]]) -> tuple[str, str]:
    return f"height among {sizes}", f"width among {sizes}"


@dataclasses.dataclass(frozen=True)
class _Bucket:
    """The StepPlan that chooses among `sizes`. It is exact, so that all machines agree on ties."""

    sizes: Sequence[Sequence[int]]
    image: str

    keys, place = (), -1  # It depends on no other step.

    @property
    def sides(self) -> tuple[str, str]:
        return _sides(self.sizes)

    def __call__(self, rows: Rows, sizes: np.ndarray) -> Sequence[int]:
        if not len(sizes):
            return self.sizes[0]
        middle = np.argsort(sizes[:, 1] / sizes[:, 0])[(len(sizes) - 1) // 2]
        height, width = sizes[middle].tolist()
        ratios = [Fraction(wide * height, tall * width) for tall, wide in self.sizes]
        distances = [max(ratio, 1 / ratio) for ratio in ratios]
        return self.sizes[distances.index(min(distances))]
