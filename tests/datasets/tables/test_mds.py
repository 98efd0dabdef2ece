import gzip
import io
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import towerfeed
from tests.shard_files import all_rows, assert_a_copy_reads
from towerfeed import DataError, from_mds
from towerfeed import transforms as T

PACK = {"zstd:7": lambda data: pa.compress(data, "zstd", asbytes=True), "gz": gzip.compress}
SIZES = {"int": 8, "float16": 2, "ndarray:uint8:2,3": 6}


def write(folder, columns, *shards, compression=None):
    """`columns` is {name: encoding}. A shard is a list of samples, each a list of bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes, entries = [SIZES.get(encoding) for encoding in columns.values()], []
    for number, samples in enumerate(shards):
        rows = []
        for sample in samples:
            lengths = [len(part) for part, size in zip(sample, sizes, strict=True) if not size]
            rows.append(struct.pack(f"<{len(lengths)}I", *lengths) + b"".join(sample))
        offsets = np.cumsum([4 * len(rows) + 10, *map(len, rows)]).tolist()
        data = struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets) + b"{}" + b"".join(rows)
        name = f"shard.{number:05}.mds"
        entry = {"format": "mds", "version": 2, "samples": len(rows), "compression": compression}
        entry |= {"column_names": [*columns], "column_encodings": [*columns.values()]}
        entry |= {"column_sizes": sizes, "raw_data": {"basename": name, "bytes": len(data)}}
        if compression:
            data, name = PACK[compression](data), f"{name}.{compression.partition(':')[0]}"
        entries.append(entry | {"zip_data": compression and {"basename": name, "bytes": len(data)}})
        (folder / name).write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def number(value):
    return struct.pack("<q", value)


def tokens(values):
    return struct.pack(f"<BH{len(values)}i", 1 << 2 | 1, len(values), *values)


@pytest.mark.parametrize("size", [300, 20_000])
@pytest.mark.parametrize("compression", [None, "zstd:7", "gz"])
def test_any_rows_come_back_in_any_order_and_evaluation_counts_each_once(
    tmp_path, size, compression
):
    rng, count = np.random.default_rng(0), 900_000 // size
    right = {
        "blob": [rng.bytes(rng.integers(2 * size)) for _ in range(count)],
        "n": [*range(count)],
    }
    right["ids"] = [[*range(n, n + 1 + n % 5)] for n in range(count)]
    rows = [[b, number(n), tokens(ids)] for b, n, ids in zip(*right.values(), strict=True)]
    columns = {"blob": "bytes", "n": "int", "ids": "ndarray:int32"}
    shards = rows[: count // 3], [], rows[count // 3 :]
    source = from_mds(write(tmp_path, columns, *shards, compression=compression))
    assert source.access.singly == (size > 300 and not compression)
    runs = [rng.integers(count, size=9) for _ in range(5)] + [range(count), [count - 1, 0]]
    assert_a_copy_reads(source, runs, right)
    feed = towerfeed.Feed(source.select(["n"]), 50, evaluate=True, lanes=2)
    assert sorted(np.concatenate([b["n"][b["mask"] > 0] for b in feed])) == right["n"]


def test_each_encoding_gives_its_values(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    raw = struct.pack("<3I", 4, 2, 3) + b"RGB" + pixels.tobytes()
    stored = {
        "float16": (np.float16(1.5).tobytes(), 1.5),
        "ndarray:uint8:2,3": (bytes(range(6)), [[0, 1, 2], [3, 4, 5]]),
        "ndarray": (bytes([17, 2 << 2, 1, 2]) + struct.pack("<2h", -1, 7), [[-1, 7]]),
        "str": ("é\0".encode(), "é\0".encode()),
        "str_int": (b"-12", -12),
        "str_decimal": (b"0.25", 0.25),
        "json": (b'{"a": 1}', b'{"a": 1}'),
        "list[png]": (struct.pack("<4I", 0, 2, 1, 2) + b"abc", [b"a", b"bc"]),
        "jpeg_array": (struct.pack("<2I", 1, 2) + b"ab", [b"ab"]),
    }
    columns = {name: name for name in [*stored, "pil"]}
    source = from_mds(write(tmp_path, columns, [[*(data for data, _ in stored.values()), raw]]))
    found = all_rows(source)
    assert np.array_equal(Image.open(io.BytesIO(found.pop("pil")[0])), pixels)
    assert found == {name: [value] for name, (_, value) in stored.items()}
    feed = towerfeed.Feed(source.select({"image": "pil"}), 1, seed=0, recipe=T.Decode())
    assert np.array_equal(next(iter(feed))["image"][0], pixels)


def test_a_pickled_column_is_refused_and_the_others_can_be_read(tmp_path):
    write(tmp_path, {"x": "pkl", "y": "bytes"}, [[pickle.dumps(1), number(3) + number(4)]])
    with pytest.raises(DataError, match=r"'x'.*pickled.*keys="):
        from_mds(tmp_path)
    source = from_mds(tmp_path, {"ids": "y"}, schema={"ids": ((None,), "int64")})
    assert all_rows(source) == {"ids": [[3, 4]]}


def test_a_later_array_that_differs_gives_the_schema_that_takes_it(tmp_path):
    write(tmp_path, {"x": "ndarray:int32"}, [[tokens([1, 2])]], [[tokens([1, 2])], [tokens([3])]])
    with pytest.raises(DataError, match=r"00001.mds, sample 1 .*\(\(None,\), 'int32'\)"):
        all_rows(from_mds(tmp_path))
    source = from_mds(tmp_path, schema={"x": ((None,), "int32")})
    assert all_rows(source) == {"x": [[1, 2], [1, 2], [3]]}


def test_unmerged_folders_are_read_in_sorted_order(tmp_path):
    for name in "ba":
        write(tmp_path / name, {"x": "str"}, [[name.encode()]])
    assert all_rows(from_mds(tmp_path)) == {"x": [b"a", b"b"]}
    assert all_rows(from_mds([tmp_path / "b", tmp_path / "a/index.json"])) == {"x": [b"b", b"a"]}
    write(tmp_path / "c", {"x": "int"}, [[number(1)]])
    with pytest.raises(DataError, match=r"c/shard.*unlike"):
        from_mds(tmp_path)


@pytest.mark.parametrize("compression", [None, "zstd:7"])
def test_a_cut_missing_or_damaged_shard_is_named(tmp_path, compression):
    write(tmp_path, {"x": "str"}, [[b"ab"], [b"c"]], compression=compression)
    (path,) = tmp_path.glob("shard*")
    whole = path.read_bytes()
    places = [0, 5, 9] if compression else [0, 4, 8, 12, 18, 24]
    for data in [whole[:-1], *(whole[:at] + b"\x63" + whole[at + 1 :] for at in places)]:
        path.write_bytes(data)
        with pytest.raises(DataError, match=path.name):
            all_rows(from_mds(tmp_path))
    path.unlink()
    with pytest.raises(towerfeed.MissingDataError, match=path.name):
        from_mds(tmp_path)
    (tmp_path / "index.json").write_text("[]")
    with pytest.raises(DataError, match=r"index.json is not"):
        from_mds(tmp_path)


def test_real_folders(shared):
    series = from_mds(shared / "text/mds-arrays").read(range(20))["timeseries"]
    assert series.tobytes() == (shared / "text/mds-arrays/shard.00000.mds").read_bytes()[-4800:]
    assert series.shape == (20, 30) and series.dtype == np.float64
    nested = from_mds(folder := shared / "text/mds-nested")
    assert [nested.origin(row).split("/")[-2] for row in range(5)] == ["26"] * 3 + ["25"] * 2
    last = b"".join(values[-1] for values in all_rows(nested).values())
    assert last and (folder / "25/shard.00000.mds").read_bytes().endswith(last)


def test_from_path_takes_a_folder_of_shards(tmp_path):
    write(tmp_path, {"x": "int"}, [[number(n)] for n in range(3)])
    assert towerfeed.from_path(tmp_path).read([2])["x"].tolist() == [2]
