"""Runs of images to output pixels, in one pass from crop to output.

A run is a list or object array whose items are encoded files (bytes) or uint8 HWC arrays, or it
is one uint8 array [n, height, width, channels]. Every call may be made from many threads at once,
and starts none. A file that cannot be decoded is reported, not raised: `Failures` maps its place
in the run to the cause, and `picture.Unreadable(name, cause)` is the error to raise for it.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from towerfeed.inputs.base.pictures import picture
from towerfeed.inputs.base.pictures.levels import Levels

Images = Sequence[bytes | np.ndarray] | np.ndarray
Failures = dict[int, str]

# The columns of a geometry, int64 [n, 9]. In order: cut the box out of the upright image, resize
# it, cut a window of the output's size out of that, and mirror the window if FLIP is not 0.
TOP, LEFT, HEIGHT, WIDTH, RESIZED_HEIGHT, RESIZED_WIDTH, WINDOW_TOP, WINDOW_LEFT, FLIP = range(9)


def sizes(images: Images) -> tuple[np.ndarray, Failures]:
    """Upright (height, width) as int64 [n, 2], from headers only. A failed row has (1, 1).

    An image of more than `picture.MAX_PIXELS` fails. One that passes may still fail to decode.
    """
    found, failures = np.ones((len(images), 2), np.int64), {}
    for row, image in enumerate(images):
        try:
            found[row] = image.shape[:2] if isinstance(image, np.ndarray) else picture.size(image)
        except picture.Unreadable as error:
            failures[row] = error.cause
    return found, failures


def whole(sizes: np.ndarray) -> np.ndarray:
    """The geometry that leaves images of these sizes as they are."""
    geometry = np.zeros((len(sizes), 9), np.int64)
    geometry[:, HEIGHT : WIDTH + 1] = geometry[:, RESIZED_HEIGHT : RESIZED_WIDTH + 1] = sizes
    return geometry


def render(
    images: Images,
    geometry: np.ndarray,
    out: np.ndarray,
    *,
    interpolation: str = "bilinear",
    levels: Levels | None = None,
    layout: str = "HWC",
    background: picture.Colour | None = None,
) -> Failures:
    """Writes each image's window to `out[row]`, and zeros for a row that fails.

    `out` is C-contiguous, [n, height, width, channels] or for layout "CHW" [n, channels, height,
    width]. It is uint8, or with `levels` float32, float16 or bfloat16: the normalised value of
    the rounded uint8 pixel. Files are decoded to its 3 (RGB) or 1 (grey) channels, with alpha
    dropped or laid over `background`. Arrays must have its number of channels, whatever that is.

    The resize is "bilinear" or "bicubic", antialiased, and within 2 levels of Pillow's
    `image.crop(box).resize(size)`. An axis that keeps its length is copied exactly. A pixel does
    not depend on the window or the flip, nor on whether its image came encoded or decoded.

    A window must lie within the resized image and a box within an array, or ValueError is raised.
    A file that does not hold its box is a failed row.
    """
    target = out.transpose(0, 2, 3, 1) if layout == "CHW" else out
    _, out_height, out_width, channels = target.shape
    kind = Image.Resampling[interpolation.upper()]
    failures = {}
    for row, image in enumerate(images):
        top, left, height, width, *resized, y, x, flip = geometry[row].tolist()
        if min(y, x, resized[0] - y - out_height, resized[1] - x - out_width) < 0:
            raise ValueError("A window lies outside its resized image.")
        try:
            pixels = image
            if not isinstance(pixels, np.ndarray):
                pixels = picture.decode(pixels, channels=channels, background=background)
            box = pixels[top : top + height, left : left + width]
            if min(top, left, height - 1, width - 1) < 0 or box.shape != (height, width, channels):
                if pixels is image:
                    raise ValueError("A box lies outside its image.")
                raise picture.Unreadable("", "its pixels do not match its header")
        except picture.Unreadable as error:
            failures[row], out[row] = error.cause, 0
            continue
        planes = [Image.fromarray(box[..., c]).resize(resized[::-1], kind) for c in range(channels)]
        window = np.dstack(planes)[y : y + out_height, x : x + out_width][:, :: -1 if flip else 1]
        target[row] = window if levels is None else levels.apply(window, out.dtype)
    return failures


def normalize(images: np.ndarray, out: np.ndarray, levels: Levels, layout: str = "HWC") -> None:
    """Writes uint8 [n, height, width, channels] to `out`, as `render` would."""
    geometry = whole(np.broadcast_to(images.shape[1:3], (len(images), 2)))
    render(images, geometry, out, levels=levels, layout=layout)


def decode(
    images: Images, *, channels: int = 3, background: picture.Colour | None = None
) -> tuple[list[np.ndarray], Failures]:
    """Each whole image as writable uint8 [height, width, channels], upright, as Pillow decodes it.

    Arrays pass through as they are. A failed row is one black pixel.
    """
    decoded, failures = [], {}
    for row, image in enumerate(images):
        try:
            if not isinstance(image, np.ndarray):
                image = picture.decode(image, channels=channels, background=background).copy()
        except picture.Unreadable as error:
            failures[row], image = error.cause, np.zeros((1, 1, channels), np.uint8)
        decoded.append(image)
    return decoded, failures
