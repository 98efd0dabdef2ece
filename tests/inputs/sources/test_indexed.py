import contextlib
import multiprocessing
import os
import time

import numpy as np
import pytest
from PIL import Image

from tests.contract import check_source, rows_of
from tests.indexed_data import Squares
from tests.table_files import pictures, rows
from towerfeed import Column, DataError, Feed, GeneratorError, from_dataset
from towerfeed import transforms as T


@pytest.fixture(autouse=True)
def no_process_is_left():
    others = set(multiprocessing.active_children())
    yield
    deadline = time.monotonic() + 10
    while set(multiprocessing.active_children()) - others:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("threads", [1, 3])
def test_dicts_keep_the_contract(threads):
    data = [
        {"n": n, "x": n / 2 if n else 0, "text": "é\0" * n, "ids": [n] * (n % 3), "a": {"b": True}}
        for n in range(20)
    ]
    expected = {name: [row[name] for row in data] for name in ("n", "x", "ids")}
    expected |= {"text": [row["text"].encode() for row in data], "a/b": [True] * 20}
    check_source(from_dataset(data, threads=threads), expected)
    assert rows(from_dataset(data, {"label": "n"})) == {"label": list(range(20))}


def test_pytorch_tensors_and_subsets():
    import torch

    x = torch.arange(24.0, requires_grad=True).reshape(6, 4)
    data = torch.utils.data.TensorDataset(x, x.bfloat16(), torch.arange(6))
    data.classes = list("abcdef")
    source = from_dataset(torch.utils.data.Subset(data, [4, 1]), [None, "x", "label"])
    assert rows(source) == {"x": [[16, 17, 18, 19], [4, 5, 6, 7]], "label": [4, 1]}
    assert source.classes == list("abcdef")
    assert rows(from_dataset(data, ["x", None, None]))["x"] == x.tolist()


def test_pictures_of_one_size_are_arrays_and_others_are_encoded_without_loss():
    pixels = pictures(10)[1][::9]
    same = from_dataset([(Image.fromarray(pixels[0]), 1)] * 2, ["image", "label"])
    assert same.schema["image"] == Column((12, 12, 3), np.uint8, "HWC")
    np.testing.assert_array_equal(same.read([1])["image"], pixels[:1])
    for images in (pixels, [Image.fromarray(each).convert("RGBA") for each in pixels]):
        feed = Feed(from_dataset(images, "image"), 1, evaluate=True, recipe=T.CenterCrop(12))
        found = [step["image"][0] for step in feed]
        np.testing.assert_array_equal(found, [pixels[0], pixels[1][:, 2:14]])


def test_items_are_read_anew_each_epoch_and_values_do_not_count_in_the_fingerprint():
    class Counting(list):
        calls = 0

        def __getitem__(self, row):
            self.calls += 1
            return {"call": self.calls}

    data = Counting(range(4))
    assert from_dataset(data).fingerprint == from_dataset(data).fingerprint
    assert len(set(rows_of(Feed(from_dataset(data), 4, seed=1), 600)["call"])) > 4


def test_an_item_that_the_sample_did_not_show_is_named_with_the_way_out():
    data = [{"ids": [1, 2] if n != 1 else [3]} for n in range(200)]
    with pytest.raises(DataError, match=r"list\[1\] gave a 'ids' of shape \(1,\).*schema="):
        rows(from_dataset(data))
    source = from_dataset(data, schema={"ids": ((None,), "int8")})
    assert rows(source)["ids"][:2] == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ([(1, 2)], None, r"is a tuple, not a dict.*keys=\['image', 'label'\]"),
        ([(1, 2)], ["a"], "has 2 values, and keys names 1"),
        ([{"a": 1}], ["b"], "has no 'b'"),
        ([{"a": 1}, {"a": None}], None, r"list\[1\] gave .* 'a' is None"),
        ([{"a": 1}, {"a": "x"}], None, "Make them alike"),
        ([{"index": 1}], None, "Rename the column"),
        ([], None, "is empty"),
        (iter([1]), None, "from_generator"),
        ({"train": [1]}, None, "If they are splits"),
    ],
)
def test_bad_datasets_are_named(data, keys, message):
    with pytest.raises(ValueError, match=message):
        from_dataset(data, keys)


def test_processes_give_the_same_stream_and_end_with_the_iterator():
    feed = Feed(from_dataset(Squares(), processes=2), 4, seed=1)
    with contextlib.closing(feed.numpy()) as steps:
        found = rows_of(steps, 6)
    assert found["index"] == rows_of(Feed(from_dataset(Squares()), 4, seed=1), 6)["index"]
    assert found["square"] == [row * row for row in found["index"]]
    assert len(set(found["pid"])) <= 2 and os.getpid() not in found["pid"]


@pytest.mark.parametrize(
    ("fault", "message"), [("die", "died with exit code 7"), ("raise", r"\[3\] raised KeyError")]
)
def test_a_worker_that_fails_is_an_error(fault, message):
    steps = Feed(from_dataset(Squares(fault), processes=1), 4, evaluate=True).numpy()
    with contextlib.closing(steps), pytest.raises(GeneratorError, match=message) as raised:
        next(steps)
    assert isinstance(raised.value.__cause__, KeyError) == (fault == "raise")


def test_a_worker_that_hangs_is_ended_with_the_iterator():
    steps = Feed(from_dataset(Squares("hang"), processes=1), 2, evaluate=True).numpy()
    assert next(steps)["square"].tolist() == [0, 1]
    del steps
