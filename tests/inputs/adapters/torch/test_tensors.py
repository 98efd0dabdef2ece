import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import towerfeed
from tests.contract import plain
from tests.inputs.adapters.feeds import Given, of_every_kind, pictures
from towerfeed import Feed
from towerfeed.inputs.adapters.torch.tensors import to_tensors

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"


def test_every_type_of_number_keeps_its_type_and_its_largest_value():
    def extremes(name):
        limits = np.iinfo(name) if "int" in name else None
        return np.array([limits.min, limits.max] if limits else [0, 1 / 3], name)

    arrays = {name: extremes(name) for name in TYPES.split()}
    (batch,) = Feed(towerfeed.from_arrays(arrays), 2, evaluate=True).torch()
    for name, array in arrays.items():
        assert batch[name].dtype == getattr(torch, name)
        assert batch[name].tolist() == array.tolist()


def test_tensors_are_the_arrays_own_memory():
    step = next(pictures().numpy())
    step |= {"half": step["image"].astype(ml_dtypes.bfloat16), "again": step["image"]}
    tensors = to_tensors(step, {})
    assert all(tensors[name].data_ptr() == array.ctypes.data for name, array in step.items())
    assert tensors["again"] is tensors["image"]
    assert torch.equal(tensors["half"], tensors["image"].to(torch.bfloat16))


def test_a_step_can_be_changed_and_saved_apart_from_its_neighbours():
    one, two, *_ = pictures().torch()
    loss = (one["image"] * torch.ones(1, requires_grad=True)).sum()
    two["image"].zero_()
    loss.backward()  # Views of one tensor would share its version, and this would raise.
    assert one["image"].untyped_storage().nbytes() == one["image"].nbytes


@pytest.mark.parametrize("options", [{"seed": 1}, {"evaluate": True}])
def test_bytes_ragged_and_sparse_columns_hold_what_numpy_gives(options):
    feed = Feed(of_every_kind(), 8, **options)
    for batch, right in zip(feed.torch(shard=(1, 2)), feed.numpy(shard=(1, 2)), strict=False):
        assert list(batch) == list(right)
        assert batch["name"] == plain(right["name"]) and batch["words"] == plain(right["words"])
        assert isinstance(batch["tokens"], towerfeed.Ragged)
        assert batch["tokens"].values.dtype == torch.uint16
        assert [row.tolist() for row in batch["tokens"]] == plain(right["tokens"])
        dense = np.zeros((4, 9), "f4")
        dense[right["bag"].rows, right["bag"].columns] = right["bag"].values
        assert batch["bag"].is_sparse and batch["bag"].is_coalesced()
        assert torch.equal(batch["bag"].to_dense(), torch.from_numpy(dense))


def test_a_ragged_of_tensors_is_indexed_moved_and_pickled():
    rows = [[1, 2], [], [3], [4, 5, 6]]
    ragged = to_tensors({"x": towerfeed.Ragged.from_rows(rows)}, {})["x"]
    assert ragged[-1].tolist() == rows[-1] and ragged[torch.tensor(0)].tolist() == rows[0]
    assert ragged.lengths.tolist() == [2, 0, 1, 3]
    for picked in (slice(1, 3), slice(None, None, -2), [3, 0], torch.tensor([1, 0, 0, 1]) > 0):
        numbers = np.arange(4)[np.asarray(picked) if torch.is_tensor(picked) else picked]
        assert [row.tolist() for row in ragged[picked]] == [rows[n] for n in numbers]
    assert ragged.to("meta").offsets.is_meta and ragged.to(torch.half).offsets.dtype == torch.int64
    assert pickle.loads(pickle.dumps(ragged))[2].tolist() == rows[2]


def sparse_feed(places):
    rows = towerfeed.SparseRows.from_lengths([3], np.array(places), np.ones(3, "f4"))
    source = Given({"bag": towerfeed.Column((4,), "f4", sparse=True)}, {"bag": rows})
    return Feed(source, 1, evaluate=True)


def test_sparse_entries_out_of_order_are_not_called_coalesced():
    (batch,) = sparse_feed([2, 0, 2]).torch()
    assert batch["bag"].coalesce().values().tolist() == [1, 2]


def test_a_sparse_entry_outside_its_row_is_an_error():
    with pytest.raises(ValueError, match="'bag'"):
        list(sparse_feed([0, 1, 4]).torch())


def test_any_other_device_gets_every_tensor():
    batch = next(iter(Feed(of_every_kind(keys=["dense", "tokens"]), 4, seed=1).torch("meta")))
    assert batch["dense"].is_meta and batch["tokens"].values.is_meta
