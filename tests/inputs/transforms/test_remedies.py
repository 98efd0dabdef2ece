"""Each message is followed to the letter, and the feed then gives a batch."""

import glob  # noqa: F401 (a remedy is run as it is printed)
import re
import warnings

import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests import builders
from tests.inputs.transforms.pictures import encoded, files, pictures
from towerfeed import DataError, Feed, Recipe, from_arrays, from_images
from towerfeed import transforms as T
from towerfeed.inputs.pictures import picture

IMAGES = np.stack(pictures(4, (12, 12)))
LABELS, PARTS = np.arange(4), IMAGES[..., 0] % 3
COLUMNS = {
    "files": {"image": files()[:4], "label": LABELS},
    "arrays": {"image": IMAGES, "label": LABELS},
    "floats": {"image": IMAGES.astype(np.float32), "label": LABELS},
    "doubles": {"image": IMAGES.astype(np.float64), "label": LABELS},
    "two": {"left": IMAGES, "right": IMAGES[:, :9, :9]},
    "masks": {"image": IMAGES, "parts": PARTS, "label": LABELS},
    "mask files": {"image": IMAGES, "parts": [encoded(x) for x in PARTS], "label": LABELS},
    "thin": {"image": np.zeros((4, 5, 20_000, 3), np.uint8)},
    "lists": {"x": [[1], [1, 2, 3], [], [4]]},
}
MIX, CUT, CROP = T.MixUp(num_classes=4), T.CutMix(num_classes=4), T.CenterCrop(8)
SHORTEN = T.MapRows(lambda row, _: {"x": row["x"][:2]})


def first(source, recipe=None):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return next(Feed(source, 2, seed=1, recipe=recipe).numpy())


def masked(*steps):
    return T.Compose(steps, masks="parts")


@pytest.mark.parametrize(
    ("data", "wrong", "remedy", "right"),
    [
        ("files", T.Decode(), r"Resize\(256\) and then CenterCrop", [T.Resize(9), CROP]),
        ("files", Recipe(), r"Resize\(\(32, 32\)\)", [T.Resize((32, 32)), Recipe()]),
        ("files", MIX, "after RandomResizedCrop", [T.RandomResizedCrop(8), MIX]),
        ("files", T.RandomCrop(99), "pad_if_needed", T.RandomCrop(99, pad_if_needed=True)),
        ("files", T.RandomApply(CROP), "Follow it with", [T.RandomApply(CROP), CROP]),
        ("arrays", [T.Normalize(), CROP], "before Normalize", [CROP, T.Normalize()]),
        ("arrays", T.RandomApply(T.Normalize()), "Put it after",
         [T.RandomApply(T.ColorJitter(1)), T.Normalize()]),
        ("arrays", T.RandomErasing(value="random"), "after Normalize",
         [T.Normalize(), T.RandomErasing(value="random")]),
        ("arrays", Recipe(crop=14), "add pad", Recipe(pad=1, crop=14)),
        ("arrays", T.MixUp(), "with num_classes", MIX),
        ("arrays", T.MixUp(num_classes=1), "raise num_classes", MIX),
        ("arrays", T.Views(label=CROP), "another name", T.Views(small=CROP)),
        ("floats", T.Normalize(), "normalize=None", Recipe(normalize=None, mean=3, std=9)),
        ("doubles", MIX, "Convert arrays",
         [T.MapRows(lambda row, _: row | {"image": row["image"].astype("f4")}), MIX]),
        ("two", CROP, "key=", T.Compose(CROP, key="left")),
        ("masks", masked(MIX), "Use CutMix", masked(CUT)),
        ("masks", masked(CROP, MIX), "outside the Compose", [masked(CROP), MIX]),
        ("mask files", masked(CUT), "after a crop in the same", masked(CROP, CUT)),
        ("thin", [T.Resize(300), T.ColorJitter(1), CROP], "crop straight after",
         [T.Resize(300), CROP, T.ColorJitter(1)]),
        ("thin", [T.Resize(300), T.ColorJitter(1), CROP], "max_size",
         [T.Resize(300, max_size=400), T.ColorJitter(1), CROP]),
        ("lists", T.PadSequences(2), "Raise `length`", T.PadSequences(3)),
        ("lists", T.PadSequences(2), "with MapRows before", [SHORTEN, T.PadSequences(2)]),
        ("lists", T.PadSequences(2), "truncate='right'", T.PadSequences(2, truncate="right")),
    ],
)  # fmt: skip
def test_a_recipes_remedy_works(data, wrong, remedy, right):
    source = from_arrays(COLUMNS[data])
    with pytest.raises(ValueError, match=remedy):
        next(Feed(source, 4, seed=1, recipe=wrong).numpy())
    assert first(source, right)["mask"].all()


@pytest.mark.parametrize("key", ["image", "jpg"])
def test_the_compose_that_a_warning_prints_moves_the_masks(key):
    source, steps = from_arrays({key: IMAGES, "parts": PARTS}), T.Compose(CROP, key=key)
    with pytest.warns(UserWarning, match="will not line up") as heard:
        Feed(source, 2, seed=1, recipe=steps)
    [printed] = re.findall(r"recipe=(.*)\.$", str(heard[0].message))
    batch = first(source, eval(printed, {"transforms": T, "steps": steps}))
    np.testing.assert_array_equal(batch["parts"], batch[key][..., 0] % 3)


def test_the_glob_that_an_error_prints_finds_files_at_any_depth(tmp_path):
    for name in "a.png", "b/c/d.png":
        builders.save(tmp_path / name, encoded(IMAGES[0]))
    with pytest.raises(DataError, match="is a pattern") as caught:
        from_images(tmp_path / "**/*.png")
    assert len(from_images(eval(re.search(r"sorted.*\)", str(caught.value))[0]))) == 2
    with pytest.raises(DataError, match="or a list of files"):
        from_images(tmp_path / "a.png")
    assert len(from_images([tmp_path / "a.png"])) == 1


def test_masks_of_many_classes_are_resized_in_the_recipe(tmp_path):
    builders.save(tmp_path / "images/a.png", encoded(IMAGES[0]))
    builders.save(tmp_path / "masks/a.png", builders.png(np.full((12, 12), 300, np.uint16)))
    with pytest.raises(DataError, match="past 255") as caught:
        first(from_images(tmp_path / "images", 6, masks=tmp_path / "masks"))
    recipe = eval(re.search(r"transforms.*\)", str(caught.value))[0], {"transforms": T, "size": 6})
    batch = first(from_images(tmp_path / "images", masks=tmp_path / "masks"), recipe)
    np.testing.assert_array_equal(batch["segmentation"], np.full((2, 6, 6), 300))


@pytest.mark.parametrize("kind", ["PNG", "BMP"])
def test_an_image_past_the_limit_is_not_blamed_and_can_be_let_in(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(picture, "MAX_PIXELS", 100)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
    builders.save(tmp_path / f"a.{kind}", encoded(IMAGES[0], kind))
    with pytest.raises(DataError, match=r"cannot be used: .*MAX_IMAGE_PIXELS and pass `size`"):
        first(from_images(tmp_path), CROP)
    Image.MAX_IMAGE_PIXELS = 1000
    np.testing.assert_array_equal(first(from_images(tmp_path, 12))["image"][0], IMAGES[0])


def test_a_column_of_names_is_opened_by_from_images(tmp_path):
    builders.save(tmp_path / "a.png", encoded(IMAGES[0]))
    table = from_arrays({"image": [str(tmp_path / "a.png")]})
    with pytest.raises(DataError, match=r"cannot be used: .* Pass the names to from_images"):
        first(table, CROP)
    assert first(from_images(table.read([0])["image"]), CROP)["mask"].all()


def test_a_panorama_too_long_for_a_jpeg_is_written_with_max_side(tmp_path):
    source = from_arrays({"image": [encoded(np.zeros((2, 66_000, 3), np.uint8))]})
    with pytest.raises(DataError, match=r"cannot be used: .* Pass a max_side"):
        towerfeed.write_records(source, tmp_path, quality=80)
    towerfeed.write_records(source, tmp_path, quality=80, max_side=33_000)
    assert picture.size(towerfeed.from_records(tmp_path).read([0])["image"][0]) == (1, 33_000)
