"""Which short cuts give a tokenizer's own ids. Each kind here has a differential test."""

import itertools
import re
from typing import Any

from towerfeed.datasets.text.tokenizer import Definition, Serialized

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3_PATTERN = _CONTRACTIONS + r"\p{N}{1,3}" + _REST
QWEN_2_PATTERN = _CONTRACTIONS + r"\p{N}" + _REST

_MOST_PAIRS = 10_000
_WORD_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled"}


def suits_fastokens(definition: Serialized) -> bool:
    """Byte-level BPE, as GPT-2, RoBERTa, SmolLM2, Llama 3 and Qwen 2 have."""
    parts = definition.parts
    model = {name: value for name, value in parts["model"].items() if value}
    splitters = _steps(parts["pre_tokenizer"], "pretokenizers")
    return (
        model.pop("type") == "BPE"
        and definition.around is not None
        and model.keys() <= {"ignore_merges"}
        and _steps(parts["normalizer"], "normalizers") in ([], [{"type": "NFC"}])
        and _is_byte_level(splitters)
        and _match_in_one_pass(parts["added_tokens"], parts["normalizer"] is not None)
    )


def _match_in_one_pass(tokens: list[dict[str, Any]], normalizes: bool) -> bool:
    """tokenizers looks for `normalized` tokens after all others, and fastokens for all at once."""
    first, later = ([each for each in tokens if each["normalized"] == own] for own in (False, True))
    if any(token["single_word"] for token in tokens) or (later and normalizes):
        return False
    if not first or not later:
        return True
    if len(first) * len(later) > _MOST_PAIRS or any(t["lstrip"] or t["rstrip"] for t in tokens):
        return False
    pairs = itertools.product(*([token["content"] for token in own] for own in (first, later)))
    return not any(_starts_within(a, b) or _starts_within(b, a) for a, b in pairs)


def _starts_within(token: str, other: str) -> bool:
    return token in other or any(token.startswith(other[at:]) for at in range(len(other)))


def can_be_cut(definition: Definition) -> bool:
    """Whether a text's ids are those of its parts, if it is cut at a space between two letters."""
    if not isinstance(definition, Serialized) or definition.around is None:
        return False
    parts = definition.parts
    splitters = _steps(parts["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    kinds = [step["type"] for step in splitters]
    if kinds == ["WhitespaceSplit", "Metaspace"]:
        by_word = splitters[1]["prepend_scheme"] == "always"
    elif kinds == ["Metaspace"]:
        by_word = splitters[0]["split"]
    else:
        by_word = _WORD_SPLITTERS.issuperset(kinds) or _is_byte_level(splitters)
    normalizers = {step["type"] for step in _steps(parts["normalizer"], "normalizers")}
    return by_word and normalizers <= _LOCAL_NORMALIZERS and all(map(_stays, parts["added_tokens"]))


def _stays(token: dict[str, Any]) -> bool:
    """Whether an added token is sure to lie on one side of such a cut."""
    content = token["content"]
    spaced = re.search(r"\s", content) and re.search(r"\w", content)
    return not spaced and not (token["rstrip"] and content[-1:].isalpha())


def _steps(part: dict[str, Any] | None, listed: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(listed, [part])


def _is_byte_level(steps: list[dict[str, Any]]) -> bool:
    if not steps or steps[-1]["type"] != "ByteLevel":
        return False
    if steps[-1]["use_regex"]:
        return steps[:-1] in ([], [{"type": "Digits", "individual_digits": True}])
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    known = [[split | {"pattern": {"Regex": each}}] for each in (LLAMA_3_PATTERN, QWEN_2_PATTERN)]
    return steps[:-1] in known and not steps[-1]["add_prefix_space"]
