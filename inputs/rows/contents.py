"""Plainer values that stand for objects of known types: wrappers, tensors, tokenizers and others.

No package is imported for this: an object of its types can exist only if it already is.
"""

import collections
import enum
import functools
import json
import logging
import operator
import os
import pathlib
import struct
import sys
import types
from typing import Any

import numpy as np

from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.files.urls import Url

_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    enum.property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    types.MethodDescriptorType: ("__name__", "__objclass__"),
    types.WrapperDescriptorType: ("__name__", "__objclass__"),
    types.MemberDescriptorType: ("__name__",),
    type(vars(collections.namedtuple("Pair", "a"))["a"]): (),
    types.GenericAlias: ("__origin__", "__args__"),
    types.NotImplementedType: (),
    types.UnionType: ("__args__",),
    struct.Struct: ("format",),
    np.vectorize: ("pyfunc", "otypes", "excluded", "signature"),
    np.ma.MaskedArray: ("data", "mask", "fill_value"),
    File: ("path", "size", "stamp"),
    RawFile: ("file", "member"),
    # These are a way to the outside, like `open`, and hold no part of the result.
    logging.Logger: (),
    logging.RootLogger: (),
    logging.LoggerAdapter: (),
    type(os.environ): (),
}
# Where a tokenizer came from, and what calls leave behind.
_INCIDENTAL = {
    *("name_or_path", "init_inputs", "init_kwargs", "files_loaded", "_processor_class", "verbose"),
    *("deprecation_warnings", "cache", "tokens_trie", "_in_target_context_manager"),
}
# What a tokenizer's backend was built from.
_IN_BACKEND = {"_tokenizer", "_vocab", "_vocab_scores", "_merges", "_should_update_post_processor"}


def is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def content_of(value: Any) -> list[object] | None:
    """All that decides what `value` does, beside its class. None if its type is not known here."""
    kind = type(value)
    if kind in _ATTRIBUTES:
        return [getattr(value, name) for name in _ATTRIBUTES[kind]]
    if issubclass(kind, enum.Enum):
        own = {name: each for name, each in vars(value).items() if not name.endswith("_")}
        return [value._name_, value._value_, own]
    if issubclass(kind, (pathlib.PurePath, Url)):
        return [str(value)]
    if kind.__module__ == "typing":
        return [getattr(value, name, None) for name in ("__origin__", "__args__", "_name")]
    if kind.__module__ == "dataclasses" and getattr(value, "__dict__", None) == {}:  # a marker
        return []
    return _of_tensor(value) or _of_tokenizer(value)


def _of_tensor(value: Any) -> list[object] | None:
    """Each rank keeps its tensors on a device of its own, so a device's number does not count."""
    if is_instance(value, "torch", "device"):
        return [value.type]
    if is_instance(value, "torch", "dtype"):
        return [str(value)]
    if is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if value.is_meta or value.is_quantized or value.layout != torch.strided:
            return None
        flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()]
    if type(value).__name__ in ("EagerTensor", "ArrayImpl"):  # TensorFlow's and JAX's
        return [np.asarray(value)]
    return None


def _of_tokenizer(value: Any) -> list[object] | None:
    if is_instance(value, "tokenizers", "Tokenizer"):
        return [_definition(value), value.encode_special_tokens]
    if is_instance(value, "tokenizers.implementations", "BaseTokenizer"):
        return [value._tokenizer]
    if is_instance(value, "tokenizers", "AddedToken"):
        return sorted(value.__getstate__().items(), key=operator.itemgetter(0))
    if is_instance(value, "sentencepiece", "SentencePieceProcessor"):
        options = {name: each for name, each in vars(value).items() if name != "this"}
        return [value.serialized_model_proto(), options]
    if not is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return None
    state = {n: v for n, v in vars(value).items() if n not in _INCIDENTAL and n[-5:] != "_file"}
    # Loading gives these as text or as AddedTokens, whose options are among the added tokens too.
    for name in state.keys() & {"_special_tokens_map", "_extra_special_tokens"}:
        state[name] = json.dumps(state[name], default=str, sort_keys=True)
    if is_instance(backend := state.get("_tokenizer"), "tokenizers", "Tokenizer"):
        state = {name: each for name, each in state.items() if name not in _IN_BACKEND}
        # Each call sets these two from its own arguments, and leaves them so.
        state["_tokenizer"] = _definition(backend, truncation=None, padding=None)
    return [dict(sorted(state.items()))]


def _definition(tokenizer: Any, **changes: None) -> object:
    """Scores are rounded, as each trip through JSON may change their last digit."""
    try:
        text = tokenizer.to_str()
    except Exception:  # It has no class of its own: a part is written in Python.
        return object()
    parsed = json.loads(text, parse_float=lambda number: float(np.float32(number)))
    return json.dumps(parsed | changes, sort_keys=True)
