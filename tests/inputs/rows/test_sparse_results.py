import numpy as np
import pytest

from towerfeed import Feed, SparseRows, from_arrays
from towerfeed.transforms import MapBatch, MapRows


def sparse(count):
    return {"s": SparseRows(np.arange(count + 1), np.zeros(count, np.int64), np.ones(count))}


def mapped(step):
    return lambda source: Feed(source, 2, seed=1, recipe=step)


@pytest.mark.parametrize(
    "use, remedy",
    [
        (lambda source: source.map(lambda row: sparse(1)), "Pass schema={'s'"),
        (mapped(MapRows(lambda row, rng: sparse(1))), "Pass schema={'s'"),
        (mapped(MapBatch(lambda batch, seeds: sparse(len(seeds)))), "Return it under the name"),
    ],
)
def test_a_new_sparse_column_is_refused_with_a_remedy(use, remedy):
    with pytest.raises(ValueError, match=f"width of the sparse 's' cannot be known. {remedy}"):
        use(from_arrays({"x": np.arange(4)}))
