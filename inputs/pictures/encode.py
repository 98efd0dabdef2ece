"""Photos made smaller and quicker to crop, for records."""

import io
import tempfile
from collections.abc import Callable

import numpy as np
from PIL import Image

from towerfeed.inputs.pictures import batch, picture

DEFAULT_QUALITY = 90
_LONGEST_SIDE = 65500

Check = Callable[[bytes], object] | None


def _shrunk(height: int, width: int, max_side: int | None) -> tuple[int, int]:
    """The size with the same aspect whose longer side is at most `max_side`. It never grows."""
    longer = max(height, width)
    if max_side is None or longer <= max_side:
        return height, width
    return max(1, round(height * max_side / longer)), max(1, round(width * max_side / longer))


def _render(data: bytes, max_side: int | None, channels: int, check: Check) -> Image.Image:
    geometry = batch.whole(batch.sizes([data])[0])
    size = _shrunk(geometry[0, batch.HEIGHT], geometry[0, batch.WIDTH], max_side)
    geometry[0, [batch.RESIZED_HEIGHT, batch.RESIZED_WIDTH]] = size
    out = np.empty((1, *size, channels), np.uint8)
    if failures := batch.render([data], geometry, out, interpolation="bicubic", on_fallback=check):
        raise picture.Unreadable("", failures[0])
    return Image.fromarray(out[0] if channels == 3 else out[0, ..., 0])


def reencode(
    data: bytes, *, max_side: int | None = None, quality: int = DEFAULT_QUALITY, check: Check = None
) -> bytes:
    """A standard JPEG of the upright image within `max_side`, with no metadata.

    Grey stays grey, and colour is 4:2:0. Restart markers let a crop be decoded without the rest.
    Alpha is dropped. `check` gets the file unless libjpeg read all its blocks without a warning.
    Raises `picture.Unreadable`.
    """
    with picture.opened(data) as stored:
        channels = 1 if Image.getmodebase(stored.mode) == "L" else 3
        if stored.format == "JPEG" or (max_side and max(stored.size) > max_side):
            image = _render(data, max_side, channels, check)
        else:
            image = picture.eight_bit(data, stored, None, channels)
            if check:
                check(data)
        if max(image.size) > _LONGEST_SIDE:
            cause = (
                f"a JPEG has at most {_LONGEST_SIDE} pixels a side. Pass a max_side within that."
            )
            raise picture.Unreadable("", picture.Unsupported(cause))
    image.info.clear()
    sampling = "4:2:0" if channels == 3 else "4:4:4"
    with tempfile.TemporaryFile() as file:  # Into memory, Pillow encodes with the GIL held.
        image.save(file, "JPEG", quality=quality, subsampling=sampling, restart_marker_blocks=1)
        file.seek(0)
        encoded = file.read()
    if not encoded.endswith(b"\xff\xd9"):  # Pillow overlooks a short last write.
        raise OSError(f"{tempfile.gettempdir()} is full. Free some room, or set TMPDIR.")
    return encoded


def shrink_mask(data: bytes, *, max_side: int | None = None) -> bytes:
    """A mask's file for an image that `reencode` shrank: a PNG of the nearest class numbers."""
    classes = picture.decode_mask(data)
    height, width = _shrunk(classes.shape[0], classes.shape[1], max_side)
    if (height, width) == classes.shape:
        return data
    if not 0 <= classes.min() <= classes.max() < 2**16:
        cause = "only class numbers from 0 to 65535 can be shrunk. Renumber them, or drop max_side."
        raise picture.Unreadable("The mask", picture.Unsupported(cause))
    image = Image.fromarray(classes).resize((width, height), Image.Resampling.NEAREST)
    encoded = io.BytesIO()
    (image.convert("I;16") if image.mode == "I" else image).save(encoded, "PNG")
    return encoded.getvalue()
