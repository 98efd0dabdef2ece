import numpy as np
import pytest

from tests.contract import joined_ranks, rows_of
from tests.inputs.transforms.pictures import feed_of, files, pictures
from towerfeed import DataError, Recipe
from towerfeed import transforms as T

IMAGES, LABELS = pictures(7, (13, 17)), {"label": np.arange(7) % 5}
EITHER = T.RandomChoice([T.MixUp(0.8, 5), T.CutMix(1, 5)])
BEFORE = {
    "float32": [T.RandomHorizontalFlip(), T.Normalize(0.5, 0.2)],
    "bfloat16": [T.Normalize(0.5, 0.2, "bfloat16", "CHW"), T.RandomErasing()],
    "float16": [T.Normalize(0.5, 0.2, "float16")],
    "uint8": [],
    "recipe": [Recipe(shift=2, layout="CHW")],
}


@pytest.mark.parametrize("name", BEFORE)
def test_each_row_mixes_with_its_partners_unmixed_image(name):
    feed = feed_of(IMAGES, [*BEFORE[name], T.RandomApply(EITHER, 0.8)], 40, LABELS)
    ours, plain = next(feed.numpy()), next(feed_of(IMAGES, BEFORE[name], 40, LABELS).numpy())
    images, hot, kinds = plain["image"].astype(np.float32), np.eye(5)[plain["label"]], set()
    for at, row in enumerate(feed.explain(0)):
        draws, right = row["draws"], images[at].copy()
        own = draws.get("mixup", draws.get("cutmix", 1))
        kinds.add(draws.get("choice"))
        if "mixup" in draws:
            right = right * np.float32(own) + images[at ^ 1] * (1 - np.float32(own))
            right = np.floor(right + 0.5) if name == "uint8" else right
        elif "cutmix" in draws:
            top, left, height, width = draws["box"]
            box = np.s_[top : top + height, left : left + width]
            box = (..., *box) if len(right) == 3 else box
            right[box] = images[at ^ 1][box]
            assert own == pytest.approx(1 - height * width / (13 * 17))
        assert np.array_equal(ours["image"][at], right.astype(plain["image"].dtype))
        assert np.allclose(ours["label"][at], own * hot[at] + (1 - own) * hot[at ^ 1], atol=1e-6)
    assert kinds == {None, 0, 1} and ours["label"].dtype == np.float32
    assert np.array_equal(IMAGES, pictures(7, (13, 17)))


@pytest.mark.usefixtures("short_calls")
@pytest.mark.parametrize("lanes", [None, 3])
def test_mixing_does_not_depend_on_batch_size_or_shards(lanes):
    def by_position(size, world):
        recipe = [T.RandomResizedCrop(8), T.Normalize(), EITHER]
        rows = joined_ranks(feed_of(IMAGES, recipe, size, LABELS, lanes=lanes), world, 90 // size)
        order = np.arange(90).reshape(-1, size // (lanes or 1), lanes or 1).transpose(0, 2, 1)
        return {name: [rows[name][at] for at in order.ravel().argsort()] for name in rows}

    assert by_position(90, 1) == by_position(9, 1) == by_position(15, 5) == by_position(3, 3)


def test_a_row_stays_unmixed_beside_a_masked_partner():
    images, recipe = [*files(), b"no image"], [T.Resize((8, 8)), T.Normalize()]
    with pytest.warns(UserWarning, match="row 6"):
        feed = feed_of(images, [*recipe, T.MixUp(50, 5)], 14, LABELS, on_error="mask")
        ours = next(feed.numpy())
        plain = next(feed_of(images, recipe, 14, LABELS, on_error="mask").numpy())
        assert joined_ranks(feed, 14, 1) == rows_of([ours])
    assert (ours["mask"] == (ours["index"] != 6)).all() and ours["mask"].sum() == 12
    for at in np.flatnonzero(ours["mask"]):
        alone = not ours["mask"][at ^ 1]
        assert np.array_equal(ours["image"][at], plain["image"][at]) == alone
        assert not alone or ours["label"][at, plain["label"][at]] == 1
    assert not ours["label"][ours["mask"] == 0].any()


@pytest.mark.parametrize("step", [T.MixUp(1, 5), T.CutMix(1, 5), EITHER, T.RandomApply([EITHER])])
def test_evaluation_is_one_hot_and_unmixed(step):
    batch = next(feed_of(IMAGES, step, 8, LABELS, evaluate=True).numpy())
    assert np.array_equal(batch["image"][:7], IMAGES)
    assert np.array_equal(batch["label"], [*np.eye(5)[LABELS["label"]], np.zeros(5)])


def test_soft_labels_of_another_name_are_mixed_too():
    soft = np.random.default_rng(0).dirichlet(np.ones(4), 7)
    feed = feed_of(IMAGES, T.MixUp(labels_getter="y"), 2, {"y": soft})
    batch, own = next(feed.numpy()), feed.explain(0)[0]["draws"]["mixup"]
    one, two = soft[batch["index"]]
    assert np.allclose(batch["y"], [own * one + (1 - own) * two, own * two + (1 - own) * one])


def test_cutmix_swaps_the_same_box_in_masks():
    recipe = T.Compose([T.RandomHorizontalFlip(), T.CutMix(1, 5)], masks="parts")
    batch = next(feed_of(IMAGES, recipe, 20, LABELS | {"parts": IMAGES[..., 0]}).numpy())
    assert np.array_equal(batch["parts"], batch["image"][..., 0]) and (batch["label"] % 1).any()


def test_a_label_out_of_range_is_named():
    with pytest.raises(DataError, match=r"label of row 4 .* is 4, outside 0 to 3"):
        next(feed_of(IMAGES, T.MixUp(1, 4), 14, LABELS).numpy())


def test_a_column_of_class_numbers_is_never_blended_as_values():
    upright = {"label": LABELS["label"][:, None]}
    right = rows_of(feed_of(IMAGES, T.MixUp(1, 5), 14, LABELS), 1)
    assert rows_of(feed_of(IMAGES, T.MixUp(1, 5), 14, upright), 1) == right
    with pytest.raises(DataError, match=r"label of row 4 .* holds 4.*num_classes"):
        next(feed_of(IMAGES, T.MixUp(), 14, upright).numpy())
