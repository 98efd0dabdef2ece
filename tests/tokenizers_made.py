"""Tokenizers for tests: tiny ones that are built here, and real ones if they are at hand."""

import functools
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = GPT2, SMOL, "google-t5/t5-small", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
MERGES = [("Ġ", "a"), ("a", "b"), ("Ċ", "Ċ"), ("Ġ", "Ġ"), ("h", "i"), ("Ġ", "hi"), (":", ":")]

_ODD = [
    *" \n\t\xa0\u3000\x85\x1c\0\x04\u2028\u180e\u200d\ufeff\ufffd▁'a1é²٣._中😀İß",
    *(
        "  ",
        "   ",
        "\r\n",
        "'s",
        "'S",
        "'ll",
        "'LL",
        "'\u017f",
        "The",
        " hi",
        "ab",
        "e\u0301",
        "2345",
    ),
    *("!?", "<e>", "<e", "<m>", "<r>", "<|endoftext|>", "<|im_end|>", "</s>", "[SEP]", "<mask>"),
]


def odd_strings(count, seed=0, longest=12):
    draws = random.Random(seed)
    return ["".join(draws.choices(_ODD, k=draws.randrange(longest))) for _ in range(count)]


def byte_level(merges=MERGES, special=("<e>",), **options):
    tokens = dict.fromkeys([*BYTES, *map("".join, merges)])
    made = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges, **options))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.add_special_tokens(list(special))
    return made


def word_piece():
    tokens = ["[UNK]", "[CLS]", "[SEP]", *"abhi1.", *(f"##{letter}" for letter in "abhi")]
    made = Tokenizer(models.WordPiece({t: n for n, t in enumerate(tokens)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.add_special_tokens(tokens[:3])
    return made


def unigram():
    draws = random.Random(0)
    tokens = ["<unk>", "</s>", *"▁abhi", "▁a", "aa", "aaa", "ab", "▁hi"]
    made = Tokenizer(models.Unigram([(token, -9 - draws.random()) for token in tokens], 0))
    made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    made.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    made.add_special_tokens(tokens[:2])
    return made


def wrapped(backend, **options):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


@functools.cache
def real(name):
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoTokenizer

    if not isinstance(try_to_load_from_cache(name, "tokenizer.json"), str):
        pytest.skip(f"{name} has not been downloaded")
    return AutoTokenizer.from_pretrained(name)


def lists(source, key="input_ids"):
    return [row.tolist() for row in source.read(range(len(source)))[key]]
