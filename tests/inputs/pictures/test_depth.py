"""Files of more than 8 bits a sample never lose their levels in silence."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests import builders, shard_files
from tests.inputs.pictures.samples import saved
from towerfeed import DataError, Feed
from towerfeed import transforms as T
from towerfeed.inputs.pictures import picture

RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
THERMAL = (30_000 + 900 * RAMP).astype(np.uint16)
NARROW = "16-bit images use a narrow part"


def png(pixels):
    """Pillow writes no 16-bit colour."""
    height, width, channels = pixels.shape
    head = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + head, b"IDAT" + zlib.compress(lines), b"IEND")
    )


def tiff(body, shape, bits, order="<", deflate=False):
    body, channels = zlib.compress(body) if deflate else body, shape[2] if shape[2:] else 1
    tags = {256: shape[1], 257: shape[0], 258: bits, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: shape[0], 279: len(body)}
    entries = [struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    head = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def rgb(grey):
    return np.dstack([grey] * 3)


FORMATS = {
    "grey PNG": lambda x: saved(x, "PNG"),
    "grey TIFF": lambda x: saved(x, "TIFF"),
    "PGM": lambda x: b"P5 32 24 65535\n" + x.astype(">u2").tobytes(),
    "colour PNG": lambda x: png(rgb(x)),
    "grey PNG with alpha": lambda x: png(np.dstack([x, x * 0 + 65535])),
    "colour PNG with alpha": lambda x: png(np.dstack([rgb(x), x * 0 + 65535])),
    "colour TIFF": lambda x: tiff(rgb(x).astype("<u2").tobytes(), (24, 32, 3), 16),
    "deflated TIFF": lambda x: tiff(rgb(x).astype(">u2").tobytes(), (24, 32, 3), 16, ">", True),
    "PPM": lambda x: b"P6 32 24 65535\n" + rgb(x).astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_only_a_file_that_loses_most_of_its_levels_warns(kind):
    dead_pixels = THERMAL.copy()
    dead_pixels[0, :2] = 0, 65535
    for narrow in THERMAL, dead_pixels, RAMP * 250, RAMP * 4095, RAMP * 16383:
        with pytest.warns(UserWarning, match=NARROW):
            picture.decode(FORMATS[kind](narrow.astype(np.uint16)))
    for sound in RAMP * 65535, (RAMP * 9).round() * 257, (RAMP > 0.5) * 65535, RAMP * 0:
        with warnings.catch_warnings(action="error"):
            found = picture.decode(FORMATS[kind](sound.astype(np.uint16)))
        np.testing.assert_allclose(found[..., 0], sound // 256, atol=1)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_mask_keeps_all_its_bits(kind):
    classes = (RAMP * 700).astype(np.uint16)
    np.testing.assert_array_equal(picture.decode_mask(FORMATS[kind](classes)), classes)


def test_a_colour_mask_of_stretched_bytes_gives_those_and_one_of_colours_is_refused():
    classes = (RAMP * 20).astype(np.uint16)
    np.testing.assert_array_equal(picture.decode_mask(png(rgb(classes * 257))), classes)
    with pytest.raises(DataError, match="not RGB colours"):
        picture.decode_mask(png(np.dstack([classes, classes * 0, classes])))


def planar_tiff(deflate):
    plane = THERMAL.astype("<u2").tobytes()
    body = zlib.compress(plane) if deflate else plane
    tags = {256: 32, 257: 24, 258: 16, 259: 8 if deflate else 1, 262: 2, 277: 3, 278: 24, 284: 2}
    entries = [struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items()]
    entries += [struct.pack("<HHII", tag, 4, 3, at) for tag, at in ((273, 8), (279, 20))]
    head = b"II*\0" + struct.pack("<7I", 32 + len(body), *[32] * 3, *[len(body)] * 3)
    return head + body + struct.pack("<H", 10) + b"".join(sorted(entries)) + bytes(4)


def test_planes_of_colour_warn_or_are_refused_where_pillow_would_misread_them():
    for decode in picture.decode, picture.decode_mask:
        with pytest.warns(UserWarning, match=NARROW):
            np.testing.assert_array_equal(
                np.atleast_3d(decode(planar_tiff(True)))[..., 0], THERMAL >> 8
            )
        with pytest.raises(DataError, match="cannot be used: Pillow misreads"):
            decode(planar_tiff(False))


def test_colour_jpeg_2000_warns_only_if_it_is_deep():
    data = bytearray(saved(np.zeros((8, 8, 3), np.uint8), "JPEG2000", no_jp2=True))
    with warnings.catch_warnings(action="error"):
        picture.decode(bytes(data))
    data[42:51:3] = [15] * 3
    with pytest.warns(UserWarning, match=NARROW):
        picture.decode(bytes(data))


def test_a_twelve_bit_tiff_keeps_its_high_eight_bits():
    body = int("".join(f"{v:012b}" for v in (0, 0x7F8, 0x123, 0xFFF)), 2).to_bytes(6)
    assert picture.decode(tiff(body, (1, 4), 12)).ravel().tolist() == [0, 0x7F, 0x12, 0xFF]


def first(source, recipe=None):
    return next(Feed(source, 1, evaluate=True, recipe=recipe).numpy())


@pytest.mark.parametrize(
    "use",
    [
        lambda at: first(towerfeed.from_images(at / "photos"), T.Resize((8, 8))),
        lambda at: first(towerfeed.from_images(at / "photos", 8)),
        lambda at: first(towerfeed.from_webdataset(at / "a.tar"), T.Compose(T.Decode(), "png")),
        lambda at: towerfeed.from_lmdb(at / "lmdb"),
        lambda at: towerfeed.write_records(
            towerfeed.from_images(at / "photos"), at / "r", max_side=8
        ),
    ],
)
def test_every_way_of_decoding_warns(tmp_path, use):
    builders.save(tmp_path / "photos/a.png", data := saved(THERMAL, "PNG"))
    builders.save(tmp_path / "a.tar", shard_files.tar([("a.png", data)]))
    builders.database(tmp_path / "lmdb", [builders.datum(data, 0)])
    with pytest.warns(UserWarning, match=NARROW):
        use(tmp_path)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_no_fixed_range_are_refused_and_the_remedy_works(tmp_path, dtype):
    def scaled(row, _):
        deep = np.asarray(Image.open(io.BytesIO(row["image"])))
        return {"image": ((deep - 30_000) / 900 * 255).round().astype(np.uint8)}

    builders.save(tmp_path / "a.tif", saved(THERMAL.astype(dtype), "TIFF"))
    items = [{"image": Image.fromarray(THERMAL[:, :w].astype(dtype))} for w in (32, 30)]
    for source in towerfeed.from_images(tmp_path), towerfeed.from_dataset(items):
        with pytest.raises(DataError, match=r"cannot be used: .* no fixed range.* MapRows"):
            first(source, T.CenterCrop(24))
        found = first(source, [T.MapRows(scaled), T.CenterCrop(24)])["image"]
        np.testing.assert_allclose(found[0, ..., 0], RAMP[:, 4:28] * 255, atol=1)
