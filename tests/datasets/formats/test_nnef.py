import struct

import nnef
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import towerfeed
from tests.builders import nnef_file, save
from tests.support import everything
from towerfeed import DataError

TYPES = ["?", "f2", "f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))]


@pytest.mark.parametrize("dtype", TYPES)
@given(shape=arrays.array_shapes(min_dims=1, max_dims=4, max_side=5))
def test_every_item_type_is_read_and_written_as_the_nnef_package_does(tmp_path, dtype, shape):
    array = np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)
    theirs = nnef_file(tmp_path / "theirs.dat", array)
    for form in (array, np.asfortranarray(array), array.astype(array.dtype.newbyteorder())):
        towerfeed.write_nnef(form, tmp_path / "ours.dat")
        assert (tmp_path / "ours.dat").read_bytes() == theirs.read_bytes()
    rows = [len(array) - 1, 0, len(array) // 2]
    source = towerfeed.from_nnef({"x": theirs})
    np.testing.assert_array_equal(source.read(rows)["x"], array[rows], strict=True)
    np.testing.assert_array_equal(source.read(rows[:1])["x"], array[-1:])


@pytest.mark.parametrize("dtype", ["i1", "u2"])
def test_quantised_files_give_their_integers(tmp_path, dtype):
    array = np.arange(-3, 3).astype(dtype)
    source = towerfeed.from_nnef({"x": nnef_file(tmp_path / "x.dat", array, quantized=True)})
    np.testing.assert_array_equal(everything(source)["x"], array, strict=True)


def test_real_files_equal_the_nnef_packages_reading(shared):
    paths = [path for path in (shared / "nnef").rglob("*.dat") if "q4_0" not in path.name]
    assert len(paths) == 4
    for path in paths:
        with open(path, "rb") as file:
            right = nnef.read_tensor(file)
        found = everything(towerfeed.from_nnef({"x": path}))["x"]
        np.testing.assert_array_equal(found, right, strict=True)


def test_a_real_vendor_type_is_refused_by_name(shared):
    with pytest.raises(DataError, match=r"q4_0\.dat has the vendor item type 0x54522040.*tract"):
        towerfeed.from_nnef({"x": next((shared / "nnef").rglob("*q4_0.dat"))})


def test_files_join_past_the_formats_4_gb(tmp_path):
    rows, paths = 3 * 2**18, [tmp_path / "0.dat", tmp_path / "1.dat"]
    for number, path in enumerate(paths, 1):  # Each is 3 GiB, all a hole but for its last row.
        with open(path, "wb") as file:
            file.write(
                struct.pack("<4s4I", b"N\xef\1\0", rows * 4096, 2, rows, 4096).ljust(44, b"\0")
            )
            file.write(struct.pack("<2I", 8, 1))
            file.seek(128 + (rows - 1) * 4096)
            file.write(bytes([number]) * 4096)
    source = towerfeed.from_nnef({"x": paths})
    assert source.read([2 * rows - 1, rows, rows - 1])["x"].mean(1).tolist() == [2, 0, 1]
    feed = towerfeed.Feed(source, 1024, evaluate=True)
    (last,) = feed.dataset(feed.steps_per_epoch - 1)
    assert last["index"][-1] == 2 * rows - 1 and np.sum(last["x"], dtype=int) == 2 * 4096


def test_more_than_a_file_can_hold_is_refused_before_writing(tmp_path):
    with pytest.raises(ValueError, match=r"4294967296 bytes.*several files"):
        towerfeed.write_nnef(np.broadcast_to(np.uint8(0), (2**16, 2**16)), tmp_path / "x.dat")
    assert not list(tmp_path.iterdir())


def test_files_that_do_not_fit_together_are_named(tmp_path):
    a = nnef_file(tmp_path / "a.dat", np.zeros((4, 3), np.float32))
    b = nnef_file(tmp_path / "b.dat", np.zeros((5, 2), np.float32))
    with pytest.raises(DataError, match=r"b\.dat .* cannot follow .*a\.dat"):
        towerfeed.from_nnef({"x": [a, b]})
    with pytest.raises(DataError, match=r"a\.dat has 4 rows but .*b\.dat has 5"):
        towerfeed.from_nnef({"x": a, "y": b})
    with pytest.raises(DataError, match=r"a\.dat is cut short"):
        towerfeed.from_nnef({"x": save(a, a.read_bytes()[:-12])})
    with pytest.raises(DataError, match=r"b\.dat has shape \(\)"):
        towerfeed.from_nnef({"x": nnef_file(b, np.array(1.0))})
