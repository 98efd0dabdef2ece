import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import towerfeed
from towerfeed import Part
from towerfeed.inputs.sources.facts import Fact

X = np.random.default_rng(0).integers(0, 100, 30)


def counted_squares(dtype=np.int32, version="1"):
    """A fact, and the number of rows in each of its calls."""
    counts = []

    def compute(columns, describe):
        counts.append(len(values := columns["x"].values()))
        return values**2

    return Fact("squares", version, ["x"], compute, dtype), counts


def chunk_rows(chunk):
    return ({"x": x} for x in X[10 * chunk :][:10])


@pytest.fixture
def shards(tmp_path):
    for number, part in enumerate(np.split(X, 3)):
        pq.write_table(pa.table({"x": part}), tmp_path / f"{number}.parquet", row_group_size=4)
    return lambda: towerfeed.from_parquet(tmp_path)


@pytest.mark.parametrize(
    ("wrap", "rows"),
    [
        (lambda s: s, np.arange(30)),
        (lambda s: towerfeed.subset(s, [2, 11, 29]), [2, 11, 29]),
        (lambda s: towerfeed.subset(s, [29, 2, 2]), [29, 2, 2]),
        (lambda s: towerfeed.concat([towerfeed.subset(s, [7, 8]), s]), [7, 8, *range(30)]),
        (lambda s: towerfeed.mix([Part(s), Part(towerfeed.subset(s, [5]))]), [*range(30), 5]),
    ],
)
def test_a_fact_follows_its_rows_through_every_wrapper(shards, wrap, rows):
    for source in (
        towerfeed.from_arrays({"x": X}),
        towerfeed.from_generator(chunk_rows, range(3), 10),
        towerfeed.from_dataset([{"x": x} for x in X]),
        shards(),
    ):
        found = wrap(source).fact(counted_squares()[0])
        assert found.dtype == np.int32 and found.tolist() == (X[rows] ** 2).tolist()


def test_files_keep_a_fact_until_its_version_changes(shards):
    fact, counts = counted_squares()
    shards().fact(fact)
    again = towerfeed.mix([Part(towerfeed.subset(shards(), [3, 20]))]).fact(fact)
    assert sum(counts) == 30 and again.tolist() == (X[[3, 20]] ** 2).tolist()
    fact, counts = counted_squares(version="2")
    shards().fact(fact)
    assert sum(counts) == 30


def test_values_that_pass_the_type_widen_it(shards):
    for source in (towerfeed.from_arrays({"x": X}), shards()):
        assert source.fact(counted_squares(np.uint8)[0]).tolist() == (X**2).tolist()
