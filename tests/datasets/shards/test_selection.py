import numpy as np
import pytest

from towerfeed.datasets.shards.selection import Selection, convert, fill_empty
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.rows.failures import Misfit

STORED = ["label", "image", "mask"]


def words(*items):
    return np.array(items, object)


def test_keys_pick_and_rename():
    assert Selection(STORED, "f", ["image", "label"]).names == {"image": "image", "label": "label"}
    assert Selection(STORED, "f", "image").names == {"image": "image"}
    chosen = Selection(STORED, "f", {"m": "mask"}, schema={"mask": "uint8"}, fill={"m": 3})
    assert chosen.column("m", Column((2,), "int64")) == Column((2,), "uint8")
    assert chosen.filler("m", "uint8").tolist() == [3]


@pytest.mark.parametrize(
    ("choices", "error", "message"),
    [
        ([None], DataError, "keys={'stored_mask': 'mask'"),
        ([["lable"]], DataError, "Did you mean 'label'"),
        ([[]], ValueError, "keys is empty"),
        ([["label"], {"image": int}], ValueError, "schema names 'image'"),
        ([["label"], {"label": "integer!"}], ValueError, "Give a dtype"),
        ([["label"], {"label": bytes}], ValueError, "cannot be read as bytes"),
        ([["label"], None, {"label": 0.5}], ValueError, "fill gives 0.5"),
        ([["label"], None, {"label": "0"}], ValueError, "fill gives '0'"),
    ],
)
def test_mistakes_are_named(choices, error, message):
    with pytest.raises(error, match=message):
        chosen = Selection(STORED, "f", *choices)
        chosen.column("label", Column((), "int64"))
        chosen.filler("label", "int64")


def test_conversions():
    pairs = Ragged.from_rows([[1, 2], [], [3, 4, 5, 6]])
    assert [r.tolist() for r in convert(pairs, Column((None, 2), "u1"))] == [
        [[1, 2]],
        [],
        [[3, 4], [5, 6]],
    ]
    assert convert(np.arange(2), Column((None,), "f4")).lengths.tolist() == [1, 1]
    assert convert(words(b" 7\r\n", b"\xef\xbb\xbf-2"), Column((), "i2")).tolist() == [7, -2]
    raw = convert(words(b"\1\0\2\0", b"\0\1\0\0"), Column((2, 1), "u2"))
    assert raw.tolist() == [[[1], [2]], [[256], [0]]] and raw.flags.writeable
    filled = fill_empty(Ragged.from_rows([[], [1], [], []]), np.array([8, 9]))
    assert [row.tolist() for row in filled] == [[8, 9], [1], [8, 9], [8, 9]]


@pytest.mark.parametrize(
    ("values", "column"),
    [
        (np.array([[1, 2], [3, 256]]), Column((2,), "u1")),
        (np.array([1, -1]), Column((), "u8")),
        (np.array([1, 2]), Column((), bool)),
        (np.array([1.0, np.nan]), Column((), "i4")),
        (np.array([np.inf, 1e9]), Column((), "f2")),
        (Ragged.from_rows([[1], []]), Column((), "i8")),
        (Ragged.from_rows([[], [1, 2, 3]]), Column((None, 2), "i8")),
        (words(b"1", b"300"), Column((), "u1")),
        (words(b"1", b"cat"), Column((), "i8")),
        (words(b"12", b"123"), Column((None,), "u2")),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_row(values, column):
    with pytest.raises(Misfit) as caught:
        convert(values, column)
    assert caught.value.row == 1
