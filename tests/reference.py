"""The right answers in plain NumPy. The order is the code in docs/reference/order.md."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_names = {}
_page = (Path(__file__).parents[1] / "docs/reference/order.md").read_text()
exec("\n".join(re.findall(r"```python\n(.*?)```", _page, re.DOTALL)), _names)
order = SimpleNamespace(**_names)


def stream_rows(seed, n, count, start=0):
    epochs = range(start // n, (start + count) // n + 1)
    return np.concatenate([order.epoch_rows(seed, e, n) for e in epochs])[start % n :][:count]


def shifted(x, down, right):
    most = max(abs(down), abs(right))
    x, (h, w) = np.pad(x, [(most, most), (most, most), (0, 0)]), x.shape[:2]
    return x[most - down : most - down + h, most - right : most - right + w]


def augment(image, r, key=None, position=0, first_draw=0):
    """Recipe `r` on an HWC image, one step after another. With no key, it evaluates."""

    def integer(number, limit):
        return order.draw(key, position, first_draw + number, limit)

    def uniform(number, low, high):
        return low + (high - low) * integer(number, 2**24) / 2**24

    x = np.pad(image.astype(float), [(r.pad, r.pad), (r.pad, r.pad), (0, 0)])
    h, w = r.crop or x.shape[:2]
    top, left = (x.shape[0] - h) // 2, (x.shape[1] - w) // 2
    if key is not None:
        x = shifted(x, *(integer(axis, 2 * r.shift + 1) - r.shift for axis in (0, 1)))
        top, left = integer(2, x.shape[0] - h + 1), integer(3, x.shape[1] - w + 1)
    x = x[top : top + h, left : left + w]
    if key is not None:
        x = x[:, ::-1] if r.flip and integer(4, 2) else x
        brightness = uniform(5, -r.brightness, r.brightness)
        x = x + brightness
        means = (
            image.mean((0, 1), float) + brightness
            if r.contrast_about == "image"
            else x.mean((0, 1))
        )
        x = (x - means) * uniform(6, *(r.contrast or (1, 1))) + means
    if r.normalize == "standardize":
        x = (x - x.mean()) / max(x.std(), x.size**-0.5)
    x = (x / (255 if r.normalize == "scale" else 1) - np.array(r.mean or 0)) / np.array(r.std or 1)
    if key is not None and r.cutout:
        y0, x0 = integer(7, h) - r.cutout // 2, integer(8, w) - r.cutout // 2
        x[max(0, y0) : y0 + r.cutout, max(0, x0) : x0 + r.cutout] = 0
    return x
