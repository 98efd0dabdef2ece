"""Which files a folder, glob or list means, through every reader that takes them."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import towerfeed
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
