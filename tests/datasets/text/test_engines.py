"""Each short cut is compared with `tokenizers`, on each kind of tokenizer that it is used for."""

import functools
import itertools
import pickle
import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from tests import tokenizers_made as made
from towerfeed.datasets.text import engines, kinds
from towerfeed.datasets.text.tokenizer import definition_of
from towerfeed.inputs.rows.failures import Misfit


def by_pattern(pattern):
    last = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    return splitters.Sequence([splitters.Split(Regex(pattern), "isolated"), last])


GPT2 = splitters.ByteLevel(add_prefix_space=False)
SPLITTERS = {
    "gpt2": GPT2,
    "prefix": splitters.ByteLevel(add_prefix_space=True),
    "digits": splitters.Sequence([splitters.Digits(individual_digits=True), GPT2]),
    "llama": by_pattern(kinds.LLAMA_3_PATTERN),
    "qwen": by_pattern(kinds.QWEN_2_PATTERN),
}


def fast(tokenizer):
    pytest.importorskip("fastokens")
    engine = engines.load_fastokens(definition_of(tokenizer))
    assert engine is not None
    return engine


def differing(tokenizer, texts):
    """It may refuse a long s, or a byte that has no token, but no more than half of all texts."""

    def taken(own):
        try:
            return list(zip(own, engine.unchecked(own), strict=True))
        except ValueError:
            return [] if len(own) == 1 else taken(own[::2]) + taken(own[1::2])

    engine = fast(tokenizer)
    found = [pair for at in range(0, len(texts), 500) for pair in taken(texts[at : at + 500])]
    assert len(found) > len(texts) / 2
    right = tokenizer.encode_batch_fast([text for text, _ in found], add_special_tokens=False)
    return [text for (text, ids), own in zip(found, right, strict=True) if ids.tolist() != own.ids]


@functools.cache
def code_points():
    """All in runs. Each also stands among others, if not of the huge classes Cn, Co and Lo."""
    points = [chr(n) for n in range(0x110000) if not 0xD800 <= n < 0xE000]
    runs = ("".join(points[at : at + 64]) for at in range(0, len(points), 64))
    apart = (c for c in points if unicodedata.category(c) not in ("Cn", "Co", "Lo"))
    return [*(f"a{run}1{run[0]}." for run in runs), *(f"a{c}1{c}. {c}'{c}a" for c in apart)]


@functools.cache
def telling_merges():
    """Any two characters merge, so the ids show every place where a text was split."""
    spell = splitters.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    samples = [*map(chr, range(0x800)), *(chr(n + 0x7FF) for n in range(1, 0x110000, 0x1000))]
    spelled = [spell(each)[0][0] for each in samples if not "\ud800" <= each <= "\udfff"]
    firsts, lasts = (sorted({each[at] for each in spelled}) for at in (0, -1))
    pairs = list(itertools.product(lasts, firsts))
    random.Random(0).shuffle(pairs)
    return pairs


@pytest.mark.parametrize("kind", SPLITTERS)
def test_fastokens_agrees_on_all_code_points_and_odd_strings(kind):
    tokenizer = made.byte_level(telling_merges())
    tokenizer.pre_tokenizer = SPLITTERS[kind]
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    long = [each * 3000 for each in (" ", "\n", "a", "1", "!", " a", "中")]
    assert not differing(tokenizer, [*code_points(), *made.odd_strings(2000), *long])


def test_fastokens_composes_as_tokenizers_does():
    tokenizer = made.byte_level()
    tokenizer.normalizer = normalizers.NFC()
    points = filter(unicodedata.decomposition, map(chr, range(0x30000)))
    marks = filter(unicodedata.combining, map(chr, range(0x30000)))
    texts = [unicodedata.normalize("NFD", point) for point in points]
    assert not differing(tokenizer, texts + [f"a{mark}\u0334\u0301" for mark in marks])


@pytest.mark.parametrize("seed", range(8))
def test_fastokens_merges_as_tokenizers_does(seed):
    draws, tokens, merges = random.Random(seed), list("abc"), {}
    for _ in range(40):
        if len("".join(pair := tuple(draws.choices(tokens, k=2)))) < 6:
            merges[pair] = tokens.append("".join(pair))
    order = draws.sample(list(merges), len(merges)) if seed % 2 else list(merges)
    texts = ["".join(draws.choices("abc", k=draws.choice([2, 3, 5, 20, 300]))) for _ in range(200)]
    assert not differing(made.byte_level(order, ignore_merges=seed > 3), texts)


@pytest.mark.parametrize("split_special", [False, True])
@pytest.mark.parametrize(
    "added",
    [
        [AddedToken("<m>", normalized=True)],
        [AddedToken(each, normalized=False) for each in ("<e", "  ", "   ", "a<e>")],
        [
            AddedToken("<m>", lstrip=True, special=True),
            AddedToken("<r>", rstrip=True, special=True),
        ],
    ],
)
def test_fastokens_finds_added_tokens_as_tokenizers_does(added, split_special):
    tokenizer = made.byte_level()
    tokenizer.add_tokens(added)
    tokenizer.encode_special_tokens = split_special
    spaces = [f"{c}<m><r>{c}" for c in map(chr, range(0x3001)) if not c.isalnum()]
    assert not differing(tokenizer, made.odd_strings(1000) + spaces)


@pytest.mark.parametrize("name", [made.GPT2, made.SMOL, "FacebookAI/roberta-base"])
def test_fastokens_agrees_on_real_vocabularies(name):
    texts = made.odd_strings(2000) + code_points()[::40]
    assert not differing(made.real(name).backend_tokenizer, texts)


def test_tokens_that_tokenizers_finds_in_two_passes_keep_fastokens_out():
    tokenizer = made.byte_level()
    tokenizer.add_tokens([AddedToken("a<e", normalized=True)])
    assert not kinds.suits_fastokens(definition_of(tokenizer))
    [ids] = engines.Engine(definition_of(tokenizer), fast=True)(["a<e>"])
    assert ids.tolist() == tokenizer.encode("a<e>").ids


def changed(tokenizer, added=(), **parts):
    tokenizer.add_tokens(list(added))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def assert_right_in_parts(tokenizer, monkeypatch):
    monkeypatch.setattr(engines, "_PART", 3)
    monkeypatch.setattr(engines, "_CALL", 500)
    odd = made.odd_strings(900, longest=4)
    texts = [f"{a}a hi{b}é a ab{c}" * 2 for a, b, c in zip(*[iter(odd)] * 3, strict=True)]
    right = [each.ids for each in tokenizer.encode_batch_fast(["", *texts])]
    for quick in (False, True):
        found = engines.Engine(definition_of(tokenizer), quick)(["", *texts])
        assert [row.tolist() for row in found] == right


CUT = [made.word_piece(), made.unigram()]
CUT += [changed(made.byte_level(), pre_tokenizer=each) for each in SPLITTERS.values()]
CUT += [changed(made.unigram(), pre_tokenizer=splitters.Metaspace(prepend_scheme="first"))]
CUT += [changed(made.word_piece(), pre_tokenizer=splitters.Whitespace())]
WHOLE = [
    changed(made.byte_level(), ["a hi"]),
    changed(made.byte_level(), [AddedToken("a", rstrip=True)]),
    changed(made.byte_level([("a", "Ġ")]), pre_tokenizer=splitters.ByteLevel(use_regex=False)),
    changed(made.byte_level(), normalizer=normalizers.Strip()),
    changed(made.unigram(), normalizer=normalizers.Prepend("b")),
    changed(made.word_piece(), post_processor=processors.TemplateProcessing("$A $A")),
]


@pytest.mark.parametrize("tokenizer", CUT + WHOLE, ids=range(len(CUT + WHOLE)))
def test_long_texts_are_cut_only_where_no_id_changes(tokenizer, monkeypatch):
    assert kinds.can_be_cut(definition_of(tokenizer)) == (tokenizer in CUT)
    assert_right_in_parts(tokenizer, monkeypatch)


@pytest.mark.parametrize("name", made.REAL)
def test_real_tokenizers_take_long_texts_in_parts(name, monkeypatch):
    assert kinds.can_be_cut(definition_of(made.real(name)))
    assert_right_in_parts(made.real(name).backend_tokenizer, monkeypatch)


def test_a_text_that_cannot_be_cut_has_a_limit(monkeypatch):
    monkeypatch.setattr(engines, "MAX_UNCUT", 100)
    monkeypatch.setattr(engines, "_PART", 10)
    with pytest.raises(Misfit, match="101 characters") as raised:
        engines.Engine(definition_of(made.word_piece()), fast=True)(["a b " * 99, "a" * 101])
    assert raised.value.row == 1


def test_scores_reach_another_process_to_the_last_digit():
    draws = random.Random(1)
    scored = [(f"t{n}", -20 * draws.random()) for n in range(500)]
    tokenizer = changed(made.unigram(), model=models.Unigram([("<unk>", 0), ("</s>", 0), *scored]))
    copy = pickle.loads(pickle.dumps(definition_of(tokenizer)))
    assert copy.backend.to_str() == tokenizer.to_str()
