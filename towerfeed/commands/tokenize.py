"""`towerfeed tokenize`: fills the cache that a program's `tokenize` or `tokenize_chat` opens."""

from collections.abc import Callable
from typing import Any

from absl.flags import FlagValues

import towerfeed
from towerfeed.inputs.files.paths import Paths, expand
from towerfeed.inputs.files.signatures import kind_of
from towerfeed.inputs.sources import facts

_READERS = {"parquet": "from_parquet", "arrow": "from_arrow"}
_LOOKED_AT = 16  # files, since a folder may start with its notes


def run(flags: FlagValues, path: Paths | None) -> None:
    if not path or not flags.tokenizer:
        raise ValueError("tokenize needs a PATH and --tokenizer=NAME, which may be a folder.")
    if flags.chat and flags.eos is not None:
        raise ValueError("--chat takes no --eos: the chat template ends each turn.")
    keys = flags.key or ["messages" if flags.chat else "text"]
    kinds = map(kind_of, expand(path)[:_LOOKED_AT])
    reader = next((_READERS[kind] for kind in kinds if kind in _READERS), "from_json")
    # Chats lie in several columns. Otherwise, others are left out, as they may not be readable.
    columns = {} if flags.chat else {"keys": list(dict.fromkeys([*keys, *(flags.keep or ())]))}
    options = {name: flags[name].value for name in ("keep", "max_length", "too_long", "folder")}
    options = {"key": keys if len(keys) > 1 else keys[0], "eos": _eos(flags.eos)} | options
    options = {name: value for name, value in options.items() if value is not None}
    call = "tokenize_chat" if flags.chat else "tokenize"
    tokenize: Callable[..., towerfeed.Source] = getattr(towerfeed, call)
    cached = tokenize(getattr(towerfeed, reader)(path, **columns), flags.tokenizer, **options)
    outputs = [name for name in cached.schema if name.endswith("input_ids")][: len(keys)]
    tokens = sum(int(cached.fact(facts.lengths(cached.schema, [name])).sum()) for name in outputs)
    source = _written(reader, [repr(path)], columns)
    print(f"{len(cached):,} rows with {tokens:,} tokens are cached. A program opens them with:")
    print(_written(call, [source, repr(flags.tokenizer)], options))


def _eos(word: str | None) -> bool | int | None:
    if word is None:
        return None
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if not word.isdecimal():
        raise ValueError(f"--eos must be true, false or a token's id, not {word!r}.")
    return int(word)


def _written(name: str, arguments: list[str], options: dict[str, Any]) -> str:
    named = (f"{option}={value!r}" for option, value in options.items())
    return f"towerfeed.{name}({', '.join([*arguments, *named])})"
