import numpy as np
import pytest
import torch

import towerfeed
from tests.inputs.adapters.feeds import Given
from towerfeed import DataError, Feed, Ragged
from towerfeed import transforms as T

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (5, 6, 6, 3), np.uint8)


def types_of(columns, recipe=None):
    feed = Feed(towerfeed.from_arrays(columns), 4, seed=1, recipe=recipe)
    batch = next(iter(feed.torch(long=True)))
    return {name: str(batch[name].dtype)[6:] for name in batch.keys() - {"index", "mask"}}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "i4", "u4", "u8"])
def test_integers_of_every_kind_keep_their_values(dtype, mapped):
    most = min(np.iinfo(dtype).max, 2**63 - 1)
    values, lengths = RNG.integers(0, most, 5, dtype, endpoint=True), [2, 0, 1, 1, 1]
    columns = {"label": values, "tokens": Ragged.from_lengths(lengths, values), "image": PIXELS}
    columns |= {"flag": values > 9, "x": values.astype("f4"), "padded": columns["tokens"]}
    recipe = T.PadSequences(keys="padded")
    feed = Feed(towerfeed.from_arrays(columns), 4, evaluate=True, recipe=recipe)
    feed = feed.map(lambda batch, _: batch) if mapped else feed
    for batch, right in zip(feed.torch(long=True), feed.numpy(), strict=True):
        batch["tokens"], right["tokens"] = batch["tokens"].values, right["tokens"].values
        for name, array in right.items():
            wide = name in ("label", "tokens", "padded")
            assert batch[name].numpy().dtype == (np.int64 if wide else array.dtype)
            assert batch[name].tolist() == array.tolist()


def test_sparse_values_are_widened():
    bag = towerfeed.SparseRows.from_lengths([1, 1], np.array([0, 2]), np.array([7, 8], "i4"))
    source = Given({"bag": towerfeed.Column((3,), "i4", sparse=True)}, {"bag": bag})
    dense = next(iter(Feed(source, 2, evaluate=True).torch(long=True)))["bag"].to_dense()
    assert dense.dtype == torch.int64 and dense.tolist() == [[7, 0, 0], [0, 0, 8]]


def test_images_stay_and_masks_of_classes_are_widened():
    flat, views = PIXELS[..., 0], T.Views(a=[T.CenterCrop(4)], b=[T.CenterCrop(2)])
    assert types_of({"image": flat, "parts": flat, "left_mask": PIXELS, "right": PIXELS}) == {
        "image": "uint8",
        "parts": "int64",
        "left_mask": "int64",
        "right": "uint8",
    }
    assert types_of({"x": flat}) == {"x": "uint8"}
    assert types_of({"choices": flat.astype("i4")}) == {"choices": "int64"}
    found = types_of({"image": PIXELS, "y": flat}, T.Compose([views], masks="y"))
    assert found == {"a": "uint8", "b": "uint8", "a_y": "int64", "b_y": "int64"}
    found = types_of({"image": PIXELS, "y": PIXELS}, T.Compose([T.CenterCrop(4)], masks="y"))
    assert found == {"image": "uint8", "y": "int64"}


def test_aliases_stay_one_tensor(data):
    feed = towerfeed.load("mnist", "test", data.dir, batch_size=4, evaluate=True)
    batch = next(iter(feed.torch(long=True)))
    assert batch["recons_image"] is batch["images"] and batch["recons_label"].dtype == torch.int64


def test_a_number_that_int64_cannot_hold_is_refused():
    feed = Feed(towerfeed.from_arrays({"id": np.array([1, 2**63], "u8")}), 2, seed=1)
    with pytest.raises(DataError, match=f"'id' holds {2**63}, which long=True"):
        next(iter(feed.torch(long=True)))
