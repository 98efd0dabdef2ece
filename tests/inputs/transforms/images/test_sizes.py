"""Steps whose images have a size of their own: padded, in a bucket, or alone."""

import itertools
import pickle

import jax
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests import annotated_files, tensors  # noqa: F401  `tensors` makes eight logical CPUs.
from tests.inputs.transforms.pictures import distance, encoded, opened, pages, picture
from tests.support import assert_same, cut
from towerfeed import DataError, Feed
from towerfeed import transforms as T

jax.config.update("jax_num_cpu_devices", 8)
pytestmark = pytest.mark.filterwarnings("error:The recipe moves", "ignore:.*lane")

SIZES = np.random.default_rng(0).integers(12, 70, (22, 2))
PIXELS = [picture(row, tuple(size)) for row, size in enumerate(SIZES.tolist())]
COLUMNS = {"image": [encoded(p) for p in PIXELS], "parts": [encoded(p[..., 0] % 7) for p in PIXELS]}
SOURCE = towerfeed.from_arrays({"image": COLUMNS["image"]})
WITH_MASKS = towerfeed.from_arrays(COLUMNS)
BUCKETS = [(32, 32), (24, 40), (40, 24), (16, 56)]
JITTER = [T.RandomShortestSize([20, 28, 36]), T.RandomHorizontalFlip()]


def steps(feed, count=4, **options):
    return list(itertools.islice(feed.numpy(**options), count))


@pytest.mark.parametrize("size", [None, (72, 80)])
def test_images_and_masks_are_padded_at_the_bottom_and_right(size):
    recipe = T.Compose(T.PadImages(size, 8), masks="parts")
    batches = list(Feed(WITH_MASKS, 4, evaluate=True, recipe=recipe))
    assert sum(batch["mask"].sum() for batch in batches) == len(SIZES)
    for batch in batches:
        rows = batch["index"][batch["mask"] > 0]
        height, width = size or -(-SIZES[rows].max(0) // 8) * 8
        assert batch["image"].shape == (4, height, width, 3)
        np.testing.assert_array_equal(batch["image_size"][: len(rows)], SIZES[rows])
        assert (batch["parts"][len(rows) :] == 255).all()
        for row, image, parts in zip(rows, batch["image"], batch["parts"], strict=False):
            border = [(0, height - SIZES[row, 0]), (0, width - SIZES[row, 1])]
            np.testing.assert_array_equal(image, np.pad(PIXELS[row], [*border, (0, 0)]))
            right = np.pad(PIXELS[row][..., 0] % 7, border, constant_values=255)
            np.testing.assert_array_equal(parts, right)


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_padding_is_zero_after_normalize_and_black_before_it(layout):
    normalize, pad = T.Normalize(0.5, 0.25, layout=layout), T.PadImages(multiple=16)
    for recipe, border in ([normalize, pad], 0), ([pad, normalize], -2):
        batch = next(Feed(SOURCE, 3, evaluate=True, recipe=recipe).numpy())
        images = batch["image"] if layout == "HWC" else np.moveaxis(batch["image"], 1, 3)
        for image, pixels in zip(images, PIXELS, strict=False):
            right = np.full(image.shape, border, float)
            right[: len(pixels), : pixels.shape[1]] = (pixels / 255 - 0.5) / 0.25
            np.testing.assert_allclose(image, right, atol=1e-5)


def test_an_image_past_the_given_size_is_named():
    with pytest.raises(DataError, match=r"row \d+.*more than PadImages\(size=\(40, 40\)\)"):
        steps(Feed(SOURCE, 8, seed=1, recipe=T.PadImages(40)))


def test_a_batch_of_one_needs_no_padding():
    for row, batch in enumerate(Feed(SOURCE, 1, evaluate=True, recipe=T.Decode())):
        np.testing.assert_array_equal(batch["image"][0], PIXELS[row])
    assert row == len(PIXELS) - 1
    with pytest.raises(ValueError, match="PadImages"):
        Feed(SOURCE, 2, evaluate=True, recipe=T.Decode())


def test_a_bucket_is_the_pages_and_its_crop_is_pillows():
    page = pages("sizes")
    feed = Feed(SOURCE, 4, seed=2, recipe=T.ResizeToBucket(BUCKETS), group_by="image")
    batches = steps(feed, 11)
    for step, batch in enumerate(batches):
        bucket = page.bucket(SIZES[batch["index"]].tolist(), BUCKETS)
        assert batch["image"].shape[1:3] == bucket
        np.testing.assert_array_equal(batch["original_size"], SIZES[batch["index"]])
        for at, row in enumerate(batch["index"]):
            u = page.draws(2, "ResizeToBucket", 0, step * 4 + at)
            resized, (top, left) = page.resize_to_bucket(u, *SIZES[row].tolist(), *bucket)
            assert batch["crop_offset"][at].tolist() == [top, left]
            whole = np.asarray(opened(PIXELS[row]).resize(resized[::-1], 2))
            right = whole[top : top + bucket[0], left : left + bucket[1]]
            assert distance(batch["image"][at], right) <= 2
    assert len({batch["image"].shape for batch in batches}) >= 3


def test_the_first_of_equally_near_buckets_wins_and_evaluation_takes_the_centre():
    square = towerfeed.from_arrays({"image": [encoded(picture(0, (40, 40)))] * 2})
    for sizes in [(16, 32), (32, 16)], [(32, 16), (16, 32)]:
        feed = Feed(square, 2, evaluate=True, recipe=T.ResizeToBucket(sizes), group_by="image")
        (batch,) = feed
        assert batch["image"].shape[1:3] == sizes[0]
        assert batch["crop_offset"][0].tolist() == [(32 - side) // 2 for side in sizes[0]]


def test_buckets_need_grouping():
    with pytest.raises(ValueError, match="group_by='image'"):
        Feed(SOURCE, 4, recipe=T.ResizeToBucket(BUCKETS))


def copied(row, rng):
    return {"image": row["image"].copy()}


RECIPES = {
    "padded": ([*JITTER, T.Normalize(layout="CHW"), T.PadImages(multiple=4)], {}),
    "grouped": ([T.Resize(24), T.PadImages(multiple=4)], {"group_by": "image"}),
    "turned": ([T.RandomRotation(30, expand=True), T.PadImages(multiple=1)], {}),
    "bucket": ([T.ResizeToBucket(BUCKETS), T.RandomHorizontalFlip()], {"group_by": "image"}),
}


@given(
    name=st.sampled_from(list(RECIPES)),
    world=st.sampled_from([2, 4]),
    lanes=st.sampled_from([None, 2, 4]),
    evaluate=st.booleans(),
    damaged=st.booleans(),
    seed=st.integers(0, 9),
)
@pytest.mark.filterwarnings("ignore:.*mask 0", "ignore:.*cannot read the aspects")
def test_ranks_join_to_the_whole_step_and_a_restored_feed_goes_on(
    name, world, lanes, evaluate, damaged, seed
):
    files = [b"none" if damaged and row % 5 == 4 else f for row, f in enumerate(COLUMNS["image"])]
    source = towerfeed.from_arrays(COLUMNS | {"image": files})
    recipe, options = RECIPES[name]
    recipe = T.Compose(recipe, masks="parts")
    options = options | {"lanes": lanes, "on_error": "mask", "evaluate": evaluate}
    feed = Feed(source, 8, seed=seed, recipe=recipe, **options)
    whole, each = steps(feed), 8 // world
    for rank in range(world):
        for mine, batch in zip(steps(feed, shard=(rank, world)), whole, strict=True):
            assert_same(mine, cut(batch, rank * each, (rank + 1) * each))
    restored = pickle.loads(pickle.dumps(feed)).restore(feed.state(2))
    assert_same(next(restored.numpy()), whole[2])


def test_a_mixture_is_padded_alike_on_all_ranks():
    parts = {
        "a": towerfeed.subset(SOURCE, range(9)),
        "b": towerfeed.subset(SOURCE, range(9, len(SIZES))),
    }
    feed = Feed(towerfeed.mix(parts, {"a": 1, "b": 2}), 6, seed=1, recipe=RECIPES["padded"][0])
    for mine, batch in zip(steps(feed, shard=(1, 3)), steps(feed), strict=True):
        assert_same(mine, cut(batch, 2, 4))


def test_sizes_that_a_function_makes_are_this_processs_largest():
    recipe = [T.Decode(), T.MapRows(copied), T.PadImages(multiple=1)]
    for batch in steps(Feed(SOURCE, 4, seed=1, recipe=recipe), shard=(1, 2)):
        assert batch["image"].shape[1:3] == tuple(SIZES[batch["index"]].max(0))


@pytest.mark.parametrize("name", ["padded", "bucket", "alone"])
@pytest.mark.parametrize("evaluate", [False, True])
def test_every_view_gives_the_same_images(name, evaluate):
    recipe, options = RECIPES.get(name, (JITTER, {}))
    size, towers = (1, 1) if name == "alone" else (8, 2)
    feed = Feed(SOURCE, size, towers, 1, evaluate, recipe=recipe, **options)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{n}" for n in range(towers)])
    one = jax.sharding.SingleDeviceSharding(jax.devices()[0]) if size == 1 else None
    views = [
        (step["image"] for step in feed.torch()),
        (step["image"] for step in feed.jax(one)),
        (step["image"] for step in feed.dataset()),
        (np.concatenate([tower["image"] for tower in step]) for step in feed.towers()),
        (
            np.concatenate(strategy.experimental_local_results(step["image"]))
            for step in feed.distribute(strategy)
        ),
    ]
    right = [batch["image"] for batch in steps(feed, 3)]
    assert len({images.shape for images in right}) > 1
    for view in views:
        for images, got in zip(right, view, strict=False):
            np.testing.assert_array_equal(np.asarray(got), images)
    for images, (got, *_) in zip(
        right, feed.keras("image", "index", transpose=False), strict=False
    ):
        np.testing.assert_array_equal(got, images[: len(got)])  # It drops padding rows.


@pytest.mark.parametrize("dense", [False, True])
def test_instance_masks_get_the_steps_size_on_every_rank(tmp_path, dense):
    source = towerfeed.from_coco(*annotated_files.write_coco(tmp_path), masks=True)
    recipe = [T.PadImages(multiple=8), *[T.PadSequences()] * dense]
    feed = Feed(source, 4, evaluate=True, recipe=recipe)
    (batch,), alone = feed, Feed(source, 1, evaluate=True, recipe=T.Decode())
    for row, single in enumerate(alone):
        masks, (height, width) = single["masks"][0], single["original_size"][0]
        assert batch["masks"][row].shape[1:] == batch["image"].shape[1:3]
        np.testing.assert_array_equal(batch["masks"][row][: len(masks), :height, :width], masks)
        assert batch["masks"][row].sum() == masks.sum()
    for rank in range(4):
        (mine,) = feed.numpy(shard=(rank, 4))
        np.testing.assert_array_equal(mine["masks"][0], batch["masks"][rank])
    for view in feed.torch(), feed.dataset():
        masks = next(iter(view))["masks"][0]
        masks = masks.to_tensor() if isinstance(masks, tf.RaggedTensor) else masks
        np.testing.assert_array_equal(masks, batch["masks"][0])


def test_the_recorded_stream():
    feed = Feed(SOURCE, 4, seed=5, recipe=T.ResizeToBucket(BUCKETS), group_by="image")
    got = [(b["image"].shape[1:3], b["crop_offset"].sum(1).tolist()) for b in steps(feed, 3)]
    assert got == [((40, 24), [0, 0, 1, 4]), ((16, 56), [5, 3, 0, 2]), ((40, 24), [49, 36, 24, 20])]
