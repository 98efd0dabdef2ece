"""HDF5 arrays whose values lie in other files."""

import os
import pickle
import shutil
import threading

import h5py
import numpy as np
import pytest
import zarr

from tests.table_files import rows
from towerfeed import DataError, Ragged, from_arrays, from_dataset

X = np.arange(1, 13).reshape(6, 2)
both_ways = pytest.mark.parametrize("lazy", [False, True])


def write(path, values, name="x"):
    with h5py.File(path, "w") as file:
        file[name] = values


def virtual(path, *parts, length=6):
    """Three rows of each part."""
    layout = h5py.VirtualLayout((length, 2), X.dtype)
    for at, part in enumerate(parts):
        layout[3 * at : 3 * at + 3] = h5py.VirtualSource(part, "x", (3, 2))
    with h5py.File(path, "w", libver="latest") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return path


@pytest.fixture
def whole(tmp_path):
    write(tmp_path / "a.h5", X[:3])
    write(tmp_path / "b.h5", X[3:])
    return virtual(tmp_path / "all.h5", "a.h5", "/where/it/was/made/b.h5")


@both_ways
@pytest.mark.parametrize("options", [{}, {"mode": "r+"}, {"locking": False}, {"swmr": True}])
def test_parts_are_found_as_hdf5_finds_them(whole, lazy, options):
    with h5py.File(whole, **options) as file:
        for _ in range(2):  # The second time, HDF5 has them open.
            assert rows(from_arrays(file, lazy=lazy)) == {"x": X.tolist()}


@both_ways
def test_rows_with_no_part_are_the_fill_value(whole, lazy):
    with h5py.File(virtual(whole, "a.h5", length=4)) as file:
        assert rows(from_arrays(file, lazy=lazy)) == {"x": [*X[:3].tolist(), [-1, -1]]}


@both_ways
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.remove, "is neither there nor beside it"),
        (lambda path: write(path, X[3:], "y"), "has no array 'x'"),
        (lambda path: write(path, X[3:5]), r"has too small a 'x', of shape \(2, 2\)"),
        (lambda path: os.truncate(path, 1000), "cannot be opened"),
        (lambda path: virtual(path, "deep-b.h5", length=3), "is neither there"),
    ],
)
def test_a_lacking_part_is_named_until_it_is_put_back(whole, lazy, spoil, message):
    spoil(whole.with_name("b.h5"))
    with h5py.File(whole) as file:
        with pytest.raises(DataError, match=rf"b\.h5, which {message}"):
            from_arrays(file, lazy=lazy)
        write(whole.with_name("b.h5"), X[3:])
        assert rows(from_arrays(file, lazy=lazy)) == {"x": X.tolist()}


def test_every_call_that_takes_the_array_checks_it_and_its_values_may_be_taken_as_they_are(whole):
    os.remove(whole.with_name("b.h5"))
    with h5py.File(whole) as file:
        with pytest.raises(FileNotFoundError, match=r"pass `array\[:\]`"):
            from_dataset(file["x"], "x")
        with pytest.raises(FileNotFoundError):
            from_arrays({"x": Ragged(file["x"], [0, 6])})
        assert rows(from_arrays({"x": file["x"][:]}))["x"][2:4] == [[5, 6], [-1, -1]]


def test_a_part_that_goes_later_is_an_error_for_its_rows(whole):
    with h5py.File(whole) as file:
        sent = pickle.dumps(from_arrays(file, lazy=True))
    os.remove(whole.with_name("b.h5"))
    with pytest.raises(DataError, match=r"b\.h5 has changed"):
        pickle.loads(sent).read([3])


def test_parts_are_out_of_reach_of_a_file_object(whole):
    with open(whole, "rb") as stream, pytest.raises(DataError, match="by its local path"):
        from_arrays(h5py.File(stream))


@both_ways
def test_external_storage_must_be_whole(tmp_path, lazy):
    raw = tmp_path / "b.raw"
    external = [(tmp_path / "a.raw", 0, 40), (raw, 8, h5py.h5f.UNLIMITED)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, external=external)
    with h5py.File(tmp_path / "a.h5") as file:
        assert rows(from_arrays(file, lazy=lazy)) == {"x": X.tolist()}
        os.truncate(raw, 63)
        with pytest.raises(DataError, match=r"b\.raw, which has only 63 of 64 bytes"):
            from_arrays(file, lazy=lazy)
        os.remove(raw)
        with pytest.raises(FileNotFoundError, match=r"b\.raw, which does not exist"):
            from_arrays(file, lazy=lazy)


@both_ways
@pytest.mark.parametrize(
    ("name", "member", "message"),
    [
        ("y", h5py.ExternalLink("gone.h5", "x"), "is a link to 'x' in gone.h5"),
        ("y", h5py.SoftLink("/gone"), "is a link to '/gone'"),
        ("y/inner", X, "is a group"),
    ],
)
def test_a_member_that_is_no_array_is_named(tmp_path, lazy, name, member, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file[name] = X[:1], member
        with pytest.raises(ValueError, match=f"'y' in .* {message}"):
            from_arrays(file, lazy=lazy)
        assert rows(from_arrays({"x": file["x"]}, lazy=lazy)) == {"x": [[1, 2]]}
    with pytest.raises(ValueError, match="is closed"):
        from_arrays(file, lazy=lazy)


@both_ways
def test_a_filter_that_is_not_installed_is_not_called_damage(tmp_path, lazy):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (2,), "i8", compression=400, allow_unknown_filter=True)
        array.id.write_direct_chunk((0,), b"packed")
    with h5py.File(tmp_path / "a.h5") as file, pytest.raises(DataError, match="filter 400") as told:
        rows(from_arrays(file, lazy=lazy))
    assert "damage" not in str(told.value).rpartition(".h5")[2]


@both_ways
@pytest.mark.filterwarnings("error")
def test_zarr_may_lack_some_chunks_and_warns_if_it_lacks_all(tmp_path, lazy):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", data=np.array([0, 0, 1, 2]), chunks=(2,))
    assert rows(from_arrays(group, lazy=lazy)) == {"x": [0, 0, 1, 2]}
    shutil.rmtree(tmp_path / "a.zarr/x/c")
    with pytest.warns(UserWarning, match="has no chunks, so all its values are 0"):
        assert rows(from_arrays(group, lazy=lazy)) == {"x": [0] * 4}


def test_parts_without_a_limit_must_be_there_too(tmp_path):
    layout, endless = h5py.VirtualLayout((3, 2), X.dtype, (None, 2)), h5py.h5s.UNLIMITED
    for at, name in enumerate(["a.h5", "b.h5"]):
        write(tmp_path / name, X[:, at])
        layout[:endless, at] = h5py.VirtualSource(name, "x", (3,), maxshape=(None,))[:endless]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / "all.h5") as file:
        assert rows(from_arrays(file, lazy=True)) == {"x": X.tolist()}
    os.remove(tmp_path / "b.h5")
    with h5py.File(tmp_path / "all.h5") as file, pytest.raises(DataError, match=r"in b\.h5"):
        from_arrays(file)


@pytest.mark.parametrize("member", [h5py.SoftLink("/gone"), np.zeros(1, h5py.ref_dtype)])
def test_an_error_that_is_kept_leaves_hdf5_to_other_threads(tmp_path, member):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X[:1]
        if isinstance(member, np.ndarray):
            file.create_dataset("y", member.shape, member.dtype)
        else:
            file["y"] = member
        with pytest.raises(ValueError, match="'y'") as kept:
            from_arrays(file)
        reader = threading.Thread(target=lambda: file["x"][:], daemon=True)
        reader.start()
        reader.join(30)
        assert kept.tb and not reader.is_alive()
