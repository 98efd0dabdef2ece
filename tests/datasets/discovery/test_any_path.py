import gzip
import json
import os
import re
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pytest

import towerfeed
from tests.builders import save
from tests.shard_files import example, framed
from tests.table_files import mixed, pictures, right, rows, write_arrow, write_parquet
from towerfeed import DataError, MissingDataError, from_path
from towerfeed.datasets.discovery import any_path
from towerfeed.inputs.files.signatures import kind_of_bytes

WAVE = b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0" + b"\xac\xff" * 20


def test_content_decides_whatever_the_name(tmp_path):
    for name, write in (("a.tar", write_parquet), ("b", write_arrow)):
        assert rows(from_path(write(tmp_path / name, mixed(9)))) == right(mixed(9))
    with pytest.raises(DataError, match=r"several kinds.*from_arrow.*from_parquet"):
        from_path(tmp_path)
    (tmp_path / "c.txt").write_text("a;b\n1;2\n")
    assert rows(from_path(tmp_path / "c.txt")) == {"a": [1], "b": [2]}


def test_a_picture_or_a_table_beside_the_data_does_not_mislead(tmp_path):
    for number, file in enumerate(pictures(3)[0]):
        (tmp_path / f"{number}.png").write_bytes(file)
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    assert rows(from_path(tmp_path))["image"] == pictures(3)[0]
    assert rows(from_path(tmp_path / "[12].png"))["image"] == pictures(3)[0][1:]
    write_parquet(tmp_path / "z.parquet", mixed(5))
    with pytest.warns(UserWarning, match="Skipped 4"):
        assert len(from_path(tmp_path)) == 5


def test_our_records_are_opened(tmp_path):
    towerfeed.write_records(towerfeed.from_arrays({"x": np.arange(5)}), tmp_path)
    assert rows(from_path(tmp_path)) == {"x": [0, 1, 2, 3, 4]}


def test_tfds_is_opened_only_with_one_split(tmp_path, monkeypatch):
    monkeypatch.setattr(towerfeed, "from_tfds", lambda *given: given)
    info = tmp_path / "digits/1.0.0/dataset_info.json"
    info.parent.mkdir(parents=True)
    info.write_text(json.dumps({"splits": [{"name": "test"}]}))
    assert from_path(tmp_path) == (str(tmp_path), "test")
    info.write_text(json.dumps({"splits": [{"name": "train"}, {"name": "test"}]}))
    with pytest.raises(DataError, match="from_tfds, which needs split"):
        from_path(tmp_path)


@pytest.mark.parametrize(
    ("path", "length"),
    [
        ("shards/arrayrecord-c4", 200),
        ("shards/arrow-tokens", 225),
        ("shards/megatron", 1000),
        ("shards/megatron/*.bin", 1000),
        ("shards/parquet-token-lists", 340),
        ("shards/tfrecord-gzip", 849),
        ("shards/tfrecord-imagenet-layout/train-*", 128),
        ("shards/webdataset-own/sample.tgz", 90),
        ("lmdb/mini_caffe", 380),
        ("photos", 250),
    ],
)
def test_real_files_are_opened(shared, path, length):
    assert len(from_path(shared / path)) == length


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", b"+1 1:0.5 3:1\n", "from_libsvm, which needs num_features"),
        ("a.bin", bytes(64), "from_token_file, which needs dtype and eos"),
        ("a.dat", b"\x4e\xef\x01\x00", "from_nnef"),
        ("a", b"so\tO\nyes\tCOMMA\n", "from_tokens, which needs vectors"),
        ("a.npy", b"\x93NUMPY\x01", "mmap_mode"),
        ("zarr.json", b"{}", "lazy=True"),
        ("a.zip", b"PK\x03\x04", "Unpack it"),
        ("a", b"\1\2\3", "no format that from_path knows"),
        ("a.json.gz", gzip.compress(b'{"a": 1}')[:15], "cut short"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", b"<html>", "web page"),
    ],
)
def test_anything_else_names_the_way_to_read_it(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        from_path(tmp_path)


def test_hdf5_and_nothing_at_all(tmp_path):
    with pytest.raises(MissingDataError, match="holds no files"):
        from_path(tmp_path)
    h5py.File(tmp_path / "a", "w").close()
    with pytest.raises(DataError, match=r"HDF5.*lazy=True"):
        from_path(tmp_path)


def test_odd_entries_and_annotations_do_not_hide_the_photos(tmp_path, monkeypatch):
    monkeypatch.setattr(any_path, "_LOOKED_AT", 3)
    monkeypatch.setattr(towerfeed, "from_images", lambda path: path)
    for name in [*(f"annotations/{n}.xml" for n in range(4)), "photos/0.png"]:
        save(tmp_path / name, b"<")
    (tmp_path / "annotations/latest").symlink_to("nowhere")
    (tmp_path / "annotations/up").symlink_to("..")
    os.mkfifo(tmp_path / "pipe")
    assert from_path(tmp_path) == str(tmp_path)


def test_a_folder_of_tables_named_as_text_and_a_glob_below_brackets(tmp_path):
    for name, content in (("0.txt", b"a,b\n1,2\n"), ("1.txt", b"a,b\n3,4\n"), ("README", b"Hi")):
        save(tmp_path / "set [1]" / name, content)
    for path in ("set [1]", "set [1]/*.txt"):
        assert rows(from_path(tmp_path / path)) == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize(("level", "bits"), [(3, 15), (6, 12)])
def test_zlib_records_are_known_at_any_level_and_window(tmp_path, level, bits):
    packed = zlib.compress(framed([example({"x": 5})]), level, bits)
    assert rows(from_path(save(tmp_path / "a", packed))) == {"x": [5]}


def test_an_argument_that_is_advised_comes_with_the_call_that_takes_it(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hi" he said\n')
    with pytest.raises(DataError, match=r"quotes=False\. For that, .* towerfeed\.from_csv\.$"):
        from_path(path)
    assert towerfeed.from_csv(path, quotes=False).read([0])["text"][0] == b'"Hi" he said'


@pytest.mark.parametrize(
    "pack", [bytes, b"\xef\xbb\xbf".__add__, gzip.compress, lambda x: pa.compress(x, "zstd", True)]
)
@pytest.mark.parametrize("text", [b'{"a":1,"b":2}\n' * 2, b'[{"a":1,"b":2},\n{"a":1,"b":2}]'])
def test_json_is_known_by_its_content(tmp_path, pack, text):
    path = save(tmp_path / "a", pack(text))
    assert rows(from_path(path)) == rows(from_path(tmp_path)) == {"a": [1, 1], "b": [2, 2]}


def test_json_that_passes_for_csv_stays_so_with_a_warning(tmp_path):
    path = save(tmp_path / "a", b"\xef\xbb\xbf" + b'{"a": 1, "b": 2}\n' * 3)
    with pytest.warns() as said:
        assert rows(from_path(path)) == rows(towerfeed.from_csv(path))
    assert any("Use from_json" in str(each.message) for each in said)


def test_json_is_chosen_only_where_nothing_else_is(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.jsonl", b'{"a": 1}')
    save(tmp_path / "d.csv", b"x,y\n1,2\n")
    with pytest.warns(match="Skipped 3"):
        assert rows(from_path(tmp_path)) == {"x": [1], "y": [2]}


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("wavs/a.wav", WAVE, "holds sound"),
        ("a.mp4", b"\0\0\0\x18ftypisom\0\0\2\0\xff", "holds video"),
        ("a.mp3", b"\xff\xfb\x90\x64\0\0", "is not text"),
        ("z.dat", bytes(range(256)), "is not text"),
    ],
)
@pytest.mark.parametrize(("table", "text"), [("t.csv", b"x,y\n1,2\n"), ("t.jsonl", b'{"x": 1}')])
def test_the_advice_for_binary_files_beside_a_table_works(
    tmp_path, name, content, what, table, text
):
    save(tmp_path / name, content)
    save(tmp_path / table, text)
    with pytest.raises(DataError, match=f"{name} {what}.*from_(dataset|audio|videos)") as raised:
        from_path(tmp_path)
    assert "Save" not in str(raised.value)
    assert rows(eval(re.search(r"use (towerfeed\S+\))\.$", str(raised.value))[1]))["x"] == [1]


def test_real_sound_and_video_are_told_from_pictures(shared):
    for pattern, kinds in (
        ("audio/**/*.wav", {"sound"}),
        ("audio/**/*.flac", {"sound"}),
        ("video/*", {"video"}),
        ("odd-photos/*/*", {None}),
    ):
        heads = (path.read_bytes()[:512] for path in shared.glob(pattern) if path.is_file())
        assert set(map(kind_of_bytes, heads)) - {"empty", "page"} == kinds
