"""What decides a tokenizer's output, apart from where it was loaded from and how it was used."""

import json
import sys
from typing import Any

# Where it came from, and what calls leave behind.
_INCIDENTAL = {
    "name_or_path",
    "init_inputs",
    "init_kwargs",
    "deprecation_warnings",
    "verbose",
    "cache",
    "tokens_trie",
    "files_loaded",
    "_in_target_context_manager",
    "_processor_class",
    "_tokenizer",
}


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class whose module there is no need to import."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def content_of(value: Any) -> object:
    """Values that stand for a tokenizer or a part of one. None for anything else."""
    if is_instance(value, "tokenizers", "Tokenizer"):
        return _definition(value), value.encode_special_tokens
    if is_instance(value, "tokenizers.implementations", "BaseTokenizer"):
        return [value._tokenizer]
    if is_instance(value, "tokenizers", "AddedToken"):
        return sorted(value.__getstate__().items())
    if is_instance(value, "sentencepiece", "SentencePieceProcessor"):
        options = {name: each for name, each in vars(value).items() if name != "this"}
        return value.serialized_model_proto(), options
    if not is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return None
    state = {
        name: each
        for name, each in sorted(vars(value).items())
        if name not in _INCIDENTAL and not name.endswith("_file")
    }
    backend = vars(value).get("_tokenizer")
    if not is_instance(backend, "tokenizers", "Tokenizer"):
        return state, backend
    # Each call sets these two from its own arguments, and leaves them so.
    return state, _definition(backend, truncation=None, padding=None)


def _definition(tokenizer: Any, **changes: None) -> object:
    try:
        text = tokenizer.to_str()
    except Exception:  # It has no class of its own: a part is written in Python.
        return object()
    return json.dumps(json.loads(text) | changes, sort_keys=True)
