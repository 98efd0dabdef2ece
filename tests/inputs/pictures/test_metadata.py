"""No amount of metadata keeps a PNG from its pixels, or costs much memory."""

import struct
import zlib

import numpy as np
import pytest
from PIL import PngImagePlugin

import towerfeed
from tests import builders
from tests.inputs.pictures.samples import noise, saved
from tests.memory import peak_below
from towerfeed import transforms as T
from towerfeed.inputs.pictures import encode, picture

RGB = noise(np.random.default_rng(0), 6, 10)
BULK = zlib.compress(b" " * 3_000_000)
XMP = b'<x>%s<d tiff:Orientation="6"/></x>' % (b" " * 3_000_000)
EXIF = b"II*\0\x08\0\0\0\1\0" + struct.pack("<HHI4s", 0x0112, 3, 1, b"\6") + bytes(4)
RAW_EXIF = b"\nexif\n26\n" + (EXIF + bytes(10**6)).hex().encode()


def with_chunk(data, kind, body, behind=False, times=1):
    chunk = struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))
    at = len(data) - 12 if behind else 33
    return data[:at] + chunk * times + data[at:]


@pytest.mark.parametrize("behind", [False, True])
@pytest.mark.parametrize(
    ("kind", "body", "turns"),
    [
        (b"iCCP", b"profile\0\0" + BULK, 0),
        (b"zTXt", b"Comment\0\0" + BULK, 0),
        (b"iTXt", b"workflow\0\1\0\0\0" + BULK, 0),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP), -1),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0en\0\0" + XMP, -1),
        (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(RAW_EXIF), -1),
        (b"zTXt", b"XML:com.adobe.xmp\0\0not deflated", 0),
    ],
    ids=lambda value: "" if isinstance(value, int) else value[:12].split(b"\0")[0].decode(),
)
def test_large_metadata_is_passed_over_but_still_turns_the_image(kind, body, turns, behind):
    data, expected = with_chunk(saved(RGB, "PNG"), kind, body, behind), np.rot90(RGB, turns)
    assert picture.size(data) == expected.shape[:2]
    np.testing.assert_array_equal(picture.decode(data), expected)
    assert picture.size(encode.reencode(data, max_side=5)) == (
        len(expected) // 2,
        8 - len(expected) // 2,
    )
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_a_photo_and_its_mask_are_fed_whatever_their_metadata(tmp_path):
    for folder, pixels in ("photos", RGB), ("masks", RGB[..., 0]):
        data = with_chunk(saved(pixels, "PNG"), b"iCCP", b"profile\0\0" + BULK)
        builders.save(tmp_path / folder / "a.png", data)
    for size, recipe in (None, T.Compose(T.Decode(), masks="segmentation")), ((6, 10), None):
        source = towerfeed.from_images(tmp_path / "photos", size, masks=tmp_path / "masks")
        batch = next(towerfeed.Feed(source, 1, evaluate=True, recipe=recipe).numpy())
        np.testing.assert_array_equal(batch["image"][0], RGB)
        np.testing.assert_array_equal(batch["segmentation"][0], RGB[..., 0])


def test_metadata_that_would_inflate_to_gigabytes_takes_little_memory():
    bomb, data = zlib.compress(bytes(2**27), 1), saved(RGB, "PNG")
    for kind, head in (b"iCCP", b"profile\0\0"), (b"zTXt", b"XML:com.adobe.xmp\0\0"):
        data = with_chunk(data, kind, head + bomb, times=16)
    with peak_below(2**27):
        np.testing.assert_array_equal(picture.decode(data), RGB)
