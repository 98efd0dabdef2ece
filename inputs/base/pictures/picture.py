"""Image files (PNG, JPEG and so on) to pixels, through Pillow."""

import io

import numpy as np
from PIL import Image, ImageOps

from towerfeed.inputs.base.errors import DataError


def decode(
    data: bytes, name: str, size: tuple[int, int] | None = None, channels: int | None = None
) -> np.ndarray:
    """uint8 [height, width, channels], upright. By default grey has 1 channel and colour 3."""
    try:
        with Image.open(io.BytesIO(data)) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no fixed range")
            grey = channels == 1 if channels else Image.getmodebase(image.mode) == "L"
            image = image.convert("L" if grey else "RGB")
            if size is not None:
                image = image.resize(size[::-1], Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            f"{name} is not a readable image ({error}). Replace it, or remove it."
        ) from error
