"""What from_arrays does with text, ragged rows and views."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import towerfeed
from tests.contract import check_source, rows_of
from tests.memory import peak_below
from towerfeed import Column, Feed, Part, Ragged, from_arrays

ZEROS = [b"a\0", b"\0\0", b"", b"a\0b"]


@pytest.mark.parametrize("given", [ZEROS, np.array(ZEROS, object), [z.decode() for z in ZEROS]])
def test_bytes_keep_their_last_zeros_also_in_a_mixture(given):
    source = from_arrays({"b": given})
    check_source(source, {"b": ZEROS})
    parts = [Part(s, constants={"c": b"c\0"}) for s in (from_arrays({"b": ["x"]}), source)]
    batch = rows_of(Feed(towerfeed.mix(parts), 5, evaluate=True))
    assert batch["b"] == [b"x", *ZEROS] and batch["c"] == [b"c\0"] * 5


def test_one_long_row_keeps_its_schema_but_does_not_widen_the_others():
    texts = ["é" * 2**19] + ["a"] * 2000
    with peak_below(2**25):
        source = from_arrays({"text": texts})
        rows = rows_of(Feed(source, 64, evaluate=True), 1)["text"]
    assert rows == [text.encode() for text in texts[:64]]
    assert source.schema == {"text": Column((), "S1048576")} and source.row_bytes == 2**20
    assert source.read([1])["text"].dtype == "S1048576"


def test_lists_of_differing_lengths_are_ragged():
    right = {
        "t": [[1, 2], [], [3]],
        "w": [[b"a"], [b"", b"c\0"], []],
        "v": [[[1.5, 2]], [], [[3, 4]] * 2],
    }
    source = from_arrays(right | {"r": Ragged(np.arange(3), np.array([0, 0, 1, 3]))})
    assert [str(c) for c in source.schema.values()][:3] == [
        "int64 [None]",
        "bytes [None]",
        "float64 [None, 2]",
    ]
    check_source(source, right | {"r": [[], [0], [1, 2]]})
    with pytest.raises(ValueError, match="offsets of column 'r'"):
        from_arrays({"r": Ragged(np.arange(3), np.array([0, 4]))})


@pytest.mark.parametrize("shape", [(200_000,), (100_000, 2)])
def test_sliding_windows_are_never_copied(shape):
    windows = sliding_window_view(np.arange(200_000, dtype="f4").reshape(shape), 1000, axis=0)
    with peak_below(windows.nbytes / 20):
        step = next(Feed(from_arrays({"x": windows}), 8, seed=1).numpy())
    np.testing.assert_array_equal(step["x"], windows[step["index"]])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::2],
        lambda x: x[::-1],
        lambda x: x[:, ::3],
        lambda x: x.T,
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x.view(">i8"),
    ],
)
def test_from_arrays_copies_no_view_and_feeds_its_values(view):
    x = view(np.arange(12 * 10**5).reshape(1200, 1000))
    with peak_below(10**5):
        source = from_arrays({"x": x})
    step = next(Feed(source, 50, seed=1).numpy())
    np.testing.assert_array_equal(step["x"], x[step["index"]])
    assert step["x"].dtype == source.read([0])["x"].dtype == np.int64
