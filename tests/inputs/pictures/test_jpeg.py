import csv
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.inputs.pictures.samples import any_jpeg, any_span, by_pillow, crop, noise, saved
from towerfeed.inputs.pictures import batch, libjpeg, picture

ROOT = Path(__file__).parents[3]


@pytest.fixture
def native_only(monkeypatch):
    monkeypatch.delattr(picture, "opened")


def assert_crops_are_exact(rng, data, expected, count):
    assert batch.sizes([data])[0].tolist() == [list(expected.shape[:2])]
    for _ in range(count):
        (top, height), (left, width) = (any_span(rng, side) for side in expected.shape[:2])
        found, failures = crop(data, top, left, height, width, expected.shape[2])
        assert not failures
        np.testing.assert_array_equal(found, expected[top : top + height, left : left + width])


def test_any_crop_of_a_common_jpeg_is_native_and_exactly_pillows(native_only):
    rng = np.random.default_rng(0)
    for _ in range(300):
        data = any_jpeg(rng)
        assert_crops_are_exact(rng, data, by_pillow(data), 8)


def test_one_channel_is_pillows_grey():
    rng = np.random.default_rng(1)
    for _ in range(30):
        data = any_jpeg(rng)
        assert_crops_are_exact(rng, data, by_pillow(data, "L"), 3)


def test_restart_markers_spare_the_blocks_outside_the_crop(native_only):
    data = saved(noise(np.random.default_rng(2), 96, 96), restart_marker_blocks=1)
    first_marker = data.index(b"\xff\xd0")
    emptied = data[: first_marker - 60] + data[first_marker:]  # Decoding this block would warn.
    np.testing.assert_array_equal(crop(emptied, 4, 40, 50, 30)[0], by_pillow(data)[4:54, 40:70])


@pytest.mark.parametrize("folder", ["odd-photos", "photos"])
def test_real_files_decode_as_pillow_does_and_only_its_refusals_fail(shared, folder):
    rng = np.random.default_rng(3)
    with open(shared / folder / "expected.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows if folder == "odd-photos" else rows[::5]:
        data = (shared / folder / row["file"]).read_bytes()
        (found,), failures = batch.decode([data])
        assert bool(failures) == (row.get("note") == "Pillow refuses it")
        if row.get("pillow_mode") == "I;16":
            np.testing.assert_array_equal(found[..., :1], by_pillow(data, "I") >> 8)
        elif not failures:
            np.testing.assert_array_equal(found, by_pillow(data))
            assert found.sum() == int(row["pillow_rgb_sum"])
        if not failures:
            assert_crops_are_exact(rng, data, found, 8)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}])
def test_a_cut_file_fails_even_where_the_crop_lies_before_the_cut(options):
    data = saved(noise(np.random.default_rng(4), 128, 64), **options)
    found, failures = crop(data[:-200], 0, 0, 8, 8)
    assert "truncated" in failures[0]
    assert not found.any()


def test_a_header_past_the_pixel_limit_is_refused():
    data = saved(noise(np.random.default_rng(5), 8, 8))
    at = data.index(b"\xff\xc0") + 5
    huge = data[:at] + struct.pack(">HH", 60000, 60000) + data[at + 4 :]
    for failures in batch.sizes([huge])[1], crop(huge, 0, 0, 4, 4)[1], batch.decode([huge])[1]:
        assert list(failures) == [0]
        assert failures[0].startswith("60000 x 60000 exceeds the limit of 178956970 pixels. Shrink")


@pytest.mark.parametrize("exif", [None, 1, 3])
@pytest.mark.parametrize("xmp", [b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>8</", b"tiff"])
def test_xmp_turns_a_photo_unless_exif_speaks(native_only, exif, xmp):
    rng = np.random.default_rng(6)
    data = saved(noise(rng, 20, 30), orientation=exif)
    xmp = b"http://ns.adobe.com/xap/1.0/\0" + xmp
    data = data[:2] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + data[2:]
    assert_crops_are_exact(rng, data, by_pillow(data), 3)


def test_a_library_that_cannot_be_called_is_noticed(monkeypatch, caplog):
    monkeypatch.setattr(libjpeg, "_STRUCT_BYTES", {62: 600, 80: 600})
    assert libjpeg.region_decoder.__wrapped__() is None
    assert "JPEGs are decoded whole" in caplog.text


def test_damaged_files_stay_within_guard_pages_and_give_what_pillow_gives():
    command = [sys.executable, "-m", "tests.inputs.pictures.fuzz", "0", "4000"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    native, fallen_back, refused = map(int, done.stdout.split())
    assert min(native, fallen_back, refused) > 200
