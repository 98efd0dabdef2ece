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
from towerfeed import DataError, Feed, from_parquet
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
