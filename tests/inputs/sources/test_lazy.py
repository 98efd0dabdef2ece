"""select and with_columns."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

import towerfeed
from tests import builders
from tests.shard_files import all_rows
from tests.table_files import write_parquet
from towerfeed import Feed
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.source import Source, Table

COLUMNS = {"a": np.arange(40), "b": np.arange(40) * 2, "c": np.arange(40) * 3}


class Watched(Source):
    """It notes the columns that are read."""

    def __init__(self, how):
        self._table, self.asked = towerfeed.from_arrays(COLUMNS), set()
        units = np.arange(0, 41, 4) if how in (How.UNITS, How.CHUNKS) else None
        super().__init__("watched", self._table.schema, 40, Access(how, units=units))

    def reader(self, keys):
        self.asked |= set(self.schema if keys is None else keys)
        return self._table.reader(keys)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("short_calls")
@pytest.mark.parametrize("how", [How.MEMORY, How.BLOCKS, How.UNITS, How.CHUNKS, How.ROWS])
@pytest.mark.parametrize("options", [{}, {"shuffle_bytes": 200}, {"lanes": 2}, {"evaluate": True}])
def test_no_other_column_is_read_and_no_needless_function_runs(how, options, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 4)
    base, calls = Watched(how), []
    source = base.map(lambda row: calls.append(1) or {"d": row["c"]}, keys="c")
    assert base.asked == {"c"}
    kept = source.filter(lambda row: row["b"] > 9, keys="b")
    assert base.asked == {"b", "c"}
    base.asked.clear(), calls.clear()
    for each in (source, towerfeed.concat([kept, kept])):
        for batch in itertools.islice(Feed(each.select({"x": "a"}), 4, seed=1, **options), 12):
            assert batch.keys() == {"x", "index", "mask"}
    assert base.asked == {"a"} and not calls


def test_a_column_that_is_selected_twice_is_two_arrays():
    source = towerfeed.from_arrays(COLUMNS).map(lambda row: row).select({"x": "a", "y": "a"})
    batch = next(Feed(source, 4, seed=1).numpy())
    assert batch["x"].tolist() == batch["y"].tolist() == batch["index"].tolist()
    assert not np.shares_memory(batch["x"], batch["y"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["a", "bb"], "lacks. Did you mean 'b'"),
        ([], "are empty"),
        (3, "must be a list"),
        ({"a": "new"}, r"as in \{'new': 'a'\}"),
        ({"index": "a"}, "own 'index'"),
    ],
)
def test_select_refuses_wrong_keys(keys, message):
    with pytest.raises(ValueError, match=message):
        towerfeed.from_arrays(COLUMNS).select(keys)


def test_a_table_stands_beside_photos(tmp_path):
    pixels, _ = builders.rows(6, (4, 4, 3))
    for row, image in enumerate(pixels):
        builders.save(tmp_path / "photos" / "ab"[row // 3] / f"{row}.png", builders.png(image))
    photos = towerfeed.from_images(tmp_path / "photos", 4)
    table = write_parquet(tmp_path / "t.parquet", pa.table({"age": range(10, 16)}), 2)
    both = photos.with_columns(towerfeed.from_parquet(table)).with_columns({"t": list("uvwxyz")})
    assert both.classes == ["a", "b"] and both.origin(4) == photos.paths[4]
    batch = next(Feed(both, 6, seed=1).numpy())
    assert batch["index"].tolist() == next(Feed(photos, 6, seed=1).numpy())["index"].tolist()
    np.testing.assert_array_equal(batch["image"], pixels[batch["index"]])
    assert batch["age"].tolist() == (batch["index"] + 10).tolist()
    assert batch["t"].tolist() == [b"uvwxyz"[row : row + 1] for row in batch["index"]]
    assert towerfeed.from_parquet(table).with_columns(photos).classes == ["a", "b"]


def test_with_columns_refuses_another_length():
    with pytest.raises(ValueError, match="has 40 but arrays has 3"):
        towerfeed.from_arrays(COLUMNS).with_columns({"d": [1, 2, 3]})


def test_what_cannot_be_held_is_refused_and_fewer_columns_or_a_cache_can(monkeypatch):
    first = towerfeed.from_arrays({"z": np.arange(40)})
    chunks = towerfeed.from_generator(lambda n: ({"a": n} for _ in "ab"), range(20), lengths=2)
    with pytest.raises(ValueError, match=r"read in chunks.*\.cache\(\)"):
        first.with_columns(chunks)
    assert all_rows(first.with_columns(chunks.cache()))["a"] == (np.arange(40) // 2).tolist()
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", 500)
    with pytest.raises(ValueError, match=r"read in units.*\.cache\(\)"):
        first.with_columns(Watched(How.UNITS))
    assert all_rows(first.with_columns(Watched(How.UNITS).select("b")))["b"][-1] == 78
    mapped_file = Table(COLUMNS, Watched(How.UNITS).schema, how=How.BLOCKS)
    assert all_rows(first.with_columns(mapped_file))["c"][-1] == 117


def test_states_and_content_keys_tell_choices_of_columns_apart():
    base = towerfeed.from_arrays(COLUMNS)

    def sources():
        yield from (base.select(keys) for keys in ({"x": "a"}, {"x": "b"}, {"y": "a"}))
        yield from (base.with_columns({"d": COLUMNS[name]}) for name in "ab")
        yield from (towerfeed.subset(base, rows) for rows in ([1, 2], [1, 3]))
        yield from (towerfeed.concat([base] * count) for count in (2, 3))

    for identity in (lambda source: source.stream_fingerprint, lambda source: source.content_key()):
        found = list(map(identity, sources()))
        assert len(set(found)) == len(found) and found == list(map(identity, sources()))


def test_shard_starts_follow_the_files(tmp_path):
    for name, count in zip("abc", (4, 0, 6), strict=True):
        write_parquet(
            tmp_path / f"{name}.parquet", pa.table({"x": pa.array(range(count), "int64")})
        )
    source = towerfeed.from_parquet(tmp_path).map(lambda row: row)
    some = towerfeed.subset(source, [1, 2, 5])
    assert source.shard_starts.tolist() == [0, 4, 10] and some.shard_starts.tolist() == [0, 2, 3]
    assert towerfeed.concat([some, source]).shard_starts.tolist() == [0, 2, 3, 7, 13]
