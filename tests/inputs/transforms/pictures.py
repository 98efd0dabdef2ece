"""Images for the steps' tests, and one step of a feed with what was drawn for it."""

import io
import re
import types

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import towerfeed
from tests.support import ROOT

SIZES = [(60, 80), (75, 50), (64, 64), (41, 97), (90, 33), (48, 49)]


def picture(seed, size=(40, 52), channels=3):
    """Patches of colour with noise on them, in a range of levels of its own."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8)).resize(size[::-1])
    pixels = np.asarray(coarse) * rng.uniform(0.6, 1.1) + rng.normal(10, 8, (*size, 3))
    return pixels.clip(0, 255).astype(np.uint8)[..., :channels]


def pictures(count=6, size=(40, 52), channels=3):
    return np.stack([picture(seed, size, channels) for seed in range(count)])


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def files(sizes=SIZES):
    return [encoded(picture(i, size), ["JPEG", "PNG"][i % 2]) for i, size in enumerate(sizes)]


def opened(image):
    """A file or an array, in Pillow."""
    if isinstance(image, bytes):
        return Image.open(io.BytesIO(image)).convert("RGB")
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


def feed_of(images, recipe, batch_size=12, columns=None, **options):
    layout = "HWC" if getattr(images, "ndim", 0) == 4 and images.shape[3] <= 3 else None
    source = towerfeed.from_arrays({"image": images} | (columns or {}), layout=layout)
    return towerfeed.Feed(source, batch_size, recipe=recipe, **{"seed": 3} | options)


def explained(feed, key="image"):
    """(row of the source, output, draws) for each real row of step 0."""
    rows = zip(next(feed.numpy())[key], feed.explain(0), strict=True)
    return [(row["index"], out, row["draws"]) for out, row in rows if row["index"] >= 0]


def distance(ours, right):
    right = np.atleast_3d(np.asarray(right))
    assert np.atleast_3d(ours).shape == right.shape
    return np.abs(np.atleast_3d(ours).astype(float) - right).max()


def pages(*names):
    """What the code on these pages of the reference defines."""
    scope = {}
    for name, count in (("order", 1), ("photo-draws", None), *((name, None) for name in names)):
        text = (ROOT / f"docs/reference/{name}.md").read_text()
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)[:count]), scope)
    return types.SimpleNamespace(**scope)


def near(pairs):
    return [(name, value if value is None else pytest.approx(value)) for name, value in pairs]


def ramps(size=(23, 31)):
    """An image that is the same with every version of every library."""
    y, x, c = np.indices((*size, 3))
    return ((y * y + 5 * x * (c + 1) + x * y * c) % 211 + 20).astype(np.uint8)


def pillow_op(image, name, amount, kind, fill):
    """One of RandAugment's operations."""
    warps = {
        "ShearX": lambda: (1, amount, 0, 0, 1, 0),
        "ShearY": lambda: (1, 0, 0, amount, 1, 0),
        "TranslateX": lambda: (1, 0, -amount, 0, 1, 0),
        "TranslateY": lambda: (1, 0, 0, 0, 1, -amount),
    }
    if name in warps:
        return image.transform(image.size, Image.AFFINE, warps[name](), kind, fillcolor=fill)
    if name == "Rotate":
        return image.rotate(amount, kind, fillcolor=fill)
    if hasattr(ImageEnhance, name):
        return getattr(ImageEnhance, name)(image).enhance(amount)
    if name == "Identity":
        return image
    if name == "SolarizeAdd":
        return image.point(lambda level: level + amount * (level < 128))
    if name == "Posterize":  # Pillow refuses 0 bits.
        return image.point(lambda level: level >> 8 - amount << 8 - amount)
    return getattr(ImageOps, name.lower())(image, *[] if amount is None else [amount])
