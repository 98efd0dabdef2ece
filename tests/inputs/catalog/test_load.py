import numpy as np
import pytest

import towerfeed
from tests import builders, reference
from tests.memory import peak_below
from tests.support import assert_same, real_rows
from tests.tensors import take
from towerfeed import Recipe
from towerfeed.inputs.catalog import registry

pytestmark = pytest.mark.filterwarnings("ignore:.*official CIFAR")
JITTER = {"brightness": 63, "contrast": (0.2, 1.8), "normalize": "standardize"}


def load(data, dataset="mnist", split="train", **options):
    return towerfeed.load(dataset, split, data.dir, **{"batch_size": 12, "seed": 2} | options)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    ("dataset", "options", "recipe"),
    [
        ("mnist", {}, Recipe(shift=2)),
        ("mnist", {"pad": 6, "shift": 6}, Recipe(pad=6, shift=6)),
        ("affnist", {"shift": 3}, Recipe(shift=3)),
        ("cifar10", {}, Recipe(crop=24, flip=True, **JITTER)),
        ("norb", {}, Recipe(crop=32, contrast_about="image", **JITTER)),
        ("cifar10", {"recipe": Recipe(pad=4, crop=32, cutout=8)}, Recipe(pad=4, crop=32, cutout=8)),
    ],
)
def test_each_data_set_equals_its_recipe_in_numpy(data, dataset, options, recipe, split):
    images, labels, *meta = getattr(data, dataset)[split]
    batch = real_rows(take(load(data, dataset, split, **options), 7))
    rows = reference.stream_rows(2, len(labels), 84) if split == "train" else np.arange(len(labels))
    key = reference.order.key(2, "draws") if split == "train" else None
    planar = images.ndim == 4
    images = images.transpose(0, 2, 3, 1) if planar else images[..., None]
    images = images[:, ::2, ::2] if dataset == "norb" else images
    want = np.stack([reference.augment(images[r], recipe, key, p) for p, r in enumerate(rows)])
    np.testing.assert_allclose(
        batch["images"], want.transpose(0, 3, 1, 2) if planar else want, atol=1e-5
    )
    np.testing.assert_array_equal(batch["recons_image"], batch["images"])
    np.testing.assert_array_equal(batch["index"], rows)
    np.testing.assert_array_equal(batch["recons_label"], labels[rows])
    np.testing.assert_array_equal(batch["labels"], np.eye(labels.max() + 1)[labels[rows]])
    if meta:
        np.testing.assert_array_equal(batch["meta"], meta[0][rows])


@pytest.mark.parametrize(
    ("split", "validate", "rows"),
    [("train", False, slice(60)), ("train", True, slice(10, 60)), ("test", True, slice(10))],
)
def test_multimnist_is_a_fixed_set_of_two_shifted_digits(data, split, validate, rows):
    images, labels = (array[rows] for array in data.mnist["train"])
    feed = load(data, split=split, num_targets=2, validate=validate)
    assert feed.num_examples == 1000 * len(labels)
    batch, key = take(feed, 4), reference.order.key("pairs", "draws")
    for at, row in enumerate(batch["index"]):
        pair = [row % len(labels), reference.order.partner(row, labels)]
        one, two = (
            reference.augment(
                images[digit, ..., None], Recipe(pad=4, shift=4), key, row, first
            ).ravel()
            for digit, first in zip(pair, (0, 16), strict=True)
        )
        for name, want in (
            ("recons_image", one),
            ("spare_image", two),
            ("images", np.minimum(one + two, 1)),
        ):
            np.testing.assert_allclose(batch[name][at], want, atol=1e-6)
        assert [batch["recons_label"][at], batch["spare_label"][at]] == labels[pair].tolist()
        assert np.flatnonzero(batch["labels"][at]).tolist() == sorted(labels[pair])


def test_multimnist_pads_both_labels(data):
    batch = take(load(data, split="test", num_targets=2, num_pairs=1))
    assert (batch["spare_label"][-1], batch["recons_label"][-1]) == (-1, -1)
    assert not any(batch[name][-1].any() for name in ("images", "spare_image", "labels"))


def test_sixty_million_pairs_allocate_nothing_a_pair(data):
    with peak_below(60_000_000 / 4):
        feed = load(data, num_targets=2, num_pairs=10**6)
        rows = take(feed, 2)["index"]
    assert feed.num_examples == 60_000_000
    assert rows.max() > 30_000_000


def evaluated(data, *arguments, **options):
    return real_rows(take(load(data, *arguments, evaluate=True, **options)))


def test_validate_holds_out_the_first_sixth(data):
    for split, rows in (("test", range(10)), ("train", range(10, 60))):
        batch = evaluated(data, "mnist", split, validate=True)
        assert batch["index"].tolist() == list(rows)
        np.testing.assert_array_equal(
            np.rint(batch["images"][..., 0] * 255), data.mnist["train"][0][rows]
        )


def test_affnist_validates_on_its_own_set(data):
    for split, stored in (("test", "validation"), ("train", "train")):
        labels = evaluated(data, "affnist", split, validate=True)["recons_label"]
        np.testing.assert_array_equal(labels, data.affnist[stored][1])


def test_shuffled_is_one_fixed_new_split(data):
    with pytest.warns(UserWarning, match="not comparable"):
        train, test, again = (
            evaluated(data, "mnist", split, shuffled=True, seed=seed)
            for split, seed in (("train", 1), ("test", 2), ("test", 3))
        )
    pool = np.concatenate([data.mnist[split][0] for split in ("train", "test")])
    chosen = reference.order.permutation(reference.order.key("shuffled"), 0, 83)
    assert_same(test, again)
    for batch, rows in ((test, chosen[:23]), (train, chosen[23:])):
        np.testing.assert_array_equal(np.rint(batch["images"][..., 0] * 255), pool[np.sort(rows)])


def test_a_bare_shard_is_a_run_of_affnist_rows(data, monkeypatch):
    from towerfeed.datasets import affnist

    assert affnist.DATASET.shard_rows == 80_000
    monkeypatch.setitem(vars(affnist.DATASET), "shard_rows", 20)
    assert evaluated(data, "affnist", "test", eval_shard=1)["index"].tolist() == list(range(20, 33))
    with pytest.raises(ValueError, match="from 0 to 1"):
        load(data, "affnist", "test", eval_shard="2")


@pytest.mark.parametrize("shuffle_bytes", [None, 1])
def test_where_keeps_the_rows_that_it_picks(data, shuffle_bytes):
    feed = load(data, "norb", where=lambda c: c["meta"][:, 1] < 3, shuffle_bytes=shuffle_bytes)
    batch = take(feed, 1)
    assert sorted(batch["index"]) == [row for row in range(36) if row % 9 < 3]
    np.testing.assert_array_equal(batch["meta"], data.norb["train"][2][batch["index"]])


@pytest.mark.parametrize(
    ("dataset", "option"), [("norb", "shift"), ("cifar10", "pad"), ("affnist", "pad")]
)
def test_an_option_that_does_not_apply_warns_and_changes_nothing(data, dataset, option):
    with pytest.warns(UserWarning, match=f"{option}=3 does not apply"):
        feed = load(data, dataset, **{option: 3})
    assert_same(take(feed, 1), take(load(data, dataset), 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "valid"}, "validate=True"),
        ({"dataset": "norb", "num_targets": 2}, "only with mnist"),
        ({"dataset": "norb", "shuffled": True}, "only with mnist and cifar10"),
        ({"num_targets": 3}, "num_targets must be"),
        ({"shift": 28}, "shift=28"),
        ({"pad": -1}, "pad must be"),
        ({"shift": 3, "recipe": Recipe()}, r"Use Recipe\(shift=3"),
        ({"num_targets": 2, "recipe": Recipe(normalize=None)}, "clips them at 1"),
        ({"num_targets": 2, "where": lambda c: c["label"] == 1}, "two classes"),
        ({"where": lambda c: c["label"]}, "one bool for each"),
        ({"where": lambda c: c["label"] > 50}, "keeps none"),
    ],
)
def test_an_impossible_option_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        load(data, **options)


def test_a_data_set_can_be_registered_from_outside(monkeypatch):
    monkeypatch.setattr(registry, "_datasets", dict(registry._datasets))
    splits = {"train": builders.rows(14, (9, 9, 3), 7), "test": builders.rows(3, (9, 9, 3), 3)}

    def open_split(data_dir, split):
        return towerfeed.from_arrays(dict(zip(("pixels", "label"), splits[split], strict=True)))

    towerfeed.register("toy", open_split, Recipe(crop=5, layout="CHW"))
    (tower,) = towerfeed.get_features("test", 3, 0, "unused", 1, "toy")
    assert (tower["height"], tower["depth"], tower["num_classes"]) == (5, 3, 7)
    want = splits["test"][0][:, 2:7, 2:7].transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(tower["images"], want, atol=1e-6)
    with pytest.raises(ValueError, match="cifar10, affnist, or toy"):
        towerfeed.load("x", "train")
    with pytest.raises(ValueError, match="built-in"):
        towerfeed.register("mnist", open_split)
    towerfeed.register("toy", open_split, num_classes=5)
    with pytest.raises(towerfeed.DataError, match="outside 0 to 4"):
        towerfeed.load("toy", "train", seed=0)
