import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import towerfeed
from benchmarks.server import serving
from tests import builders
from tests.contract import check_source, plain, rows_of
from tests.support import ROOT, everything, flip_bit
from towerfeed import Column, DataError, Ragged, from_arrays, from_records, write_records
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files import bulk
from towerfeed.inputs.records import codec, manifest
from towerfeed.inputs.sources.access import How

FIXTURE = ROOT / "tests/fixtures/format_2"


class Own:
    def __init__(self, schema, columns, classes=None):
        self.schema, self.columns, self.classes = schema, columns, classes

    def __len__(self):
        return len(next(iter(self.columns.values())))

    def read(self, rows):
        return {name: values[rows] for name, values in self.columns.items()}


def varied(count, size):
    """Every kind of column. The fixture holds these rows, so they must stay as they are."""
    rows = range(count)
    words = [[b"w" * (k * 70) + b"\0" * (k % 2) for k in range(n % 4)] for n in rows]
    columns = {
        "blob": objects([bytes([n % 3]) * (n % 5 * size // 2) for n in rows]),
        "label": np.arange(count, dtype=np.int32) % 3,
        "tokens": Ragged.from_rows([np.arange(n % 6, dtype=np.uint16) * 9001 for n in rows]),
        "boxes": Ragged.from_rows([np.full((n % 3, 4), n / 8, np.float32) for n in rows]),
        "words": Ragged.from_lengths(list(map(len, words)), objects(sum(words, []))),  # noqa: RUF017
        "pair": objects([b"%d" % n * k for n in rows for k in (0, 2)], (count, 2)),
        "tag": np.array([b"t" * (n % 4) for n in rows], "S3"),
    }
    schema = {
        name: Column((None, *v.values.shape[1:]), v.values.dtype)
        if isinstance(v, Ragged)
        else Column(v.shape[1:], v.dtype)
        for name, v in columns.items()
    }
    return Own(schema, columns, ["ant", "b\xe9e", "cat"])


def assert_holds(source, right):
    assert source.schema == right.schema
    found = everything(source)
    assert {n: plain(v) for n, v in found.items()} == {
        n: plain(v) for n, v in right.columns.items()
    }


def version(folder):
    return json.loads((folder / manifest.FILE_NAME).read_text())["format_version"]


def shards(folder):
    return sorted(folder.glob("*.tfrecord*"))


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def smooth(height, width):
    y, x = np.mgrid[:height, :width]
    return np.dstack([y * 255 // height, x * 255 // width, (x + y) % 2 + 90]).astype(np.uint8)


@pytest.mark.parametrize(
    ("size", "compression", "how"),
    [(9, None, How.UNITS), (20000, None, How.ROWS), (20000, "gzip", How.UNITS)],
)
def test_rows_of_any_size_come_back_and_keep_the_contract(tmp_path, size, compression, how):
    right = varied(23, size)
    write_records(right, tmp_path, compression, max_shard=5)
    source = from_records(tmp_path)
    assert (source.access.how, source.classes, version(tmp_path)) == (how, right.classes, 2)
    assert [source.origin(row) for row in (0, 4, 5, 22)] == [
        str(shards(tmp_path)[number]) for number in (0, 0, 1, 4)
    ]
    assert_holds(source, right)
    check_source(source, right.columns)
    assert len(pickle.dumps(source)) < len(pickle.dumps(from_records(tmp_path))) + 50


@given(
    st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "O"]),
    st.sampled_from([(), (1,), (2, 3)]),
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    st.data(),
)
def test_any_ragged_column_survives_a_record(dtype, item, lengths, data):
    long = st.sampled_from([127, 128, 16383, 16384]).map(bytes)
    items = st.binary(max_size=4) | long if dtype == "O" else None
    values = data.draw(arrays.arrays(dtype, (sum(lengths), *item), elements=items))
    one = codec.Codec({"x": Column((None, *item), dtype)}, 2)
    stored = one.encode({"x": Ragged.from_lengths(lengths, values)}, len(lengths))
    found = one.decode(stored, len(lengths))["x"]
    assert (found.lengths.tolist(), found.values.dtype) == (lengths, values.dtype)
    np.testing.assert_array_equal(found.values, values, strict=True)


def test_the_fixture_still_opens_and_resumes():
    for name, size in (("small", 9), ("gzip", 9), ("large", 20000)):
        source = from_records(FIXTURE, name)
        assert_holds(source, varied(5, size))
        assert source.classes == ["ant", "b\xe9e", "cat"]
        saved = json.loads((FIXTURE / "states.json").read_text())[name]
        feed = towerfeed.Feed(source, 4, seed=0).restore(saved["state"])
        assert rows_of(feed, 3)["index"] == saved["index"]


def test_blocks_are_cut_by_bytes_whatever_the_rows_or_cores(tmp_path, monkeypatch):
    sizes = np.random.default_rng(0).pareto(1.5, 3000).clip(0, 200) * 900
    source = from_arrays({"x": objects([bytes(int(size) + 1) for size in sizes])})
    for cores in (1, 5):
        monkeypatch.setattr("towerfeed.inputs.records.writer.cores", lambda n=cores: n)
        write_records(source, tmp_path / str(cores))
    one, five = (manifest.read(str(tmp_path / name))["data"] for name in "15")
    assert one == five
    stored = [block.size for block in one.shards[0].blocks]
    assert len(stored) > 3 and all(2**20 <= size < 2**20 + 200_000 for size in stored[:-1])


@pytest.mark.parametrize("odd", [b"ab\0", b"too long"])
def test_text_that_does_not_fit_its_width_is_stored_exactly(tmp_path, odd):
    right = Own({"tag": Column((), "S3")}, {"tag": objects([b"abc"] * 5000 + [odd])})
    write_records(right, tmp_path, max_shard=1000)
    assert_holds(from_records(tmp_path), right)
    assert (version(tmp_path), len(list(tmp_path.iterdir()))) == (2, 6 + 2)


def test_the_version_is_the_lowest_that_holds_the_tables(tmp_path):
    numbers = from_arrays({"x": np.arange(9), "tag": np.array(["a"] * 9)})
    write_records(numbers, tmp_path, name="one")
    before = (tmp_path / manifest.FILE_NAME).read_text()
    write_records(varied(5, 20000), tmp_path, name="two")
    assert version(tmp_path) == 2
    assert from_records(tmp_path, "one").access.how is How.BLOCKS
    write_records(numbers, tmp_path, name="two")
    assert version(tmp_path) == 1 and not list(tmp_path.glob("*.index"))
    now = json.loads((tmp_path / manifest.FILE_NAME).read_text())
    assert now["tables"]["one"] == json.loads(before)["tables"]["one"]


def test_a_large_row_is_read_alone_and_its_label_without_it(tmp_path, monkeypatch):
    write_records(varied(23, 20000), tmp_path)
    source, asked, read_spans = from_records(tmp_path), [], bulk.read_spans
    monkeypatch.setattr(bulk, "read_spans", lambda *a: asked.extend(a[2]) or read_spans(*a))
    assert len(source.read([7])["blob"][0]) == 20000 < asked.pop() < 21000
    with source.open(["label"]) as read:
        assert read(np.arange(23))["label"].tolist() == [n % 3 for n in range(23)]
    assert len(asked) == 23 and max(asked) < 100


@pytest.mark.parametrize("size", [9, 20000])
def test_every_damaged_byte_that_is_read_is_caught_and_named(tmp_path, size):
    write_records(varied(5, size), tmp_path)
    for path in [*shards(tmp_path), *tmp_path.glob("*.index")]:
        for offset in np.linspace(0, path.stat().st_size - 1, 40).astype(int):
            flip_bit(path, offset)
            with pytest.raises(DataError, match=f"{path.name} is damaged.*convert again"):
                everything(from_records(tmp_path))
            flip_bit(path, offset)
    flip_bit(shards(tmp_path)[0], 35)
    with (
        pytest.raises(DataError, match="record 0 fails"),
        from_records(tmp_path).open(["label"]) as r,
    ):
        r(np.arange(5))


def test_a_shard_swapped_under_an_open_source_is_an_error_but_a_new_date_is_not(tmp_path):
    blobs = objects([bytes([n]) * 20000 for n in range(4)])
    write_records(from_arrays({"x": blobs}), tmp_path, max_shard=2)
    source, (first, second) = from_records(tmp_path), shards(tmp_path)
    os.utime(first, (0, 0))
    assert everything(source)["x"].tolist() == blobs.tolist()
    shutil.copy(second, first)
    with pytest.raises(DataError, match=f"{first.name} is damaged: record 0 is not as written"):
        source.read([0])
    next(tmp_path.glob("*.index")).unlink()
    with pytest.raises(FileNotFoundError, match=r"\.index is in the manifest but is missing"):
        from_records(tmp_path)


@pytest.mark.parametrize("size", [9, 20000])
def test_a_manifest_whose_schema_is_not_the_records_is_refused(tmp_path, size):
    write_records(varied(5, size), tmp_path)
    path = tmp_path / manifest.FILE_NAME
    text = path.read_text()
    edits = [("[null, 4]", "[null, 3]"), ('"shape": [2]', '"shape": [3]'), ('"blob"', '"blobs"')]
    for old, new in [*edits, ("[null]", "[null, null]"), ('["ant", ', "[1, "), ('"|O"', '"<i4"')]:
        document = json.loads(text.replace(old, new))
        path.write_text(json.dumps(document | {"checksum": manifest.checksum(document["tables"])}))
        with pytest.raises(DataError, match="convert again"):
            everything(from_records(tmp_path))


@pytest.mark.parametrize("size", [9, 20000])
def test_records_are_read_in_ranges_from_an_unreliable_server(tmp_path, size):
    right = varied(40, size)
    write_records(right, tmp_path, max_shard=10)
    with serving(tmp_path) as server:
        source = from_records(server.url)
        assert source.read([13])["blob"][0] == right.columns["blob"][13]
        assert server.sent < sum(path.stat().st_size for path in shards(tmp_path)) / 2
    with serving(tmp_path, faults=0.1) as server:
        assert_holds(pickle.loads(pickle.dumps(from_records(server.url))), right)


def test_records_are_read_from_an_fsspec_url(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    for name in ("format_1", "format_2"):
        fsspec.filesystem("memory").put(str(FIXTURE.parent / name), f"/{name}", recursive=True)
    assert_holds(from_records("memory://format_2", "large"), varied(5, 20000))
    remote, local = (from_records(f"{at}/format_1", "plain") for at in ("memory:/", FIXTURE.parent))
    np.testing.assert_equal(everything(remote), everything(local))


def test_foreign_files_are_met_with_the_call_that_reads_them(tmp_path):
    shard = next(FIXTURE.glob("small-*"))
    builders.save(tmp_path / "a/train-0", shard.read_bytes())
    builders.save(tmp_path / "b/x.parquet", b"PAR1" + bytes(20))
    calls = {"a": "from_tfrecords", "a/train-0": "from_tfrecords", "a/t*": "from_tfrecords"}
    for path, call in (
        calls | {"b": "from_parquet", ".": "from_path", shard: "its folder"}
    ).items():
        with pytest.raises(DataError, match=call):
            from_records(tmp_path / path)


@pytest.fixture
def photos(tmp_path):
    for name, (height, width) in {"a": (120, 200), "b": (90, 60), "c": (20, 30)}.items():
        builders.save(tmp_path / f"photos/{name}/{name}.jpg", jpeg(smooth(height, width)))
        mask = np.where(np.arange(width) < width // 2, 3, 255).astype(np.uint8)
        builders.save(tmp_path / f"masks/{name}.png", builders.png(np.tile(mask, (height, 1))))
    return towerfeed.from_images(tmp_path / "photos", masks=tmp_path / "masks")


def test_photos_are_stored_unchanged_unless_asked(tmp_path, photos, capsys):
    write_records(photos, tmp_path / "records")
    assert not capsys.readouterr().err
    records = from_records(tmp_path / "records")
    np.testing.assert_equal(everything(records), everything(photos))
    assert records.classes == ["a", "b", "c"]
    write_records(photos, tmp_path / "records", quality=30)
    assert "3/3" in capsys.readouterr().err
    after, before = everything(from_records(tmp_path / "records")), everything(photos)
    assert len(after["image"][0]) < len(before["image"][0])
    assert Image.open(io.BytesIO(after["image"][0])).size == (200, 120)
    assert after["segmentation"].tolist() == before["segmentation"].tolist()


def test_max_side_shrinks_photos_and_their_masks_and_grows_none(tmp_path, photos):
    write_records(photos, tmp_path / "records", max_side=50)
    found = everything(from_records(tmp_path / "records"))
    for row, size in enumerate([(50, 30), (33, 50), (30, 20)]):
        image, mask = (Image.open(io.BytesIO(found[k][row])) for k in ("image", "segmentation"))
        assert image.size == mask.size == size
        right = Image.open(photos.paths[row]).resize(size)
        assert np.abs(np.asarray(image, int) - np.asarray(right)).mean() < 4
        assert np.unique(mask).tolist() == [3, 255]


def test_the_column_of_photos_is_found_by_content_or_asked_for(tmp_path, photos):
    rows = everything(photos)
    columns = {"txt": objects([b"caption"] * 3), "jpg": rows["image"]}
    write_records(from_arrays(columns), tmp_path / "r", max_side=10)
    assert Image.open(io.BytesIO(from_records(tmp_path / "r").read([0])["jpg"][0])).size == (10, 6)
    both = from_arrays(columns | {"png": rows["segmentation"]})
    for source in (both, towerfeed.from_images(tmp_path / "photos", 8)):
        with pytest.raises(ValueError, match="key="):
            write_records(source, tmp_path / "r", max_side=10)
    with pytest.warns(UserWarning, match=r"masks=\['png'\]"):
        write_records(both, tmp_path / "r", max_side=10, key="jpg")
    parts = np.zeros((3, *Image.open(io.BytesIO(rows["image"][0])).size[::-1]), np.uint8)
    with pytest.warns(UserWarning, match="arrays in 'parts' keep their size"):
        write_records(from_arrays(columns | {"parts": parts}), tmp_path / "r", max_side=10)
    write_records(both, tmp_path / "r", max_side=10, masks="png")
    assert Image.open(io.BytesIO(from_records(tmp_path / "r").read([0])["png"][0])).size == (10, 6)
    with pytest.raises(ValueError, match="quality must be an integer from 1 to 100"):
        write_records(photos, tmp_path / "r", quality=0.9)


def test_a_bad_photo_is_named_and_leaves_the_old_records(tmp_path, photos):
    write_records(photos, tmp_path / "records")
    before = sorted(os.listdir(tmp_path / "records"))
    builders.save(tmp_path / "photos/c/c.jpg", jpeg(smooth(90, 90))[:-200])
    with pytest.raises(DataError, match=r"c/c\.jpg \(row 2\) is not a readable image"):
        write_records(photos, tmp_path / "records", quality=90, max_shard=1)
    assert sorted(os.listdir(tmp_path / "records")) == before


@pytest.mark.parametrize("size", [9, 20000])
def test_sparse_columns_lie_among_the_others(tmp_path, size):
    right = varied(7, size)
    right.schema = {
        "blob": right.schema["blob"],
        "x": Column((9,), "f4", sparse=True),
    } | right.schema
    lengths = np.arange(7) % 3
    right.columns["x"] = towerfeed.SparseRows.from_lengths(lengths, np.arange(6), np.ones(6, "f4"))
    write_records(right, tmp_path)
    assert_holds(from_records(tmp_path), right)


def test_a_fault_of_the_source_is_not_blamed_on_the_records_folder(tmp_path, photos):
    os.remove(photos.paths[1])
    os.mkdir(photos.paths[1])
    with pytest.raises(IsADirectoryError, match=r"directory: .*b/b\.jpg"):
        write_records(photos, tmp_path / "records")
