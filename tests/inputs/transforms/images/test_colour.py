"""Each step that changes pixels, held to Pillow as torchvision calls it."""

import zlib

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats

from tests.inputs.transforms.pictures import (
    distance,
    explained,
    feed_of,
    files,
    near,
    opened,
    pages,
    pictures,
    pillow_op,
    ramps,
)
from tests.support import ROOT, assert_same, python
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
        elif name == "channels":
            image = opened(np.asarray(image)[..., value]) if image.mode == "RGB" else image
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


@pytest.mark.parametrize("images", [RGB, GREY], ids=["rgb", "grey"])
def test_distortion_and_solarising_draw_as_the_page_says_and_give_pillows_levels(images):
    page, options = pages("colour-draws"), {"brightness": (0.2, 2), "hue": (-0.4, 0.1), "p": 0.7}
    recipe = T.RandomApply(
        [T.RandomPhotometricDistort(**options), T.RandomSolarize(99.5, 0.3)], 0.8
    )
    for position, (index, out, draws) in enumerate(explained(feed_of(images, recipe, 60))):
        right, image = {"apply": draws["apply"]}, opened(images[index])
        if draws["apply"]:
            u = page.draws(3, "RandomPhotometricDistort", 0, position)
            right["distort"] = near(changes := page.photometric_distort(u, **options))
            right["solarize"] = page.happens(page.draws(3, "RandomSolarize", 0, position), 0.3)
            image = ImageOps.solarize(jittered(image, changes), 99.5 if right["solarize"] else 256)
        assert draws == right and distance(out, image) == 0


def distorted_ramps():
    recipe = [T.RandomPhotometricDistort(), T.RandomSolarize(128), T.Grayscale(3)]
    return [explained(feed_of(ramps()[None], recipe[:count], 16)) for count in (2, 3)]


# The checksums of torchvision's pixels for the draws of `distorted_ramps`.
TORCHVISIONS = [1833934629, 1358535935]


def test_the_recorded_stream_of_distortion_solarising_and_grey():
    both = distorted_ramps()
    assert both[0][0][2] == {
        "distort": [*near([("brightness", 0.8844708)]), ("channels", [1, 2, 0])],
        "solarize": True,
    }
    assert [zlib.crc32(np.stack([out for _, out, _ in rows])) for rows in both] == TORCHVISIONS


def test_torchvision_gives_the_recorded_pixels():
    v2, found = pytest.importorskip("torchvision.transforms.v2"), []
    for *_, draws in distorted_ramps()[0]:
        changes = dict(draws["distort"])
        names = "brightness", "contrast", "saturation", "hue"
        given = {f"{name}_factor": changes.get(name) for name in names}
        given["contrast_before"] = [*(name for name in changes if name in names[1:]), ""][
            0
        ] == "contrast"
        given["channel_permutation"] = changes.get("channels")
        image = v2.RandomPhotometricDistort().transform(opened(ramps()), given)
        found.append(v2.RandomSolarize(128, float(draws["solarize"]))(image))
    greys = list(map(v2.Grayscale(3), found))
    assert [zlib.crc32(np.stack(images)) for images in (found, greys)] == TORCHVISIONS


def test_distortion_has_torchvisions_distribution():
    v2, torch = pytest.importorskip("torchvision.transforms.v2"), pytest.importorskip("torch")
    feed = feed_of(pictures(2, (2, 2)), T.RandomPhotometricDistort(), 3000)
    ours = [dict(row["draws"]["distort"]) for row in feed.explain(0)]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        step, image = v2.RandomPhotometricDistort(), opened(ramps())
        theirs = [step.make_params([image]) for _ in ours]
    pairs = [
        ([row.get(name, 9) for row in ours], [row[f"{name}_factor"] or 9 for row in theirs])
        for name in ("brightness", "contrast", "saturation", "hue")
    ]
    orders = [row["channel_permutation"] for row in theirs]
    pairs += [
        (
            [np.dot(row.get("channels", [0] * 3), [9, 3, 1]) for row in ours],
            [0 if order is None else np.dot(order.tolist(), [9, 3, 1]) for order in orders],
        ),
        (
            [
                str(row).find("contrast") < str(row).find("hue")
                for row in ours
                if {"contrast", "hue"} <= set(row)
            ],
            [row["contrast_before"] for row in theirs],
        ),
    ]
    assert all(
        stats.ks_2samp(*map(np.float64, pair), method="asymp").pvalue > 1e-3 for pair in pairs
    )


@pytest.mark.parametrize("threshold", [0, 1, 128, 255, 256])
def test_solarising_inverts_from_its_threshold_on(threshold):
    levels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    [(_, out, _)] = explained(feed_of(levels, T.RandomSolarize(threshold, 1), 1))
    assert distance(out, ImageOps.solarize(opened(levels[0]), threshold)) == 0


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("images", [RGB, GREY, files()], ids=["rgb", "grey", "files"])
def test_grayscale_gives_its_channels_to_the_steps_after_it(images, channels, evaluate):
    recipe = [
        T.ColorJitter((0.5, 0.5)),
        T.Grayscale(channels),
        T.RandomSolarize(60, 1),
        T.CenterCrop(30),
        T.Normalize([0] * channels, layout="CHW"),
    ]
    for index, out, _ in explained(feed_of(images, recipe, 6, evaluate=evaluate)):
        image = jittered(opened(images[index]), [("brightness", 1 if evaluate else 0.5)])
        grey = np.asarray(ImageOps.solarize(image.convert("L"), 256 if evaluate else 60))
        top, left = (round((side - 30) / 2) for side in grey.shape)
        assert distance(out, [grey[top : top + 30, left : left + 30] / 255] * channels) < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_a_row_does_not_depend_on_its_batch_in_any_order_of_colour_steps(seed):
    rng, steps = (
        np.random.default_rng(seed),
        [
            T.RandomPhotometricDistort(),
            T.RandomApply([T.RandomSolarize(128)]),
            T.Grayscale(1),
            T.Grayscale(3),
            T.RandAugment.timm("rand-m9-mstd0.5-inc1", fill=9),
            T.RandomCrop(20, padding=2),
        ],
    )
    views = T.Views(**{name: rng.permutation(steps).tolist() for name in "ab"})
    options = {"repeats": 3, "on_error": "mask"}
    with pytest.warns(UserWarning, match="row 6"):
        whole, parts = (feed_of([*files(), b"broken"], views, n, **options) for n in (21, 7))
        right, steps = next(whole.numpy()), [next(parts.numpy(step)) for step in range(3)]
    assert right["mask"].sum() == 18
    assert_same(right, {name: np.concatenate([step[name] for step in steps]) for name in right})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandomSolarize(0.5), "scale of 0 to 1.*Multiply it by 255"),
        (lambda: T.RandomSolarize(300), "threshold .* from 0 to 256"),
        (lambda: T.Grayscale(2), "num_output_channels must be one of"),
        (lambda: T.RandomPhotometricDistort(brightness=0.4), r"brightness must be \(low, high\)"),
        (lambda: T.RandomPhotometricDistort(hue=(-1, 1)), "hue .* from -0.5 to 0.5"),
        (lambda: [T.Normalize(), T.RandomSolarize(128)], "Put it before Normalize"),
        (lambda: T.RandomApply([T.Grayscale()]), "give it num_output_channels=3"),
        (lambda: [T.Grayscale(), T.Normalize((0.1, 0.2, 0.3))], "images have 1 channels"),
    ],
)
def test_wrong_colour_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        feed_of(RGB, make())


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
