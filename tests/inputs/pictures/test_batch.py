import concurrent.futures
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from tests.inputs.pictures.samples import any_geometry, any_jpeg, by_pillow, noise, saved
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.pictures.fused import BOX_MIRRORED, MIRRORED, UPSIDE_DOWN
from towerfeed.inputs.pictures.levels import Normalization, terms

FILTERS = ["nearest", "bilinear", "bicubic", "lanczos"]
LEVELS = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def rendered(images, geometry, window, channels=3, **options):
    out = np.full((len(images), *window, channels), 7, np.uint8)
    assert batch.render(images, geometry, out, **options) == {}
    return out


def pillow_window(pixels, geometry, window, interpolation):
    top, left, height, width, tall, wide, y, x, flip = map(int, geometry)
    # Pillow's order of passes depends on its version. This is that of version 13.
    first = (width, tall) if height - tall > max(0, 2 * (width - wide)) else (wide, height)
    kind, planes = Image.Resampling[interpolation.upper()], []
    for plane in np.moveaxis(pixels, -1, 0):
        box = Image.fromarray(plane).crop((left, top, left + width, top + height))
        planes.append(box.resize(first, kind).resize((wide, tall), kind))
    return np.dstack(planes)[y : y + window[0], x : x + window[1]][:, :: -1 if flip else 1]


@pytest.mark.parametrize(
    ("interpolation", "channels"),
    [
        ("bilinear", 3),
        ("bicubic", 3),
        ("bilinear", 1),
        ("bicubic", 5),
        ("lanczos", 3),
        ("nearest", 3),
    ],
)
def test_a_resize_is_within_two_levels_of_pillow_and_unbiased(interpolation, channels):
    rng, errors = np.random.default_rng(0), []
    for case in range(150):
        pixels = noise(rng, *rng.integers(1, rng.choice([6, 100, 500]), 2), channels)
        pixels = pixels if case % 2 else (pixels > 127) * np.uint8(255)  # These overshoot most.
        window = rng.integers(1, rng.choice([4, 70]), 2)
        geometry = any_geometry(rng, pixels.shape[:2], window)
        (found,) = rendered([pixels], [geometry], window, channels, interpolation=interpolation)
        errors.append(found - pillow_window(pixels, geometry, window, interpolation).astype(int))
        assert abs(errors[-1]).max() <= 2 * (interpolation != "nearest"), geometry
    assert abs(np.concatenate(errors, None).mean()) < 0.02


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_pixel_does_not_depend_on_the_window_the_flip_or_the_encoding(interpolation):
    rng = np.random.default_rng(1)
    for _ in range(60):
        data, window = any_jpeg(rng), rng.integers(1, 40, 2)
        pixels = by_pillow(data)
        *box, tall, wide, y, x, flip = geometry = any_geometry(rng, pixels.shape[:2], window)
        options = {"interpolation": interpolation}
        (whole,) = rendered([pixels], [[*box, tall, wide, 0, 0, 0]], (tall, wide), **options)
        expected = whole[y : y + window[0], x : x + window[1]][:, :: -1 if flip else 1]
        run = [data, saved(pixels, "PNG"), pixels, np.asfortranarray(pixels), bytearray(data)]
        for form in run, np.fromiter(run, object), np.fromiter(run, object)[::-1]:
            assert batch.sizes(form)[0].tolist() == [list(pixels.shape[:2])] * 5
            for found in rendered(form, [geometry] * 5, window, **options):
                np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_flips_and_borders_equal_those_of_numpy(interpolation):
    rng, options = np.random.default_rng(6), {"interpolation": interpolation}
    for _ in range(60):
        data, window, flip = any_jpeg(rng), rng.integers(1, 60, 2), rng.integers(8)
        pixels = by_pillow(data)
        top, left, height, width, *size = any_geometry(rng, pixels.shape[:2], (1, 1))[:6]
        box = pixels[top : top + height, left : left + width]
        box = box[:, ::-1] if flip & BOX_MIRRORED else box
        (whole,) = rendered([box], [[0, 0, height, width, *size, 0, 0, 0]], size, **options)
        canvas = np.full((size[0] + 200, size[1] + 200, 3), (9, 8, 7), np.uint8)
        canvas[100:-100, 100:-100] = whole
        y, x = rng.integers(-window - 3, np.add(size, 3))
        right = canvas[y + 100 :, x + 100 :][: window[0], : window[1]]
        right = right[:: -1 if flip & UPSIDE_DOWN else 1, :: -1 if flip & MIRRORED else 1]
        run, geometry = [data, pixels], [[top, left, height, width, *size, y, x, flip]] * 2
        assert (rendered(run, geometry, window, fill=(9, 8, 7), **options) == right).all()
        floats = np.empty((2, *window, 3), np.float32)
        batch.render(run, geometry, floats, fill=(9, 8, 7), levels=LEVELS, **options)
        assert (floats == normalised(right, LEVELS)).all()


def test_a_window_that_is_all_fill_still_finds_an_unreadable_file():
    png, out = saved(noise(np.random.default_rng(7), 9, 9), "PNG"), np.empty((2, 4, 4, 3), np.uint8)
    failures = batch.render([png, png[:-40]], [[0, 0, 9, 9, 9, 9, -8, 20, 0]] * 2, out, fill=[5])
    assert list(failures) == [1] and (out[0] == 5).all()


def normalised(pixels, levels):
    gain, offset = terms(levels, pixels.shape[-1])
    return pixels.astype(np.float32) * gain + offset


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_normalising_while_rendering_changes_nothing(dtype, layout):
    rng = np.random.default_rng(2)
    axes = (0, 3, 1, 2) if layout == "CHW" else (0, 1, 2, 3)
    images = np.stack([noise(rng, 40, 50) for _ in range(3)])
    extreme = Normalization(
        (0.5, 0.5, 0.0), (1e4, 5e-6, 1.0)
    )  # too small and too large for float16
    for window, levels in [((32, 32), LEVELS), ((7, 9), LEVELS), ((32, 32), extreme)]:
        geometry = [any_geometry(rng, (40, 50), window) for _ in images]
        pixels = rendered(images, geometry, window)
        with np.errstate(over="ignore"):
            expected = normalised(pixels, levels).astype(dtype).transpose(axes)
        fused = np.empty(expected.shape, dtype)
        batch.render(images, geometry, fused, levels=levels, layout=layout)
        assert fused.tobytes() == expected.tobytes()
    exact = (images / 255 - LEVELS.mean) / LEVELS.std
    np.testing.assert_allclose(normalised(images, LEVELS), exact, atol=1e-6)


def test_bad_rows_are_zeros_with_a_cause_and_spare_their_neighbours():
    pixels = noise(np.random.default_rng(3), 9, 12)
    png = saved(pixels, "PNG")
    run = np.array([png, b"", b"<html>", png[:-40], saved(pixels[:4]), png], object)
    sizes, failures = batch.sizes(run)
    assert sizes.tolist() == [[9, 12], [1, 1], [1, 1], [9, 12], [4, 12], [9, 12]]
    assert failures == {1: "it is empty", 2: "no known format"}
    out = np.full((6, 9, 12, 3), 7, np.uint8)
    assert list(batch.render(run, batch.whole(sizes[[0] * 6]), out)) == [1, 2, 3, 4]
    assert not out[1:5].any()
    np.testing.assert_array_equal(out[[0, 5]], [pixels, pixels])
    decoded, failures = batch.decode(run)
    assert list(failures) == [1, 2, 3]
    assert [image.shape[0] for image in decoded] == [9, 1, 1, 9, 4, 9]
    assert not decoded[3].any()


def test_a_run_may_be_empty():
    assert batch.sizes([])[0].shape == (0, 2)
    assert rendered([], np.zeros((0, 9)), (4, 4)).size == 0


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [(batch.TOP, 1, "box"), (batch.LEFT, -1, "box"), (batch.WIDTH, 0, "box"),
     (batch.HEIGHT, 2**63 - 1, "box"), (batch.WINDOW_TOP, 1, "window"),
     (batch.WINDOW_LEFT, -1, "window"), (batch.RESIZED_WIDTH, 0, "window")],
)  # fmt: skip
def test_a_geometry_outside_the_image_is_refused(column, value, message):
    geometry = batch.whole(np.array([[4, 4]]))
    geometry[0, column] = value
    with pytest.raises(ValueError, match=f"A {message} lies outside"):
        rendered(np.zeros((1, 4, 4, 3), np.uint8), geometry, (4, 4))


def test_arrays_of_the_wrong_kind_are_refused():
    images, geometry = np.zeros((1, 4, 4, 3), np.uint8), batch.whole(np.array([[4, 4]]))
    for wrong in images[..., :2], images.astype(np.float32), [images[0, 0]]:
        with pytest.raises(ValueError, match=r"must be uint8 \[height, width, 3\]"):
            rendered(wrong, geometry, (4, 4))
    with pytest.raises(ValueError, match="contiguous"):
        batch.render(images, geometry, images[:, ::2])
    with pytest.raises(ValueError, match="cannot be written as float32"):
        batch.render(images, geometry, images.astype(np.float32))


def test_threads_and_photos_that_outgrow_the_scratch_give_the_same_pixels():
    rng = np.random.default_rng(4)
    large = saved(np.tile(noise(rng, 100, 100), (15, 20, 1)), orientation=6)
    run = [*(any_jpeg(rng) for _ in range(20)), large, any_jpeg(rng)]
    geometry = [[0, 0, *size, 24, 24, 0, 0, 0] for size in batch.sizes(run)[0]]
    expected = rendered([by_pillow(data) for data in run], geometry, (24, 24))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: rendered(run, geometry, (24, 24)), range(8)):
            np.testing.assert_array_equal(found, expected)


def sample():
    rng = np.random.default_rng(5)
    run, out = [any_jpeg(rng) for _ in range(40)], np.empty((40, 3, 20, 24), np.float16)
    geometry = [any_geometry(rng, size, (20, 24)) for size in batch.sizes(run)[0]]
    batch.render(run, geometry, out, interpolation="lanczos", levels=LEVELS, layout="CHW")
    return out.tobytes()


def test_the_plainest_cpu_without_libjpeg_gives_the_same_bits():
    program = """
import sys, llvmlite.binding as llvm
llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "generic", llvm.FeatureMap
from towerfeed.inputs.pictures import libjpeg
libjpeg._FUNCTIONS += " absent"
from tests.inputs.pictures.test_batch import sample
sys.stdout.buffer.write(sample())
"""
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True)
    assert b"JPEGs are decoded whole" in done.stderr
    assert done.stdout == sample()
