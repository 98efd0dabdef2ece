"""Image files that Pillow writes, and Pillow's answers for them."""

import io

import numpy as np
from PIL import Image, ImageOps

from towerfeed.inputs.pictures import batch


def noise(rng, height, width, channels=3):
    return rng.integers(0, 256, (height, width, channels), np.uint8)


def saved(pixels, kind="JPEG", orientation=None, **options):
    if isinstance(pixels, np.ndarray):
        pixels = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    pixels.save(file, kind, **options)
    return file.getvalue()


def any_jpeg(rng, longest=90):
    """Any size, sampling, restart interval and turn. Some are grey, some progressive."""
    channels = rng.choice([1, 3, 3, 3])
    return saved(
        noise(rng, *rng.integers(1, longest, 2), channels),
        orientation=rng.choice([None, None, *range(1, 9)]),
        quality=int(rng.integers(20, 98)),
        subsampling=int(rng.integers(3)) if channels == 3 else 0,
        progressive=bool(rng.random() < 0.15),
        restart_marker_blocks=int(rng.choice([0, 0, 0, 1, 1, 2, 3])),
    )


def by_pillow(data, mode="RGB"):
    return np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode))


def any_span(rng, side):
    start = int(rng.integers(side))
    return start, int(rng.integers(1, side - start + 1))


def any_geometry(rng, size, window):
    (top, height), (left, width) = (any_span(rng, side) for side in size)
    slack = rng.integers(0, 20, 2) * rng.integers(0, 2, 2)
    corner = rng.integers(0, slack + 1)
    return [top, left, height, width, *(slack + window), *corner, rng.integers(2)]


def crop(data, top, left, height, width, channels=3):
    out = np.full((1, height, width, channels), 7, np.uint8)
    failures = batch.render([data], [[top, left, height, width, height, width, 0, 0, 0]], out)
    return out[0], failures
