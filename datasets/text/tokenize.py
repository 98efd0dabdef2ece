"""Text to cached token ids."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from towerfeed.datasets.text.engines import Engine, EnginesDiffer, wrapped
from towerfeed.datasets.text.token_cache import TooLong, cache_tokens, checked_options, each_row
from towerfeed.datasets.text.tokenizer import Definition, TokenizerLike, definition_of, load
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.caching.layout import default_folder
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Role, Schema, describe
from towerfeed.inputs.files import storage
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.user_source import SourceLike, as_source


def tokenize(
    source: SourceLike,
    tokenizer: TokenizerLike,
    key: str | Sequence[str] = "text",
    *,
    eos: bool | int = True,
    keep: str | Sequence[str] = (),
    max_length: int | None = None,
    too_long: TooLong = "error",
    folder: storage.PathLike | None = None,
    executor: Executor | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Ragged int32 `input_ids`, those of `tokenizer(text)`, cached as by `Source.cache`.

    Args:
        tokenizer: A name or folder that transformers knows, one of its tokenizers, or a
            `tokenizers.Tokenizer`. Padding and truncation that are set on it are ignored.
        key: The column of text. With several, the outputs are `<key>_input_ids`.
        eos: Whether to end each row with the end token, unless it does; or that token's id.
        keep: Other columns to store with the ids.
        max_length: The most tokens in a row, with the end token, which truncation keeps.
        too_long: What a longer row gets: "error", "truncate" or "drop".
    """
    rows = as_source(source)
    options = checked_options(rows, key, keep, max_length, too_long)
    definition = definition_of(load(tokenizer))
    end = _end_token(definition, eos)
    folder = storage.located(folder, storage_options, download_dir, download_limit)
    folder = storage.normalise(default_folder() if folder is None else folder, "folder")
    # Its presence tells other ranks, and later runs, that the faster engine has failed.
    note = os.path.join(folder, f"{definition.key}.slow")
    if not storage.exists(note):
        try:
            found = cache_tokens(rows, _Texts(definition, end, note), options, folder, executor)
            _check_trusted(note)
            return found
        except EnginesDiffer as error:
            with storage.write_atomically(note):
                pass
            warn(f"{error}, so all is tokenized again by `tokenizers`, which is slower.")
    return cache_tokens(rows, _Texts(definition, end, None), options, folder, executor)


def _check_trusted(note: str) -> None:
    if storage.exists(note):
        raise EnginesDiffer("fastokens gave other ids in another process")


def _end_token(definition: Definition, eos: bool | int) -> int | None:
    if definition.size > 2**31:
        raise ValueError(f"This tokenizer has the id {definition.size - 1}, which is past int32.")
    if not isinstance(eos, (bool, np.bool_)):
        return integer("eos", eos, 0, definition.size - 1)
    if not eos or definition.end is not None:
        return definition.end if eos else None
    if definition.around and definition.around[1]:
        return definition.around[1][-1]
    raise ValueError(
        "This tokenizer names no end token. Pass its id, such as "
        "eos=tokenizer.token_to_id('<|endoftext|>'), or eos=False for none."
    )


class _Texts:
    """The Encoder of plain text. Without a `note`, it uses only the definition."""

    outputs: Sequence[str] = ("input_ids",)
    extras: Sequence[str] = ()

    def __init__(self, definition: Definition, end: int | None, note: str | None) -> None:
        self._engine, self._end, self._note = Engine(definition, note is not None), end, note
        # Processes with and without the faster engine share one cache.
        self.key = fingerprint_of("text", definition.key, end, note is None)
        self.identity = fingerprint_of("text", definition.identity, end)
        self.frees_gil = definition.frees_gil
        after = definition.around[1] if definition.around else []
        self.tail = len(after) + (end is not None and after[-1:] != [end])

    def columns(self, schema: Schema, key: str) -> Schema:
        column = schema.get(key)
        if column is None or not column.is_text or column.shape:
            raise ValueError(
                f"tokenize needs one text a row in {key!r}, and the source has {describe(schema)}. "
                "Pass such a column as `key`, or make one with map. Chats need tokenize_chat."
            )
        if column.role is Role.JSON:
            raise ValueError(
                f"{key!r} is JSON text, since not all its values are strings. To tokenize them "
                f"as they are written, read it with schema={{{key!r}: bytes}}."
            )
        return {key: column}

    def __call__(self, batch: Batch, key: str, columns: Schema) -> dict[str, Ragged]:
        if self._note and not storage.is_url(self._note):  # It only stops the work sooner.
            _check_trusted(self._note)
        ids = self._engine(each_row(bytes.decode, batch[key].tolist()))
        if self._end is not None:
            lacking, filled = np.ones(len(ids), bool), ids.lengths > 0
            lacking[filled] = ids.values[ids.offsets[1:][filled] - 1] != self._end
            ids = wrapped(ids, [], [self._end], lacking)
        return {"input_ids": ids}
