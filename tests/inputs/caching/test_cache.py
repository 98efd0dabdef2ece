"""What a cache gives, and when it is computed anew."""

import itertools
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests import builders
from tests.contract import check_source, joined_ranks, plain, rows_of
from tests.memory import peak_below
from tests.support import ROOT, everything, flip_bit
from towerfeed import Feed, Ragged, SparseRows
from towerfeed.inputs.base.errors import DataError, GeneratorError
from towerfeed.inputs.caching import cache as caching
from towerfeed.inputs.caching import pieces
from towerfeed.inputs.caching.job import Conversion, Job
from towerfeed.inputs.caching.piece_file import Converted
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.sources import facts
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.source import Source, Table

FIXTURE = ROOT / "tests/fixtures/cache_1"
RECORDED = [6, 5, 2, 0, 3, 3, 6, 2, 5, 0]


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    monkeypatch.setenv("TOWERFEED_THREADS", "1")


@pytest.fixture
def computed(monkeypatch):
    """The pieces that this process computes."""
    numbers, compute = [], Job.compute
    monkeypatch.setattr(Job, "compute", lambda *a: (numbers.append(a[1]), compute(*a))[1])
    return numbers


def numbers(count=200):
    return towerfeed.from_arrays({"x": np.arange(count)})


def tokens(row):
    return {"x": row["x"], "ids": np.arange(row["x"] % 7, dtype=np.int32) + row["x"]}


def piece_files(folder):
    return sorted(Path(folder).glob("*/pieces/*"))


def odd_rows(batch):
    kept = batch["x"] % 2 == 1
    ids = Ragged.from_rows([np.full(x % 5, x, np.int32) for x in batch["x"]])
    return Converted({"ids": ids[np.flatnonzero(kept)]}, kept, {"dropped": (~kept).sum()})


ODD_ROWS = Conversion(["x"], {"ids": Column((None,), np.int32)}, odd_rows, "odd", "odd")


@pytest.mark.parametrize("size", [5, 40_000])
def test_every_kind_of_column_comes_back_in_units_or_singly(tmp_path, size):
    rng = np.random.default_rng(0)
    columns = {
        "blob": [rng.bytes(size + n) + b"\0" for n in range(70)],
        "words": [["a", "bc"][: n % 3] for n in range(70)],
        "image": rng.integers(0, 255, (70, 4, 3, 1), np.uint8),
        "points": [rng.random((n % 4, 2), np.float32) for n in range(70)],
        "label": np.arange(70) % 3 - 1,
        "name": np.array([b"n%d" % n for n in range(70)]),
    }
    source = towerfeed.from_arrays(columns)
    cached = source.cache(tmp_path)
    assert cached.access.singly == (size > 5) and cached.schema == source.schema
    check_source(cached, everything(source))


def test_sparse_rows_come_back(tmp_path):
    (tmp_path / "a.svm").write_text("".join(f"{n % 2} {n + 1}:{n}.5\n" for n in range(20)))
    source = towerfeed.from_libsvm(tmp_path / "a.svm", 21)
    assert any(isinstance(values, SparseRows) for values in everything(source).values())
    check_source(source.cache(tmp_path), everything(source))


def test_a_second_call_computes_nothing_and_a_change_computes_anew(tmp_path, computed):
    def run(limit=1, version=None):
        computed.clear()
        source = towerfeed.from_csv(path)
        cached = source.map(lambda row: {"y": row["x"] > limit}, version=version).cache(tmp_path)
        return bool(computed), everything(cached)["y"].tolist()

    (path := tmp_path / "a.csv").write_text("x\n1\n2\n3\n")
    assert run() == (True, [False, True, True])
    assert run() == (False, [False, True, True])
    assert run(limit=2) == (True, [False, False, True])
    assert run(version=2)[0] and not run(version=2)[0]
    path.write_text("x\n3\n2\n1\n")
    assert run() == (True, [True, True, False])


def test_a_cache_inside_the_input_folder_is_not_taken_for_input(tmp_path, computed):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
    for read in (towerfeed.from_json, towerfeed.from_json, towerfeed.from_path):
        assert everything(read(tmp_path).cache(tmp_path / "cache"))["x"].tolist() == [1, 2]
    assert computed == [0, 1]


def test_index_origin_and_classes_are_kept_and_dropped_rows_leave_gaps(tmp_path):
    for n, pixels in enumerate(builders.rows(9, (5, 4, 3))[0]):
        builders.save(tmp_path / f"photos/{'abc'[n // 3]}/{n}.png", builders.png(pixels))
    photos = towerfeed.from_images(tmp_path / "photos")
    cached = photos.filter(lambda row: row["label"] != 1, keys=["label"]).cache(tmp_path / "c")
    assert cached.index(np.arange(6)).tolist() == [0, 1, 2, 6, 7, 8]
    assert cached.origin(3).endswith("c/6.png") and cached.classes == ["a", "b", "c"]


def test_a_photo_that_changes_during_a_run_leaves_no_mixed_result(tmp_path, monkeypatch):
    def run():
        photos = towerfeed.from_images(tmp_path / "photos").map(lambda row: row)
        return everything(photos.cache(tmp_path / "c"))["image"].tolist()

    def swap_then_compute(job, piece, read):
        if piece == 1:
            last.rename(tmp_path / "aside")
            last.write_bytes(files[0])
        compute(job, piece, read)

    files, compute = [builders.png(each) for each in builders.rows(3, (5, 4, 3))[0]], Job.compute
    for n, file in enumerate(files):
        builders.save(last := tmp_path / f"photos/a/{n}.png", file)
    with monkeypatch.context() as patch, pytest.raises(DataError, match="photos changed while"):
        patch.setattr(Job, "compute", swap_then_compute)
        run()
    (tmp_path / "aside").rename(last)
    assert run() == files


def test_a_mixture_is_cached_part_by_part_and_keeps_its_ratios(tmp_path):
    parts = [towerfeed.Part(numbers(30), 1), towerfeed.Part(numbers(50), 3, constants={"k": 1})]
    parts[0] = towerfeed.Part(numbers(30), 1, constants={"k": 0})
    weighted = towerfeed.mix({"a": numbers(30), "b": numbers(50)}, {"a": 1, "b": 3})
    for mixture in (towerfeed.mix(parts), weighted):
        for source in (mixture, mixture.map(lambda row: {"x": row["x"] * 1}, keys=["x"])):
            rows = rows_of(Feed(source.cache(tmp_path), 8, seed=1), 5)
            assert rows["part"].count(0) == 10 and rows["x"] == rows["index"]
            assert rows.get("k", rows["part"]) == rows["part"]


def test_the_stream_and_states_are_the_same_anywhere_and_after_computing_again(tmp_path):
    def feed(folder):
        return Feed(numbers().map(tokens).cache(tmp_path / folder), 8, seed=3, lanes=2)

    first = feed("a")
    stream, state = rows_of(first, 30), first.state(10)
    assert joined_ranks(first, 2, 30) == stream
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    shutil.rmtree(tmp_path / "a")
    for folder in ("a", "b", "copy"):
        assert rows_of(feed(folder).restore(state), 20) == {n: v[80:] for n, v in stream.items()}
    other = numbers().map(tokens, version=2).cache(tmp_path / "a")
    with pytest.raises(ValueError, match="data"):
        Feed(other, 8, seed=3, lanes=2).restore(state)


def test_a_cache_can_be_packed_balanced_grouped_and_cached_again(tmp_path):
    cached = numbers().map(tokens).cache(tmp_path)
    packed = everything(towerfeed.pack(cached, 16))
    right = [x + n for x in range(200) for n in range(x % 7)]
    assert sorted(packed["ids"][packed["segment_ids"] > 0]) == sorted(right)
    assert rows_of(Feed(cached, 8, seed=0, group_by="ids"), 2)["x"]
    again = cached.map(lambda row: {"label": int(row["x"] < 20)}).cache(tmp_path)
    assert 0.4 < np.mean(rows_of(Feed(again, 100, seed=0, balance="label"), 10)["label"]) < 0.6


def test_a_conversion_drops_and_counts_rows(tmp_path):
    source = towerfeed.subset(numbers(400), np.r_[0:100:2, 100:400])  # Some pieces lose all.
    for _ in range(2):
        cached = caching.cache(source, tmp_path, conversion=ODD_ROWS)
        assert cached.counts == {"dropped": 200}
    kept = list(range(101, 400, 2))
    assert plain(everything(cached)["ids"]) == [[x] * (x % 5) for x in kept]
    for copy in (cached, pickle.loads(pickle.dumps(cached))):
        assert copy.index(np.arange(150)).tolist() == kept
    lengths = cached.fact(facts.lengths(cached.schema, ["ids"]))
    assert lengths.tolist() == [x % 5 for x in kept] and not lengths.flags.owndata
    with pytest.raises(DataError, match="All rows"):
        caching.cache(towerfeed.subset(numbers(), [0, 2]), tmp_path, conversion=ODD_ROWS)


def test_a_conversions_misfit_is_named(tmp_path):
    def refuse(batch):
        raise Misfit(0, "finds it too long.")

    with pytest.raises(DataError, match=r"(?i)row 0 of arrays.* finds it too long"):
        caching.cache(numbers(), tmp_path, None, Conversion(["x"], ODD_ROWS.schema, refuse))


@pytest.mark.parametrize("harm", ["deleted", "cut", "summary"])
def test_a_missing_or_cut_piece_is_computed_again_alone(tmp_path, computed, harm):
    right = plain(everything(numbers().map(tokens).cache(tmp_path))["ids"])
    path = piece_files(tmp_path)[5]
    if harm == "summary":
        flip_bit(path.parents[1] / "summary", -20)
    if harm == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-1])
    computed.clear()
    assert plain(everything(numbers().map(tokens).cache(tmp_path))["ids"]) == right
    assert computed == [5]


@pytest.mark.parametrize("size", [9, 20_000])
def test_any_damage_is_harmless_or_named_and_mended_by_the_next_call(tmp_path, size):
    def run():
        cached = caching.cache(source, tmp_path, None, conversion)
        lengths = cached.fact(facts.lengths(cached.schema, ["b"]))
        return plain(everything(cached)["b"]), cached.index(np.arange(2)).tolist(), list(lengths)

    def drop_first(batch):
        kept = np.array([blob[0] > 0 for blob in batch["b"]])
        return Converted({"b": batch["b"][kept]}, kept)

    source = towerfeed.from_arrays({"b": [bytes([n]) * (size + n) for n in range(3)]})
    conversion, named = Conversion(["b"], source.schema, drop_first), 0
    right = run()
    assert right[1:] == ([1, 2], [size + 1, size + 2])
    for path in (piece_files(tmp_path)[1], *tmp_path.glob("*/summary")):
        end = path.stat().st_size
        for offset in {0, end // 2, *range(max(0, end - 700), end, 13)}:
            flip_bit(path, offset)
            try:
                assert run() == right
            except DataError as error:
                named += 1
                assert str(path) in str(error) and run() == right
    assert named > 2


def test_pieces_that_were_swapped_or_removed_under_a_reader_are_named(tmp_path):
    cached, paths = numbers().cache(tmp_path), piece_files(tmp_path)
    everything(cached)
    os.utime(paths[-1], (1, 1))
    assert cached.read([199])["x"] == 199
    shutil.copy(paths[1], paths[0])
    paths[2].unlink()
    for row, said in ((0, "0.piece has changed"), (7, "2.piece is missing")):
        with pytest.raises(DataError, match=said):
            cached.read([row])


def test_an_old_reader_leaves_a_cache_alone_that_was_computed_anew(tmp_path):
    def run():
        return numbers(3).map(lambda _: {"y": np.random.random()}, version=1).cache(tmp_path)

    old = run()
    shutil.rmtree(tmp_path)
    new = run()
    with pytest.raises(DataError, match="has changed"):
        old.read([0])
    assert len(everything(new)["y"]) == 3


def test_a_function_that_raises_is_named_with_its_row_and_file(tmp_path):
    (tmp_path / "a.csv").write_text("x\n" + "".join(f"{n}\n" for n in range(500)))
    source = towerfeed.from_csv(tmp_path / "a.csv").map(lambda r: {"y": 1 // int(r["x"] - 401)})
    with pytest.raises(GeneratorError, match=r"a\.csv.*401.*ZeroDivisionError"):
        source.cache(tmp_path)
    assert piece_files(tmp_path) and not list(tmp_path.glob("*/work/*"))


def test_unknown_content_asks_for_a_version_with_a_remedy_that_works(tmp_path):
    source = towerfeed.from_dataset([{"x": n} for n in range(9)])
    with pytest.raises(ValueError, match="version") as caught:
        source.cache(tmp_path)
    cached = eval(re.search(r"source\.map.*\)", str(caught.value))[0], {"source": source})
    assert everything(cached)["x"].tolist() == list(range(9))


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match="get_executor"):
        numbers().cache(executor=4)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Could not write the cache"):
        numbers().cache(tmp_path / "file")
    with pytest.raises(DataError, match="limit"):
        pieces.piece_starts(Source("huge", {"x": ((), int)}, 2**46))


def test_memory_does_not_follow_a_piece_that_a_function_makes_large(tmp_path):
    source = numbers(80 * 80).map(lambda row: {"y": np.zeros(2**18, np.float32)})
    job = Job(source, str(tmp_path))
    with source.open() as read, peak_below(40 * 2**20):
        job.compute(0, read)
    assert piece_files(tmp_path)[0].stat().st_size > 80 * 2**20


def test_write_records_makes_plain_records_of_a_cache_without_computing(tmp_path):
    def counted(row):
        calls.append(row)
        return tokens(row)

    calls = []
    cached = numbers().map(counted, version=1).cache(tmp_path / "cache")
    calls.clear()
    towerfeed.write_records(cached, tmp_path / "records")
    rows = everything(towerfeed.from_records(tmp_path / "records"))
    assert plain(rows["ids"]) == [list(range(x, x + x % 7)) for x in range(200)] and not calls


def test_records_of_a_map_have_its_own_row_size_and_their_own_key(tmp_path):
    source = numbers(40).map(lambda row: {"y": np.full(2**14, row["x"], np.float32)})
    for name, most in (("a", 10), ("b", 10), ("c", 20)):
        towerfeed.write_records(source, tmp_path / name, max_shard=most)
    a, b, c = (towerfeed.from_records(tmp_path / name) for name in "abc")
    assert a.row_bytes == 2**16 and everything(a)["y"][:, 0].tolist() == list(range(40))
    assert c.shard_starts.tolist() == [0, 20, 40]
    assert a.content_key() == b.content_key() != c.content_key()


def documented(name):
    page = (ROOT / "docs/reference/cache.md").read_text()
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", page)), names := {})
    return names[name]


@given(
    st.lists(st.lists(st.integers(1, 3000), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from([1, 2**20, 2**27]),
    st.booleans(),
)
def test_pieces_follow_the_documented_rule(shards, row_bytes, has_units):
    class Sharded(Source):
        shard_starts = np.cumsum([0, *map(sum, shards)])

    units = np.cumsum([0, *itertools.chain(*shards)])
    access = Access(How.UNITS, row_bytes, units) if has_units else Access(How.ROWS, row_bytes)
    starts = pieces.piece_starts(Sharded("s", {"x": ((), int)}, units[-1], access))
    right = documented("piece_lengths")(
        shards if has_units else [[sum(s)] for s in shards], row_bytes
    )
    assert np.diff(starts).tolist() == right
    assert np.isin(Sharded.shard_starts, starts).all()


def test_units_follow_the_documented_rule(tmp_path):
    blobs = [b"x" * (300_000 if n < 20 else 9) for n in range(700)]
    cached = towerfeed.from_arrays({"b": blobs}).cache(tmp_path)
    right = []
    for path in piece_files(tmp_path):
        data, sizes = path.read_bytes(), []
        for _ in range(10):  # A record has its length, and 16 bytes of framing.
            sizes.append(int.from_bytes(data[sum(sizes) :][:8], "little") + 16)
        right += documented("unit_lengths")(sizes)
    assert np.diff(cached.access.units).tolist() == right and right[:3] == [4, 3, 3]


class Recorded(Table):
    """Its key is fixed, as keys may change between releases."""

    shard_starts = np.array([0, 3, 7])

    def content_key(self):
        return "recorded"


def recorded(folder):
    source = Recorded({"x": np.array([1, 2, 3, 7, 8, 9, 13])}, {"x": Column((), np.int64)})
    return caching.cache(source, folder, None, ODD_ROWS)


def test_a_cache_of_format_1_opens_with_its_recorded_stream_and_state(tmp_path, computed):
    shutil.copytree(FIXTURE, tmp_path / "old")
    for folder in ("old", "new"):
        feed = Feed(recorded(tmp_path / folder), 5, seed=1)
        assert bool(computed) == (folder == "new")
        assert rows_of(feed, 2)["index"] == RECORDED
        feed = feed.restore(json.loads((FIXTURE / "state.json").read_text()))
        rows = rows_of(feed, 1)
        assert rows["index"] == RECORDED[5:]
        ids = dict(zip(rows["index"], rows["ids"], strict=True))
        assert ids == {0: [1], 2: [3] * 3, 3: [7] * 2, 5: [9] * 4, 6: [13] * 3}
