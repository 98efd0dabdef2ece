"""What `tokenize` and `tokenize_chat` share: options, rows that are too long, and the cache."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, Protocol

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.limits import MAX_ROW_BYTES
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.caching.cache import cache
from towerfeed.inputs.caching.cached import Cached
from towerfeed.inputs.caching.job import Conversion
from towerfeed.inputs.caching.piece_file import Converted
from towerfeed.inputs.columns.gather import gather_runs
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema, describe
from towerfeed.inputs.files.storage import PathLike
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.mixture import with_parts
from towerfeed.inputs.sources.source import Source

TooLong = Literal["error", "truncate", "drop"]

IGNORED = -100
MAX_TOKENS = MAX_ROW_BYTES // 4  # in a row's outputs together
_VERSION = 1  # of the rules for ids and labels, in every key
_THREADS, _PROCESSES = 6, 15  # Each thread holds a batch, and each process also a tokenizer.
_COLUMNS = {
    "input_ids": Column((None,), np.int32),
    "labels": Column((None,), np.int32, padding=IGNORED),
}


class Encoder(Protocol):
    """Makes one key's outputs. It pickles, and threads share it.

    Attributes:
        key, identity: As a Conversion's.
        frees_gil: Whether it also spreads each call over the cores, so that a few threads do.
        extras: Columns that it reads beside each key's, if the source has them.
        tail: How many last tokens of a row truncation keeps.
    """

    outputs: Sequence[str]
    extras: Sequence[str]
    key: str
    identity: str
    frees_gil: bool
    tail: int

    def columns(self, schema: Schema, key: str) -> Schema:
        """Those that it reads for `key`. Raises ValueError if they will not do."""

    def __call__(self, batch: Batch, key: str, columns: Schema) -> Mapping[str, Ragged]:
        """Outputs of equal lengths. Raises Misfit."""


@dataclasses.dataclass(frozen=True)
class Options:
    keys: tuple[str, ...]
    keep: tuple[str, ...]
    max_length: int | None
    too_long: str

    def name(self, key: str, output: str) -> str:
        return f"{key}_{output}" if len(self.keys) > 1 else output


def checked_options(
    source: Source, key: Any, keep: Any, max_length: int | None, too_long: str
) -> Options:
    keys, kept = _names("key", key), _names("keep", keep)
    if not keys:
        raise ValueError("key must name at least one column.")
    if missing := [name for name in kept if name not in source.schema]:
        raise ValueError(
            f"keep names {missing[0]!r}, but the source has {describe(source.schema)}."
        )
    if too_long not in ("error", "truncate", "drop"):
        raise ValueError(f"too_long must be 'error', 'truncate' or 'drop', not {too_long!r}.")
    if max_length is None and too_long != "error":
        raise ValueError(f"too_long={too_long!r} needs a max_length.")
    most = None if max_length is None else integer("max_length", max_length, 1, MAX_TOKENS)
    return Options(keys, kept, most, too_long)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be a column's name or a list of them, not {given!r}.")
    return tuple(dict.fromkeys(names))


def under(schema: Schema, key: str) -> Schema:
    """The column `key`, and those of its fields."""
    return {name: column for name, column in schema.items() if f"{name}/".startswith(f"{key}/")}


def cache_tokens(
    source: Source,
    encoder: Encoder,
    options: Options,
    folder: PathLike | None,
    executor: Executor | None,
) -> Source:
    """The cache of `encoder`'s outputs, or for a mixture, of each part's."""
    if source.mixture_parts:
        return with_parts(source, lambda p: cache_tokens(p, encoder, options, folder, executor))
    if options.max_length is not None and options.max_length <= encoder.tail:
        raise ValueError(f"max_length must be over {encoder.tail}, as it counts the end token.")
    others = [name for name in (*options.keep, *encoder.extras) if under(source.schema, name)]
    source = source.narrowed([*options.keys, *others])
    read = {key: encoder.columns(source.schema, key) for key in options.keys}
    made = {options.name(key, out): _COLUMNS[out] for key in read for out in encoder.outputs}
    kept = {name: source.schema[name] for name in options.keep if name in source.schema}
    for name in kept.keys() & made.keys():
        raise ValueError(f"keep names {name!r}, which is also an output. Rename it with select.")
    keys = list(dict.fromkeys([*(name for own in read.values() for name in own), *kept]))
    terms = list(options.keys), options.max_length, options.too_long
    conversion = Conversion(
        keys,
        made | kept,
        _Convert(encoder, options, read, list(kept)),
        fingerprint_of(_VERSION, encoder.key, *terms),
        fingerprint_of(encoder.identity, *terms),
        threads=_THREADS if encoder.frees_gil else 1,
        processes=0 if encoder.frees_gil and not source.computes(keys) else _PROCESSES,
    )
    cached = cache(source, folder, executor, conversion)
    assert isinstance(cached, Cached)
    _report(source, options, cached.counts)
    return cached


def _report(source: Source, options: Options, counts: Mapping[str, int]) -> None:
    of = f"of the {len(source)} rows of {source.name}"
    if long := counts.get("too long"):
        done = "Dropped" if options.too_long == "drop" else "Truncated"
        log.warning("%s %d %s, which have over %d tokens.", done, long, of, options.max_length)
    if unlabelled := counts.get("unlabelled"):
        cut = options.too_long == "truncate"
        warn(
            f"{unlabelled} {of} have no label, since the assistant says nothing in them"
            f"{' before max_length' * cut}. A batch of such rows alone has a loss of NaN. Filter "
            "them out" + (", or pass too_long='drop'." if cut else ".")
        )


@dataclasses.dataclass(frozen=True)
class _Convert:
    encoder: Encoder
    options: Options
    read: dict[str, Schema]
    keep: list[str]

    def __call__(self, batch: Batch) -> Converted:
        made: Batch = {}
        long, unlabelled = [], []
        for key, columns in self.read.items():
            outputs = self.encoder(batch, key, columns)
            long.append(self._too_long(key, outputs["input_ids"].lengths))
            if self.options.too_long == "truncate" and long[-1].any():
                outputs = {name: self._truncated(rows) for name, rows in outputs.items()}
            if (labels := outputs.get("labels")) is not None:
                unlabelled.append([(row == IGNORED).all() for row in labels])
            made |= {self.options.name(key, name): rows for name, rows in outputs.items()}
        over = np.any(long, axis=0)
        kept = ~over if self.options.too_long == "drop" else np.ones_like(over)
        tokens = kept * sum(rows.lengths for rows in made.values())
        for row in np.flatnonzero(tokens > MAX_TOKENS):
            raise Misfit(row, f"gives over {MAX_TOKENS} numbers, the most in a row. Split it up.")
        counts = collections.Counter({"too long": int(over.sum())})
        counts["unlabelled"] = int((np.any(unlabelled, axis=0) & kept).sum())
        made |= {name: batch[name] for name in self.keep}
        if not kept.all():
            made = {name: values[np.flatnonzero(kept)] for name, values in made.items()}
        return Converted(made, kept, counts)

    def _too_long(self, key: str, lengths: np.ndarray) -> np.ndarray:
        most = self.options.max_length
        long = lengths > (np.inf if most is None else most)
        if self.options.too_long == "error" and long.any():
            raise Misfit(
                long.argmax(),
                f"finds {lengths[long][0]} tokens in {key!r}, and max_length is {most}. Raise "
                "that, or pass too_long='truncate' or 'drop'.",
            )
        return long

    def _truncated(self, rows: Ragged) -> Ragged:
        lengths = rows.lengths.clip(0, self.options.max_length)
        tails = lengths.clip(0, self.encoder.tail)
        firsts = np.stack([rows.offsets[:-1], rows.offsets[1:] - tails], 1).ravel()
        runs = np.stack([lengths - tails, tails], 1).ravel()
        return Ragged.from_lengths(lengths, gather_runs(rows.values, firsts, runs))


def each_row(call: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    """`call` of each value. A ValueError of its own becomes the row's Misfit."""
    results = []
    for row, value in enumerate(values):
        try:
            results.append(call(value))
        except UnicodeError as error:
            raise Misfit(
                row,
                f"finds text that is not UTF-8, or half of a surrogate pair ({error}). Mend it "
                "in a map first, as with .decode(errors='replace').",
            ) from None
        except ValueError as error:
            raise Misfit(row, str(error)) from error.__cause__
    return results
