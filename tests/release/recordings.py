"""Where the recordings are, and the values that their inputs are made of."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np

RELEASES = ("4badb16", "09bda0f")


def folder_of(release):
    return Path(__file__).parents[1] / "fixtures" / f"release_{release}"


def recorded(release, name):
    return json.loads((folder_of(release) / f"{name}.json").read_text())


def noise(name, *shape):
    """Bytes that only `name` and the shape decide."""
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.uint8).reshape(shape).copy()


def labelled(name, count, shape, classes=10):
    return noise(name, count, *shape), noise(f"{name} labels", count) % classes
