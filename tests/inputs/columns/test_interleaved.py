import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from towerfeed.inputs.columns.interleaved import InterleavedColumns, takes_of
from towerfeed.inputs.columns.schema import Column

KINDS = [((), "?"), ((), "f2"), ((3,), "u1"), ((), "f4"), ((), "i8"), ((2, 2), "f4"), ((9,), "f4")]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(KINDS), min_size=1, max_size=3), st.data())
def test_interleaved_columns_give_the_rows_that_were_put(kinds, data):
    rng, count = np.random.default_rng(0), data.draw(st.integers(1, 100))
    kinds = [kind for kind in kinds for _ in range(data.draw(st.sampled_from([1, 4, 37])))]
    schema = {f"c{n}": Column(*kinds[n]) for n in rng.permutation(len(kinds))}
    plain = {n: rng.integers(0, 3, (count, *c.shape)).astype(c.dtype) for n, c in schema.items()}
    held, cut = InterleavedColumns(schema, count, np.empty), data.draw(st.integers(0, count))
    held.put(cut, count, {name: values[cut:] for name, values in plain.items()})
    held.put(0, cut, {name: np.asfortranarray(values[:cut]) for name, values in plain.items()})
    rows = rng.integers(0, count, data.draw(st.integers(0, 150)))
    takes = takes_of(held, rows)
    assert takes.keys() == plain.keys()
    for name, values in plain.items():
        np.testing.assert_array_equal(held[name], values, strict=True)
        np.testing.assert_array_equal(takes[name].values(), values[rows], strict=True)
        assert not np.shares_memory(takes[name].values(), held[name])


@pytest.mark.parametrize("row", [-1, 20])
def test_a_row_outside_the_table_is_refused(row):
    held = InterleavedColumns(dict.fromkeys("abcd", Column((), "f4")), 20, np.zeros)
    with pytest.raises(IndexError):
        takes_of(held, np.array([*range(20), row]))
