import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import towerfeed
from tests import reference
from tests.tensors import joined, take
from towerfeed import Column, Feed, Recipe
from towerfeed.inputs.transforms.small import kernel
from towerfeed.inputs.transforms.small.kernel import Plan


@st.composite
def cases(draw):
    height, width = draw(st.integers(2, 12)), draw(st.sampled_from([3, 8, 12, 17, 28, 83, 160]))
    channels, pad = draw(st.integers(1, 5)), draw(st.integers(0, 3))
    crops = st.tuples(st.integers(1, height + 2 * pad), st.integers(1, width + 2 * pad))
    per_channel = st.none() | st.just(0.5) | st.just([0.5 + 0.25 * c for c in range(channels)])
    recipe = Recipe(
        pad=pad,
        crop=draw(st.none() | crops),
        shift=draw(st.integers(0, min(height, width) - 1)),
        flip=draw(st.booleans()),
        brightness=draw(st.sampled_from([0, 63])),
        contrast=draw(st.sampled_from([None, (0.2, 1.8)])),
        contrast_about=draw(st.sampled_from(["crop", "image"])),
        normalize=draw(st.sampled_from(["scale", "standardize", None])),
        mean=draw(per_channel),
        std=draw(per_channel),
        cutout=draw(st.sampled_from([0, 0, 1, 4, 300])),
        layout=draw(st.sampled_from([None, "HWC", "CHW", "flat"])),
    )
    stored, dtype = draw(st.sampled_from(["HWC", "CHW"])), draw(st.sampled_from(["u1", "u1", "f4"]))
    return (height, width, channels), stored, dtype, recipe, draw(st.sampled_from([0, 0, 0, 1]))


@settings(max_examples=70)
@given(cases())
def test_every_recipe_equals_plain_numpy(case):
    shape, stored, dtype, recipe, evaluate = case
    images = np.random.default_rng(0).integers(0, 256, (6, *shape)).astype(dtype)
    images[0], images[1] = 0, 255
    images[1, 0, 0, 0] = 254  # Bright and nearly flat: the hardest case for float32.
    arrays = {"image": images.transpose(0, 3, 1, 2) if stored == "CHW" else images}
    source = towerfeed.from_arrays(arrays, layout=stored)
    batch = joined(itertools.islice(Feed(source, 6, seed=4, recipe=recipe, evaluate=evaluate), 2))
    key = None if evaluate else reference.order.key(4, "draws")
    for position, (got, row) in enumerate(zip(batch["image"], batch["index"], strict=True)):
        want, layout = (
            reference.augment(images[row], recipe, key, position),
            recipe.layout or stored,
        )
        want = {"HWC": want, "CHW": want.transpose(2, 0, 1), "flat": want.ravel()}[layout]
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5 if recipe.normalize else 1e-4)


def test_standardising_matches_tensorflow_on_an_image_whose_sums_pass_32_bits():
    images = np.random.default_rng(0).integers(200, 256, (2, 400, 400, 3), np.uint8)
    feed = Feed(
        towerfeed.from_arrays({"image": images}),
        2,
        evaluate=True,
        recipe=Recipe(normalize="standardize"),
    )
    want = tf.image.per_image_standardization(images.astype(np.float64))
    np.testing.assert_allclose(take(feed)["image"], want, atol=1e-5)


def test_all_shifts_occur_evenly_and_vary_by_row_and_epoch():
    images = np.zeros((100, 9, 9), np.uint8)
    images[:, 4, 4] = 255
    batch = take(
        Feed(towerfeed.from_arrays({"image": images}), 1000, seed=0, recipe=Recipe(shift=2)), 10
    )
    places = batch["image"].reshape(10_000, -1).argmax(1)
    counts = collections.Counter(places)
    assert set(counts) == {9 * y + x for y in range(2, 7) for x in range(2, 7)}
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3
    assert len(set(places[:100])) > 15
    assert len(set(places[batch["index"] == 7])) > 15


def test_the_kernel_converts_whole_vectors():
    plan = Plan.make(Recipe(shift=2), Column((28, 28, 1), np.uint8))
    assembly = kernel.compile_plan(plan, 1).assembly()
    assert any(word in assembly for word in ("cvtdq2ps", "cvtf.4s", ".4s")), assembly


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pad": -1}, "pad must be"),
        ({"shift": 1.5}, "shift must be"),
        ({"shift": 8}, "wholly out of its frame"),
        ({"crop": 9}, "larger than"),
        ({"contrast": (2, 1)}, "low <= high"),
        ({"brightness": float("nan")}, "finite"),
        ({"std": 0}, "positive"),
        ({"mean": (1, 2)}, "each of 3 channels"),
        ({"layout": "NCHW"}, "one of"),
        ({"pad": 8000}, "up to 8192"),
    ],
)
def test_an_impossible_recipe_names_its_field(fields, message):
    source = towerfeed.from_arrays({"image": np.zeros((2, 8, 8, 3), np.uint8)})
    with pytest.raises(ValueError, match=message):
        Feed(source, 2, seed=0, recipe=Recipe(**fields))


def test_an_ambiguous_layout_is_not_guessed():
    source = towerfeed.from_arrays({"image": np.zeros((2, 8, 8, 8), np.uint8)})
    with pytest.raises(ValueError, match="where the channels are"):
        Feed(source, 2, seed=0, recipe=Recipe())
