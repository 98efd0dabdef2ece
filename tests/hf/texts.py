"""A tiny chat model's folder, chats and corpora, so that nothing comes from a hub."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from tests.hf import models

TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant {% endif %}"
)
WORDS = ["<unknown>", "<start>", "<end>", "system", "user", "assistant", "count", "from", "no"]


def save_model(folder):
    """Its tokenizer has a token for each of WORDS, and for the numbers up to 40."""
    words = {word: id for id, word in enumerate([*WORDS, *map(str, range(41))])}
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unknown>"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=engine, bos_token="<start>", eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    models.model(initializer_range=0.02).save_pretrained(folder)


def write_lines(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def chat(first, answer=None):
    answer = answer or " ".join(map(str, range(first, first + 2 + first % 5)))
    turns = [("system", "count"), ("user", f"count from {first}"), ("assistant", answer)]
    return [{"role": role, "content": content} for role, content in turns[first % 2 :]]


def write_chats(path, count=60):
    write_lines(path, [{"messages": chat(row % 30)} for row in range(count)])


def write_pairs(path):
    write_lines(path, [{"chosen": chat(row), "rejected": chat(row, "no")} for row in range(12)])


def corpus(seed):
    random = np.random.default_rng(seed)
    rows = [random.integers(0, 41, random.integers(3, 30)) for _ in range(40)]
    return [{"text": " ".join(map(str, row))} for row in rows]
