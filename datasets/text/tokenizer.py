"""A user's tokenizer, in any form: what it is known by, and the ids that it defines."""

from __future__ import annotations

import functools
import json
import marshal
import os
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xxhash

from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.rows.contents import is_instance
from towerfeed.inputs.rows.identity import value_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of

if TYPE_CHECKING:
    import tokenizers
    import transformers

TokenizerLike: TypeAlias = (
    "str | os.PathLike[str] | transformers.PreTrainedTokenizerBase | tokenizers.Tokenizer"
)

_BASE = "transformers.tokenization_utils_base"
# A class that has one of these for itself may do more than call its backend.
_CALLS = {"__call__", "_encode_plus", "_batch_encode_plus", "_switch_to_input_mode"}
_PLAIN = {_BASE, *(f"transformers.tokenization_utils_{end}" for end in ("tokenizers", "fast"))}
_STEPS = "normalizer", "pre_tokenizer", "post_processor"
_MARK = 2**32 - 1


def load(given: TokenizerLike) -> Any:
    """A tokenizer of transformers or of tokenizers."""
    if is_instance(given, "tokenizers.implementations", "BaseTokenizer"):
        return given._tokenizer  # type: ignore[union-attr]
    if is_instance(given, "tokenizers", "Tokenizer") or is_transformers(given):
        return given
    if not isinstance(given, (str, os.PathLike)):
        raise ValueError(
            "tokenizer must be a name or folder that transformers knows, one of its tokenizers, "
            f"or a tokenizers.Tokenizer, not a {type(given).__name__}. For any other, use "
            "source.map(...).cache()."
        )
    name = os.path.expanduser(given)
    if os.path.isfile(name):
        raise ValueError(
            f"{name} is a file. Pass its folder, or tokenizers.Tokenizer.from_file({name!r})."
        )
    return _from_pretrained(name) if os.path.isdir(name) else _from_hub(name)


def _from_pretrained(name: str) -> Any:
    auto = optional("transformers", "text").AutoTokenizer
    try:
        loaded = auto.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each kind of file and tokenizer fails in a way of its own.
        raise DataError(
            f"transformers cannot load the tokenizer {name!r}. Check the name or folder. If it "
            f"needs code of its own, load it yourself and pass the object. It said: {error}"
        ) from error
    if len(loaded) <= len(loaded.get_added_vocab()):  # What a model's config alone gives.
        raise DataError(f"{name} has no vocabulary. Save the tokenizer there with save_pretrained.")
    return loaded


_from_hub = functools.lru_cache(2)(_from_pretrained)  # Unlike a folder's, it stays as it is.


def is_transformers(tokenizer: object) -> bool:
    return is_instance(tokenizer, _BASE, "PreTrainedTokenizerBase")


def definition_of(tokenizer: Any) -> Definition:
    """Of what `load` gave, as it is now."""
    if is_transformers(tokenizer):
        classes = [kind for kind in type(tokenizer).__mro__ if kind.__module__ not in _PLAIN]
        if not tokenizer.is_fast or any(_CALLS & vars(kind).keys() for kind in classes):
            return Called(tokenizer)
        return Serialized(
            tokenizer.backend_tokenizer, tokenizer.split_special_tokens, _end_of(tokenizer)
        )
    return Serialized(tokenizer, tokenizer.encode_special_tokens, None)


def _end_of(tokenizer: Any) -> int | None:
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


class Definition:
    """What gives the right ids. It pickles, and threads share it.

    Attributes:
        key: Changes whenever the ids may.
        identity: What saved states hold. It outlasts the libraries' releases.
        end: The id of the token that it names as its end, if any.
        size: One more than its largest id.
    """

    key: str
    identity: str
    end: int | None
    size: int
    frees_gil = False

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        """`special` is whether to add the tokens that it puts around a text."""
        raise NotImplementedError

    def with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids with nothing added, and each one's start and stop in `text`."""
        raise NotImplementedError

    @property
    def around(self) -> tuple[list[int], list[int]] | None:
        """The ids that it puts before and after any text. None if it does something else."""
        raise NotImplementedError


class Serialized(Definition):
    """A tokenizer that its JSON describes in full. The user's own object is never changed.

    Attributes:
        parts: The parsed JSON, without the vocabulary and the merges.
        split_special: Whether special tokens in a text count as plain text.
    """

    frees_gil = True

    def __init__(self, backend: Any, split_special: bool, end: int | None) -> None:
        try:
            self.text: str = backend.to_str()
        except Exception as error:  # It has no class of its own.
            raise ValueError(
                "A part of this tokenizer is written in Python, so its content cannot be known. "
                "Call it in source.map(..., version=1).cache()."
            ) from error
        self.split_special, self.end = bool(split_special), end
        # Merges come last. Parsed, they are lists enough to set off a full garbage collection.
        head, has_merges, merges = self.text.partition(',"merges":[')
        self.parts = parts = json.loads(head + "}}" if has_merges else head)
        model, added = parts["model"], parts["added_tokens"]
        if model.get("dropout") or model.get("alpha"):
            raise ValueError(
                "This tokenizer draws its tokens at random, so they cannot be cached. Turn its "
                "dropout or sampling off, or call it in a transforms.MapRows step."
            )
        vocabulary = model.pop("vocab")
        if isinstance(vocabulary, dict):
            tokens, numbers = list(vocabulary), np.array(list(vocabulary.values()), np.int64)
            largest = int(numbers.max(initial=0))
        else:
            tokens, largest = [pair[0] for pair in vocabulary], len(vocabulary) - 1
            numbers = np.array([pair[1] for pair in vocabulary], np.float64)
        self.size = max([largest, *(token["id"] for token in added)]) + 1
        settings = [_set(each) for each in (model, added, *map(parts.get, _STEPS))]
        words = xxhash.xxh3_128_hexdigest(marshal.dumps([tokens, merges or None], 2))
        known = words, json.dumps(settings, sort_keys=True), self.split_special
        # A trip through JSON may change a score's last digit.
        rounded = numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers
        self.identity = fingerprint_of(*known, rounded)
        self.key = fingerprint_of(*known, numbers, optional("tokenizers", "text").__version__)
        as_is = not (parts["padding"] or parts["truncation"])
        as_is &= backend.encode_special_tokens == self.split_special
        self._backend, self._lock = backend if as_is else None, Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Backends are loaded anew, as their own pickles are not exact."""
        return {name: v for name, v in vars(self).items() if name != "_bare"} | {"_backend": None}

    @property
    def backend(self) -> Any:
        with self._lock:
            if self._backend is None:
                self._backend = self._load()
            return self._backend

    def _load(self) -> Any:
        library = optional("tokenizers", "text")
        backend = library.Tokenizer.from_str(self.text)
        if self.parts["model"]["type"] == "Unigram":  # Python reads scores exactly; ties need that.
            model = json.loads(self.text)["model"]
            scored = list(map(tuple, model["vocab"]))
            backend.model = library.models.Unigram(scored, model["unk_id"], model["byte_fallback"])
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = self.split_special
        return backend

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        found = self.backend.encode_batch_fast(texts, add_special_tokens=special)
        return [each.ids for each in found]

    def bare_text(self) -> str:
        """The JSON of a tokenizer that adds nothing to the ids, and takes nothing away."""
        head = self.parts | dict.fromkeys(["post_processor", "decoder", "padding", "truncation"])
        del head["model"]  # It comes last, and is too large to write again.
        return json.dumps(head)[:-1] + self.text[self.text.rindex(',"model":{') :]

    @functools.cached_property
    def _bare(self) -> Any:
        """A post-processor may trim the spaces off offsets."""
        backend = self._load()
        backend.post_processor = None
        return backend

    def with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        [found] = self._bare.encode_batch([text], add_special_tokens=False)
        return found.ids, found.offsets

    @functools.cached_property
    def around(self) -> tuple[list[int], list[int]] | None:
        library = optional("tokenizers", "text")
        alone = json.loads(library.Tokenizer(library.models.BPE()).to_str())
        alone["post_processor"] = self.parts["post_processor"]
        processor = library.Tokenizer.from_str(json.dumps(alone))
        marked = processor.encode("", add_special_tokens=False)
        marked.pad(1, pad_id=_MARK)
        return _around(processor.post_process(marked).ids, [_MARK])


class Called(Definition):
    """A tokenizer of transformers that has code of its own, such as those without a backend."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.end = tokenizer, _end_of(tokenizer)
        probe, vocabulary = tokenizer("A text.")["input_ids"], tokenizer.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.key = value_key(tokenizer, "the tokenizer")
        self.identity = fingerprint_of(json.dumps([sorted(vocabulary.items()), probe]))

    def encode(self, texts: list[str], special: bool) -> list[list[int]]:
        call = functools.partial(self._tokenizer, add_special_tokens=special, verbose=False)
        return [call(text)["input_ids"] for text in texts]

    def with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self._tokenizer(text, **options)
        return found["input_ids"], found["offset_mapping"]

    @functools.cached_property
    def around(self) -> tuple[list[int], list[int]] | None:
        return _around(self.encode(["a"], True)[0], self.encode(["a"], False)[0])


def _around(whole: list[int], inner: list[int]) -> tuple[list[int], list[int]] | None:
    places = [at for at in range(len(whole)) if whole[at : at + len(inner)] == inner]
    return (whole[: places[0]], whole[places[0] + len(inner) :]) if len(places) == 1 else None


def _set(value: Any) -> Any:
    """Without the options that are off, as a later release of tokenizers may list more."""
    if isinstance(value, dict):
        return {k: _set(v) for k, v in value.items() if not (v is None or v is False)}
    return list(map(_set, value)) if isinstance(value, list) else value
