"""Photos made smaller and quicker to crop, for records."""

import io

from PIL import Image

from towerfeed.inputs.base.pictures import picture

DEFAULT_QUALITY = 90


def shrunk(height: int, width: int, max_side: int | None) -> tuple[int, int]:
    """The size with the same aspect whose longer side is at most `max_side`. It never grows."""
    longer = max(height, width)
    if max_side is None or longer <= max_side:
        return height, width
    return max(1, round(height * max_side / longer)), max(1, round(width * max_side / longer))


def reencode(
    data: bytes,
    name: str = "The image",
    *,
    max_side: int | None = None,
    quality: int = DEFAULT_QUALITY,
    background: picture.Colour | None = None,
) -> bytes:
    """A standard JPEG of the upright image at its `shrunk` size, with no metadata.

    Grey stays grey, and colour is 4:2:0. Restart markers let a crop be decoded without the rest.
    Alpha is dropped, or laid over `background`. Raises `picture.Unreadable`.
    """
    with picture.opened(data, name) as stored:
        image = picture.eight_bit(stored, background, 3 if background else None)
        height, width = shrunk(image.height, image.width, max_side)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        image.info.clear()
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=1)
        return encoded.getvalue()


def shrink_mask(data: bytes, name: str = "The mask", *, max_side: int | None = None) -> bytes:
    """A mask's file for an image that `reencode` shrank: a PNG of the nearest class numbers."""
    classes = picture.decode_mask(data, name)
    height, width = shrunk(classes.shape[0], classes.shape[1], max_side)
    if (height, width) == classes.shape:
        return data
    if not 0 <= classes.min() <= classes.max() < 2**16:
        raise picture.Unreadable(name, "only class numbers from 0 to 65535 can be shrunk")
    image = Image.fromarray(classes).resize((width, height), Image.Resampling.NEAREST)
    encoded = io.BytesIO()
    (image.convert("I;16") if image.mode == "I" else image).save(encoded, "PNG")
    return encoded.getvalue()
