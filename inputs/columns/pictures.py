"""Which columns hold encoded pictures. Content decides, as names differ from tool to tool."""

import contextlib
import re
from typing import Any

import numpy as np

from towerfeed.inputs.pictures import picture

SAMPLED_ROWS = 8  # More than one, since the first may be damaged.


def holds_pictures(values: Any) -> bool:
    """Whether `values` is one bytes value a row, with an image file among the first."""
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "SO":
        return False
    for data in values[:SAMPLED_ROWS].tolist():
        with contextlib.suppress(picture.Unreadable):
            return bool(picture.size(data))
    return False


def named_as_mask(name: str) -> bool:
    """Such as "segmentation", "left_segmentation", "image/seg/encoded" or "mask.png"."""
    return bool(re.search(r"(?i)(?<![a-z])(seg(mentation)?|masks?)(?![a-z])", name))
