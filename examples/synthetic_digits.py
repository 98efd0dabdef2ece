"""Draws synthetic digits in MNIST's file layout, for trying towerfeed without a download.

python examples/synthetic_digits.py FOLDER
"""

import os
import sys

import numpy as np
from PIL import Image, ImageDraw

from towerfeed.datasets.formats import idx

# Each digit is one pen stroke through points (x, y) of a 5 x 9 grid.
STROKES = [
    "20 01 04 07 28 47 44 41 20",
    "12 20 28",
    "01 20 41 43 08 48",
    "00 30 42 24 46 38 08",
    "38 30 05 45",
    "40 00 04 34 46 38 08",
    "30 12 05 07 28 47 45 24 05",
    "00 40 18",
    "24 02 20 42 06 28 46 24",
    "43 24 03 01 20 41 44 38",
]


def draw(digit: int, rng: np.random.Generator) -> np.ndarray:
    points = np.array([divmod(int(point), 10) for point in STROKES[digit].split()], np.float64)
    points = (points - [2, 4] + rng.normal(0, 0.25, points.shape)) * [5.5, 4.5]
    points = points @ (np.eye(2) + rng.normal(0, 0.12, (2, 2))) + 28
    image = Image.new("L", (56, 56))
    ImageDraw.Draw(image).line(points.ravel().tolist(), 255, int(rng.integers(3, 7)), "curve")
    return np.asarray(image.reduce(2))


def main(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    rng = np.random.default_rng(0)
    for stem, count in (("train", 12_000), ("t10k", 2_000)):
        labels = rng.integers(0, 10, count, np.uint8)
        images = np.stack([draw(label, rng) for label in labels])
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            # "x" refuses to overwrite the real MNIST, which has the same file names.
            with open(os.path.join(folder, f"{stem}-{name}-ubyte"), "xb") as file:
                file.write(idx.encode(array))
    print(f"Drew 14,000 SYNTHETIC digits in {folder}. They are not MNIST, only laid out like it.")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(sys.argv[1])
