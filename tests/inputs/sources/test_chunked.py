import pickle
import shutil

import h5py
import numpy as np
import pytest
import zarr

from tests.contract import check_source, rows_of
from tests.table_files import pictures, rows
from towerfeed import DataError, Feed, from_arrays
from towerfeed.inputs.sources import blocks, chunked
from towerfeed.inputs.sources.access import How

X = np.arange(30 * 6, dtype=np.int32).reshape(30, 2, 3)
WORDS = [f"é{n}" * (n % 3) for n in range(30)]
RIGHT = {"x": X, "word": [word.encode() for word in WORDS]}


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(chunked, "_UNIT_BYTES", (1, 1))


@pytest.fixture
def stored(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X.astype(">i4"), chunks=(4, 2, 3), fletcher32=True)
        file.create_dataset("word", data=WORDS, chunks=(7,))
        file.create_dataset("list", (30,), h5py.vlen_dtype(np.int16))
        for row in range(30):
            file["list"][row] = np.arange(row % 4)
    with h5py.File(tmp_path / "a.h5") as file:
        yield file


def test_hdf5_keeps_the_contract_beside_arrays_in_memory(stored):
    source = from_arrays({**stored, "label": np.arange(30)}, lazy=True)
    lists = [list(range(row % 4)) for row in range(30)]
    check_source(source, RIGHT | {"label": np.arange(30), "list": lists})
    assert source.origin(3) == stored.filename


def test_zarr_gives_the_stream_of_hdf5_with_the_same_chunks(stored, tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", data=X, chunks=(4, 2, 3))
    group.create_array("word", shape=(30,), dtype=str, chunks=(7,))[:] = WORDS
    source = pickle.loads(pickle.dumps(from_arrays(group, lazy=True)))
    other = from_arrays({"word": stored["word"], "x": stored["x"]}, lazy=True)
    assert source.fingerprint == other.fingerprint
    assert rows_of(Feed(source, 6, seed=1), 5) == rows_of(Feed(other, 6, seed=1), 5)
    check_source(from_arrays({"x": group["x"]}, lazy=True), {"x": X})


def test_only_the_chunks_and_columns_asked_for_are_read(stored, monkeypatch):
    assert from_arrays({"x": stored["x"]}, lazy=True).access.units.tolist()[:3] == [0, 4, 8]
    source, asked, get = from_arrays(stored, lazy=True), [], h5py.Dataset.__getitem__

    def counted(array, run):
        asked.append((array.name, run.start, run.stop))
        return get(array, run)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    with source.open(["x"]) as read:
        np.testing.assert_array_equal(read(np.array([29, 5]))["x"], X[[29, 5]])
    assert asked == [("/x", 4, 8), ("/x", 28, 30)]


def test_large_rows_are_read_singly_and_encoded_photos_are_bytes(tmp_path):
    from towerfeed import transforms as T

    files, pixels = pictures(1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["big"] = np.ones((1, 2**14), np.uint8)
        file.create_dataset("image", (1,), h5py.vlen_dtype(np.uint8))
        file["image"][0] = np.frombuffer(files[0], np.uint8)
        source = from_arrays(file, lazy=True)
        assert source.access.how is How.ROWS
        (step,) = Feed(source, 1, evaluate=True, recipe=T.Decode())
    np.testing.assert_array_equal(step["image"], pixels)


def test_a_large_copy_names_the_option_first(stored, monkeypatch):
    monkeypatch.setattr(blocks, "MEMORY_LIMIT", X.nbytes - 1)
    with pytest.warns(UserWarning, match="about to copy.*lazy=True"):
        copied = from_arrays({"x": stored["x"]})
    stored.close()
    assert rows(copied) == {"x": X.tolist()}


def test_closed_changed_and_damaged_files_are_named(stored, tmp_path):
    source, path = from_arrays({"x": stored["x"]}, lazy=True), tmp_path / "b.h5"
    offset = stored["x"].id.get_chunk_info(1).byte_offset
    stored.close()
    with pytest.raises(DataError, match="Keep the file open"):
        source.read([0])
    shutil.copy(tmp_path / "a.h5", path)
    source = from_arrays({"x": h5py.File(path)["x"]}, lazy=True)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"bad")
    with pytest.raises(DataError, match=r"b\.h5.* changed"):
        source.read([0])
    with pytest.raises(DataError, match=r"Rows 4 to 7 of 'x' in .*b\.h5 cannot be read"):
        from_arrays({"x": h5py.File(path)["x"]}, lazy=True).read([5])


@pytest.mark.parametrize("options", [{}, {"shards": (8, 2, 3)}, {"zarr_format": 2}])
@pytest.mark.parametrize("value", [0, 7], ids=["removed", "written"])
def test_a_changed_zarr_array_is_named(tmp_path, options, value):
    array = zarr.create_array(tmp_path / "a.zarr", name="g/x", data=X, chunks=(4, 1, 3), **options)
    source = pickle.loads(pickle.dumps(from_arrays({"x": array}, lazy=True)))
    array[8:16, 1] = value
    np.testing.assert_array_equal(source.read([7, 16])["x"], X[[7, 16]])
    with pytest.raises(DataError, match=r"a\.zarr/g/x has changed"):
        source.read([9])
