"""affNIST's MATLAB files: one struct, `affNISTdata`, with one example a column."""

from typing import IO, NamedTuple

import numpy as np

from towerfeed.datasets.formats.header import REPLACE
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError

SIDE = 40
_BORDER = 6
MAX_BYTES = 2**32


class Digits(NamedTuple):
    """`kind` is "transformed", "centred" (MNIST with a border) or "original" (28 x 28)."""

    images: np.ndarray
    labels: np.ndarray
    kind: str


def read(stream: IO[bytes], name: str) -> Digits:
    loadmat = optional("scipy.io", "affnist").loadmat
    try:
        struct = loadmat(stream, variable_names=["affNISTdata"])["affNISTdata"][0, 0]
        pixels, labels = struct["image"].T, struct["label_int"].ravel()
        if pixels.shape[1] == 28 * 28:
            return Digits(pixels, labels, "original")
        images = pixels.astype(np.uint8, copy=False).reshape(len(pixels), SIDE, SIDE, 1)
        if pixels.dtype != np.uint8 and not np.array_equal(images.reshape(pixels.shape), pixels):
            raise ValueError("its pixels are not whole numbers from 0 to 255")
        if len(labels) != len(images) or not len(images):
            raise ValueError(f"it has {len(images)} images and {len(labels)} labels")
        if not np.isin(labels, range(10)).all():
            raise ValueError("its labels are not all digits")
    except Exception as error:  # SciPy raises many kinds for a damaged file.
        raise DataError(
            f"{name} is not a whole affNIST file ({type(error).__name__}: {error}). {REPLACE}"
        ) from error
    inked = images.max(axis=0)
    inked[_BORDER:-_BORDER, _BORDER:-_BORDER] = 0
    field = "human_readable_transform"
    varied = field in struct.dtype.names and np.ptp(struct[field], axis=1).any()
    return Digits(
        images, labels.astype(np.int32), "transformed" if inked.any() or varied else "centred"
    )
