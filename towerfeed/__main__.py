"""Looks at data as a training program would see it.

Usage: towerfeed COMMAND PATH [flags]           for photos, records, shards or tables
       towerfeed COMMAND --data_dir=D [flags]   for MNIST and the other named data sets

  info     What was found and why: rows, shapes and class counts.
  show     Draws one step, as each tower gets it, to --output.
  verify   Checks every checksum, count and photo. Exits with 1 if anything is damaged.
  bench    Measures the rate of the feed.
  index    Stores the index of PATH's shards beside them, for other machines to use.
  tokenize Caches the ids of PATH's text or chats, by --tokenizer, for a program to open.
  cache    Lists what is cached, in your cache folder or in PATH. --remove removes entries.
  check    Tests each installed framework on this machine's devices. It needs no data.
"""

import importlib
import json
import sys
from typing import Any

from absl import flags

from towerfeed.flags import define_input_flags, program
from towerfeed.inputs.files import storage

_COMMANDS = ("info", "show", "verify", "bench", "index", "tokenize", "cache", "check")


def define_flags(values: flags.FlagValues) -> None:
    define_input_flags(values)
    own: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("split", None, "train or test; show and bench use train.", **own)
    flags.DEFINE_string("table", None, "One of several tables in a folder of records.", **own)
    flags.DEFINE_integer("step", 0, "show: the step to draw.", 0, **own)
    flags.DEFINE_string("output", "grid.png", "show: the picture to write.", **own)
    flags.DEFINE_list("remove", None, "cache: the names of the entries to remove, or all.", **own)
    flags.DEFINE_float("seconds", 3, "bench, check: how long to measure.", 0.01, **own)
    flags.DEFINE_string("tokenizer", None, "tokenize: a name or a folder.", **own)
    flags.DEFINE_bool("chat", False, "tokenize: the rows are conversations.", **own)
    flags.DEFINE_list("key", None, "tokenize: the columns; text, or messages, by default.", **own)
    flags.DEFINE_list("keep", None, "tokenize: other columns to store.", **own)
    flags.DEFINE_string("eos", None, "tokenize: true, false, or the end token's id.", **own)
    flags.DEFINE_integer("max_length", None, "tokenize: the most tokens in a row.", **own)
    flags.DEFINE_string("too_long", None, "tokenize: error, truncate or drop.", **own)
    flags.DEFINE_string("folder", None, "tokenize: where to cache.", **own)
    flags.DEFINE_string("storage_options", None, "For URLs: their store's, as JSON.", **own)
    flags.DEFINE_string("download_dir", None, "For URLs: where to keep what is fetched.", **own)


def _located(values: flags.FlagValues, paths: list[str]) -> list[str]:
    """The paths, and the flags that are paths, with the options for URLs."""
    try:
        options = json.loads(values.storage_options or "{}") | {}
    except (ValueError, TypeError):  # Its text may hold a key.
        raise ValueError("""--storage_options must be JSON, such as '{"anon": true}'.""") from None
    for flag in (values["data_dir"], values["folder"]):
        flag.value = storage.located(flag.value, options, values.download_dir)
    return storage.located(paths, options, values.download_dir)


def run(values: flags.FlagValues, words: list[str]) -> int | None:
    if not words or words[0] not in _COMMANDS:
        unexpected = f"Unexpected argument {words[0]!r}. " if words else ""
        raise ValueError(f"{unexpected}Name a command: {', '.join(_COMMANDS)}. See --help.")
    name, paths = words[0], _located(values, words[1:])
    path = paths[0] if len(paths) == 1 else paths or None
    if name == "check" and paths:
        raise ValueError(f"check needs no data. To check {paths[0]}, use verify.")
    command = importlib.import_module(f"towerfeed.commands.{name}")
    if name == "check":
        return command.run(values)
    if name == "cache":
        return command.run(values, paths)
    if name == "tokenize":
        return command.run(values, path)
    if name == "index":
        if not (path := path or values.data_dir):
            raise ValueError("index needs a PATH: the shards' folder, or a glob.")
        return command.run(values, path)
    return importlib.import_module("towerfeed.commands.target").run(command, values, path)


def main() -> None:
    define_flags(flags.FLAGS)
    argv = sys.argv if sys.argv[1:] else [*sys.argv, "--help"]
    program.run_with_words(lambda words: run(flags.FLAGS, words), __doc__, argv)


if __name__ == "__main__":
    main()
