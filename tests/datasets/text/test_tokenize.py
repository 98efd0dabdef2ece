import gzip
import json
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import towerfeed
from tests import tokenizers_made as made
from tests.support import everything, python
from tests.tokenizers_made import lists
from towerfeed import DataError, Feed, tokenize
from towerfeed.datasets.text import engines
from towerfeed.datasets.text.tokenizer import definition_of
from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.columns.ragged import Ragged

TEXTS = ["", "hi", "a hi ab", "ab<e>", "<e>", " ", "a\0", "hi " * 20]
END = made.byte_level().token_to_id("<e>")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "home"))
    monkeypatch.setattr("towerfeed.inputs.caching.pieces._FEWEST_PIECES", 4)


def texts(values=TEXTS, **others):
    return towerfeed.from_arrays({"text": list(values), **others})


def ended(rows, end):
    return [row if row[-1:] == [end] else [*row, end] for row in rows]


def own_ids(tokenizer, values=TEXTS):
    return [tokenizer.encode(text).ids for text in values]


@pytest.mark.parametrize("name", made.REAL)
def test_real_tokenizers_give_their_own_ids(name):
    tokenizer, values = made.real(name), [*made.odd_strings(150), "Some words. " * 7000]
    end = tokenizer.sep_token_id if "bert-base" in name else tokenizer.eos_token_id
    right = ended(tokenizer(values, verbose=False)["input_ids"], end)
    assert lists(tokenize(texts(values), tokenizer)) == right


def test_a_name_means_what_transformers_loads():
    values = ["12345 and 6", "a<|im_end|>"]  # SmolLM2's file splits digits, and its class does not.
    right = made.real(made.SMOL)(values)["input_ids"]
    assert lists(tokenize(texts(values), made.SMOL, eos=False)) == right


@pytest.mark.parametrize(("make", "end"), [(made.word_piece, 2), (made.unigram, 1)])
def test_the_token_that_a_tokenizer_appends_is_its_end(make, end):
    source = tokenize(texts(), make())
    assert lists(source) == own_ids(make()) and lists(source)[0][-1] == end
    assert source.schema == {"input_ids": towerfeed.Column((None,), np.int32)}


def test_eos_is_a_switch_or_an_id():
    right = own_ids(tokenizer := made.byte_level())
    assert lists(tokenize(texts(), tokenizer, eos=False)) == right
    for end in (0, 1, END):
        assert lists(tokenize(texts(), tokenizer, eos=end)) == ended(right, end)
    assert lists(tokenize(texts([""] * 3), tokenizer, eos=False)) == [[]] * 3


def test_every_form_of_a_tokenizer_shares_one_cache_and_is_left_as_it_was(tmp_path):
    right = ended(own_ids(made.byte_level()), END)
    made.wrapped(made.byte_level(), eos_token="<e>").save_pretrained(tmp_path / "saved")
    used = made.wrapped(made.byte_level(), eos_token="<e>", pad_token="<e>")
    used(["a"], padding="max_length", truncation=True, max_length=3)
    found = [tokenize(texts(), each) for each in (used, tmp_path / "saved", f"{tmp_path}/saved")]
    assert all(lists(source) == right for source in found)
    assert len({source.content_key() for source in found}) == 1
    assert lists(tokenize(texts(), used.backend_tokenizer, eos=END, folder=tmp_path)) == right
    assert used.backend_tokenizer.truncation["max_length"] == 3


def test_each_change_to_a_tokenizer_gives_other_ids_and_refuses_a_state():
    tokenizer = made.wrapped(made.byte_level(), eos_token="<e>")
    state = Feed(tokenize(texts(), tokenizer), 2, seed=1).state(1)
    for change in (
        lambda: tokenizer.add_tokens(["hi a"]),
        lambda: setattr(tokenizer, "split_special_tokens", True),
        lambda: setattr(tokenizer, "eos_token", "a"),
    ):
        change()
        source = tokenize(texts(), tokenizer)
        assert lists(source) == ended(tokenizer(TEXTS)["input_ids"], tokenizer.eos_token_id)
        with pytest.raises(ValueError, match=r"(?i)state"):
            Feed(source, 2, seed=1).restore(state)


def test_the_order_of_merges_is_part_of_a_tokenizer():
    first, second = made.byte_level(), json.loads(made.byte_level().to_str())
    second["model"]["merges"][:2] = second["model"]["merges"][1::-1]
    both = first, Tokenizer.from_str(json.dumps(second))
    found = [lists(tokenize(texts(), each, eos=False)) for each in both]
    assert found == list(map(own_ids, both)) and found[0] != found[1]


def test_what_a_state_holds_of_a_tokenizer_is_recorded():
    source = tokenize(texts(TEXTS[:3]), made.word_piece())
    assert source.fingerprint == "9717b8cac725f522e695e2ac5bd907ce"


def test_a_tokenizer_with_code_of_its_own_is_called():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    assert lists(tokenize(texts(), tokenizer)) == tokenizer(TEXTS)["input_ids"]


def test_code_in_a_tokenizers_folder_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="load it yourself"):
        tokenize(texts(), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_ids_past_65535_survive_packing():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 70_000, "b": 2**20}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    packed = towerfeed.pack(tokenize(texts(["a b a"]), tokenizer, eos=0), 4)
    assert lists(packed) == [[70_000, 2**20, 70_000, 0]]


@pytest.mark.parametrize(
    ("make", "eos", "tail"),
    [
        (made.byte_level, END, 1),
        (made.byte_level, False, 0),
        (made.word_piece, True, 1),
        (made.word_piece, False, 1),
        (made.word_piece, 0, 2),
    ],
)
def test_rows_that_are_too_long(make, eos, tail, caplog):
    whole = lists(tokenize(texts(), make(), eos=eos))
    source, options = texts(n=np.arange(8)), {"eos": eos, "max_length": 4, "keep": "n"}
    cut = [row if len(row) <= 4 else row[: 4 - tail] + row[len(row) - tail :] for row in whole]
    assert lists(tokenize(source, make(), too_long="truncate", **options)) == cut
    short = [n for n, row in enumerate(whole) if len(row) <= 4]
    for _ in range(2):
        caplog.clear()
        left = tokenize(source, make(), too_long="drop", **options)
        assert f"Dropped {8 - len(short)} of the 8 rows" in caplog.text
    assert lists(left) == [whole[n] for n in short]
    assert everything(left)["n"].tolist() == left.index(np.arange(len(left))).tolist() == short
    with pytest.raises(DataError, match=r"row \d of arrays.* tokens in 'text'.*too_long="):
        tokenize(source, make(), **options)


def test_several_keys_are_dropped_together_and_any_column_is_kept():
    tokenizer, other = made.word_piece(), ["a " * 9, *"abhiab", "a"]
    source = texts(other=other, parts=[[n] * n for n in range(8)])
    options = {"keep": ["text", "parts"], "max_length": 9, "too_long": "drop"}
    both = tokenize(source, tokenizer, ["text", "other"], **options)
    assert list(both.schema) == ["text_input_ids", "other_input_ids", "text", "parts"]
    assert lists(both, "other_input_ids") == own_ids(tokenizer, other[1:7])
    assert lists(both, "parts") == [[n] * n for n in range(1, 7)]
    assert everything(both)["text"].tolist() == [text.encode() for text in TEXTS[1:7]]


def test_another_column_or_fill_of_the_same_file_is_another_cache(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": "hi", "b": "ab", "n": 1}\n{"b": "a"}')
    tokenizer = made.byte_level()
    for stored, fill, right in [
        ("a", "", ["hi", ""]),
        ("a", "b", ["hi", "b"]),
        ("b", "", ["ab", "a"]),
    ]:
        source = towerfeed.from_json(path, {"text": stored}, fill={"text": fill})
        assert lists(tokenize(source, tokenizer, eos=False)) == own_ids(tokenizer, right)
    for fill in (2, 3):
        source = tokenize(
            towerfeed.from_json(path, fill={"n": fill}), tokenizer, "b", eos=0, keep="n"
        )
        assert source.read([0, 1])["n"].tolist() == [1, fill]


def test_a_mixture_is_tokenized_part_by_part():
    tokenizer, parts = made.word_piece(), {"a": texts(["a"] * 5), "b": texts(["b b"] * 7)}
    mixed = tokenize(towerfeed.mix(parts, {"a": 1, "b": 3}), tokenizer, keep=["part"])
    batch = next(iter(Feed(mixed, 8, seed=0)))
    assert np.bincount(batch["part"]).tolist() == [2, 6]
    right = own_ids(tokenizer, ["a", "b b"])
    assert [row.tolist() for row in batch["input_ids"]] == [right[n] for n in batch["part"]]


def test_an_executors_processes_give_the_same_ids_of_a_gzip_file(tmp_path):
    values, tokenizer = made.odd_strings(40), made.byte_level()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in values)
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        source = tokenize(towerfeed.from_json(path), tokenizer, eos=False, executor=executor)
    assert lists(source) == own_ids(tokenizer, values) and source.origin(3) == str(path)


@pytest.mark.parametrize(("mapped", "processes"), [(False, 0), (True, 15)])
def test_many_cores_do_not_each_get_a_tokenizer(monkeypatch, mapped, processes):
    def pool(work, count, *arguments, **options):
        raise LookupError(count)

    monkeypatch.setenv("TOWERFEED_THREADS", "64")
    monkeypatch.setattr("towerfeed.inputs.caching.running.ProcessPool", pool)
    source = texts(["a"] * 5000)
    with pytest.raises(LookupError, match=f"^{processes}$"):
        tokenize(source.map(lambda row: row) if mapped else source, made.byte_level(), eos=0)


def test_another_process_finds_the_cache_and_needs_no_transformers(tmp_path):
    made.word_piece().save(str(path := tmp_path / "tokenizer.json"))
    program = f"""
import sys, tokenizers, towerfeed
rows = towerfeed.from_arrays({{"text": {TEXTS[:3]!r}}})
print(towerfeed.tokenize(rows, tokenizers.Tokenizer.from_file({str(path)!r})).content_key())
assert not {{"transformers", "torch", "fastokens"}} & sys.modules.keys()
"""
    here = tokenize(texts(TEXTS[:3]), made.word_piece())
    assert python("-c", program)[0].strip() == here.content_key()


def test_without_fastokens_the_cache_is_the_same(tmp_path, monkeypatch):
    quick = tokenize(texts(), made.byte_level(), eos=END)
    monkeypatch.setitem(sys.modules, "fastokens", None)
    slow = tokenize(texts(), made.byte_level(), eos=END, folder=tmp_path)
    assert lists(slow) == lists(quick) and slow.content_key() == quick.content_key()


@pytest.fixture
def wrong_on_a_late_row(monkeypatch):
    pytest.importorskip("fastokens")
    unchecked = engines.Fastokens.unchecked

    def wrong(self, values):
        ids = unchecked(self, values)
        return Ragged(ids.values + (TEXTS[-1] in values), ids.offsets)

    monkeypatch.setattr(engines.Fastokens, "unchecked", wrong)


def test_if_the_engines_differ_all_is_redone_once(tmp_path, wrong_on_a_late_row, monkeypatch):
    with pytest.warns(UserWarning, match="fastokens gave other ids"):
        redone = tokenize(texts(), made.byte_level(), eos=END)
    assert lists(redone) == ended(own_ids(made.byte_level()), END)
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(Job, "compute", None)
        assert tokenize(texts(), made.byte_level(), eos=END).content_key() == redone.content_key()
    monkeypatch.setitem(sys.modules, "fastokens", None)
    usual = Feed(tokenize(texts(), made.byte_level(), eos=END, folder=tmp_path), 4, seed=1)
    assert usual.state(1) == Feed(redone, 4, seed=1).state(1)
    assert (
        next(iter(usual))["index"].tolist() == next(iter(Feed(redone, 4, seed=1)))["index"].tolist()
    )


def test_a_difference_that_another_rank_finds_stops_this_one(tmp_path, monkeypatch):
    pytest.importorskip("fastokens")
    monkeypatch.setenv("TOWERFEED_THREADS", "1")
    note, calls = tmp_path / f"{definition_of(made.byte_level()).key}.slow", []

    def wrong_unnoticed(_, values):
        note.touch()
        calls.append(values)
        return engines.ragged([[0]] * len(values))

    monkeypatch.setattr(engines.Fastokens, "__call__", wrong_unnoticed)
    with pytest.warns(UserWarning, match="in another process"):
        source = tokenize(texts(), made.byte_level(), eos=False, folder=tmp_path)
    assert lists(source) == own_ids(made.byte_level()) and len(calls) == 1


def test_what_fastokens_refuses_goes_to_tokenizers(monkeypatch):
    def refuse(*_):
        raise ValueError("match limit")

    monkeypatch.setattr(engines.Fastokens, "unchecked", refuse)
    assert lists(tokenize(texts(), made.byte_level(), eos=False)) == own_ids(made.byte_level())


@pytest.mark.parametrize("bad", [b"caf\xe9", "\ud800".encode(errors="surrogatepass")])
def test_text_that_is_not_utf_8_is_named_and_the_remedy_works(bad):
    source, tokenizer = texts([b"a", b"b", bad]), made.byte_level()
    with pytest.raises(DataError, match=r"row 2 .* not UTF-8.*errors='replace'"):
        tokenize(source, tokenizer, eos=False)
    mended = source.map(lambda row: {"text": row["text"].decode(errors="replace")})
    right = tokenizer.encode(bad.decode(errors="replace")).ids
    assert lists(tokenize(mended, tokenizer, eos=False))[2] == right


def test_a_word_that_the_tokenizer_refuses_is_named():
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="?"))
    with pytest.raises(DataError, match=r"row 9 .* tokenizer refuses"):
        tokenize(texts([*"aaaaaaaaab", *"a" * 10]), tokenizer, eos=False)


def test_json_of_mixed_types_is_refused_and_the_remedy_works(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "hi"}\n{"text": 1}\n')
    with pytest.raises(ValueError, match=r"schema=\{'text': bytes\}"):
        tokenize(towerfeed.from_json(path), made.word_piece())
    source = towerfeed.from_json(path, schema={"text": bytes})
    assert lists(tokenize(source, made.word_piece())) == own_ids(made.word_piece(), ["hi", "1"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": made.byte_level()}, "names no end token"),
        ({"tokenizer": made.byte_level(dropout=0.5)}, "at random"),
        ({"tokenizer": str.split}, "not a method_descriptor"),
        ({"tokenizer": __file__}, "is a file"),
        ({"tokenizer": os.path.dirname(__file__)}, "cannot load"),
        ({"eos": 99}, "eos must be an integer from 0 to 12"),
        ({"eos": "[SEP]"}, "eos must be an integer"),
        ({"key": "body"}, "one text a row in 'body'.*text: bytes"),
        ({"key": "input_ids"}, "one text a row"),
        ({"key": []}, "at least one"),
        ({"keep": ["id"]}, "keep names 'id'"),
        ({"keep": ["input_ids"]}, "also an output"),
        ({"too_long": "cut"}, "too_long must be"),
        ({"too_long": "drop"}, "needs a max_length"),
        ({"max_length": 1}, "counts the end token"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tokenize(texts(input_ids=np.arange(8)), **{"tokenizer": made.word_piece()} | options)
