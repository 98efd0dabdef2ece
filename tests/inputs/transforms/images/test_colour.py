"""Each step that changes pixels, held to Pillow as torchvision calls it."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from tests.inputs.transforms.pictures import (
    distance,
    explained,
    feed_of,
    files,
    opened,
    pictures,
    pillow_op,
)
from tests.support import ROOT, python
from towerfeed import transforms as T
from towerfeed.inputs.transforms.images import kernels

RGB, GREY = pictures(size=(37, 45)), pictures(size=(37, 45), channels=1)


def shifted_hue(image, turn):
    if image.mode == "L":
        return image
    hsv = np.array(image.convert("HSV"))
    hsv[..., 0] += np.uint8(int(turn * 255) % 256)
    return Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")


def jittered(image, changes):
    enhancers = {"brightness": "Brightness", "contrast": "Contrast", "saturation": "Color"}
    for name, value in changes:
        if name == "hue":
            image = shifted_hue(image, value)
        else:
            image = getattr(ImageEnhance, enhancers[name])(image).enhance(value)
    return image


@pytest.mark.parametrize("images", [RGB, GREY], ids=["rgb", "grey"])
def test_colour_jitter_gives_pillows_levels_exactly(images):
    for index, out, draws in explained(feed_of(images, T.ColorJitter(0.8, 0.8, 1.5, 0.5), 48)):
        assert len(draws["jitter"]) == 4
        assert distance(out, jittered(opened(images[index]), draws["jitter"])) == 0


def test_hue_gives_pillows_levels_all_over_the_cube():
    cube = np.random.default_rng(0).integers(0, 256, (1, 500, 500, 3), np.uint8)
    cube[0, :100] = cube[0, :100] // 51 * 51
    for _, out, draws in explained(feed_of(cube, T.ColorJitter(hue=0.5), 3)):
        assert distance(out, jittered(opened(cube[0]), draws["jitter"])) == 0


def test_grayscale_keeps_three_channels():
    rows = explained(feed_of(RGB, T.RandomGrayscale(0.5)))
    for index, out, draws in rows:
        image = opened(RGB[index])
        assert not distance(
            out, ImageOps.grayscale(image).convert("RGB") if draws["grayscale"] else image
        )
    assert {draws["grayscale"] for *_, draws in rows} == {False, True}


@pytest.mark.parametrize(
    ("size", "kernel"), [((37, 45), (23, 5)), ((3, 1), (9, 9)), ((9, 70), (1, 3))]
)
def test_blur_is_a_gaussian_over_the_reflected_image(size, kernel):
    images = pictures(size=size)
    for index, out, draws in explained(feed_of(images, T.GaussianBlur(kernel, (0.1, 4)))):
        right = images[index].astype(float)
        for axis, side in enumerate(kernel[::-1]):
            weights = np.exp(-0.5 * ((np.arange(side) - side // 2) / draws["blur"]) ** 2)
            right = np.apply_along_axis(
                lambda line, w=weights: np.convolve(
                    np.pad(line, len(w) // 2, "reflect"), w / w.sum(), "valid"
                ),
                axis,
                right,
            )
        assert distance(out, right) < 0.51


@pytest.mark.parametrize("images", [RGB, GREY], ids=["rgb", "grey"])
def test_rand_augment_gives_pillows_levels_exactly(images):
    fill, seen = (9, 99, 199)[: images.shape[3]], set()
    for index, out, draws in explained(feed_of(images, T.RandAugment(3, 17, fill=fill), 60)):
        image = opened(images[index])
        for name, amount in draws["ops"]:
            image = pillow_op(image, name, amount, Image.NEAREST, fill)
            seen.add(name)
        assert distance(out, image) == 0, draws
    assert len(seen) == 14


@pytest.mark.parametrize("kind", ["nearest", "bilinear", "bicubic"])
def test_trivial_augment_is_within_a_level_of_pillow(kind):
    for index, out, draws in explained(feed_of(RGB, T.TrivialAugmentWide(interpolation=kind), 200)):
        [(name, amount)] = draws["ops"]
        right = pillow_op(opened(RGB[index]), name, amount, getattr(Image, kind.upper()), (0, 0, 0))
        assert distance(out, right) <= (kind != "nearest"), draws


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (9, 2), (3, 3), (20, 20)])
def test_tiny_and_flat_images_are_treated_as_pillow_treats_them(size):
    images = pictures(2, size)
    images[1] = 77
    for index, out, draws in explained(feed_of(images, T.RandAugment(1), 80)):
        right = pillow_op(opened(images[index]), *draws["ops"][0], Image.NEAREST, (0, 0, 0))
        assert distance(out, right) == 0, draws


def test_colour_steps_take_images_of_several_sizes_before_a_crop():
    images = files()
    recipe = [T.ColorJitter(0.5, 0.5), T.RandAugment(1), T.RandomCrop(30)]
    for index, out, draws in explained(feed_of(images, recipe)):
        image = jittered(opened(images[index]), draws["jitter"])
        image = pillow_op(image, *draws["ops"][0], Image.NEAREST, (0, 0, 0))
        top, left = draws["crop"][:2]
        assert distance(out, image.crop((left, top, left + 30, top + 30))) == 0


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("value", [0, (1, -2, 3), "random"])
def test_erasing_overwrites_its_box_and_nothing_else(value, layout):
    normalize, noise = T.Normalize(0.5, 0.25, layout=layout), []
    clean = explained(feed_of(RGB, normalize))
    rows = explained(feed_of(RGB, [normalize, T.RandomErasing(0.7, value=value)]))
    for (_, out, draws), (_, right, _) in zip(rows, clean, strict=False):
        out, right = (np.moveaxis(x, 0, 2) if layout == "CHW" else x for x in (out, right))
        top, left, height, width = draws.get("erase", [0] * 4)
        box = np.s_[top : top + height, left : left + width]
        noise += out[box].ravel().tolist()
        right[box] = out[box] if value == "random" else value
        assert np.array_equal(out, right)
    assert 0 < sum("erase" in draws for *_, draws in rows) < 12
    assert value != "random" or (abs(np.mean(noise)) < 0.05 and abs(np.std(noise) - 1) < 0.05)


def test_erasing_before_normalize_writes_levels():
    recipe = [T.RandomErasing(1, value=255), T.RandomHorizontalFlip(1), T.Normalize()]
    for index, out, draws in explained(feed_of(RGB, recipe)):
        right, (top, left, height, width) = RGB[index].copy(), draws["erase"]
        right[top : top + height, left : left + width] = 255
        assert distance(out, right[:, ::-1] / 255) < 1e-6


def test_every_kernel_stays_within_guard_pages():
    ran, _ = python("-m", "tests.inputs.transforms.images.fuzz", 0, 40, cwd=ROOT)
    assert set(ran.split()) == {*kernels._KERNELS, "mask", "mixup"}
