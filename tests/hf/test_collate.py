"""`model(**causal_lm(batch)).loss` is that of the documents one by one."""

import numpy as np
import pytest
import torch

import towerfeed
from tests.hf import models
from tests.support import python
from towerfeed.hf import causal_lm
from towerfeed.transforms import PadSequences

IDS, LABELS = models.documents(9)
PACKED = {"input_ids", "labels", "position_ids", "use_cache"}
PADDED = {"input_ids", "labels", "attention_mask"}


@pytest.fixture(scope="module", params=["llama eager", "llama sdpa", "gpt2 eager", "gpt2 sdpa"])
def model(request):
    return models.model(*request.param.split())


def source(key="input_ids", labels=True):
    columns = {key: models.ragged(IDS)} | ({"labels": models.ragged(LABELS)} if labels else {})
    return towerfeed.from_arrays(columns)


def collated(data, recipe=None):
    """All its rows in one step, with some rows of padding."""
    feed = towerfeed.Feed(data, len(data) + 2, evaluate=True, recipe=recipe)
    (batch,) = feed.torch(collate=causal_lm)
    return batch


def assert_loss(model, batch, keys, ids, labels):
    assert batch.keys() == keys
    assert all(batch[key].dtype == torch.int64 for key in keys - {"use_cache"})
    torch.testing.assert_close(model(**batch).loss, models.one_by_one(model, ids, labels))


@pytest.mark.filterwarnings("ignore:.*targets")
@pytest.mark.parametrize("targets", [False, True])
@pytest.mark.parametrize(("key", "labels"), [("input_ids", True), ("ids", True), ("ids", False)])
def test_packed_whole(model, key, labels, targets):
    batch = collated(towerfeed.pack(source(key, labels), 24, whole=True, targets=targets and key))
    assert_loss(model, batch, PACKED, IDS, LABELS if labels else IDS)
    assert batch["use_cache"] is False


def test_a_token_file_cut_into_rows(model, tmp_path):
    ids = [np.append(row + (row == 0), 0) for row in IDS]
    np.concatenate(ids).astype("u2").tofile(tmp_path / "web.bin")
    tokens = towerfeed.from_token_file(tmp_path / "web.bin", dtype="uint16", eos=0)
    ends = np.cumsum([len(row) for row in ids])
    pieces = np.split(np.concatenate(ids), np.union1d(ends[:-1], np.arange(16, ends[-1], 16)))
    assert len(pieces) > len(ids)
    assert_loss(model, collated(towerfeed.pack(tokens, 16, seed=None)), PACKED, pieces, pieces)


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [
        None,
        PadSequences(),
        PadSequences(side="left"),
        PadSequences(20, value=-100, side="left"),
        PadSequences(keys="input_ids", side="left", value=7),
    ],
)
def test_padded_and_ragged(model, recipe, labels):
    batch = collated(source(labels=labels), recipe)
    assert_loss(model, batch, PADDED, IDS, LABELS if labels else IDS)
    assert batch["attention_mask"].sum(1).tolist() == [*map(len, IDS), 0, 0]


def test_rows_of_one_length_and_a_stored_attention_mask(model):
    ids = np.arange(24).reshape(4, 6)
    assert_loss(model, collated(towerfeed.from_arrays({"tokens": ids})), PADDED, ids, ids)
    mask = (np.arange(6) >= np.arange(4)[:, None]).astype(np.int8)
    rows = [row[skipped:] for skipped, row in enumerate(ids)]
    batch = collated(towerfeed.from_arrays({"input_ids": ids, "attention_mask": mask}))
    assert_loss(model, batch, PADDED, rows, rows)


def test_it_leaves_its_batch_as_it_was():
    for data in source(), towerfeed.pack(source(), 16):
        feed = towerfeed.Feed(data, 16, evaluate=True, recipe=PadSequences(value=0))
        (batch,), (again,) = feed.torch(long=True), feed.torch(long=True)
        causal_lm(batch)
        torch.testing.assert_close(batch, again)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", "b"]}, "Tokenise"),
        ({"a": models.ragged(IDS), "b": models.ragged(IDS)}, r"which of \['a', 'b'\]"),
        ({"input_ids": models.ragged(IDS), "labels": np.arange(9)}, "one integer a token"),
        ({"input_ids": models.ragged(IDS), "labels": models.ragged(IDS[::-1])}, "lengths differ"),
    ],
)
def test_other_columns_are_refused(columns, message):
    with pytest.raises(towerfeed.GeneratorError, match=f"causal_lm.*{message}"):
        collated(towerfeed.from_arrays(columns))


def test_a_list_of_rows_is_refused():
    with pytest.raises(ValueError, match="not a list"):
        causal_lm([{"input_ids": [1, 2]}])


def test_the_libraries_are_imported_only_when_used():
    program = """
import sys, towerfeed.hf
assert not {"torch", "transformers", "accelerate"} & set(sys.modules)
sys.modules["accelerate"] = sys.modules["transformers"] = None
towerfeed.hf.causal_lm
towerfeed.hf.Trainer
"""
    assert "towerfeed's `hf` extra" in python("-c", program, code=1)[1]
