"""What an error advises is done, word for word, for each call that takes Python rows."""

import ast
import io
import os
import re

import numpy as np
import pytest
from PIL import Image

from tests.contract import rows_of
from towerfeed import Column, DataError, Feed, SparseRows, from_arrays, from_dataset, from_generator
from towerfeed import transforms as T

COUNT, ODD = 100, 50  # No sample has that row.


def feed(call, rows, schema=None, *steps):
    if call == "MapRows":
        source = from_arrays({"n": np.arange(len(rows))})
        steps = T.MapRows(lambda row, _: rows[row["n"]], schema=schema), *steps
    elif call == "from_dataset":
        source = from_dataset(rows, schema=schema)
    else:
        source = from_generator(lambda _: rows, [0], len(rows), schema=schema)
    return Feed(source, len(rows), evaluate=True, recipe=list(steps) or None)


def with_one(usual, odd):
    return [{"x": odd if row == ODD else usual, "y": row} for row in range(COUNT)]


every_call = pytest.mark.parametrize("call", ["from_generator", "from_dataset", "MapRows"])


@every_call
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (1, 1.5),
        (np.uint8(1), -300),
        ([1, 2], [3]),
        ([[1, 2]], [[0.5, 1], [2, 3]]),
        ([b"a"], [b"bc", b""]),
    ],
)
def test_the_schema_that_an_error_gives_takes_all_rows(call, usual, odd):
    rows = with_one(usual, odd)
    with pytest.raises(DataError, match=str(ODD)) as told:
        rows_of(feed(call, rows))
    schema = ast.literal_eval(re.search(r"pass schema=(\{.*?\})\.", str(told.value))[1])
    assert rows_of(feed(call, rows, schema))["x"] == [row["x"] for row in rows]


@every_call
@pytest.mark.parametrize(("usual", "odd"), [(1, "a"), (1, [1]), ([[1]], [[1, 2]])])
def test_no_schema_is_advised_where_none_would_do(call, usual, odd):
    with pytest.raises(DataError, match="Make the rows alike") as told:
        rows_of(feed(call, with_one(usual, odd)))
    assert "pass schema" not in str(told.value)


def test_an_item_with_a_picture_of_another_size_is_told_how_to_pass():
    rows = [{"image": np.full((6, 6 + (row == ODD), 3), row, np.uint8)} for row in range(COUNT)]
    with pytest.raises(DataError, match=re.escape("{name: bytes}")):
        rows_of(feed("from_dataset", rows, None, T.CenterCrop(4)))
    images = rows_of(feed("from_dataset", rows, {"image": bytes}, T.CenterCrop(4)))["image"]
    assert np.shape(images) == (COUNT, 4, 4, 3) and (np.arange(COUNT) == np.transpose(images)).all()


@pytest.mark.parametrize("shape", [(6, 6, 3), (3, 6, 6), (6, 6)])
def test_a_result_with_a_picture_of_another_size_is_told_how_to_pass(shape):
    sizes = [[side + (side > 3 and row == ODD) for side in shape] for row in range(COUNT)]
    rows = [{"image": np.full(size, row, np.uint8)} for row, size in enumerate(sizes)]
    with pytest.raises(DataError, match="CenterCrop") as told:
        rows_of(feed("MapRows", rows))
    schema = ast.literal_eval(re.search(r"pass schema=(\{.*?\})\.", str(told.value))[1])
    images = np.array(rows_of(feed("MapRows", rows, schema, T.CenterCrop(4)))["image"])
    assert images.shape[:3] == (COUNT, 4, 4) and (np.arange(COUNT) == images.T).all()


@every_call
def test_every_form_of_schema_means_the_same(call):
    class Spec:
        shape, dtype = (2,), np.float32

    forms = [
        "f4",
        np.float32,
        np.dtype("f4"),
        ((2,), "f4"),
        [[2], "f4"],
        Column((2,), "f4"),
        Spec(),
    ]
    for form in forms:
        step = next(feed(call, [{"x": [1, 2], "y": 3}], {"x": form, "y": None}).numpy())
        assert (step["x"].dtype, step["x"].tolist(), step["y"].dtype) == ("f4", [[1, 2]], "i8")
    with pytest.raises(ValueError, match="Give a dtype or a"):
        feed(call, [{"x": 1}], {"x": "integer!"})


def test_a_new_sparse_column_takes_the_schema_that_is_advised():
    rows = [{"x": SparseRows.from_lengths([1], np.array([3]), np.array([2.0]))}]
    with pytest.raises(ValueError, match=r"Column\(\(width,\), dtype, sparse=True\)"):
        feed("MapRows", rows)
    assert rows_of(feed("MapRows", rows, {"x": Column((5,), "f4", sparse=True)}))["x"] == [{3: 2}]


def test_a_name_that_is_not_unicode_is_not_blamed_on_its_shape():
    name = os.fsdecode(b"caf\xe9.jpg")
    with pytest.raises(ValueError, match=r"no UTF-8 form.*os\.fsencode"):
        from_arrays({"x": [name]})
    assert from_arrays({"x": [os.fsencode(name)]}).read([0])["x"].tolist() == [b"caf\xe9.jpg"]


def test_a_cut_picture_is_named_as_that():
    Image.effect_noise((40, 40), 50).save(stream := io.BytesIO(), "PNG")
    whole, cut = (Image.open(io.BytesIO(stream.getvalue()[:stop])) for stop in (None, 200))
    with pytest.raises(DataError, match=rf"list\[{ODD}\] gave a 'x' that cannot be decoded"):
        from_dataset(with_one(whole, cut)).read([ODD])


@pytest.mark.parametrize("chunks", [[0, 1], [1, 0]])
def test_an_empty_chunk_is_to_be_left_out(chunks):
    with pytest.raises(DataError, match=r"Chunk 0 yielded (no|0) rows.*Leave it out of `chunks`"):
        from_generator(lambda chunk: [{"x": 1}] * chunk, chunks, 1).read([0, 1])
