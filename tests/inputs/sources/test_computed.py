"""Source.map."""

import ast
import gzip
import io
import itertools
import os
import re

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import towerfeed
from tests import builders
from tests.memory import peak_below
from tests.shard_files import all_rows, as_lists, tar
from towerfeed import DataError, Feed, GeneratorError, Part, Ragged
from towerfeed import transforms as T
from towerfeed.inputs.columns.schema import Lengths
from towerfeed.inputs.sources import blocks

pytestmark = pytest.mark.usefixtures("short_calls")

UNSAMPLED = 500  # of 1,000 rows


def numbers(count=1000):
    return towerfeed.from_arrays({"n": np.arange(count), "other": -np.arange(count)})


def shards(folder, rows=30, size=1, count=2):
    for shard in range(count):
        members = [
            (f"{n}.txt", b"%*d" % (size, n)) for n in range(shard * rows, (shard + 1) * rows)
        ]
        (folder / f"{shard}.tar").write_bytes(tar(members))
    return towerfeed.from_webdataset(folder, ["txt"])


def evaluated(source, **options):
    return list(Feed(source, 50, evaluate=True, **options).numpy())


def test_results_replace_what_was_given_and_the_rest_passes():
    source = numbers(3).map(lambda row: {"text": "é" * row["n"], "a": {"b": 1.5}}, keys=["n"])
    assert all_rows(source) == {
        "other": [0, -1, -2],
        "text": [b"", "é".encode(), "éé".encode()],
        "a/b": [1.5] * 3,
    }
    assert all_rows(numbers(2).map(lambda row: {"keys": len(row)})) == {"keys": [2, 2]}
    assert all_rows(numbers(2).map(lambda row: {"other": 7}, keys="n")) == {"other": [7, 7]}


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_that_returns_its_row_changes_no_column(batched):
    sparse = towerfeed.SparseRows(np.array([0, 1, 1, 3]), np.array([2, 0, 4]), np.ones(3, "f"))

    class Mixed:
        schema = {  # noqa: RUF012
            "image": towerfeed.Column((3, 2, 3), np.uint8, "CHW"),
            "ids": ((None,), np.int32),
            "words": ((None,), bytes),
            "text": ((), bytes),
            "x": towerfeed.Column((5,), np.float32, sparse=True),
        }

        def __len__(self):
            return 3

        def read(self, rows):
            return {
                "image": np.arange(54, dtype=np.uint8).reshape(3, 3, 2, 3)[rows],
                "ids": [np.full(2, row, np.int32) for row in rows],
                "words": [[b"w"] * row for row in rows],
                "text": [b"a\0" * row for row in rows],
                "x": sparse[rows],
            }

    base = towerfeed.as_source(Mixed())
    source = base.map(lambda row: row, batched=batched)
    assert source.schema == base.schema
    got, right = (next(Feed(each, 3, seed=1).numpy()) for each in (source, base))
    assert vars(got["x"]).keys() == vars(right["x"]).keys()
    assert as_lists(vars(got.pop("x"))) == as_lists(vars(right.pop("x")))
    assert as_lists(got) == as_lists(right)


def test_a_batched_function_may_return_lists_ragged_rows_and_a_buffer_of_its_own():
    table = np.arange(1000, dtype=np.float64)

    def fn(batch):
        lists = [[1] * (n % 3) for n in batch["n"]]
        ragged = Ragged.from_lengths(batch["n"] % 3, np.ones((batch["n"] % 3).sum(), np.int64))
        return {"lists": lists, "ragged": ragged, "same": table[: len(lists)] * 0, "n": batch["n"]}

    source = numbers().map(fn, batched=True, schema={"n": "int16", "same": "float32"})
    assert source.schema["lists"].lengths is Lengths.COMPUTED
    batch = next(Feed(source, 9, seed=1).numpy())
    right = [[1] * (n % 3) for n in batch["index"]]
    assert as_lists(batch)["lists"] == as_lists(batch)["ragged"] == right
    assert (batch["n"].dtype, batch["same"].dtype) == (np.int16, np.float32)


def test_pictures_of_several_sizes_reach_the_photo_steps():
    source = numbers(9).map(lambda row: {"image": Image.new("RGB", (4 + row["n"], 9), (5, 6, 7))})
    batch = next(Feed(source, 3, seed=1, recipe=T.Resize((2, 2))).numpy())
    np.testing.assert_array_equal(batch["image"], np.broadcast_to([5, 6, 7], (3, 2, 2, 3)))


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("options", [{}, {"lanes": 2}, {"evaluate": True}])
def test_memory_holds_the_stored_rows(tmp_path, options, joined):
    def decode(row):
        return {"x": np.full(2**18, int(row["txt"]) % 256, np.uint8)}

    source = shards(tmp_path, 400).map(decode)  # 200 MB once decoded
    if joined:
        source = towerfeed.subset(towerfeed.concat([source, source]), np.arange(0, 1600, 2))
    with peak_below(40e6):
        for batch in itertools.islice(Feed(source, 4, seed=1, **options).numpy(), 5):
            assert batch["x"][:, -1].tolist() == (batch["index"] % 800 % 256).tolist()


def test_making_it_reads_only_the_starts_of_a_few_units(tmp_path):
    for shard in range(10):
        members = [(f"{n}.txt", b"%*d" % (2**16, n)) for n in range(shard * 40, shard * 40 + 40)]
        (tmp_path / f"{shard}.tgz").write_bytes(gzip.compress(tar(members), 1))
    seen = []
    towerfeed.from_webdataset(tmp_path).map(lambda row: seen.append(int(row["txt"])) or row)
    assert seen[:32] == [
        shard * 40 + n for shard in (0, 1, 2, 3, 5, 6, 7, 9) for n in (0, 4, 9, 14)
    ]
    assert numbers().sample_rows()[[0, 1, 2, -1]].tolist() == [0, 32, 64, 999]


def test_processes_run_it_and_give_the_same_stream():
    def fn(row):
        if row["n"] == 7:
            raise KeyError("seven")
        return {"n": row["n"] * 2, "process": os.getpid()}

    with pytest.warns(UserWarning, match="row 7 of arrays.*seven"):
        batches = evaluated(numbers(100).map(fn, processes=2), on_error="mask")
    assert np.concatenate([b["n"] for b in batches]).tolist() == [
        n * 2 * (n != 7) for n in range(100)
    ]
    assert os.getpid() not in np.concatenate([batch["process"] for batch in batches])


def test_sampling_goes_by_derived_columns(tmp_path):
    def fn(row):
        n = int(row["txt"])
        return {"rare": int(n % 10 == 0), "tokens": [n] * (n % 6 + 1)}

    source = shards(tmp_path).map(fn)
    assert next(Feed(source, 20, seed=1, balance="rare").numpy())["rare"].sum() == 10
    weights = source.read_columns(["rare"])["rare"]
    assert next(Feed(source, 20, seed=1, weights=weights).numpy())["rare"].all()
    for option in ("group_by", "group_by_length"):
        feed = Feed(source, 10, seed=1, recipe=T.PadSequences(multiple=1), **{option: "tokens"})
        steps = list(itertools.islice(feed.numpy(), 6))
        assert sorted(batch["tokens"].shape[1] for batch in steps) == [1, 2, 3, 4, 5, 6]
        assert all(batch["tokens_mask"].all() for batch in steps)
    rows = Feed(source, 4, seed=1).explain(0)
    assert [row["origin"] for row in rows] == [f"{tmp_path}/{r['index'] // 30}.tar" for r in rows]
    for part in towerfeed.split(source, 0.25):
        assert all_rows(part)["rare"] == [n % 10 == 0 for n in part.index(np.arange(len(part)))]
    towerfeed.write_records(source, tmp_path / "records")
    assert all_rows(towerfeed.from_records(tmp_path / "records")) == all_rows(source)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_that_raises_is_named_with_its_row_and_file(tmp_path, batched):
    def parse(row):
        if b"47" in np.ravel(row["txt"]):
            raise KeyError("score")
        return row

    source = shards(tmp_path).map(parse, batched=batched)
    message = rf"On {tmp_path}/1.tar \(row 47\), the function parse of map raised KeyError"
    for use in (evaluated, all_rows):
        with pytest.raises(GeneratorError, match=message) as raised:
            use(source)
        assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(GeneratorError, match=r"0.tar \(row 0\), the function at test_computed.py"):
        source.map(lambda row: row["nothing"], batched=batched)


def test_a_picture_that_fails_only_once_it_is_loaded_is_masked():
    photo = builders.png(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8))
    files = towerfeed.from_arrays({"file": [photo[:-60], photo]})
    source = files.map(lambda row: {"image": Image.open(io.BytesIO(row["file"]))})
    with pytest.warns(UserWarning, match="row 0 .*truncated"):
        assert evaluated(source, on_error="mask")[0]["mask"][:3].tolist() == [0, 1, 0]


def test_a_bad_first_row_is_masked_under_a_recipe():
    source = numbers(4).map(lambda row: {"x": 6 // int(row["n"])})
    with pytest.warns(UserWarning, match="row 0 .*ZeroDivisionError"):
        (batch,) = evaluated(source, on_error="mask", recipe=T.MapRows(lambda row, rng: row))
    assert batch["x"][:4].tolist() == [0, 6, 3, 2] and batch["mask"][:4].tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([1, 2], [1, 2, 3]),
        (1, 2.5),
        (np.uint8(1), 300),
        ([b"a"], [b"a", b"b"]),
        (np.ones((2, 3), "f"), np.ones((4, 3), "f")),
        (np.ones((2, 3, 3), np.uint8), np.ones((4, 5, 3), np.uint8)),
    ],
)
def test_the_remedy_for_another_shape_or_type_works(usual, odd, batched):
    def fn(row):
        if batched:
            return {"x": [odd if n == UNSAMPLED else usual for n in row["n"]]}
        return {"x": odd if row["n"] == UNSAMPLED else usual}

    with pytest.raises(
        DataError, match=f"On row {UNSAMPLED} of arrays, the function fn of map"
    ) as error:
        evaluated(numbers().map(fn, batched=batched))
    schema = ast.literal_eval(re.search(r"schema=(\{.*?\})", str(error.value))[1])
    got = evaluated(numbers().map(fn, batched=batched, schema=schema))[10]["x"][0]
    if isinstance(got, bytes):
        got = np.asarray(Image.open(io.BytesIO(got)))
    np.testing.assert_array_equal(got, odd)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (3, {}, "takes a function"),
        (lambda row: None, {}, "To drop rows, use `filter`"),
        (lambda row: [1], {}, "returned list. Return a dict"),
        (lambda row: {}, {}, "at least one"),
        (lambda row: {"mask": 1}, {}, "neither 'index' nor 'mask'"),
        (lambda row: {"x": object()}, {}, "holds objects"),
        (lambda row: {f"x{row['n']}": 1}, {}, "gave the keys"),
        (lambda row: {"x": []}, {}, r"empty list .* schema=\{'x': \(\(None,\), 'int64'\)\}"),
        (lambda row: row, {"keys": ["m"]}, "map asks for 'm'"),
        (lambda row: row, {"schema": {"m": "int8"}}, "schema names 'm'"),
        (lambda row: row, {"schema": {"n": "int8"}}, "that int8 cannot hold"),
        (lambda row: row, {"processes": -1}, "processes must be"),
        (lambda row: row, {"version": [1]}, "version must be"),
        (
            lambda b: {"x": b["n"][1:]},
            {"batched": True},
            r"32 row\(s\) and returned 31 rows as 'x'",
        ),
        (lambda b: {"x": "ab"}, {"batched": True}, "returned a single str"),
        (lambda b: {"x": b["n"] - b["n"].mean()}, {"batched": True}, "alone than among"),
        (
            lambda b: {"x": np.ones((len(b["n"]), b["n"].max() + 1))},
            {"batched": True},
            "alone than",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_once(fn, options, message):
    with pytest.raises(ValueError, match=message):
        numbers().map(fn, **options)


@pytest.mark.parametrize("options", [{}, {"lanes": 4}])
def test_a_function_gets_the_rows_of_several_windows_at_once(tmp_path, monkeypatch, options):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 4)
    images = np.arange(240, dtype=np.uint8).repeat(4).reshape(240, 2, 2, 1)
    columns = {"image": images, "n": np.arange(240), "m": np.arange(240)}
    towerfeed.write_records(towerfeed.from_arrays(columns), tmp_path / "records")
    sizes = []

    def doubled(batch):
        sizes.append(len(batch["n"]))
        batch["n"] *= 2  # in place, before it fails
        if (batch["n"] == 14).any():
            raise KeyError("bad")
        return batch

    source = towerfeed.from_records(tmp_path / "records").map(doubled, keys="n", batched=True)
    recipe = towerfeed.Recipe(normalize=None)
    options = options | {"recipe": recipe, "shuffle_bytes": 2000, "on_error": "mask"}
    feed = Feed(source, 240, seed=1, **options)
    with pytest.warns(UserWarning):
        batch = next(feed.numpy())
    real = batch["mask"] == 1
    assert max(sizes) == 240 and batch["index"][~real].tolist() == [7]
    for values in (batch["n"] / 2, batch["m"], batch["image"][:, 0, 0, 0]):
        assert values[real].tolist() == batch["index"][real].tolist()


def test_a_function_that_gives_two_results_for_a_row_gets_a_warning():
    counter = itertools.count()
    for fn in (lambda _: {"x": next(counter)}, lambda _: {"x": np.random.rand()}):
        with pytest.warns(UserWarning, match="another 'x' result the second time"):
            numbers().map(fn)


def test_a_column_that_is_empty_in_the_sample_keeps_its_type():
    def rare(row):
        return {"ids": [2**60 + 1] * int(row["n"] == UNSAMPLED)}

    declared = numbers().map(rare, schema={"ids": ((None,), "int64")})
    again = declared.map(lambda row: {"ids": row["ids"].tolist()})
    assert as_lists(again.read([0, UNSAMPLED])) == {"ids": [[], [2**60 + 1]]}


def test_a_batched_function_may_return_arrow_arrays_of_lists():
    source = numbers().map(lambda b: {"x": pa.array([[n] * n for n in b["n"] % 3])}, batched=True)
    assert as_lists(source.read([0, 1, 2])) == {"x": [[], [1], [2, 2]]}


def test_a_batched_function_that_takes_only_one_row_is_refused():
    with pytest.raises(GeneratorError, match="on none of them alone"):
        numbers().map(lambda batch: {"x": [1 if batch["n"] else 0]}, batched=True)


def test_a_state_knows_results_and_version_but_not_code_or_floats():
    def source(vocabulary, noise=0.0, **options):
        def encode(row):
            return {"id": vocabulary[row["n"] % 3], "x": 1 + noise}

        return numbers().map(encode, **options)

    def variants(*arguments, **options):
        one = source(*arguments, **options)
        yield from (one, towerfeed.subset(one, [4, 2, 9]), towerfeed.concat([one, one]))
        yield towerfeed.mix([Part(one)]).select(["id", "x"])

    states = [Feed(each, 2, seed=1).state(5) for each in variants([5, 6, 7])]
    for state, same in zip(states, variants((5, 6, 7, 8), 1e-9), strict=True):
        assert Feed(same, 2, seed=2).restore(state).state(0)["position"] == 10
    for others in (variants([5, 7, 6]), variants([5, 6, 7], version=2)):
        for state, other in zip(states, others, strict=True):
            with pytest.raises(ValueError, match="another stream"):
                Feed(other, 2, seed=1).restore(state)


def test_recorded_identities():
    source = numbers().map(lambda r: {"a": [r["n"]] * (r["n"] % 3), "b": str(r["n"]), "c": 0.5})
    kept = source.filter(lambda row: len(row["a"]) > 0, version="v").select({"x": "a"})
    both = kept.with_columns({"y": np.arange(len(kept))})
    assert [each.stream_fingerprint for each in (source, kept, both)] == [
        "b1df8955b01087191ae149216199090e",
        "5d2386833b4e86c1f387f0f25e328c84",
        "1abac74f2b63a5c579b514e2448923fc",
    ]


def test_a_version_gives_unknown_content_a_key_of_its_rows():
    def key(rows, **options):
        return towerfeed.from_dataset(rows).map(lambda row: row, **options).content_key()

    with pytest.raises(ValueError, match="content"):
        key([{"x": 1}])
    keys = [key([{"x": x}], version=v) for x, v in [(1, 1), (1, 1), (1, 2), (2, 1)]]
    assert keys[0] == keys[1] and len(set(keys)) == 3
