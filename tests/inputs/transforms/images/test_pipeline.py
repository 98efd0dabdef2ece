"""Image steps together: one stream, any kind of input, bad rows, and what is refused."""

import json
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from PIL import Image, ImageOps

import towerfeed
from tests.contract import joined_ranks, rows_of
from tests.inputs.transforms.pictures import (
    distance,
    encoded,
    explained,
    feed_of,
    files,
    opened,
    picture,
    pictures,
)
from towerfeed import DataError, Feed, Recipe, from_arrays
from towerfeed import transforms as T
from towerfeed.inputs.runtime import builder

FILES, IMAGES, LABELS = files(), pictures(), {"label": np.arange(6)}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLIP = T.RandomHorizontalFlip()
STEPS = [
    T.Resize(37),
    T.RandomApply([T.Resize((30, 45), "bicubic"), FLIP]),
    T.RandomChoice([T.CenterCrop(55), T.Compose([FLIP, T.RandomResizedCrop(20)]), T.Resize(25)]),
    T.RandomCrop(42, 2, pad_if_needed=True),
    T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomApply(T.GaussianBlur(5))]),
    T.RandAugment(),
    T.RandomGrayscale(),
    T.RandomErasing(),
    FLIP,
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_recipe_is_one_stream(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    steps = [*(STEPS[i] for i in rng.integers(0, len(STEPS), 4)), T.CenterCrop(16), T.Normalize()]
    masks = {"m": [encoded(np.asarray(opened(file))[..., 0]) for file in FILES]}

    def feed(size):
        return feed_of(FILES, T.Compose(steps, masks="m"), size, masks)

    right = rows_of(feed(12), 1)
    assert rows_of(feed(1), 12) == right
    monkeypatch.setattr(builder, "cores", lambda: 5)
    assert joined_ranks(pickle.loads(pickle.dumps(feed(6))), 2, 2) == right


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_normalize_includes_the_division_by_255(dtype, layout):
    step = T.Normalize(MEAN, STD, dtype, layout)
    out = next(feed_of(IMAGES, step, 6, evaluate=True).numpy())["image"]
    right = (IMAGES / 255 - MEAN) / STD
    right = np.moveaxis(right, 3, 1) if layout == "CHW" else right
    assert out.dtype == dtype
    assert np.allclose(out.astype(float), right, float(ml_dtypes.finfo(dtype).eps), 1e-6)


def test_files_and_arrays_of_any_layout_give_the_same_pixels():
    recipe = [T.RandomResizedCrop(20), FLIP, T.RandAugment()]
    pngs = [encoded(image) for image in IMAGES]
    right = rows_of(feed_of(IMAGES, recipe), 1)
    for same in (pngs, np.array(pngs, "S"), np.moveaxis(IMAGES, 3, 1).copy()):
        assert rows_of(feed_of(same, recipe), 1) == right
    assert rows_of(feed_of(IMAGES[..., 0], recipe), 1) == rows_of(
        feed_of(IMAGES[..., :1], recipe), 1
    )


def test_files_of_one_size_need_no_resize():
    pngs = [encoded(image) for image in IMAGES]
    for recipe in (T.Decode(), [FLIP, T.Normalize(layout="CHW"), T.RandomErasing()], T.Resize(20)):
        assert rows_of(feed_of(pngs, recipe), 1) == rows_of(feed_of(IMAGES, recipe), 1)
    with pytest.raises(DataError, match=r"no fixed size: row 12 .*CenterCrop"):
        next(feed_of([*pngs, *pngs, FILES[0]], T.Decode(), 13).numpy())


def test_compose_aims_steps_at_a_column_and_changes_no_draw():
    recipe = [T.RandomResizedCrop(9), FLIP, Recipe(shift=2)]
    source = from_arrays({"jpg": FILES, "txt": ["a"] * 6})
    ours = rows_of(Feed(source, 6, seed=3, recipe=T.Compose([T.Compose(recipe)], key="jpg")), 2)
    assert ours["jpg"] == rows_of(feed_of(FILES, recipe, 6), 2)["image"]
    with pytest.raises(ValueError, match=r"Compose.steps, key="):
        Feed(source, 6, seed=3, recipe=recipe)


def test_views_are_each_their_own_steps_with_their_own_draws():
    steps = [T.RandomResizedCrop(16), FLIP]
    feed = feed_of(FILES, T.Views(a=steps, b=steps, whole=T.Resize((8, 9))))
    batch = next(feed.numpy())
    assert set(batch) == {"a", "b", "whole", "index", "mask"}
    assert (batch["a"] != batch["b"]).any(axis=(1, 2, 3)).all()
    for name in "ab":
        for index, out, draws in explained(feed, name):
            top, left, height, width = draws[f"{name}_crop"]
            right = opened(FILES[index]).crop((left, top, left + width, top + height))
            right = right.resize((16, 16), Image.BILINEAR)
            assert distance(out, ImageOps.mirror(right) if draws[f"{name}_flip"] else right) <= 2
    test = next(feed.for_evaluation(feed.source).numpy())
    alone = next(feed_of(FILES, steps, evaluate=True).numpy())["image"]
    assert np.array_equal(test["a"], alone) and np.array_equal(test["b"], alone)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_view_does_not_change_the_others(dtype):
    views = T.Views(a=T.RandomErasing(1, value=7), image=[])
    batch = next(feed_of(IMAGES.astype(dtype), views).numpy())
    assert np.array_equal(batch["image"], IMAGES[batch["index"]])
    assert (batch["a"] != batch["image"]).any(axis=(1, 2, 3)).all()


@pytest.mark.parametrize(
    "recipe",
    [
        [T.RandomResizedCrop(8, (1, 1)), T.RandAugment(), T.Normalize(0.5)],
        [T.ColorJitter(0.4), T.RandomCrop(8)],
        T.Views(image=T.Resize((8, 8)), b=T.RandomResizedCrop(6)),
    ],
)
def test_a_bad_file_is_named_or_becomes_padding(tmp_path, recipe):
    whole = encoded(picture(0, (90, 90)))
    for name, content in enumerate([FILES[0], b"text", whole[: len(whole) // 4], b"", FILES[1]]):
        (tmp_path / f"{name}.jpg").write_bytes(content)
    source = towerfeed.from_images(sorted(tmp_path.iterdir()))
    with pytest.raises(DataError, match=r"1.jpg .* not a readable image"):
        next(Feed(source, 5, evaluate=True, recipe=recipe).numpy())
    with pytest.warns(UserWarning) as caught:
        feed = Feed(source, 5, evaluate=True, recipe=recipe, on_error="mask")
        batch, apart = next(feed.numpy()), joined_ranks(feed, 5)
        trained = next(Feed(source, 5, seed=1, recipe=recipe, on_error="mask").numpy())
    assert set(re.findall(r"(\d)\.jpg", str([w.message for w in caught]))) == {"1", "2", "3"}
    assert batch["index"].tolist() == [0, 1, 2, 3, 4] and batch["mask"].tolist() == [1, 0, 0, 0, 1]
    good = next(feed_of(FILES[:2], recipe, 2, evaluate=True).numpy())["image"]
    assert np.array_equal(batch["image"][::4], good) and not batch["image"][1:4].any()
    assert apart == rows_of([batch]) and sorted(trained["index"][trained["mask"] > 0]) == [0, 4]


def test_a_state_holds_the_recipe_however_it_was_spelt():
    def feed(size, scale):
        choice = T.RandomChoice([T.MixUp(1, 6), T.CutMix(1, 6)])
        return feed_of(FILES, [T.RandomResizedCrop(size, scale), choice], 4, LABELS)

    state = json.loads(json.dumps(feed(8, (0.5, 1)).state(3)))
    resumed = feed([8, 8], np.array([0.5, 1.0])).restore(state)
    assert rows_of(resumed, 1) == rows_of(feed(8, (0.5, 1)).numpy(3), 1)
    with pytest.raises(ValueError, match="recipe"):
        feed(8, (0.4, 1)).restore(state)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (lambda: T.Resize(32), "no fixed size.*CenterCrop"),
        (lambda: [FLIP, T.Normalize()], "no fixed size"),
        (lambda: [T.Resize(32), T.MixUp(1, 6)], "no fixed size"),
        (lambda: T.MixUp(1, 6), "after RandomResizedCrop"),
        (lambda: [T.Normalize(), T.CenterCrop(8)], "CenterCrop takes uint8.*before Normalize"),
        (lambda: [T.CenterCrop(8), Recipe(), FLIP], "before Normalize or Recipe"),
        (lambda: [T.Normalize(), T.Normalize()], "only once"),
        (lambda: [T.CenterCrop(9), T.RandomApply([T.CenterCrop(8)])], "depends on a RandomApply"),
        (lambda: [T.CenterCrop(9), T.RandomApply([T.Normalize()])], "after RandomApply"),
        (lambda: T.Normalize((123.7, 116.3, 103.5), 57), "Divide mean and std by 255"),
        (lambda: T.Normalize(MEAN, 57), "divide std by 255"),
        (lambda: T.Normalize(0, 0), "std must be positive"),
        (lambda: T.Normalize((0.5, 0.5)), "2 numbers.*3 channels"),
        (lambda: T.Normalize(dtype="int8"), "bfloat16"),
        (lambda: T.RandomErasing(value="random"), "after Normalize"),
        (lambda: T.RandomChoice([FLIP, T.MixUp(1, 6)]), "one of their own"),
        (lambda: T.RandomChoice([FLIP], [1, 2]), "1 weights"),
        (lambda: T.RandomApply([T.PadSequences()]), "Put it outside"),
        (lambda: T.RandomApply([T.Compose(FLIP, key="x")]), "round RandomApply"),
        (lambda: [T.CenterCrop(8), T.MixUp(1)], "num_classes is None"),
        (lambda: [T.CenterCrop(8), T.CutMix(1, 2, "y")], "labels_getter"),
        (lambda: T.Views(label=T.CenterCrop(8)), "already a column 'label'"),
        (lambda: T.Views(a=T.MixUp(1, 6)), "before or after Views"),
        (lambda: [T.Views(a=T.CenterCrop(8), b=T.CenterCrop(8)), FLIP], "key="),
        (lambda: T.Compose(FLIP, masks="parts"), "'parts', but the columns are image"),
        (lambda: T.Compose(T.CenterCrop(8), masks="label"), "Take it out of `masks`"),
        (lambda: T.RandomHorizontalFlip, r"Write RandomHorizontalFlip\("),
        (lambda: T.RandomHorizontalFlip(50), "from 0 to 1"),
        (lambda: T.RandomResizedCrop(8, scale=(1, 0.08)), "low <= high"),
        (lambda: T.RandomResizedCrop(22.4), "size must be an integer"),
        (lambda: T.ColorJitter(hue=0.6), "hue .* to 0.5"),
        (lambda: T.GaussianBlur(4), "odd"),
        (lambda: T.RandAugment(magnitude=31), "from 0 to 30"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_with_its_fix(recipe, words):
    with pytest.raises(ValueError, match=words):
        feed_of(FILES, recipe(), 2, LABELS)


def test_evaluation_refuses_a_size_that_only_a_skipped_step_gives():
    choice = T.RandomChoice([T.RandomResizedCrop(8), T.Resize((8, 8))])
    train = feed_of(FILES, choice)
    assert next(train.numpy())["image"].shape == (12, 8, 8, 3)
    with pytest.raises(ValueError, match="evaluation skips"):
        train.for_evaluation(train.source)


def test_evaluation_skips_every_random_step():
    recipe = [*STEPS[4:], T.TrivialAugmentWide(), T.GaussianBlur(3), T.ColorJitter(0.5)]
    assert np.array_equal(next(feed_of(IMAGES, recipe, 6, evaluate=True).numpy())["image"], IMAGES)


def test_a_resize_past_the_pixel_limit_is_refused_before_it_is_made():
    sliver = files([(1, 9000)])
    assert next(feed_of(sliver, [T.Resize(256), T.CenterCrop(8)], 1).numpy())["image"].any()
    with pytest.raises(DataError, match="max_size"):
        next(feed_of(sliver, [T.Resize(256), T.RandomGrayscale(), T.CenterCrop(8)], 1).numpy())


def test_real_photos_are_evaluated_as_pillow_would(shared):
    paths = sorted(shared.glob("photos/*/*"))[::12]
    feed = Feed(towerfeed.from_images(paths), 32, evaluate=True, recipe=T.RandomResizedCrop(224))
    for path, out in zip(
        paths, np.concatenate([b["image"] for b in feed])[: len(paths)], strict=False
    ):
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        right = np.array(
            image.resize([256 * s // min(image.size) for s in image.size], Image.BILINEAR)
        )
        top, left = (round((side - 224) / 2) for side in right.shape[:2])
        assert distance(out, right[top : top + 224, left : left + 224]) <= 2
