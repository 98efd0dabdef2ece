import io
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from tests.inputs.pictures.samples import by_pillow, crop, noise, saved
from towerfeed.inputs.pictures import batch, encode, picture

PIXELS = noise(np.random.default_rng(0), 6, 10, 4)
RGB, GREY = PIXELS[..., :3], PIXELS[..., 0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_sizes_and_pixels_are_upright_in_every_format(kind):
    for orientation in range(10):
        data = saved(RGB, kind, orientation)
        assert picture.size(data) == ((10, 6) if 5 <= orientation <= 8 else (6, 10))
        np.testing.assert_array_equal(picture.decode(data), by_pillow(data))
        np.testing.assert_array_equal(batch.decode([data])[0][0], by_pillow(data))


@pytest.mark.parametrize("text", [b"72\0", b"7\0", b"\0"])
def test_a_resolution_stored_as_text_does_not_stop_the_turn(text):
    tags = [(0x0112, 3, 1, b"\6"), (0x011A, 2, len(text), text), (0x0128, 3, 1, b"\2")]
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    data = saved(RGB, exif=b"Exif\0\0II*\0\x08\0\0\0\3\0" + entries + bytes(4))
    expected = np.rot90(by_pillow(saved(RGB)), -1)
    np.testing.assert_array_equal(picture.decode(data), expected)
    np.testing.assert_array_equal(crop(data, 0, 0, 10, 6)[0], expected)


def test_deep_grey_keeps_its_high_byte():
    deep = GREY.astype(np.uint16) * 256 + PIXELS[..., 1]
    pgm = b"P5 10 6 65535\n" + deep.astype(">u2").tobytes()
    for data in pgm, saved(deep, "PNG"), saved(deep, "TIFF"):
        np.testing.assert_array_equal(picture.decode(data)[..., 0], GREY)
    ten_bits = b"P5 3 1 1023\n" + struct.pack(">3H", 0, 512, 1023)
    assert picture.decode(ten_bits).ravel().tolist() == [0, 128, 255]


def test_alpha_is_dropped_or_laid_over_a_background():
    data, behind, alpha = saved(PIXELS, "PNG"), (255, 0, 40), PIXELS[..., 3:] / 255
    np.testing.assert_array_equal(picture.decode(data), RGB)
    found = picture.decode(data, background=behind)
    np.testing.assert_allclose(found, RGB * alpha + (1 - alpha) * behind, atol=0.51)
    for keyed in GREY, GREY.astype(np.uint16) * 257, Image.fromarray(GREY).convert("P"):
        data = saved(keyed, "PNG", transparency=int(np.asarray(keyed)[0, 0]))
        expected = np.where((GREY[0, 0] == GREY)[..., None], behind, GREY[..., None])
        np.testing.assert_array_equal(picture.decode(data, channels=3, background=behind), expected)


def test_a_drawing_that_is_all_in_its_alpha_is_noticed():
    assert picture.blank_without_alpha(saved(PIXELS * np.uint8([0, 0, 0, 1]), "PNG"))
    for other in PIXELS, PIXELS * 0, RGB * 0:
        assert not picture.blank_without_alpha(saved(other, "PNG"))


def test_masks_give_class_numbers():
    palette = Image.fromarray(GREY)
    palette.putpalette(noise(np.random.default_rng(1), 256, 1).tobytes())
    deep = GREY.astype(np.uint16) * 200
    for stored, expected in [
        (palette, GREY), (GREY, GREY), (GREY > 99, GREY > 99), (deep, deep),
        (np.dstack([GREY] * 3), GREY),
    ]:  # fmt: skip
        found = picture.decode_mask(saved(stored, "PNG", orientation=8))
        np.testing.assert_array_equal(found, np.rot90(expected))
        assert found.dtype == (np.int32 if stored is deep else np.uint8)
    with pytest.raises(picture.Unreadable, match=r"a\.png .* grey or palette PNG"):
        picture.decode_mask(saved(RGB, "PNG"), "a.png")


def test_a_real_palette_mask_holds_its_classes(shared):
    (path,) = (shared / "shards/segmentation-labelme").rglob("*000003.png")
    classes, counts = np.unique(picture.decode_mask(path.read_bytes()), return_counts=True)
    assert (classes.tolist(), counts.tolist()) == ([0, 5, 15, 255], [125767, 873, 32900, 9460])


def test_postscript_is_not_run_and_the_error_survives_pickling():
    with pytest.raises(picture.Unreadable, match="is a program") as caught:
        picture.decode(saved(RGB, "EPS"), "a.jpg")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_reencoding_gives_an_upright_smaller_standard_jpeg():
    smooth = Image.fromarray(RGB).resize((300, 180), Image.Resampling.BICUBIC)
    data = encode.reencode(saved(smooth, "PNG", orientation=6), max_side=200, quality=95)
    stored = Image.open(io.BytesIO(data))
    assert (stored.format, stored.size, dict(stored.getexif())) == ("JPEG", (120, 200), {})
    assert b"\xff\xdd\0\4\0\1" in data  # a restart marker after each block
    expected = np.rot90(smooth.resize((200, 120)), -1)
    assert abs(np.asarray(stored) - expected.astype(int)).mean() < 3
    assert picture.decode(encode.reencode(saved(GREY), max_side=200)).shape == (6, 10, 1)


def test_shrinking_is_antialiased_for_photos_and_nearest_for_masks():
    stripes = np.tile(np.uint8([0, 254]), (90, 45))
    assert (
        abs(picture.decode(encode.reencode(saved(stripes, "PNG"), max_side=17)) - 127.0).max() < 20
    )
    for classes in GREY, GREY.astype(np.uint16) * 200:
        large = saved(classes.repeat(3, 0).repeat(3, 1), "PNG")
        shrunk = picture.decode_mask(encode.shrink_mask(large, max_side=10))
        np.testing.assert_array_equal(shrunk, classes)


@pytest.mark.parametrize("max_side", [None, 5])
def test_reencoding_refuses_a_cut_file(max_side):
    with pytest.raises(picture.Unreadable, match=r"is not a .* \(image file is truncated"):
        encode.reencode(saved(RGB)[:-20], max_side=max_side)
