import contextlib
import itertools
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.server import serving
from tests.contract import check_source, rows_of
from tests.support import flip_bit
from tests.table_files import mixed, right, rows, write_parquet
from towerfeed import DataError, Feed, Part, from_parquet, mix
from towerfeed.datasets.tables import parquet


@pytest.fixture
def read_sizes(monkeypatch):
    """The size of every read of a local file."""
    sizes, pread, preadv = [], os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda *given: sizes.append(given[1]) or pread(*given))
    monkeypatch.setattr(os, "preadv", lambda *g: sizes.append(len(g[1][0])) or preadv(*g))
    monkeypatch.setattr("towerfeed.inputs.files.bulk.read_unchanged", lambda *_: False)
    return sizes


@pytest.mark.parametrize("name", ["parquet-text/*train*", "parquet-token-lists/*"])
def test_real_files_give_what_pyarrow_reads(shared, name):
    (path,) = (shared / "shards").glob(name)
    assert rows(from_parquet(path)) == right(pq.read_table(path))


def test_images_that_are_only_paths_are_refused_and_the_paths_can_be_read(shared):
    path = shared / "shards/parquet-image-paths"
    with pytest.raises(DataError, match=r"only the path.*keys=\['images/path'\]"):
        from_parquet(path)
    listed = pq.read_table(path)["images"].to_pylist()
    found = rows(from_parquet(path, ["images/path"]))["images/path"]
    assert found == [[image["path"].encode() for image in row] for row in listed]


@pytest.mark.parametrize("evaluate", [False, True])
def test_n_workers_each_read_an_nth(tmp_path, read_sizes, evaluate):
    values = np.random.default_rng(0).random((8, 32 * 16, 256))
    for number, part in enumerate(values):
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(part.ravel(), 256)})
        write_parquet(tmp_path / f"{number}.parquet", table, 16, use_dictionary=False)
    total, whole = sum(path.stat().st_size for path in tmp_path.iterdir()), None
    from_parquet(tmp_path)
    for world in (1, 2, 4, 8):
        parts = []
        for rank in range(world):
            read_sizes.clear()
            options = {"evaluate": True} if evaluate else {"seed": 1}
            feed = Feed(from_parquet(tmp_path), 512, lanes=8, shuffle_bytes=2**18, **options)
            with contextlib.closing(feed.numpy(shard=(rank, world))) as steps:
                parts.append(list(itertools.islice(steps, 8)))
            assert 0.9 / world <= sum(read_sizes) / total <= 1.25 / world
        steps = [step for parts_of_step in zip(*parts, strict=True) for step in parts_of_step]
        index, x = (np.concatenate([step[name] for step in steps]) for name in ("index", "x"))
        whole = index if whole is None else whole
        assert index.tolist() == whole.tolist() and sorted(index) == list(range(4096))
        np.testing.assert_array_equal(x, values.reshape(-1, 256)[index])


def test_only_the_columns_asked_for_are_read(tmp_path, read_sizes):
    heavy = np.random.default_rng(0).random((400, 500)).tolist()
    path = write_parquet(tmp_path / "a", pa.table({"x": heavy, "label": range(400)}), 100)
    assert rows(from_parquet(path, ["label"])) == {"label": list(range(400))}
    assert sum(read_sizes) < path.stat().st_size / 20
    source = from_parquet(path)
    read_sizes.clear()
    with source.open(["label"]) as read:
        assert read(np.arange(400))["label"].tolist() == list(range(400))
    assert 0 < sum(read_sizes) < path.stat().st_size / 20
    read_sizes.clear()
    from_parquet(path)
    assert not read_sizes


def test_a_copy_and_a_flaky_server_give_the_same_stream(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    for number in range(2):
        shutil.copy(write_parquet(tmp_path / f"a/{number}", mixed(20, number * 20)), tmp_path / "b")
    local = from_parquet(tmp_path / "a")
    with serving(tmp_path, faults=0.1) as server:
        remote = from_parquet(server.url + "/b/{0..1}")
        assert (remote.fingerprint, remote.row_bytes) == (local.fingerprint, local.row_bytes)
        assert rows_of(Feed(remote, 8, seed=1), 5) == rows_of(Feed(local, 8, seed=1), 5)
        server.faults, server.requests = 0, 0
        with remote.reader(None) as read:
            read(np.arange(2))
        assert server.requests == 1
    write_parquet(tmp_path / "b/1", mixed(20, 21))
    assert from_parquet(tmp_path / "b").fingerprint != local.fingerprint


def test_a_huge_row_group_is_streamed_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet.ParquetFiles, "unit_bytes", 2000)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 700)
    monkeypatch.setattr(parquet, "_FETCHED_BYTES", 100)
    with pytest.warns(UserWarning, match="smaller row groups"):
        source = from_parquet(write_parquet(tmp_path / "a", mixed(40), 40), ["id", "words"])
    assert np.diff(source.access.units).max() * source.row_bytes <= 2000
    check_source(source, right(mixed(40).select(["id", "words"])))


def test_repeated_text_counts_at_its_decoded_size(tmp_path):
    path = write_parquet(tmp_path / "a", pa.table({"prompt": ["x" * 5000] * 500}), 500)
    assert 5000 <= from_parquet(path).row_bytes < 5100


def test_bad_files_are_named(tmp_path):
    good = write_parquet(tmp_path / "good", mixed(20), write_page_checksum=True)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    content = good.read_bytes()
    for bad, message in [
        (content[:-9], "is cut short"),
        (content[:-300] + bytes(292) + content[-8:], "is cut short, damaged"),
        (pointer, "is a Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found", "is a web page"),
        (b"ARROW1\0\0" + bytes(20), "is an Arrow file. Use towerfeed.from_arrow"),
    ]:
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(DataError, match=f"/bad {message}"):
            from_parquet(tmp_path)
    source = from_parquet(good)
    flip_bit(good, 40)
    with pytest.raises(DataError, match=r"good.* changed"):
        source.read([0])
    with pytest.raises(DataError, match=r"good is cut short, damaged.*CRC"):
        from_parquet(good).read([0])


def test_damage_to_a_footer_never_ends_the_process(tmp_path):
    content, refused = write_parquet(tmp_path / "a", mixed(3)[1:].select([0, 3])).read_bytes(), 0
    footer = int.from_bytes(content[-8:-4], "little") + 8
    for place, value in itertools.product(range(-footer, 250 - footer), (0x19, 0x7F)):
        path = tmp_path / f"{place}.{value}"
        path.write_bytes(content[:place] + bytes([value]) + content[place + 1 :])
        try:
            rows(from_parquet(path))
        except DataError as error:
            refused += str(path) in str(error)
    assert refused > 100


def test_a_partition_that_is_only_in_folder_names_is_pointed_out(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "label": [0, 1]}), tmp_path, ["label"])
    with pytest.warns(UserWarning, match="label=..., which does not become a column"):
        assert rows(from_parquet(tmp_path)) == {"x": [1, 2]}
    parts = [Part(from_parquet(tmp_path / f"label={n}"), constants={"label": n}) for n in (0, 1)]
    assert rows(mix(parts)) == {"x": [1, 2], "label": [0, 1], "part": [0, 1]}


def test_int96_dates_that_nanoseconds_cannot_hold_are_read_as_microseconds(tmp_path):
    near = np.array(["1677-09-22", "2021-05-04T01:02:03.000004", "2262-04-11"], "M8[us]")
    far = np.array(["2021-05-04", "2021-05-05", "9999-12-31"], "M8[us]")
    early = pa.array([None, [], [np.datetime64("0001-01-01", "us")]], pa.list_(pa.timestamp("us")))
    table = pa.table({"near": near, "far": far, "early": early})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = write_parquet(tmp_path / "a", table, 2, **options)
    assert rows(from_parquet(path, ["near"]))["near"] == near.astype("M8[ns]").view("i8").tolist()
    for name, date in (("far", "9999-12-31"), ("early", "0001-01-01")):
        with pytest.raises(DataError, match=f"'{name}' holds the date {date}.*int96_unit='us'"):
            from_parquet(path, [name], fill={name: []})
    assert rows(from_parquet(path, fill={"early": []}, int96_unit="us")) == {
        "near": near.view("i8").tolist(),
        "far": far.view("i8").tolist(),
        "early": [[], [], [-62135596800 * 10**6]],
    }


def test_an_index_that_is_silent_on_int96_hides_no_far_date(tmp_path, monkeypatch):
    def silent(*given):
        (found := index(*given)).facts.pop("int96")
        return found

    index, table = parquet._index, pa.table({"t": np.array(["9999-12-31"], "M8[us]")})
    monkeypatch.setattr(parquet, "_index", silent)
    with pytest.raises(DataError, match="holds the date 9999"):
        from_parquet(write_parquet(tmp_path / "a", table, use_deprecated_int96_timestamps=True))
    stored = pa.table({"t": pa.array([2**63 - 1], pa.timestamp("ns"))})
    assert rows(from_parquet(write_parquet(tmp_path / "b", stored))) == {"t": [2**63 - 1]}


def test_a_footer_may_leave_its_total_at_zero_but_not_at_another_number(tmp_path):
    table = pa.table({"n": range(6), "pair": [[1, 2]] * 6})
    content = write_parquet(tmp_path / "a", table, 3).read_bytes()
    total = content.rindex(b"\x16\x0c\x19\x2c") + 1  # Thrift's 6, before a list of two groups

    def with_total(count):
        path = tmp_path / str(count)
        path.write_bytes(content[:total] + bytes([2 * count]) + content[total + 1 :])
        assert pq.read_metadata(path).num_rows == count
        return from_parquet(path)

    assert rows(with_total(0)) == right(table)
    with pytest.raises(DataError, match="damaged: its row groups do not add up"):
        with_total(5)


def test_a_file_that_is_sound_but_cannot_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "a", pa.table({"n": [1]}))
    content = path.read_bytes()
    snappy = content.rindex(b"\x18\x01n\x15\x02") + 4  # a chunk's path, then its codec
    for changed, message in (
        (content[:-4] + b"PARE", "is encrypted. Use its key"),
        (content[:snappy] + b"\x06" + content[snappy + 1 :], "cannot read .*LZO"),
    ):
        (other := tmp_path / message[:2]).write_bytes(changed)
        with pytest.raises(DataError, match=message):
            rows(from_parquet(other))
    monkeypatch.setattr(parquet, "MAX_FOOTER_BYTES", 100)
    with pytest.raises(DataError, match="has a footer of over"):
        from_parquet(path)
