import pickle

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.server import serving
from tests.contract import check_source
from tests.table_files import hugging_face, mixed, pictures, right, rows, write_arrow
from towerfeed import Column, DataError, Feed, from_arrow, from_dataset, from_parquet, from_path
from towerfeed.datasets.tables import arrow


@pytest.fixture(scope="module")
def hf(tmp_path_factory):
    return hugging_face(tmp_path_factory.mktemp("hf"))


@pytest.fixture(scope="module")
def photos(hf):
    features = {
        "image": hf.Image(),
        "label": hf.ClassLabel(names=["cat", "dog", "eel"]),
        "grid": hf.Array2D((2, 2), "int16"),
    }
    columns = {
        "image": [{"bytes": file, "path": None} for file in pictures(12)[0]],
        "label": [n % 3 for n in range(12)],
        "grid": np.arange(48).reshape(12, 2, 2).tolist(),
    }
    return hf.Dataset.from_dict(columns, hf.Features(features))


def test_a_real_folder_gives_what_hugging_face_reads(shared, hf):
    folder = shared / "shards/arrow-tokens"
    found = rows(from_arrow(folder))
    assert found == hf.load_from_disk(folder).to_dict() == rows(from_arrow(f"{folder}/*.arrow"))
    assert np.shape(found["input_ids"]) == (225, 512) and np.sum(found["attention_mask"]) == 105_894


def test_hugging_face_photos_keep_their_bytes_and_class_names(photos, tmp_path):
    photos.save_to_disk(tmp_path / "saved", num_shards=2)
    photos.to_parquet(tmp_path / "a.parquet", batch_size=5)
    expected = photos.to_dict() | {"image": pictures(12)[0]}
    for source in (from_arrow(photos), from_path(tmp_path / "saved"), from_path(tmp_path / "*.*")):
        assert source.schema["grid"] == Column((2, 2), np.int16)
        assert source.classes == ["cat", "dog", "eel"]
        assert rows(source) == expected
    assert from_parquet(tmp_path / "a.parquet", {"y": "label"}).classes == ["cat", "dog", "eel"]
    assert from_dataset(photos).classes == ["cat", "dog", "eel"]


def test_photo_steps_take_each_source(photos, tmp_path):
    from towerfeed import transforms as T

    photos.to_parquet(tmp_path / "a.parquet")
    expected = [image[(len(image) - 12) // 2 :][:12] for image in pictures(12)[1]][::5]
    for source in (from_arrow(photos), from_parquet(tmp_path), from_dataset(photos)):
        (step,) = Feed(source, 12, evaluate=True, recipe=T.CenterCrop(12))
        np.testing.assert_array_equal(step["image"][0], expected[0])
        np.testing.assert_array_equal(step["image"][10], expected[2])


def test_shards_with_other_class_names_are_refused(hf, photos, tmp_path):
    photos.to_parquet(tmp_path / "a.parquet")
    other = photos.cast_column("label", hf.ClassLabel(names=["dog", "cat", "eel"]))
    other.to_parquet(tmp_path / "b.parquet")
    with pytest.raises(DataError, match=r"other class names in .*b.parquet"):
        from_parquet(tmp_path)


def test_a_filtered_and_shuffled_dataset_gives_its_own_rows(hf, tmp_path):
    columns = {"a": [n or None for n in range(900)], "b": [[n] * min(n, 2) for n in range(900)]}
    hf.Dataset.from_dict(columns).save_to_disk(tmp_path, num_shards=3)
    stored = hf.load_from_disk(tmp_path)
    data = stored.filter(lambda row: row["a"] is not None and row["a"] % 29 == 2).shuffle(seed=1)
    source = from_arrow(data)
    assert source.schema["b"].shape == (2,)
    check_source(source, data[:])
    assert len(pickle.dumps(source)) < 8000
    assert source.origin(0).endswith(f"data-0000{data[0]['a'] // 300}-of-00003.arrow")
    assert source.fingerprint != from_arrow(data.shuffle(seed=2)).fingerprint
    assert list(tmp_path.glob("cache-*.arrow")) and len(from_arrow(tmp_path, ["b"])) == 900


def test_what_is_not_one_plain_table_is_refused(hf, photos, tmp_path):
    splits = hf.DatasetDict(train=photos, test=photos)
    splits.save_to_disk(tmp_path)
    with pytest.raises(DataError, match="splits train, test"):
        from_path(tmp_path)
    with pytest.raises(ValueError, match=r"data\['train'\]"):
        from_arrow(splits)
    with pytest.raises(ValueError, match="from_dataset"):
        from_arrow(photos.with_transform(dict))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"emit_dictionary_deltas": True},
        {"compression": "zstd", "use_legacy_format": True},
        {"new": pa.ipc.new_file, "unify_dictionaries": True, "compression": "lz4"},
    ],
)
def test_any_batch_is_read_with_its_dictionaries_here_or_remotely(tmp_path, options):
    def part(number, words):
        coded = pa.DictionaryArray.from_arrays(np.array([len(words) - 1, 0]), list(words))
        same = pa.array(["x", "y"]).dictionary_encode()
        return pa.table({"id": [number] * 2, "word": coded, "same": same})

    table = pa.concat_tables(map(part, range(6), ["a", "ab", "ab", "abc", "z", "z"]))
    local = from_arrow(write_arrow(tmp_path / "a.arrow", table, **options))
    with serving(tmp_path) as server:
        remote = from_arrow(server.url + "/a.arrow")
        assert remote.fingerprint == local.fingerprint
        for source in (local, remote):
            assert rows(source) == right(table)
            words = [source.read([row])["word"][0] for row in range(12)]
            assert words == right(table)["word"]
            with source.open(["same"]) as read:
                assert read(np.array([11, 4]))["same"].tolist() == [b"y", b"x"]


def test_a_huge_batch_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "_PART_BYTES", 2000)
    source = from_arrow(write_arrow(tmp_path / "a.arrow", mixed(40), 40))
    assert len(source.access.units) > 4
    assert rows(source) == right(mixed(40))


def test_bad_files_are_named(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", pa.table({"a": ["abc", "defg", "hi"] * 4}))
    content, source = path.read_bytes(), from_arrow(path)
    offsets = np.array([3, 7], np.int32).tobytes()
    for bad in (content[:-30], content * 2, content.replace(offsets, b"\xff\xff\xff\x7f" * 2)):
        path.write_bytes(bad)
        with pytest.raises(DataError, match=r"a.arrow.* changed"):
            source.read([0])
        with pytest.raises(DataError, match=r"a.arrow is .*damaged"):
            from_arrow(path)
    path.write_bytes(content[:-8])
    with pytest.warns(UserWarning, match="no end mark"):
        assert len(from_arrow(path)) == 12
