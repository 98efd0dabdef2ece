"""Source.filter, and the facts that are stored for it and for map."""

import json
import os
import threading

import numpy as np
import pytest

import towerfeed
from tests import builders
from tests.shard_files import all_rows, tar
from tests.support import finish, start
from towerfeed import DataError, Feed, GeneratorError, Part
from towerfeed.inputs.rows import functions
from towerfeed.inputs.sources import facts

CALLS = "TOWERFEED_TEST_CALLS"


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Gives the calls of `note` since it was last asked. A list would change a function's key."""
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(CALLS, str(path := tmp_path / "calls"))
    monkeypatch.setattr(functions, "check_again", lambda *_: None)  # Its calls are not counted.
    path.touch()

    def since():
        lines = path.read_text().split()
        path.write_text("")
        return lines

    return since


def note():
    with open(os.getenv(CALLS), "a") as file:
        print(os.getpid(), file=file)


def above(least):
    def good(row):
        note()
        return json.loads(row["json"])["score"] > least

    return good


def write_shard(folder, shard, shift=0):
    rows = range(shard * 10, shard * 10 + 10)
    fields = [[(f"{n}.jpg", b"x"), (f"{n}.json", b'{"score": %d}' % (n % 5 + shift))] for n in rows]
    builders.save(folder / f"{shard}.tar", tar([member for pair in fields for member in pair]))


def kept(source):
    return source.index(np.arange(len(source))).tolist()


def test_answers_are_stored_by_file_and_by_what_decides_them(tmp_path, calls):
    def run(least=2, **options):
        source = towerfeed.from_webdataset(tmp_path / "tars")
        return kept(source.filter(above(least), keys=["json"], **options)), len(calls())

    for shard in range(2):
        write_shard(tmp_path / "tars", shard)
    assert run() == ([3, 4, 8, 9, 13, 14, 18, 19], 20)
    assert run() == ([3, 4, 8, 9, 13, 14, 18, 19], 0)
    assert run(3) == ([4, 9, 14, 19], 20)
    assert run(3, version=2) == ([4, 9, 14, 19], 20)
    write_shard(tmp_path / "tars", 2)
    assert run(3) == ([4, 9, 14, 19, 24, 29], 10)
    write_shard(tmp_path / "tars", 0, shift=1)
    assert run(3) == ([3, 4, 8, 9, 14, 19, 24, 29], 10)


def test_a_renamed_column_does_not_take_anothers_answers(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,0\n0,1\n")
    source = towerfeed.from_csv(tmp_path / "t.csv")
    for names, right in (({"x": "a", "y": "b"}, [0]), ({"x": "b", "y": "a"}, [1])):
        assert kept(source.select(names).filter(lambda row: row["x"] > row["y"])) == right


def test_answers_for_photos_are_stored_until_a_file_changes(tmp_path, calls):
    def is_png(row):
        note()
        return row["image"].startswith(b"\x89PNG")

    def run():
        return kept(towerfeed.from_images(tmp_path / "photos").filter(is_png)), len(calls())

    photo = builders.png(np.zeros((2, 2, 3), np.uint8))
    for row, content in enumerate([photo, b"<html>", photo]):
        builders.save(tmp_path / "photos" / f"{row}.png", content)
    assert (run(), run()) == (([0, 2], 3), ([0, 2], 0))
    builders.save(tmp_path / "photos" / "1.png", photo)
    assert run() == ([0, 1, 2], 3)


def test_facts_of_a_mapped_column_are_stored_and_follow_its_function(tmp_path, calls):
    def run(extra):
        def encode(row):
            note()
            return {"tokens": [1] * (json.loads(row["json"])["score"] + extra)}

        source = towerfeed.from_webdataset(tmp_path / "tars").map(encode, keys="json")
        calls()
        long = source.filter(lambda row: len(row["tokens"]) > 3, keys="tokens")
        return len(long), len(towerfeed.pack(long, 1)), len(calls())

    write_shard(tmp_path / "tars", 0)
    assert (run(0), run(0), run(1)) == ((2, 8, 12), (2, 8, 0), (4, 18, 14))


def test_no_function_sees_rows_that_were_left_out(tmp_path):
    write_shard(tmp_path, 0)
    source = towerfeed.from_webdataset(tmp_path)
    inverse = source.map(lambda row: {"x": [1] * (4 // json.loads(row["json"])["score"])} | row)
    sound = (
        inverse.select(["x"])
        .with_columns(source)
        .filter(lambda row: b"0" not in row["json"], keys="json")
    )
    assert kept(sound.filter(lambda row: len(row["x"]) > 1)) == [1, 2, 6, 7]
    assert len(towerfeed.pack(sound, 1)) == 16


def test_nothing_is_stored_of_unknown_content_without_a_version(calls, caplog):
    rows, lock = [{"json": b'{"score": %d}' % n} for n in range(4)], threading.Lock()

    def locked(row):
        with lock:
            return above(1)(row)

    known = towerfeed.from_arrays({"json": [row["json"] for row in rows]})
    for source, fn in ((towerfeed.from_dataset(rows), above(1)), (known, locked)):
        for options, counts in (({}, [4, 4]), ({"version": 1}, [4, 0])):
            runs = [(kept(source.filter(fn, **options)), len(calls())) for _ in "ab"]
            assert runs == [([2, 3], count) for count in counts]
    assert "function locked of filter are not stored" in caplog.text


def test_processes_call_it(tmp_path, calls):
    write_shard(tmp_path / "tars", 0)
    source = towerfeed.from_webdataset(tmp_path / "tars").filter(above(3), processes=2)
    callers = calls()
    assert kept(source) == [4, 9] and len(callers) == 10 and str(os.getpid()) not in callers


def test_ranks_that_start_together_compute_each_row_once(tmp_path, calls):
    for shard in range(6):
        write_shard(tmp_path / "tars", shard)
    program = f"""
import json, os, numpy as np, towerfeed
def good(row):
    with open({str(tmp_path / "calls")!r}, "a") as file:
        print(os.getpid(), file=file)
    return b"4" in row["json"]
shards = towerfeed.from_webdataset({str(tmp_path / "tars")!r})
arrays = towerfeed.from_arrays({{"json": [b"%d" % (n % 10) for n in range(500)]}})
print(len(shards.filter(good)), len(arrays.filter(good)))
"""
    ranks = [start("-c", program) for _ in range(2)]
    assert [finish(rank)[0] for rank in ranks] == ["12 50\n"] * 2
    assert 560 < len(calls()) <= 560 + 4 * 6  # Each pass asks again about up to 6 rows.


def test_a_filtered_mixture_keeps_its_ratios():
    parts = [Part(towerfeed.from_arrays({"n": np.arange(50)}), ratio) for ratio in (1, 3)]
    source = towerfeed.mix(parts).map(lambda row: row).filter(lambda r: r["n"] < 5 + 40 * r["part"])
    batch = next(Feed(source, 40, seed=1).numpy())
    assert len(source) == 50 and batch["part"].sum() == 30
    assert sorted(batch["n"][batch["part"] == 0]) == sorted([*range(5)] * 2)


@pytest.mark.parametrize(
    ("fn", "batched", "error", "message"),
    [
        (lambda row: row["n"], False, DataError, "not True or False"),
        (lambda row: None, False, DataError, "row 0 of arrays, .* returned None, not True"),
        (lambda row: np.ones(2, bool), False, DataError, "not True or False"),
        (lambda row: row["n"] % 2, True, DataError, "not True or False"),
        (lambda row: True, True, DataError, "returned a single bool"),
        (lambda row: row["n"] > row["n"].mean(), True, DataError, "alone than among"),
        (lambda row: False, False, ValueError, "Of the 9 rows .* keeps none"),
        (lambda row: [True][row["n"] // 8], False, GeneratorError, "row 8 .* raised IndexError"),
    ],
)
def test_a_wrong_predicate_is_refused(fn, batched, error, message):
    with pytest.raises(error, match=message):
        towerfeed.from_arrays({"n": np.arange(9)}).filter(fn, batched=batched)


@pytest.mark.parametrize("batched", [False, True])
def test_a_predicate_that_remembers_rows_is_refused(batched):
    seen = set()

    def is_new(n):
        return not (n in seen or seen.add(n))

    with pytest.raises(DataError, match="gave another result"):
        towerfeed.from_arrays({"n": np.arange(40) // 2}).filter(
            lambda row: list(map(is_new, row["n"])) if batched else is_new(row["n"]),
            batched=batched,
        )


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: towerfeed.concat([s]), lambda s: s.select("x")]
)
@pytest.mark.parametrize("known", [False, True])
def test_a_later_version_hides_no_change_of_an_earlier_function(wrap, known):
    """Its results are floats, which no fingerprint sees."""

    class Model:
        def weight(self):
            return self.factor

    def run(factor):
        model, rows = Model(), [{"n": n} for n in range(10)]
        model.factor = factor
        if known:
            source = towerfeed.from_arrays({"n": np.arange(10)})
            source = source.map(lambda row: {"x": row["n"] * model.weight()})
        else:
            source = towerfeed.from_dataset(rows).map(lambda row: {"x": row["n"] * factor})
        return len(wrap(source).filter(lambda row: row["x"] < 6, version=1))

    assert [run(1.0), run(2.0)] == [6, 3]


@pytest.mark.parametrize(
    ("read", "text"),
    [(towerfeed.from_csv, "n\n1\n2\n"), (towerfeed.from_json, '{"n": 1}\n{"n": 2}\n')],
)
def test_a_new_table_file_costs_only_its_own_rows(tmp_path, calls, read, text):
    paths = [tmp_path / f"{n}.txt" for n in range(3)]
    for path in paths:
        path.write_text(text)
    for count, computed in ((2, 4), (3, 2)):
        source = read(paths[:count]).filter(lambda row: note() or row["n"] > 1)
        assert (kept(source), len(calls())) == ([1, 3, 5][:count], computed)


def test_stored_numbers_follow_the_readers_options(tmp_path):
    (path := tmp_path / "t.csv").write_text("3,1\n2,2\n1,3\n")
    for names, right in ((["a", "b"], [2, 1, 0]), (["b", "a"], [0, 1, 2])):
        source = towerfeed.from_csv(path, header=names)
        assert source.fact(facts.values(source.schema, "a")).argsort().tolist() == right


def test_a_batched_predicate_may_return_a_list():
    source = towerfeed.from_arrays({"text": ["a", "bb", "cc"]})
    long = source.filter(lambda batch: [len(text) > 1 for text in batch["text"]], batched=True)
    assert all_rows(long) == {"text": [b"bb", b"cc"]}
