"""From uint8 to the floats that a model takes."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.pictures.levels import FLOATS, Levels
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.geometry import Fixed
from towerfeed.inputs.transforms.images.job import Job


def _type(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # This can take two seconds.

    return np.dtype(ml_dtypes.bfloat16)


@dataclasses.dataclass(frozen=True)
class Normalize(Fixed):
    """`(x / 255 - mean) / std`, with one number for all channels or one for each.

    `dtype` is "float32", "float16" or "bfloat16", and `layout` is "HWC" or "CHW".
    """

    mean: Any = 0
    std: Any = 1
    dtype: Any = "float32"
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
        if (dtype := name.removeprefix("torch.")) not in FLOATS:
            raise ValueError(f"dtype must be one of {FLOATS}, not {self.dtype!r}.")
        if self.layout not in ("HWC", "CHW"):
            raise ValueError(f"layout must be 'HWC' or 'CHW', not {self.layout!r}.")
        arguments.store(self, mean=mean, std=std, dtype=dtype)

    def after(self, form: Form) -> Form:
        form.check_channels("mean", self.mean)
        form.check_channels("std", self.std)
        if form.dtype != np.uint8:
            raise ValueError(
                f"Normalize takes uint8 images, and here they are {form.dtype}. Normalise only "
                "once. For a source of float32, use towerfeed.Recipe(normalize=None, mean=, std=)."
            )
        return dataclasses.replace(form, dtype=_type(self.dtype), layout=self.layout)

    def plan(self, job: Job, on: np.ndarray) -> None:
        job.render(Levels(self.mean, self.std), _type(self.dtype), self.layout)
