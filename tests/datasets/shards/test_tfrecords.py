import gzip
import os
import shutil
import zlib

import numpy as np
import pytest

from benchmarks.server import serving
from tests.shard_files import all_rows, as_lists, assert_a_copy_reads, example, framed
from tests.support import flip_bit
from towerfeed.datasets.shards.tfrecords import from_tfrecords
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.files import retries
from towerfeed.inputs.sources.access import How

LAYOUTS = ["plain", "gzip", "zlib", "group_size:1", "group_size:7,uncompressed"]


def write(path, records, layout="plain"):
    if layout.startswith("group"):
        module = pytest.importorskip("array_record.python.array_record_module")
        writer = module.ArrayRecordWriter(str(path), layout)
        for record in records:
            writer.write(record)
        writer.close()
    else:
        pack = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}[layout]
        path.write_bytes(pack(framed(records)))
    return path


def shards(folder, layouts, size, lengths=(150, 0, 1, 90)):
    """Writes shards with no extension, and returns their columns."""
    rng, columns = np.random.default_rng(0), {"blob": [], "id": [], "pair": [], "some": []}
    for number, length in enumerate(lengths):
        rows = [
            {
                "blob": rng.bytes(rng.integers(size // 2, size * 2)) + b"\0",
                "id": 1000 * number + row,
                "pair": [row / 2, -1.0],
                "some": list(range(-row, -row + (row + number) % 3)),
            }
            for row in range(length)
        ]
        records = [example({k: v for k, v in row.items() if v != []}) for row in rows]
        write(folder / f"part-{number}", records, layouts[number % len(layouts)])
        for name, values in columns.items():
            values += [row[name] for row in rows]
    return columns


@pytest.mark.parametrize("size", [1000, 20_000])
@pytest.mark.parametrize("layouts", [*([layout] for layout in LAYOUTS), LAYOUTS[::-1]], ids=str)
def test_any_rows_come_back_in_any_order_from_disk_or_an_unreliable_server(
    tmp_path, monkeypatch, layouts, size
):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 1e-4)
    expected, rng = shards(tmp_path, layouts, size), np.random.default_rng(1)
    with serving(tmp_path, faults=0.15) as server:
        local, remote = from_tfrecords(tmp_path), from_tfrecords(server.url + "/part-{0..3}")
        assert local.schema == {
            "blob": Column((), bytes),
            "id": Column((), "int64"),
            "pair": Column((2,), "float32"),
            "some": Column((None,), "int64"),
        }
        is_single = size > 2**14 and layouts in (["plain"], ["group_size:1"])
        assert local.access.how is remote.access.how is (How.ROWS if is_single else How.UNITS)
        assert np.array_equal(local.access.units, remote.access.units)
        assert local.fingerprint == remote.fingerprint
        for source in (local, remote):
            runs = rng.integers(241, size=30), [240], range(60, 70), [149, 0]
            assert_a_copy_reads(source, runs, expected)
    assert all_rows(local) == expected
    assert [local.origin(row)[-6:] for row in (149, 150, 151)] == ["part-0", "part-2", "part-3"]
    with local.open(["id"]) as read:
        assert as_lists(read(np.array([151]))) == {"id": [3000]}


def test_feature_lists_keep_their_steps(tmp_path):
    lists = [
        {
            "a": [1, 2],
            "even": [[1.0, 2.0]],
            "odd": [[b"x"], [], [b"y", b"z"]],
            "same": [[1, 2]] * 3,
        },
        {"a": [3], "even": [], "same": [[3, 4]] * 3},
    ]
    source = from_tfrecords(write(tmp_path / "a", [example({"a": 7}, steps) for steps in lists]))
    assert all_rows(source) == {
        "a": [7, 7],
        "sequence/a": [[1, 2], [3]],
        "even": [[[1, 2]], []],
        "odd": [[b"x", b"y", b"z"], []],
        "odd/lengths": [[1, 0, 2], []],
        "same": [[[1, 2]] * 3, [[3, 4]] * 3],
    }
    assert [source.schema[name].shape for name in ("even", "same")] == [(None, 2), (3, 2)]


def test_keys_schema_and_fill(tmp_path):
    rows = [{"mask": b"\1\2\3\4", "n": 300, "never": []}, {"mask": b"\5\6\7\0", "xy": [1, 2]}]
    path = write(tmp_path / "a", map(example, rows))
    keys = {"m": "mask", "n": "n", "xy": "xy", "never": "never"}
    choices = {"schema": {"m": ((2, 2), "uint8")}, "fill": {"n": -1, "xy": 0, "never": "none"}}
    source = from_tfrecords(path, keys, **choices)
    assert all_rows(source) == {
        "m": [[[1, 2], [3, 4]], [[5, 6], [7, 0]]],
        "n": [300, -1],
        "xy": [[0, 0], [1, 2]],
        "never": [b"none", b"none"],
    }
    choices["fill"]["n"] = -2
    assert from_tfrecords(path, keys, **choices).fingerprint != source.fingerprint
    with pytest.raises(DataError, match=r"/a, record 0 .* 'n' holds 300, which uint8 cannot"):
        all_rows(from_tfrecords(path, ["n"], schema={"n": "uint8"}))
    with pytest.raises(DataError, match=r"/a, record 1 .* 'n' has 0 values.*fill="):
        all_rows(from_tfrecords(path, ["n"], schema={"n": ((), "int64")}))


def test_shards_that_disagree_are_named(tmp_path):
    contents = {"a": {"x": 1, "y": 1}, "b": {"x": 1.0, "y": 2}, "c": {"z": 1}, "d": {"x": 2}}
    for name, features in contents.items():
        write(tmp_path / name, [example(features)])
    with pytest.raises(DataError, match=r"'x' holds integers in .*/a, but floats in .*/b\."):
        from_tfrecords(tmp_path / "{a,b}")
    assert all_rows(from_tfrecords(tmp_path / "{a,b}", ["y"])) == {"y": [1, 2]}
    with pytest.raises(DataError, match=r"no feature in common: .*/a has .*/c has z"):
        from_tfrecords(tmp_path / "{a,c}")
    with pytest.warns(UserWarning, match=r"/a has 'y', and none of .*/d"):
        assert all_rows(from_tfrecords(tmp_path / "{a,d}")) == {"x": [1, 2], "y": [[1], []]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cut_damaged_or_changed_shard_is_named(tmp_path, layout):
    shards(tmp_path, [layout], 1000, [200])
    path, source = tmp_path / "part-0", from_tfrecords(tmp_path)
    content, status = path.read_bytes(), path.stat()
    flip_bit(path, 100_000)
    os.utime(path, ns=(0, status.st_mtime_ns))  # As a failing disk would leave it.
    with pytest.raises(DataError, match=r"part-0 .*(record \d+|damaged)"):
        all_rows(source)
    os.utime(path, (0, 0))
    with pytest.raises(DataError, match="part-0 has changed"):
        all_rows(source)
    for bad in (path.read_bytes(), content[:-3], content[:100_000], content[:5]):
        path.write_bytes(bad)
        with pytest.raises(DataError, match="part-0"):
            from_tfrecords(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no records"),
        (b"just some text, which is long enough", "is not a TFRecord file"),
        (b"PAR1" * 9, "from_parquet"),
        (framed([example({"a": 1}), b'{"json": 1}']), "record 1 is not a tf.train.Example"),
        (framed([b""]), "No record .* has a feature"),
        (framed([example({str(n): 1 for n in range(4097)})]), "over 4096"),
    ],
    ids=range(6),
)
def test_other_content_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(DataError, match=message):
        from_tfrecords(tmp_path)


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    records = [example({"n": n % 100, "pad": b"." * 200}) for n in range(300)]
    first = from_tfrecords(write(tmp_path / "a", records)).fingerprint
    assert from_tfrecords(shutil.copyfile(tmp_path / "a", tmp_path / "b")).fingerprint == first
    records[50] = records[51]
    assert from_tfrecords(write(tmp_path / "c", records)).fingerprint != first


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    "pattern",
    [
        "imagenet-layout/train*",
        "imagenet-layout/val*",
        "gzip",
        "tokens",
        "detection",
        "sequence/e*",
    ],
)
def test_real_files_read_as_tensorflow_reads_them(shared, pattern):
    from tests.tensors import tf

    source = from_tfrecords(shared / f"shards/tfrecord-{pattern}")
    paths = [file.path for file in source.files]
    records = tf.data.TFRecordDataset(paths, "GZIP" if pattern == "gzip" else "")
    kinds = {"O": tf.string, "f": tf.float32, "i": tf.int64}
    features = {n: tf.io.RaggedFeature(kinds[c.dtype.kind]) for n, c in source.schema.items()}
    (records,) = records.batch(10_000)
    names = {n for r in records.numpy() for n in tf.train.Example.FromString(r).features.feature}
    assert names == set(source.schema)
    ours = all_rows(source)
    for name, theirs in tf.io.parse_example(records, features).items():
        rows = ours[name] if source.schema[name].shape else [[value] for value in ours[name]]
        assert rows == theirs.to_list(), name


def test_other_real_files(shared):
    steps = from_tfrecords(shared / "shards/tfrecord-sequence/sequence_example.tfrecord")
    lists = [name for name, column in steps.schema.items() if column.ragged]
    assert [steps.read(range(4))[name].lengths.sum() for name in lists] == [24] * 3
    pytest.importorskip("array_record")
    texts = all_rows(from_tfrecords(shared / "shards/arrayrecord-c4"))["text"]
    assert (len(texts), list(map(len, texts[:3]))) == (200, [1625, 3033, 793])


def test_what_tensorflow_writes(tmp_path):
    from tests.tensors import tf

    for compression in ("", "GZIP", "ZLIB"):
        path = str(tmp_path / f"{compression}.tfrecord")
        with tf.io.TFRecordWriter(path, compression) as writer:
            for number in range(3):
                record = tf.train.SequenceExample()
                # 35,615 bytes make a plain file start as gzip does.
                record.context.feature["pad"].bytes_list.value.append(b"." * 35_590)
                for step in range(number):
                    steps = record.feature_lists.feature_list["t"].feature
                    steps.add().int64_list.value.extend([step, -(2**63)])
                assert number or record.ByteSize() == 35_615
                writer.write(record.SerializeToString())
        low = -(2**63)
        assert all_rows(from_tfrecords(path))["t"] == [[], [[0, low]], [[0, low], [1, low]]]


def test_bytes_are_raw_numbers_just_where_the_shape_changes(tmp_path):
    steps = [[b"12", b"34"], [b"56"]]
    records = [example({"pair": [b"1234", b"5678"]}, {"frames": each}) for each in steps]
    schema = {"pair": "int32", "frames": ((None, 2), "uint8")}
    assert all_rows(from_tfrecords(write(tmp_path / "a", records), schema=schema)) == {
        "pair": [[1234, 5678]] * 2,
        "frames": [[[49, 50], [51, 52]], [[53, 54]]],
    }


@pytest.mark.parametrize(("value", "fill"), [(5, []), (b"a", []), (5, [1, 2])])
def test_a_fill_of_another_length_makes_the_column_ragged(tmp_path, value, fill):
    path = write(tmp_path / "a", [example({"x": value}), example({"y": 1})])
    assert all_rows(from_tfrecords(path, ["x"], fill={"x": fill})) == {"x": [[value], fill]}
