import enum

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.inputs.transforms.pictures import (
    distance,
    explained,
    feed_of,
    files,
    opened,
    pictures,
)
from towerfeed import DataError, Feed, from_arrays
from towerfeed import transforms as T

pytestmark = pytest.mark.usefixtures("short_calls")
FILES = files()
FILTERS = {n: Image.Resampling[n.upper()] for n in ("nearest", "bilinear", "bicubic", "lanczos")}


def cut(image, box):
    top, left, height, width = box
    return image.crop((left, top, left + width, top + height))


def mirrored(image, flip):
    return ImageOps.mirror(image) if flip else image


def centre(image, height, width):
    def start(have, want):
        return round((have - want) / 2) if have >= want else -((want - have) // 2)

    return cut(image, (start(image.height, height), start(image.width, width), height, width))


def short_side(image, side, kind=Image.BILINEAR):
    return image.resize([int(side * s / min(image.size)) for s in image.size], kind)


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("images", [FILES, pictures(), pictures(channels=1)], ids=range(3))
def test_the_standard_recipe_gives_pillows_pixels(images, kind):
    recipe = [T.RandomResizedCrop((24, 30), interpolation=kind), T.RandomHorizontalFlip()]
    rows = explained(feed_of(images, recipe))
    for index, out, draws in rows:
        right = cut(opened(images[index]), draws["crop"]).resize((30, 24), FILTERS[kind])
        assert distance(out, mirrored(right, draws["flip"])) <= 2
    assert {draws["flip"] for *_, draws in rows} == {False, True}


@pytest.mark.parametrize("kind", FILTERS)
def test_evaluation_resizes_the_short_side_and_takes_the_centre(kind):
    recipe = [T.RandomResizedCrop(28, interpolation=kind), T.RandomHorizontalFlip(1)]
    plain = [T.Resize(32, kind), T.CenterCrop(28)]
    rows = explained(feed_of(FILES, recipe, evaluate=True))
    for (index, out, draws), same in zip(
        rows, explained(feed_of(FILES, plain, evaluate=True)), strict=False
    ):
        right = centre(short_side(opened(FILES[index]), 32, FILTERS[kind]), 28, 28)
        assert distance(out, right) <= 2 and distance(out, same[1]) == 0 and not draws


def test_evaluation_of_an_oblong_crop_keeps_the_aspect():
    [(_, out, _)] = explained(feed_of(FILES[:1], T.RandomResizedCrop((14, 35)), evaluate=True))
    assert distance(out, centre(opened(FILES[0]).resize((40, 30), Image.BILINEAR), 14, 35)) <= 2


@pytest.mark.parametrize(
    ("size", "crop_pct", "resized"),
    [(28, 0.95, (29, 38)), (30, 0.875, (34, 45)), ((20, 31), 0.9, (26, 34)), (28, 1.15, (24, 32))],
)
def test_crop_pct_evaluates_at_the_sizes_that_timm_gave(size, crop_pct, resized):
    step = T.RandomResizedCrop(size, crop_pct=crop_pct)
    [(_, out, _)] = explained(feed_of(FILES[:1], step, evaluate=True))
    right = opened(FILES[0]).resize(resized[::-1], Image.BILINEAR)
    assert distance(out, centre(right, *step.size)) <= 2


@pytest.mark.parametrize("size", [28, 31, (20, 31), (33, 17)])
@pytest.mark.parametrize("crop_pct", [0.875, 0.95, 1.0, 1.15])
def test_crop_pct_gives_timms_own_evaluation(size, crop_pct):
    timm = pytest.importorskip("timm.data.transforms_factory")
    theirs = timm.transforms_imagenet_eval(size, crop_pct, interpolation="bicubic", normalize=False)
    step = T.RandomResizedCrop(size, interpolation="bicubic", crop_pct=crop_pct)
    for index, out, _ in explained(feed_of(FILES, step, evaluate=True)):
        assert distance(out, theirs(opened(FILES[index])).permute(1, 2, 0)) <= 2


def test_a_state_knows_crop_pct_only_if_it_is_given():
    state = feed_of(FILES, T.RandomResizedCrop(8)).state(0)
    assert state["options"]["recipe"] == [{"RandomResizedCrop": {"size": [8, 8]}}]
    with pytest.raises(ValueError, match="recipe differs"):
        feed_of(FILES, T.RandomResizedCrop(8, crop_pct=0.9)).restore(state)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("evaluate", [False, True])
def test_pad_adds_its_border_in_training_and_in_evaluation(mode, evaluate):
    level = {"constant_values": 9} if mode == "constant" else {}
    for index, out, _ in explained(
        feed_of(pictures(), T.Pad((1, 2, 3, 4), 9, mode), evaluate=evaluate)
    ):
        assert (
            distance(out, np.pad(pictures()[index], [(2, 4), (1, 3), (0, 0)], mode, **level)) == 0
        )


def test_a_vertical_flip_turns_some_upside_down_and_none_in_evaluation():
    rows = explained(feed_of(pictures(), T.RandomVerticalFlip()))
    for index, out, draws in rows:
        assert distance(out, pictures()[index, :: -1 if draws["vertical_flip"] else 1]) == 0
    assert {draws["vertical_flip"] for *_, draws in rows} == {False, True}
    feed = feed_of(pictures(), T.RandomVerticalFlip(1), 6, evaluate=True)
    assert np.array_equal(next(feed.numpy())["image"], pictures())


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (T.Resize(20), (20, 26)),
        (T.Resize([30]), (30, 39)),
        (T.Resize((9, 70)), (9, 70)),
        (T.Resize(30, max_size=33), (25, 33)),
        (T.Resize(None, max_size=104), (80, 104)),
    ],
)
def test_resize_takes_a_short_side_a_pair_or_a_longest_side(step, size):
    for index, out, _ in explained(feed_of(pictures(), step, 2)):
        assert distance(out, opened(pictures()[index]).resize(size[::-1], Image.BILINEAR)) <= 2


def test_a_centre_crop_puts_black_round_a_small_image():
    for index, out, _ in explained(feed_of(FILES, T.CenterCrop((63, 52)))):
        assert distance(out, centre(opened(FILES[index]), 63, 52)) == 0


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("images", [FILES, pictures()], ids=range(2))
def test_a_random_crop_is_a_window_of_the_padded_image(images, mode):
    step = T.RandomCrop(50, (1, 2, 3, 4), pad_if_needed=True, fill=(9, 8, 7), padding_mode=mode)
    for index, out, draws in explained(feed_of(images, step)):
        planes = np.moveaxis(np.asarray(opened(images[index])), 2, 0)
        fills = [{"constant_values": level} if mode == "constant" else {} for level in (9, 8, 7)]
        wide = np.dstack([np.pad(p, 30, mode, **f) for p, f in zip(planes, fills, strict=False)])
        top, left = np.add(draws["crop"][:2], 30)
        assert distance(out, wide[top : top + 50, left : left + 50]) == 0


def test_a_random_crop_reaches_every_place_and_evaluates_at_the_centre():
    images, step = pictures(size=(8, 8)), T.RandomCrop(8, padding=(1, 2))
    corners = {tuple(d["crop"][:2]) for *_, d in explained(feed_of(images, step, 300))}
    assert corners == {(top, left) for top in range(-2, 3) for left in range(-1, 2)}
    assert np.array_equal(next(feed_of(images, step, 6, evaluate=True).numpy())["image"], images)


def test_a_random_crop_names_an_image_that_is_too_small():
    with pytest.raises(ValueError, match=r"larger than the images.*pad_if_needed"):
        feed_of(pictures(), T.RandomCrop(41))
    with pytest.raises(DataError, match=r"row 4 .*\(90, 33\).*pad_if_needed"):
        next(feed_of(FILES, T.RandomCrop(40)).numpy())


def test_steps_in_any_order_equal_the_same_steps_one_at_a_time():
    rng = np.random.default_rng(0)
    either = [T.Resize(40), T.RandomShortestSize([20, 50], 60, "lanczos"), T.Pad(5)]
    steps = [
        T.Resize(37),
        T.Resize((30, 45), "bicubic"),
        T.CenterCrop((35, 28)),
        T.RandomCrop(26, 2, pad_if_needed=True),
        T.RandomResizedCrop(33),
        T.RandomHorizontalFlip(),
        T.RandomHorizontalFlip(0.8),
        T.RandomVerticalFlip(),
        T.Pad((1, 2, 3, 4), 200),
        T.Compose([T.RandomApply([T.Pad(3, padding_mode="reflect")]), T.CenterCrop(41)]),
        T.RandomZoomOut((1, 2, 3), (1, 2)),
        T.ScaleJitter(50, (0.3, 1.5), "nearest"),
        T.Compose([T.RandomChoice(either), T.RandomCrop(39, pad_if_needed=True)]),
        T.RandomRotation(40, expand=True),
    ]
    source = from_arrays({"x": pictures(), "m": pictures()[..., 0]})
    for _ in range(60):
        recipe = [*rng.choice(steps, 5), T.CenterCrop(36)]
        # Steps fuse only when they are aimed alike, and these two ways name the same column.
        apart = [T.Compose(s, ["image", "x"][i % 2], "m") for i, s in enumerate(recipe)]
        feeds = [Feed(source, 6, seed=1, recipe=r) for r in (T.Compose(recipe, "x", "m"), apart)]
        fused, single = (next(feed.numpy()) for feed in feeds)
        assert all(np.array_equal(fused[key], single[key]) for key in "xm"), recipe


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2)])
def test_a_sliver_still_has_a_crop(size):
    images = files([size])
    for _, out, draws in explained(feed_of(images, T.RandomResizedCrop(8))):
        right = cut(opened(images[0]), draws["crop"]).resize((8, 8), Image.BILINEAR)
        assert distance(out, right) <= 2


def test_interpolation_is_spelt_as_torchvision_spells_it():
    theirs = enum.Enum("InterpolationMode", {"BICUBIC": "bicubic"}).BICUBIC
    for spelling in (theirs, T.InterpolationMode.BICUBIC, Image.Resampling.BICUBIC, 3):
        assert T.Resize(8, spelling) == T.Resize([8], "bicubic")
    assert T.Resize(8, Image.LANCZOS) == T.Resize(8, T.InterpolationMode.LANCZOS)
    assert T.Resize(8, T.InterpolationMode.NEAREST_EXACT) == T.Resize(8, 0, antialias=False)
    with pytest.raises(ValueError, match=r"bilinear.*bicubic.*hamming"):
        T.Resize(8, "hamming")
    with pytest.warns(UserWarning, match="always antialiased"):
        T.RandomResizedCrop(8, antialias=False)
