import errno
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import towerfeed
from tests import builders, support, tensors
from tests.contract import plain
from tests.inputs.records.test_format_2 import varied
from tests.support import assert_same, everything, flip_bit
from towerfeed import DataError, from_arrays, from_records, write_records
from towerfeed.inputs.files import storage, tfrecord
from towerfeed.inputs.records import codec

MANIFEST = "towerfeed-manifest.json"
DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 S5"


def table(seed=0, count=30):
    image, label = builders.rows(count, (6, 5, 3), seed=seed)
    return {"image": image, "label": label.astype(np.int32) - 2}


def shards(folder):
    return sorted(folder.glob("*.tfrecord*"))


def test_framing_matches_a_known_record():
    record = np.frombuffer(bytes(12) + b"abc" + bytes(4), np.uint8).copy()
    tfrecord.frame_in_place(record, np.array([0, 19]))
    assert record.tobytes().hex() == "0300000000000000b099490e6162636e57f121"


@given(st.sampled_from(DTYPES.split()), st.sampled_from([(), (1,), (4,), (3, 7)]), st.data())
def test_any_column_survives_a_record(dtype, shape, data):
    array = data.draw(arrays.arrays(dtype, (3, *shape)))
    one = codec.Codec({"x": towerfeed.Column(shape, dtype)})
    decoded = one.decode(one.encode({"x": array}, 3), 3)["x"]
    assert (decoded.dtype, decoded.shape, decoded.tobytes()) == (
        array.dtype,
        array.shape,
        array.tobytes(),
    )


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_stock_tensorflow_reads_the_records_with_the_2017_keys(tmp_path, compression):
    rows = table() | {"weight": np.linspace(0, 1, 30, dtype="f4")}
    write_records(from_arrays(rows), tmp_path, compression, max_shard=8)
    assert len(shards(tmp_path)) == 4
    records = tf.data.TFRecordDataset(list(map(str, shards(tmp_path))), (compression or "").upper())
    types = dict.fromkeys(("label", "height", "width", "depth"), tf.int64)
    types |= {"image_raw": tf.string, "weight": tf.float32}
    serialized = next(iter(records.batch(100)))
    got = tf.io.parse_example(
        serialized, {k: tf.io.FixedLenFeature([], t) for k, t in types.items()}
    )
    np.testing.assert_array_equal(
        tf.io.decode_raw(got["image_raw"], tf.uint8), rows["image"].reshape(30, -1)
    )
    assert_same({k: got[k] for k in ("label", "weight")}, {k: rows[k] for k in ("label", "weight")})
    assert [int(got[key][0]) for key in ("height", "width", "depth")] == [6, 5, 3]
    example = tf.train.Example.FromString(serialized[4].numpy())
    assert example.features.feature["label"].int64_list.value == [rows["label"][4]]


def test_protobuf_reads_sparse_records(tmp_path):
    source = towerfeed.from_libsvm(builders.save(tmp_path / "a.svm", b"1 2:0.5 9:3\n0\n"), 9)
    write_records(source, tmp_path)
    records = tf.data.TFRecordDataset(str(shards(tmp_path)[0]))
    first, empty = (tf.train.Example.FromString(r.numpy()).features.feature for r in records)
    assert np.frombuffer(first["features/indices"].bytes_list.value[0], "<i8").tolist() == [1, 8]
    assert np.frombuffer(first["features/values"].bytes_list.value[0], "<f4").tolist() == [0.5, 3]
    assert empty["features/length"].int64_list.value == [0]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("scheme", ["ram://towerfeed", "file://"])
def test_records_work_at_a_url(tmp_path, scheme, compression):
    url, rows = f"{scheme}{tmp_path}", table(count=9000)
    for source in (from_arrays(table(1)), from_arrays(rows)):
        write_records(source, url, compression, name="mnist-train")
    feeds = [
        towerfeed.Feed(s, 3000, seed=1, shuffle_bytes=1)
        for s in (from_records(url), from_arrays(rows))
    ]
    assert_same(*(tensors.take(feed, 4) for feed in feeds))
    assert len([name for name in tf.io.gfile.listdir(url) if "tfrecord" in name]) == (
        3 if compression else 1
    )


def test_records_are_written_and_replaced_through_fsspec(tmp_path):
    url = f"memory:/{tmp_path}"
    for seed in (1, 2):
        write_records(from_arrays(table(seed)), url, max_shard=10)
    assert_same(everything(from_records(url)), table(2))
    assert len(storage.names(url)) == 4  # Three shards and the manifest.


def test_load_reads_records_at_a_url(data):
    feed = towerfeed.load("mnist", "test", data.dir)
    write_records(feed.source, "ram://towerfeed-load", name="mnist-test")
    assert_same(
        tensors.take(towerfeed.load("mnist", "test", "ram://towerfeed-load")), tensors.take(feed)
    )
    with pytest.raises(FileNotFoundError, match="ram://nothing"):
        towerfeed.load("mnist", "test", "ram://nothing")


def test_writing_again_replaces_one_table_and_leaves_the_rest(tmp_path):
    builders.save(tmp_path / "data-mine.tfrecord", b"a user's own file")
    write_records(from_arrays(table(1)), tmp_path, max_shard=4)
    write_records(from_arrays(table(2)), tmp_path, name="other")
    write_records(from_records(tmp_path, "data"), tmp_path, "gzip")
    assert len(shards(tmp_path)) == 3
    assert_same(everything(from_records(tmp_path, "data")), table(1))
    assert_same(everything(from_records(tmp_path, "other")), table(2))
    with pytest.raises(DataError, match="holds data, other"):
        from_records(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, size: flip_bit(path, 7 * size + 50), "record 7 fails its checksum"),
        (lambda path, size: flip_bit(path, 3 * size), "record 3 has a damaged header"),
        (lambda path, size: path.write_bytes(path.read_bytes()[: 9 * size]), "cut short"),
        (lambda path, size: path.write_bytes(path.read_bytes()[:-3]), "cut short"),
        (lambda path, size: path.write_bytes(path.read_bytes()[:size] * 30), "replaced"),
        (lambda path, size: path.unlink(), "missing"),
    ],
)
def test_a_bad_shard_is_named_before_any_batch(tmp_path, damage, message):
    write_records(from_arrays(table()), tmp_path)
    (shard,) = shards(tmp_path)
    damage(shard, shard.stat().st_size // 30)
    with pytest.raises(DataError, match=f"{shard.name}.*{message}.*convert again"):
        towerfeed.Feed(from_records(tmp_path), seed=0)


def test_a_damaged_gzip_shard_is_named(tmp_path):
    write_records(from_arrays(table()), tmp_path, "gzip")
    flip_bit(shards(tmp_path)[0], 2000)
    with pytest.raises(DataError, match=r"\.gz is damaged: .*record"):
        everything(from_records(tmp_path))


def test_a_newer_manifest_says_to_upgrade_and_is_not_overwritten(tmp_path):
    builders.save(tmp_path / MANIFEST, b'{"format_version": 99}')
    for action in (from_records, lambda folder: write_records(from_arrays(table()), folder)):
        with pytest.raises(DataError, match=r"version 99.*Upgrade towerfeed"):
            action(tmp_path)


def test_an_edited_manifest_is_refused_and_converting_again_mends_it(tmp_path):
    write_records(from_arrays(table()), tmp_path)
    path = tmp_path / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))  # Formatting is no edit.
    assert len(from_records(tmp_path)) == 30
    path.write_text(path.read_text().replace("<i4", "<u4"))
    with pytest.raises(DataError, match=f"{MANIFEST} is damaged"):
        from_records(tmp_path)
    write_records(from_arrays(table()), tmp_path)
    assert_same(everything(from_records(tmp_path)), table())


@pytest.mark.parametrize("failing_sync", [1, 3, 5])
def test_a_full_disk_leaves_the_old_records(tmp_path, monkeypatch, failing_sync):
    write_records(from_arrays(table(1)), tmp_path)
    calls = iter(range(1, 100))

    def fsync(descriptor):
        if next(calls) == failing_sync:  # Three shards, the folder, then the manifest.
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage.os, "fsync", fsync)
    with pytest.raises(OSError, match=r"No space left.*unharmed"):
        write_records(from_arrays(table(2)), tmp_path, max_shard=10)
    assert_same(everything(from_records(tmp_path)), table(1))
    assert len(shards(tmp_path)) == 1
    assert not list(tmp_path.glob(".*partial"))


KILLED = """
import os, sys, numpy, towerfeed
calls, replace = iter(range(1, 99)), os.replace
fatal = int(sys.argv[2])
os.replace = lambda *names: os.kill(os.getpid(), 9) if next(calls) == fatal else replace(*names)
towerfeed.write_records(towerfeed.from_arrays({"x": numpy.arange(30)}), sys.argv[1], max_shard=10)
"""


@pytest.mark.parametrize("rename", [1, 2, 4])
def test_a_killed_conversion_reads_as_the_old_data_or_as_nothing(tmp_path, rename):
    write_records(from_arrays(table()), tmp_path / "old")
    for folder in ("old", "new"):
        support.python("-c", KILLED, tmp_path / folder, rename, code=-signal.SIGKILL)
    assert_same(everything(from_records(tmp_path / "old")), table())
    with pytest.raises(FileNotFoundError, match="no finished records"):
        from_records(tmp_path / "new")
    write_records(from_arrays(table()), tmp_path / "new")
    assert len(list((tmp_path / "new").iterdir())) == 3  # a shard, the manifest and the lock


def test_conversions_at_once_leave_one_whole_and_lose_no_table(tmp_path):
    def write(seed):
        write_records(from_arrays(table(seed, 300)), tmp_path, name=f"t{seed % 2}", max_shard=9)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    for name, seeds in (("t0", (0, 2)), ("t1", (1, 3))):
        image = everything(from_records(tmp_path, name))["image"]
        assert any(np.array_equal(image, table(seed, 300)["image"]) for seed in seeds)
    assert len(shards(tmp_path)) == 2 * 34


@pytest.mark.parametrize("size", [9, 20000])
def test_stock_tensorflow_reads_bytes_and_ragged_columns(tmp_path, size):
    right = varied(7, size)
    write_records(right, tmp_path)
    serialized = next(iter(tf.data.TFRecordDataset(list(map(str, shards(tmp_path)))).batch(7)))
    spec = {name: tf.io.FixedLenFeature([], tf.string) for name in ("blob", "tokens", "tag")}
    spec |= {"boxes": tf.io.RaggedFeature(tf.float32), "words": tf.io.RaggedFeature(tf.string)}
    got = tf.io.parse_example(serialized, spec | {"pair": tf.io.FixedLenFeature([2], tf.string)})
    for name in ("blob", "tag", "pair"):
        assert got[name].numpy().tolist() == right.columns[name].tolist()
    assert got["words"].to_list() == plain(right.columns["words"])
    assert got["boxes"].to_list() == [row.ravel().tolist() for row in right.columns["boxes"]]
    assert got["tokens"].numpy().tolist() == [row.tobytes() for row in right.columns["tokens"]]
    example = tf.train.Example.FromString(serialized[3].numpy())
    assert example.features.feature["words"].bytes_list.value == right.columns["words"][3].tolist()


def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    builders.save(tmp_path / "train/cat/a.png", builders.png(np.zeros((300, 1000, 3), np.uint8)))
    monkeypatch.chdir(tmp_path)
    found, text = {}, (support.ROOT / "docs/reference/records.md").read_text()
    for block in re.findall(r"(?s)```python\n(.*?)```", text):
        exec(block, found)
    assert found["converted"].classes == ["cat"]
    assert tf.io.decode_jpeg(next(iter(found["rows"]))["image"]).shape == (150, 500, 3)
