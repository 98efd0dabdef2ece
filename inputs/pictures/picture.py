"""One image file of any format to upright pixels, through Pillow. Content decides the format."""

import contextlib
import contextvars
import io
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_PIXELS
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files.signatures import ZEROS
from towerfeed.inputs.pictures import libjpeg

SAMPLED_ROWS = 8  # of a column, to learn what it holds: the first may be damaged
JPEG_START = b"\xff\xd8\xff"
# Set by `verify`, for sources that decode as they read. It costs half a decode more.
FINDS_HIDDEN_DAMAGE = contextvars.ContextVar("finds_hidden_damage", default=False)
Colour = tuple[int, int, int]

_ORIENTATION, _TIFF_WIDTH, _TIFF_HEIGHT = 0x0112, 0x0100, 0x0101
_TIFF_BITS, _TIFF_STRIPS, _TIFF_PLANAR, _TIFF_TILES = 0x0102, 0x0111, 0x011C, 0x0144
_FEW_LEVELS = 70  # of 256: a 14-bit sensor fills 64, and stuck pixels add some
_TOO_LARGE = (
    "Shrink it with another program or, if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS and pass "
    "`size` to from_images."
)
_SCALE_IT = (
    "Save such images with 8 bits, or leave them encoded (from_images without `size`) and start "
    "the recipe with a MapRows that decodes them and scales them to uint8 by the range that you "
    "know. OpenCV's imdecode, with IMREAD_UNCHANGED, keeps every bit."
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_METADATA = (b"eXIf", b"exif\0", b"XML:com.adobe.xmp\0")
_PNG_TURNING_TEXTS = (b"Raw profile type exif", b"XML:com.adobe.xmp")
_MAX_TEXT_BYTES = 2**25  # that are inflated of each. The rest is ignored.
_PNG_START = b"\x89PNG\r\n\x1a\n"
_ZEROS = f"it ends in zeros, {ZEROS}"
_FILE_NAME = re.compile(rb"(?i)[^\0-\x1f]{1,4096}\.(jpe?g|png|webp|bmp|gif|tiff?|avif)")


class Unsupported(str):
    """A cause that is no damage. It is whole sentences, and ends with its own remedy."""


class Unreadable(DataError):
    """An image cannot be decoded. `cause` says why, and does not name the image."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        if isinstance(self.cause, Unsupported):
            return f"{self.name} cannot be used: {self.cause}"
        return f"{self.name} is not a readable image ({self.cause}). Replace it, or remove it."


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Pillow fails on some resolutions that are stored as text, and we need none."""


class _PngChunks(PngImagePlugin.PngStream):
    """Inflates only metadata that may turn the image. Pillow inflates all, and refuses 1 MiB."""

    fp: Any

    def check_text_memory(self, chunklen: int) -> None:
        """Text that is not deflated is no larger than the file."""

    def chunk_iCCP(self, pos: int, length: int) -> bytes:
        return self.fp.read(length)

    def chunk_zTXt(self, pos: int, length: int) -> bytes:
        key, _, rest = (chunk := self.fp.read(length)).partition(b"\0")
        self._keep(key, rest[1:], deflated=True)
        return chunk

    def chunk_iTXt(self, pos: int, length: int) -> bytes:
        key, _, rest = (chunk := self.fp.read(length)).partition(b"\0")
        self._keep(key, rest[2:].split(b"\0", 2)[-1], deflated=rest[:1] != b"\0")
        return chunk

    def _keep(self, key: bytes, text: bytes, deflated: bool) -> None:
        if key in _PNG_TURNING_TEXTS and key.decode() not in self.im_info:
            self.im_info[key.decode()] = ""  # Each is inflated once, however often it comes.
            with contextlib.suppress(zlib.error):
                text = zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if deflated else text
                self.im_info[key.decode()] = text.decode("latin-1")


class _Png(PngImagePlugin.PngImageFile):
    @property
    def png(self) -> Any:
        return self._chunks

    @png.setter
    def png(self, chunks: Any) -> None:
        self._chunks = chunks and _PngChunks(chunks.fp)


def _open(data: bytes, formats: tuple[str, ...] | None = None) -> Any:
    if data.startswith((JPEG_START, _PNG_START)):
        return (_Jpeg if data.startswith(JPEG_START) else _Png)(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=formats)


def _ends_in_zeros(data: bytes, stored: Any) -> bool:
    """Whether zeros have taken the place of data, and Pillow would make pixels of them."""
    if not data.endswith(bytes(64)):
        return False
    kept, pixels = len(data.rstrip(b"\0")), stored.width * stored.height
    if stored.format == "WEBP":
        # It has no end mark. A flat area is coded as zeros: under 1 byte for 256 pixels if lossy.
        size = 8 + int.from_bytes(data[4:8], "little")
        return data[12:16] == b"VP8 " and size - kept > 64 + pixels // 64
    if stored.format == "TIFF" and stored.info.get("compression") == "jpeg":
        start = max(stored.tag_v2.get(_TIFF_TILES) or stored.tag_v2[_TIFF_STRIPS])
    elif stored.format in ("JPEG", "PNG"):
        start = stored.fp.tell()
    else:
        return False
    if data.find(b"IEND" if stored.format == "PNG" else b"\xff\xd9", start) >= 0:
        return False
    # Only the end mark may be lacking. Then other bytes give the same pixels.
    other = data[: kept + 4].ljust(len(data), b"\1")  # The data's own last bytes may be zeros.
    try:
        return pixels > MAX_PIXELS or _open(data).tobytes() != _open(other).tobytes()
    except Exception:  # of many types, as in `opened`
        return True


def open_stored(data: bytes, formats: tuple[str, ...] | None = None) -> Image.Image:
    """Pillow's `open`, but no metadata keeps it from a JPEG's or a PNG's pixels."""
    if _ends_in_zeros(data, stored := _open(data, formats)):
        raise ValueError(_ZEROS)
    if FINDS_HIDDEN_DAMAGE.get() and (cause := hidden_damage(data)):
        raise ValueError(cause)
    return stored


def hidden_damage(data: bytes) -> str | None:
    """What is wrong with a JPEG or PNG that may decode all the same, partly grey or scrambled."""
    try:
        stored = _open(data, formats=())
    except Exception:  # Then it is neither, does not decode, or only starts as an image does.
        return None
    if _ends_in_zeros(data, stored):
        return _ZEROS
    try:
        stored.verify()  # a PNG's checksums, which decoding skips
    except Exception as error:  # of many types, as in `opened`
        return str(error)
    is_small_jpeg = stored.format == "JPEG" and stored.width * stored.height <= MAX_PIXELS
    return libjpeg.damage(data) if is_small_jpeg else None


def _unknown(data: bytes) -> str:
    if _FILE_NAME.fullmatch(data):
        return Unsupported("it holds a file's name, not its bytes. Pass the names to from_images.")
    if re.match(rb"(?s).{4}ftyp(hei[cx]|mif1)", data):
        return Unsupported("it is HEIC. Convert it, or call pillow_heif.register_heif_opener().")
    if data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return Unsupported(
            "it is a TIFF that Pillow cannot open, such as one of floats in colour. If other "
            f"programs cannot either, replace it. {_SCALE_IT}"
        )
    if data and not data.strip(b"\0"):
        return _ZEROS
    return "no known format" if len(data) else "it is empty"


@contextlib.contextmanager
def opened(
    data: bytes, name: str = "The image", max_pixels: float | None = None
) -> Iterator[Image.Image]:
    """The image as stored, not yet decoded. Whatever fails inside raises Unreadable."""
    limit = max_pixels or MAX_PIXELS
    try:
        with open_stored(data) as stored:
            if stored.format == "EPS":
                cause = "PostScript is a program, which is not run. Save it as PNG or JPEG."
                raise Unreadable(name, Unsupported(cause))
            if stored.width * stored.height > limit:
                cause = f"{stored.width} x {stored.height} exceeds the limit of {limit} pixels. "
                raise Unreadable(name, Unsupported(cause + _TOO_LARGE))
            yield stored
    except MemoryError:
        raise
    except Unreadable as error:
        raise Unreadable(name, error.cause) from None
    except Image.DecompressionBombError as error:
        raise Unreadable(name, Unsupported(f"{error} {_TOO_LARGE}")) from error
    except Image.UnidentifiedImageError as error:
        raise Unreadable(name, _unknown(data)) from error
    except Exception as error:  # On damaged files, Pillow's readers raise errors of many types.
        raise Unreadable(name, str(error) or type(error).__name__) from error


def _orientation(stored: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. Metadata that makes no sense means upright."""
    try:
        found = stored.getexif().get(_ORIENTATION)
        return int(found) if found in _TURNS else 1
    except Exception:
        return 1


def _upright(stored: Image.Image) -> Image.Image:
    """Decodes. Unlike Pillow's exif_transpose, it does not fail on tags that it cannot write."""
    stored.load()
    turn = _TURNS.get(_orientation(stored))
    return stored if turn is None else stored.transpose(turn)


def _packing(stored: Any) -> str:
    """Pillow's name for the form of the stored samples, such as "RGB;16B". Loading forgets it."""
    if stored.format not in ("PNG", "TIFF", "PPM") or not stored.tile:
        return ""
    codec, _, _, arguments = stored.tile[0]
    if codec == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    return arguments if isinstance(arguments, str) else arguments[0]


def _hides_low_bytes(data: bytes, stored: Any) -> bool:
    """Whether it holds deep colours whose low bytes Pillow cannot be made to give."""
    if stored.mode not in ("RGB", "RGBA"):
        return False
    if stored.format == "JPEG2000":  # The SIZ segment has the first channel's bits, less one.
        return data[data.find(b"\xff\x4f\xff\x51") + 42] & 127 >= 8
    tags = stored.tag_v2 if stored.format == "TIFF" else {}
    planar = tags.get(_TIFF_PLANAR) == 2 and 16 in tags.get(_TIFF_BITS, ())
    if planar and stored.tile[0][0] == "raw":  # Pillow would take each byte for a pixel.
        cause = f"Pillow misreads uncompressed 16-bit planes of colour. {_SCALE_IT}"
        raise Unreadable("", Unsupported(cause))
    return planar


def _deep_colours(data: bytes, packing: str) -> np.ndarray:
    """The upright uint16 colours of a file of which Pillow gives only the high bytes."""

    def unpacked(packing: str) -> np.ndarray:
        stored: Any = open_stored(data)
        for at, (codec, box, offset, given) in enumerate(stored.tile):
            simple = isinstance(given, str) or codec == "ppm"
            arguments = packing if simple else (packing, *given[1:])
            stored.tile[at] = ImageFile._Tile(codec.replace("ppm", "raw"), box, offset, arguments)
        return np.asarray(_upright(stored), np.uint16)[..., :3]

    if packing == "LA;16B":  # Read as four channels, the second is grey's low byte.
        return unpacked("RGBA")[..., :2] @ np.array([[256] * 3, [1] * 3], np.uint16)
    big = packing[-1] == "B" or (packing[-1] == "N" and sys.byteorder == "big")
    return unpacked(packing) << 8 | unpacked(packing[:-1] + "BL"[big])


def _warn_if_flattened(image: Image.Image, deep: Callable[[], np.ndarray] | None) -> None:
    """`image` is 8 bits of the samples that `deep` gives, if they can be had."""
    kept = np.count_nonzero(np.reshape(image.histogram(), (-1, 256))[:3].sum(0))
    if kept > _FEW_LEVELS:
        return
    if deep is None or np.count_nonzero(np.bincount(deep().ravel())) >= 2 * kept:
        # It names no file, so that Python shows it once and not for each.
        warn(
            "Some 16-bit images use a narrow part of their range, and only their high byte is "
            f"kept: at most {_FEW_LEVELS} levels are left. {_SCALE_IT}"
        )


def eight_bit(
    data: bytes, stored: Image.Image, background: Colour | None, channels: int | None
) -> Image.Image:
    """The `opened` file `data`, upright, in mode "L" or "RGB"."""
    packing, hidden = _packing(stored), _hides_low_bytes(data, stored)
    image = _upright(stored)
    if image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PPM", "PNG")):
        deep, clear = np.asarray(image), image.info.get("transparency")
        lost = 4 if packing == "I;12" else 8
        image = Image.fromarray((deep >> lost).astype(np.uint8))  # Pillow's conversion would clip.
        _warn_if_flattened(image, lambda: deep)
        if clear is not None:
            image.putalpha(Image.fromarray(deep != clear))
    elif image.mode in ("I", "F"):
        kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
        cause = f"its pixels are {kind}, which have no fixed range. {_SCALE_IT}"
        raise Unreadable("", Unsupported(cause))
    elif hidden or ";16" in packing:
        _warn_if_flattened(image, None if hidden else lambda: _deep_colours(data, packing))
    grey = channels == 1 if channels else Image.getmodebase(image.mode) == "L"
    if background is not None and image.has_transparency_data:
        behind = Image.new("RGBA", image.size, (*background, 255))
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    elif isinstance(image.info.get("transparency"), bytes):
        del image.info["transparency"]  # Pillow would warn that it drops it.
    mode = "L" if grey else "RGB"
    return image if image.mode == mode else image.convert(mode)


def size(data: bytes, name: str = "The image") -> tuple[int, int]:
    """The upright (height, width), from the header."""
    with opened(data, name) as stored:
        width, height = stored.size
        if stored.format == "TIFF":  # Pillow may have swapped the sides already.
            tags = stored.tag_v2  # type: ignore[attr-defined]
            width, height = tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT]
        # Pillow would decode a whole PNG, to look for metadata behind its pixels.
        if stored.format == "PNG" and not any(key in data for key in _PNG_METADATA):
            return height, width
        return (width, height) if _orientation(stored) >= 5 else (height, width)


def decode(
    data: bytes,
    name: str = "The image",
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    background: Colour | None = None,
) -> np.ndarray:
    """uint8 [height, width, channels], upright. By default grey has 1 channel and colour 3.

    Alpha is dropped, or laid over `background`. 16-bit samples keep their high byte. With a
    `size`, a user who has raised Pillow's limit of pixels has raised ours too.
    """
    pillows = 2 * (Image.MAX_IMAGE_PIXELS or math.inf)
    with opened(data, name, size and max(MAX_PIXELS, pillows)) as stored:
        image = eight_bit(data, stored, background, channels)
        if size is not None:
            image = image.resize(size[::-1], Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))


def decode_mask(data: bytes, name: str = "The mask") -> np.ndarray:
    """Class numbers [height, width], upright: uint8, or int32 from a file of 16 or 32 bits.

    They are a palette's indices, grey levels, or 0 and 1. A colour file must be grey throughout.
    """
    with opened(data, name) as stored:
        packing, hidden = _packing(stored), _hides_low_bytes(data, stored)
        image = _upright(stored)
        values = np.asarray(image)
        if hidden:
            _warn_if_flattened(image, None)
        elif image.mode in ("RGB", "RGBA") and ";16" in packing:
            deep = _deep_colours(data, packing)
            values = deep if (deep % 257).any() else values  # Else they are 8 bits, stretched.
        if image.mode in ("LA", "PA") or (
            image.mode in ("RGB", "RGBA") and (values[..., 1:3] == values[..., :1]).all()
        ):
            values = values[..., 0]
        if values.ndim != 2 or image.mode == "F":
            held = "floats" if image.mode == "F" else f"{image.mode} colours"
            cause = f"a mask holds class numbers, not {held}. Save those as a grey or palette PNG."
            raise Unreadable(name, Unsupported(cause))
        if image.mode == "1":
            return (values.view(np.uint8) != 0).astype(np.uint8)
        if packing in ("L;2", "L;4"):  # Pillow stretches such levels to 255.
            return values // (85 if packing == "L;2" else 17)
        return values.astype(np.uint8 if values.itemsize == 1 else np.int32)


def blank_without_alpha(data: bytes, name: str = "The image") -> bool:
    """Whether the picture is all in its alpha, so that dropping that leaves one flat colour.

    Only an image that has alpha is decoded.
    """
    with opened(data, name) as stored:
        if not stored.has_transparency_data:
            return False
        pixels = np.asarray(stored.convert("RGBA"))
        flat = (pixels == pixels[0, 0]).all(axis=(0, 1))
        return bool(flat[:3].all() and not flat[3])


def holds_pictures(values: object) -> bool:
    """Whether `values` is one bytes value a row, with an image file among the first.

    Content decides, as the names of columns differ from tool to tool.
    """
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "SO":
        return False
    for data in values[:SAMPLED_ROWS].tolist():
        with contextlib.suppress(Unreadable):
            return bool(size(data))
    return False
