"""Features and members that are empty or absent in a whole shard, first or later."""

import numpy as np
import pytest

from tests.shard_files import SequenceExample, all_rows, example, framed, tar
from towerfeed import DataError, from_tfrecords, from_webdataset

pytestmark = pytest.mark.filterwarnings("ignore:The files disagree")


@pytest.fixture(params=[1, -1], ids=["later", "first"])
def read(request, tmp_path):
    """Column x of a shard that has values, and then of one that has none, in either order."""

    def read(call, full, gap, **options):
        paths = [tmp_path / "full", tmp_path / "gap"]
        for path, data in zip(paths, [full, gap], strict=True):
            path.write_bytes(data)
        source = call(paths[:: request.param], **{k: {"x": v} for k, v in options.items()})
        return all_rows(source)["x"][:: request.param]

    return read


def empty(kind):
    record = SequenceExample.FromString(example({"n": 1}))
    if kind != "absent":
        feature = record.context.feature["x"]
        (getattr(feature, kind) if kind else feature).SetInParent()
    return record.SerializeToString()


@pytest.mark.parametrize("kind", ["absent", None, "int64_list", "float_list", "bytes_list"])
@pytest.mark.parametrize(
    ("value", "options", "right"),
    [
        (5, {}, [[5], []]),
        ([0.5, 1.5], {"fill": 0}, [[0.5, 1.5], [0, 0]]),
        (5, {"schema": "f4", "fill": 0.5}, [5, 0.5]),
        (b"12", {"schema": "i4", "fill": -1}, [12, -1]),
        (b"\1\2", {"schema": ((2,), "u1"), "fill": 7}, [[1, 2], [7, 7]]),
        (b"\1\2", {"schema": ((None,), "u1"), "fill": b""}, [[1, 2], []]),
    ],
)
def test_a_feature_with_no_values(read, kind, value, options, right):
    full = framed([example({"n": 1, "x": value})])
    assert read(from_tfrecords, full, framed([empty(kind)]), **options) == right


def test_empty_lists_of_any_kind_may_lie_among_values(tmp_path):
    steps = SequenceExample.FromString(example({}, {"y": [[], [1], []]}))
    steps.feature_lists.feature_list["y"].feature[0].float_list.SetInParent()
    steps.feature_lists.feature_list["y"].feature[2].bytes_list.SetInParent()
    records = [empty("bytes_list"), example({"x": 3}), empty("float_list")]
    (tmp_path / "a").write_bytes(framed([*records, steps.SerializeToString()]))
    source = from_tfrecords(tmp_path / "a", ["x", "y"])
    assert all_rows(source) == {"x": [[], [3], [], []], "y": [[], [], [], [1]]}
    assert source.schema["x"].dtype == source.schema["y"].dtype == np.int64


@pytest.mark.parametrize(
    ("call", "full", "gap"),
    [
        (from_tfrecords, framed([example({"x": b"12"})]), framed([example({"x": b""})])),
        (from_webdataset, tar([("a.x", b"12")]), tar([("b.x", b"")])),
        (from_webdataset, tar([("a.x", b"12")]), tar([("b.y", b"")])),
    ],
    ids=["empty feature", "empty member", "absent member"],
)
@pytest.mark.parametrize(("column", "right"), [("i4", [12, 7]), (((2,), "u1"), [[49, 50], [7, 7]])])
def test_the_fill_that_an_error_names_works(read, call, full, gap, column, right):
    def only_x(paths, **options):
        return call(paths, "x", **options)

    with pytest.raises(DataError, match=r"ass fill=\{'x': value\}"):
        read(only_x, full, gap, schema=column)
    assert read(only_x, full, gap, schema=column, fill=7) == right


def test_raw_numbers_that_some_records_lack_name_the_way_out(read):
    full, gap = framed([example({"n": 1, "x": b"\1\2"})]), framed([empty("absent")])
    with pytest.raises(DataError, match=r"pass fill=\{'x': b''\}"):
        read(from_tfrecords, full, gap, schema=((None,), "u1"))


def test_a_fill_is_not_cut_to_fit(read):
    full, gap = tar([("a.x", b"12")]), tar([("b.x", b"")])
    with pytest.raises(DataError, match="is filled with what has 3 values"):
        read(from_webdataset, full, gap, schema=((2,), "u1"), fill=[1, 2, 3])
