"""Which files a folder, glob or list means, through every reader that takes them."""

import json
import os
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import towerfeed
from benchmarks.server import serving
from tests import shard_files

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write(path, suffix, values):
    """A file whose one column holds `values`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"cls": values})
    if suffix == ".parquet":
        pq.write_table(table, path)
    elif suffix == ".arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif suffix == ".bin":
        np.array(values, np.uint16).tofile(path)
    elif suffix == ".csv":
        path.write_text("cls,y\n" + "".join(f"{value},1\n" for value in values))
    elif suffix == ".tar":
        path.write_bytes(shard_files.tar([(f"{v}.cls", b"%d" % v) for v in values]))
    else:
        path.write_bytes(shard_files.framed([shard_files.example({"cls": v}) for v in values]))


READERS = {
    ".parquet": towerfeed.from_parquet,
    ".arrow": towerfeed.from_arrow,
    ".csv": towerfeed.from_csv,
    ".tar": towerfeed.from_webdataset,
    ".tfrecord": towerfeed.from_tfrecords,
    ".bin": lambda paths: towerfeed.from_token_file(paths, "uint16"),
}
each_format = pytest.mark.parametrize("suffix", READERS)


def values(source):
    rows = shard_files.all_rows(source)
    return rows["cls"] if "cls" in rows else np.concatenate(rows["tokens"]).tolist()


@each_format
def test_a_file_listed_twice_is_read_twice(tmp_path, suffix):
    a, b = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    write(a, suffix, [1, 2])
    write(b, suffix, [3])
    for _ in ("indexing", "cached"):
        assert values(READERS[suffix]([a, b, a])) == [1, 2, 3, 1, 2]


@each_format
def test_a_replaced_file_with_the_same_time_gives_its_own_rows(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    for rows in ([11, 2, 3], [4, 55, 6], [7, 88]):
        write(tmp_path / "new", suffix, rows)
        os.utime(tmp_path / "new", (1, 1))
        os.replace(tmp_path / "new", path)
        assert values(READERS[suffix](path)) == rows


@each_format
def test_a_missing_numbered_shard_is_named(tmp_path, suffix):
    read, shards = READERS[suffix], [tmp_path / f"a-0000{n}-of-00004{suffix}" for n in (0, 1, 3)]
    for number, shard in enumerate(shards):
        write(shard, suffix, [number])
    for paths in (tmp_path, f"{tmp_path}/a-*"):
        with pytest.warns(UserWarning, match=f"a-00002-of-00004{suffix} is missing.* 3 of 4"):
            assert values(read(paths)) == [0, 1, 2]
    for chosen in ("a-0000[01]-*", f"a-{{00000,00001}}-of-00004{suffix}"):
        assert values(read(f"{tmp_path}/{chosen}")) == values(read(shards[:2])) == [0, 1]
    write(tmp_path / f"a-00002-of-00004{suffix}", suffix, [9])
    assert values(read(tmp_path)) == [0, 1, 9, 2]


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["a-00001-of-00003", "a-00003-of-00003"], "a-00002-of-00003"),
        (["a-00001-of-00002", "a-00002-of-00002"], None),
        (["a-00000-of-00002-9f3c", "a-00001-of-00002-07be"], None),
        (["a-0-of-2", "a-1-of-2", "b-0-of-3", "b-1-of-3"], "b-2-of-3"),
        (["best-of-3", "7-of-3"], None),
    ],
)
def test_sets_of_shards_are_told_apart_in_folders_and_lists(tmp_path, names, missing):
    for name in names:
        write(tmp_path / "in" / name, ".tfrecord", [1])
    for paths in (tmp_path, f"{tmp_path}/i?", sorted(tmp_path.glob("in/*"))):
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            assert len(towerfeed.from_tfrecords(paths)) == len(names)
        said = [str(w.message).split()[0] for w in caught if w.category is UserWarning]
        assert said == ([f"{tmp_path}/in/{missing}"] if missing else [])


@each_format
def test_backups_and_partial_downloads_are_skipped(tmp_path, suffix):
    write(tmp_path / f"a{suffix}", suffix, [1, 2])
    marks = ["~", ".bak", ".PART", "_.gstmp", ".crdownload", ".tmp", ".~1~"]
    for name in [*(f"{stem}{suffix}{mark}" for stem in "ab" for mark in marks), "a.old"]:
        write(tmp_path / name, suffix, [7])
    readers = [READERS[suffix], towerfeed.from_path][: 1 + (suffix != ".bin")]
    for read in readers:
        for paths in (tmp_path, f"{tmp_path}/*"):
            with pytest.warns(UserWarning, match="Skipped 15 backup"):
                assert values(read(paths)) == [1, 2]
    assert values(READERS[suffix](tmp_path / f"a{suffix}.bak")) == [7]
    assert values(READERS[suffix](f"{tmp_path}/*.bak")) == [7, 7]


def test_a_leftover_does_not_pick_the_reader(tmp_path):
    write(tmp_path / "a.csv", ".csv", [1])
    write(tmp_path / "a.parquet.part", ".parquet", [2])
    with pytest.warns(UserWarning, match="a.parquet.part"):
        assert values(towerfeed.from_path(tmp_path)) == [1]


def test_what_may_be_data_is_still_read(tmp_path):
    for number, name in enumerate(["#news.csv", "0.part", "extra.csv"]):
        write(tmp_path / name, ".csv", [number])
    assert values(towerfeed.from_csv(tmp_path)) == [0, 1, 2]
    write(tmp_path / "extra (1).csv", ".csv", [3])
    with pytest.warns(UserWarning, match=r"read too: extra \(1\).csv"):
        assert values(towerfeed.from_csv(tmp_path)) == [0, 1, 3, 2]
    write(tmp_path / "alone/a.csv.part", ".csv", [4])
    with pytest.warns(UserWarning, match="read too: a.csv.part"):
        assert values(towerfeed.from_csv(tmp_path / "alone")) == [4]


@pytest.mark.parametrize("name", ["a.csv.gz", "b.csv.6EdA3f1c"])
def test_a_file_that_was_also_unzipped_or_is_still_coming_from_s3_is_pointed_out(tmp_path, name):
    for number, other in enumerate(["a.csv", "c.csv.20240101", "d.csv.0123abcd", "e.csv.gz"]):
        write(tmp_path / other, ".csv", [number])
    assert values(towerfeed.from_csv(tmp_path)) == [0, 1, 2, 3]
    write(tmp_path / name, ".csv", [9])
    with pytest.warns(UserWarning, match=f"read too: {name}"):
        assert values(towerfeed.from_csv(tmp_path)) == [0, 9, 1, 2, 3]


def test_the_glob_that_is_advised_reads_one_split(tmp_path):
    write(tmp_path / "data/Train-0.csv", ".csv", [1])
    write(tmp_path / "data/Test-0.csv", ".csv", [2])
    with pytest.warns(UserWarning, match="pass a glob") as caught:
        towerfeed.from_csv(tmp_path)
    assert values(towerfeed.from_csv(str(caught[0].message).split("'")[1])) == [1]


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    lines = [json.dumps({kind: {"path": path, **rest}}) for kind, path, rest in actions]
    (table / f"_delta_log/{version:020}.json").write_text("\n".join(lines) + "\n")


in_partitions = pytest.mark.filterwarnings("ignore:.*folders named day")


@pytest.fixture
def delta(tmp_path):
    """Of the files with the values 0 to 3, 0 was removed and 3 never committed."""
    table = tmp_path / "table"
    for number in range(4):
        write(table / f"day=a b/{number}.parquet", ".parquet", [number])
    paths = [f"day=a%20b/{number}.parquet" for number in range(3)]
    commit(table, 0, ("add", paths[0], {}), ("add", paths[1], {}))
    commit(table, 1, ("add", paths[2], {}), ("remove", paths[0], {}))
    return table


@in_partitions
def test_a_delta_table_gives_its_current_files(delta):
    for paths in (delta, delta.parent, delta / "day=a b", f"{delta}/*/*.parquet"):
        assert values(towerfeed.from_parquet(paths)) == values(towerfeed.from_path(paths)) == [1, 2]
    with serving(delta.parent) as server:
        assert values(towerfeed.from_parquet(f"{server.url}/table")) == [1, 2]
    assert values(towerfeed.from_parquet(delta / "day=a b/0.parquet")) == [0]
    (delta / "day=a b/1.parquet").unlink()
    with pytest.warns(UserWarning, match="lacks 1 of its files"):
        assert values(towerfeed.from_parquet(delta)) == [2]


@in_partitions
@pytest.mark.parametrize("sidecar", [False, True])
def test_a_delta_log_is_followed_from_its_last_whole_checkpoint(delta, sidecar):
    log, adds = delta / "_delta_log", [{"path": f"day=a%20b/{n}.parquet"} for n in (0, 1)]
    (log / f"{0:020}.json").unlink()
    with pytest.warns(UserWarning, match="commits are missing"):
        assert len(towerfeed.from_parquet(delta)) == 4
    table = pa.table({"add": [*adds, None]})
    if sidecar:
        (log / "_sidecars").mkdir()
        pq.write_table(table, log / "_sidecars/s.parquet")
        table = pa.table({"sidecar": [{"path": "s.parquet"}]})
    pq.write_table(table, log / f"{0:020}.checkpoint.parquet")
    (log / f"{1:020}.checkpoint.{1:010}.{2:010}.parquet").touch()
    assert values(towerfeed.from_parquet(delta)) == [1, 2]


def test_deleted_rows_of_a_delta_table_are_refused(delta):
    path = "day=a%20b/1.parquet"
    commit(delta, 2, ("add", path, {"deletionVector": {"storageType": "u"}}), ("remove", path, {}))
    with pytest.raises(towerfeed.DataError, match=r"1\.parquet as deleted"):
        towerfeed.from_parquet(delta)


def test_a_hash_sign_marks_a_backup_only_at_both_ends(tmp_path):
    for number, name in enumerate(["c", "c#"]):
        write(tmp_path / name, ".csv", [number])
    with warnings.catch_warnings(action="error"):
        assert values(towerfeed.from_csv(tmp_path)) == [0, 1]
    write(tmp_path / "#c#", ".csv", [7])
    with pytest.warns(UserWarning, match="Skipped 1 backup"):
        assert values(towerfeed.from_csv(tmp_path)) == [0, 1]
