import io

import numpy as np
import pyarrow as pa
import pytest

from tests.shard_files import all_rows, example, framed, tar
from towerfeed import DataError, from_arrow, from_tfrecords, from_webdataset

A = np.arange(12).reshape(3, 4)


def saved(array, version=None):
    np.lib.format.write_array(stream := io.BytesIO(), np.asanyarray(array), version)
    return stream.getvalue()


@pytest.fixture(params=["tar", "tfrecord", "arrow"])
def read(request, tmp_path):
    def read(files, column):
        schema, path = {"npy": column}, tmp_path / "shard"
        if request.param == "arrow":
            return all_rows(from_arrow(pa.table({"npy": files}), schema=schema))["npy"]
        if request.param == "tar":
            path.write_bytes(tar([(f"{at}.npy", file) for at, file in enumerate(files)]))
            return all_rows(from_webdataset(path, schema=schema))["npy"]
        path.write_bytes(framed([example({"npy": file}) for file in files]))
        return all_rows(from_tfrecords(path, schema=schema))["npy"]

    return read


@pytest.mark.parametrize("shape", [(3, 4), (12,), (3, 4, 1)])
def test_an_array_is_the_same_however_it_was_saved(read, shape):
    files = [saved(A), saved(A.astype(">i2"), (2, 0)), saved(np.asfortranarray(A), (3, 0))]
    files += [saved(A.astype("f4").ravel()), A.astype("<i4").tobytes()]
    right = A.reshape(shape).tolist()
    assert read(files, (shape, "int32")) == [right] * 5


@pytest.mark.parametrize("read", ["tar", "tfrecord"], indirect=True)
def test_rows_may_differ_in_length(read):
    rows = [A[:count] for count in (2, 0, 3, 1)]
    assert read(list(map(saved, rows)), ((None, 4), "f4")) == [row.tolist() for row in rows]
    assert read(list(map(saved, rows)), ((None,), "i8")) == [list(row.flat) for row in rows]


def test_a_dtype_alone_takes_single_numbers(read):
    assert read([saved(7), saved([8]), b"9"], "int8") == [7, 8, 9]


@pytest.mark.parametrize(
    ("file", "column", "message"),
    [
        (saved(A.T), ((3, 4), "i8"), r"must give \(\(4, 3\), 'int64'\)"),
        (saved(A), "i8", r"must give \(\(3, 4\), 'int64'\)"),
        (saved([1j]), ((1,), "f4"), "must give .*complex128"),
        (saved([300]), ((1,), "u1"), "holds 300, which uint8 cannot"),
        (saved(np.array([{}])), ((1,), "i8"), "of object, not of numbers"),
        (saved(A)[:-8], ((3, 4), "i8"), r"int64 \[3, 4\] in 88 bytes"),
        (saved(A)[:40], ((3, 4), "i8"), "header is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused_with_its_row(read, file, column, message):
    good = np.zeros(() if column == "i8" else column[0])
    with pytest.raises(DataError, match=rf"(sample|record|[Rr]ow) 1 .*{message}"):
        read([saved(good), file], column)


def test_other_files_with_headers_are_warned_of(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar([("a.x.npz", bytes(8))]))
    with pytest.warns(UserWarning, match=r"a \.npz file's header becomes data"):
        from_webdataset(tmp_path / "a.tar", schema={"x.npz": ((None,), "f4")})
