"""Conversations to cached token ids, and labels on what the assistant says."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from towerfeed.datasets.text.chat_messages import (
    TOOLS,
    Chat,
    conversations,
    message_columns,
    tool_columns,
)
from towerfeed.datasets.text.chat_replies import Span, Template
from towerfeed.datasets.text.engines import MAX_UNCUT
from towerfeed.datasets.text.token_cache import (
    IGNORED,
    TooLong,
    cache_tokens,
    checked_options,
    each_row,
    under,
)
from towerfeed.datasets.text.tokenizer import (
    Serialized,
    TokenizerLike,
    definition_of,
    is_transformers,
    load,
)
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.files import storage
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.user_source import SourceLike, as_source


def tokenize_chat(
    source: SourceLike,
    tokenizer: TokenizerLike,
    key: str | Sequence[str] = "messages",
    *,
    keep: str | Sequence[str] = (),
    max_length: int | None = None,
    too_long: TooLong = "error",
    folder: storage.PathLike | None = None,
    executor: Executor | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Ragged int32 `input_ids`, those of `apply_chat_template`, and `labels`, cached.

    `labels` equal the ids on what the assistant says, up to and with its end token, and are -100
    elsewhere. A column `tools` of JSON text goes to the template as its `tools`. The other
    arguments are those of `tokenize`; truncation just cuts a row off.

    Args:
        key: Names the columns `<key>/role` and `<key>/content`, ShareGPT's `<key>/from` and
            `<key>/value`, or one of JSON text. With several, as for preference pairs, the outputs
            are `<key>_input_ids` and `<key>_labels`.
    """
    rows = as_source(source)
    folder = storage.located(folder, storage_options, download_dir, download_limit)
    options = checked_options(rows, key, keep, max_length, too_long)
    chats = _Chats(load(tokenizer))
    if not chats.extras and under(rows.schema, TOOLS):
        warn(
            f"The chat template takes no tools, so the model will not see the column {TOOLS!r}. "
            "Describe them in a system message, with map, or leave the column out with select."
        )
    return cache_tokens(rows, chats, options, folder, executor)


class _Chats:
    """The Encoder of conversations."""

    outputs: Sequence[str] = ("input_ids", "labels")
    frees_gil, tail = False, 0

    def __init__(self, tokenizer: Any) -> None:
        if not is_transformers(tokenizer) or not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                "This tokenizer has no chat template. Pass that of a model for chats, or one of "
                "transformers whose `chat_template` you have set."
            )
        if not tokenizer.is_fast:
            raise ValueError(
                f"A {type(tokenizer).__name__} does not say where its tokens lie in a text, which "
                "labels need. Pass a tokenizer that `tokenizers` backs, whose `is_fast` is True."
            )
        self._tokenizer, self._definition = tokenizer, definition_of(tokenizer)
        try:
            self._template = Template(tokenizer)
        except ValueError as error:
            raise ValueError(f"On a short conversation, tokenize_chat {error}") from error.__cause__
        if not any(self._template.ends):
            warn("The chat template puts no end token after a reply, so none is labelled.")
        sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        own_code = not tokenizer.apply_chat_template.__module__.endswith("tokenization_utils_base")
        self._doubted = sanitizes or own_code or not isinstance(self._definition, Serialized)
        self._copy: Any = None
        # A tokenizer may have another template for conversations with tools.
        both = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        self._lock, template = Lock(), "\0".join(dict.fromkeys(both))
        self.extras: Sequence[str] = [TOOLS] if re.search(r"\btools\b", template) else []
        self._has_marks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template))
        used = {
            name: str(v) for name, v in tokenizer.special_tokens_map.items() if name in template
        }
        terms = template, json.dumps(used, sort_keys=True), self._template.ends, sanitizes
        self.key = fingerprint_of("chat", self._definition.key, *terms)
        self.identity = fingerprint_of("chat", self._definition.identity, *terms)

    def columns(self, schema: Schema, key: str) -> Schema:
        return message_columns(schema, key) | (tool_columns(schema) if self.extras else {})

    def __call__(self, batch: Batch, key: str, columns: Schema) -> dict[str, Ragged]:
        ids, labels = zip(*each_row(self._encode, conversations(batch, key, columns)), strict=True)
        return {"input_ids": Ragged.from_rows(ids), "labels": Ragged.from_rows(labels)}

    def _encode(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        check_cancelled()
        template = self._template.with_tools(chat.tools)
        text = template.render(chat.messages)
        if len(text.encode()) > MAX_UNCUT:
            raise ValueError(f"finds over {MAX_UNCUT} bytes in a conversation. Filter it out.")
        try:
            found, offsets = self._definition.with_offsets(text)
        except Exception as error:  # tokenizers has no class for its errors.
            raise ValueError(f"has text that the tokenizer refuses: {error}") from None
        if self._doubted and found != self._applied(chat)["input_ids"]:
            raise ValueError(
                "cannot place the labels, as apply_chat_template's ids are not those of its text. "
                "Filter out conversations that spell special tokens."
            )
        ids = np.array(found, np.int32)
        try:
            spans = template.replies(chat.messages, text)
            said = _covered(np.array(offsets, np.int64).reshape(-1, 2), spans, text)
        except ValueError:
            if not self._has_marks:
                raise
            said = self._applied(chat, return_assistant_tokens_mask=True)["assistant_masks"]
        return ids, np.where(said, ids, np.int32(IGNORED))

    def _applied(self, chat: Chat, **options: bool) -> Any:
        """On a copy, since a call turns off the padding and truncation that were set."""
        with self._lock:
            if self._copy is None:
                self._copy = copy.deepcopy(self._tokenizer)
            return self._copy.apply_chat_template(chat.messages, tools=chat.tools, **options)


def _covered(offsets: np.ndarray, spans: list[Span], text: str) -> np.ndarray:
    """The tokens that hold any of a span, but for those that take only spaces from its edge."""
    covered, (starts, stops) = np.zeros(len(offsets), bool), offsets.T
    for start, stop in spans:
        first, end = stops.searchsorted(start, "right"), starts.searchsorted(stop)
        if start == stop or first >= end:
            continue
        covered[first:end] = True
        for edge in (first, end - 1):
            a, b = offsets[edge]
            if not text[max(a, start) : min(b, stop)].strip() and text[a:b].strip():
                covered[edge] = False
    return covered
