import io
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

import towerfeed
from tests.inputs.transforms.pictures import (
    SIZES,
    encoded,
    explained,
    feed_of,
    files,
    pictures,
    pillow_op,
)
from towerfeed import DataError, Recipe
from towerfeed import transforms as T

IMAGES = pictures()
MASKS = [np.random.default_rng(0).integers(0, 21, size, np.uint8) for size in SIZES]
ENCODED = {"segmentation": [encoded(mask) for mask in MASKS]}


def test_masks_follow_every_move_as_pillows_nearest_does():
    steps = [
        T.RandomHorizontalFlip(),
        T.RandomResizedCrop((40, 36)),
        T.RandAugment(2, 20, interpolation="bilinear"),
        T.RandomCrop(38, padding=3),
        T.Normalize(),
        T.RandomErasing(),
    ]
    feed = feed_of(files(), T.Compose(steps, masks=["segmentation"]), 60, ENCODED)
    for index, out, draws in explained(feed, "segmentation"):
        mask = Image.fromarray(MASKS[index])
        mask = ImageOps.mirror(mask) if draws["flip"] else mask
        top, left, height, width = draws["crop"]
        mask = mask.crop((left, top, left + width, top + height)).resize((36, 40), Image.NEAREST)
        for name, amount in draws["ops"]:
            if name.startswith(("Shear", "Translate", "Rotate")):
                mask = pillow_op(mask, name, amount, Image.NEAREST, 255)
        top, left = np.add(draws["crop_2"][:2], 3)
        right = np.pad(mask, 3, constant_values=255)[top : top + 38, left : left + 38]
        assert out.dtype == np.uint8 and np.array_equal(out, right)


def test_masks_follow_evaluations_resize_and_crop():
    recipe = T.Compose(T.RandomResizedCrop(28), masks="segmentation")
    for index, out, _ in explained(
        feed_of(files(), recipe, 6, ENCODED, evaluate=True), "segmentation"
    ):
        mask = Image.fromarray(MASKS[index])
        mask = np.array(mask.resize([32 * s // min(mask.size) for s in mask.size], Image.NEAREST))
        top, left = (round((side - 28) / 2) for side in mask.shape)
        assert np.array_equal(out, mask[top : top + 28, left : left + 28])


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomCrop((36, 50), 4), T.RandomHorizontalFlip(), T.CenterCrop((41, 30))],
        [Recipe(pad=3, shift=9, crop=(30, 56), flip=True, normalize=None)],
        [Recipe(pad=2, normalize=None)],
    ],
)
def test_array_masks_of_any_type_and_layout_line_up_with_the_image(steps, evaluate):
    images = IMAGES.clip(1, 254)
    masks = {
        "wide": images[..., 0].astype(np.int64),
        "depth": images[..., :2].astype(np.float32),
        "planes": np.moveaxis(images, 3, 1),
        "bright": images[..., 0] > 99,
    }
    recipe = T.Compose(steps, masks=list(masks))
    batch = next(feed_of(images, recipe, 6, masks, evaluate=evaluate).numpy())
    right = np.where(batch["image"] == 0, 255, batch["image"])
    assert (right == 255).any() and batch["wide"].dtype == np.int64
    assert np.array_equal(batch["wide"], right[..., 0])
    assert np.array_equal(batch["depth"], right[..., :2])
    assert np.array_equal(batch["planes"], np.moveaxis(right, 3, 1))
    assert np.array_equal(batch["bright"], np.where(right == 255, 255, right > 99)[..., 0])


def test_a_mask_of_many_bytes_a_pixel_is_warped_as_a_plain_one():
    masks = {"plain": IMAGES[..., 0], "deep": IMAGES[..., [0, 0, 0]].astype(np.float64)}
    batch = next(feed_of(IMAGES, T.Compose(T.RandAugment(4), masks=list(masks)), 12, masks).numpy())
    assert np.array_equal(batch["deep"], batch["plain"][..., None].repeat(3, 3))


def test_each_view_has_its_own_masks():
    images = IMAGES.clip(1)
    views = T.Views(a=T.RandomCrop(20), image=[T.RandomCrop(30), Recipe(flip=True, normalize=None)])
    batch = next(feed_of(images, T.Compose(views, masks="m"), 12, {"m": images[..., 1]}).numpy())
    assert set(batch) == {"a", "image", "a_m", "image_m", "index", "mask"}
    assert all(np.array_equal(batch[f"{name}_m"], batch[name][..., 1]) for name in ("a", "image"))


def test_sixteen_bit_masks_keep_their_numbers():
    deep = np.arange(60 * 80, dtype=np.uint16).reshape(60, 80)
    recipe = T.Compose(T.RandomHorizontalFlip(1), masks="m")
    batch = next(feed_of(files()[:1], recipe, 1, {"m": [encoded(deep)]}).numpy())
    assert np.array_equal(batch["m"][0], deep[:, ::-1])
    late = {"m": [encoded(MASKS[0])] * 9 + [encoded(deep)]}
    with pytest.raises(DataError, match=r"'m' of row 9 .* up to 4799"):
        next(feed_of(files()[:1] * 10, recipe, 10, late).numpy())


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (encoded(MASKS[0]), r"\(60, 80\), but its upright image has \(64, 64\)"),
        (b"?", "not a readable"),
    ],
)
def test_a_bad_mask_is_named_or_masked(bad, words):
    masks = {"segmentation": [*ENCODED["segmentation"][:2], bad]}
    recipe = T.Compose(T.Resize((8, 8)), masks="segmentation")
    with pytest.raises(DataError, match=f"'segmentation' of row 2 .*{words}"):
        next(feed_of(files()[:3], recipe, 3, masks).numpy())
    with pytest.warns(UserWarning, match=words):
        batch = next(feed_of(files()[:3], recipe, 3, masks, on_error="mask").numpy())
    assert (batch["mask"] == (batch["index"] != 2)).all()


@pytest.mark.parametrize(
    ("images", "recipe", "columns"),
    [
        (IMAGES, Recipe(flip=True), {"parts": IMAGES[..., 0]}),
        (IMAGES, Recipe(crop=20), {"parts": np.moveaxis(IMAGES, 3, 1)}),
        (IMAGES, T.RandAugment(), {"parts": IMAGES[..., :1]}),
        (IMAGES, T.CutMix(1, 6), {"parts": IMAGES[..., 0], "label": np.arange(6)}),
        (IMAGES, Recipe(shift=1), ENCODED),
        (files(), T.Resize((9, 9)), ENCODED),
        (files(), T.Resize((9, 9)), {"annotation": ENCODED["segmentation"]}),
        (list(map(encoded, IMAGES)), T.RandomCrop(9), {"parts": IMAGES[..., 0]}),
        (IMAGES, T.RandomCrop(9), {"parts": list(map(encoded, IMAGES))}),
    ],
)
def test_a_mask_that_is_left_behind_gets_a_warning(images, recipe, columns):
    with pytest.warns(UserWarning, match=rf"Compose\(steps, masks=\['{next(iter(columns))}'\]"):
        feed_of(images, recipe, 2, columns).explain(0)


def test_there_is_no_warning_unless_something_would_not_line_up():
    parts, flip = {"parts": IMAGES}, T.RandomHorizontalFlip()
    with warnings.catch_warnings(action="error"):
        feed_of(IMAGES, Recipe(brightness=9, cutout=3), 2, parts)
        feed_of(IMAGES, [T.ColorJitter(0.3), T.Normalize()], 2, parts)
        feed_of(IMAGES, [flip, Recipe(flip=True)], 2, parts, evaluate=True)
        feed_of(IMAGES, flip, 2, {"other": IMAGES[:, :9]})
        feed_of(IMAGES, [flip, T.Compose(flip, key="parts")], 2, parts)
        others = {"caption": ["a cat"] * 6, "thumbnail": files([(5, 5)] * 6), "other": IMAGES}
        feed_of(files(), T.RandomCrop(9), 2, others).explain(0)


def test_a_registered_set_warns_too(tmp_path):
    source = towerfeed.from_arrays(
        {"image": IMAGES, "label": np.arange(6), "parts": IMAGES[..., 0]}
    )
    towerfeed.register("parted", lambda *_, **__: source, num_classes=6, recipe=Recipe(flip=True))
    try:
        with pytest.warns(UserWarning, match=r"masks=..parts"):
            towerfeed.load("parted", "train", data_dir=tmp_path, batch_size=2, seed=1)
    finally:
        del towerfeed.inputs.catalog.registry._datasets["parted"]


def test_a_real_palette_mask_gives_class_numbers(shared):
    [folder] = shared.glob("**/segmentation-labelme")
    [photo], [mask] = (list(folder.glob(f"**/*000003.{kind}")) for kind in ("jpg", "png"))
    source = towerfeed.from_images([photo], masks=[mask])
    recipe = T.Compose(T.RandomHorizontalFlip(1), masks="segmentation")
    [out] = next(towerfeed.Feed(source, 1, seed=1, recipe=recipe).numpy())["segmentation"]
    assert np.unique(out).tolist() == [0, 5, 15, 255]
    assert np.array_equal(out[:, ::-1], Image.open(io.BytesIO(mask.read_bytes())))
