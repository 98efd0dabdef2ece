"""A source's rows, in its order, with other columns, which are made as rows are taken."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.columns.batches import mean_row_bytes
from towerfeed.inputs.columns.roles import column_with, in_place_of
from towerfeed.inputs.columns.schema import Batch, Role, Schema, Take
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import RowNumbers
from towerfeed.inputs.sources.arrays import from_arrays
from towerfeed.inputs.sources.derived import Derived, whole_part
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, MixturePart, Read, Source, Table
from towerfeed.inputs.sources.spans import SpansByKey
from towerfeed.inputs.sources.subset import Subset
from towerfeed.inputs.sources.taking import (
    FAILED,
    Asked,
    Runs,
    Stored,
    Taker,
    Takes,
    errors_in,
    failed,
    gathered,
    in_place,
)
from towerfeed.inputs.sources.user_source import as_source


class Lazy(Derived):
    """`passed` gives the base's name for each column that is the base's own.

    A subclass defines `_complete` and, if its other columns are made from the base's, `_inputs`.
    """

    def __init__(self, base: Source, schema: Schema, passed: Mapping[str, str]) -> None:
        self._passed = passed
        super().__init__(base, None, schema, base.access)
        self.lazy = True

    def _inputs(self, keys: Sequence[str]) -> Sequence[str]:
        """The base's columns from which `keys`, none of which is passed, are made."""
        return ()

    def _complete(self, takes: Takes, asked: Asked) -> Takes:
        """The columns that are not passed, given their `_inputs`."""
        raise NotImplementedError

    def _own(self, keys: Keys) -> list[str]:
        return [name for name in self.names(keys) if name not in self._passed]

    def _needs(self, keys: Keys) -> list[str]:
        passed = [self._passed[name] for name in self.names(keys) if name in self._passed]
        own = self._own(keys)
        return list(dict.fromkeys([*passed, *(self._inputs(own) if own else ())]))

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        return self._taker_over(keys, self._base.taker(self._needs(keys), runs, stored))

    def _taker_over(self, keys: Sequence[str], take_base: Taker) -> Taker:
        def take(asked: Asked) -> Takes:
            rows, places, wanted, means = asked
            needs, own = usual if wanted == keys else (self._needs(wanted), self._own(wanted))
            takes, used = take_base(Asked(rows, places, needs, means)), set[str]()
            made = self._complete(takes, Asked(rows, places, own, means)) if own else {}
            for name in wanted:
                if (old := self._passed.get(name)) is not None:
                    made[name] = by_row(takes[old], len(rows)) if old in used else takes[old]
                    used.add(old)
            if FAILED in takes:
                made |= failed(errors_in(made) | errors_in(takes), len(rows))
            return made

        usual = self._needs(keys), self._own(keys)
        return take

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        names, needs = self.names(keys), self._needs(keys)

        def read_rows(rows: np.ndarray) -> Batch:
            given, count = read(rows), len(rows)
            if not self._own(keys):
                return {name: given[self._passed[name]] for name in names}
            takes = {name: Take(given[name], np.arange(count)) for name in needs}
            made = self._complete(takes, Asked(rows, rows, self._own(keys)))
            return {
                name: given[self._passed[name]]
                if name in self._passed
                else gathered(made[name], self.schema[name], count)
                for name in names
            }

        with self._base.open(needs) if needs else contextlib.nullcontext(lambda _: {}) as read:
            yield read_rows

    def computes(self, keys: Keys = None) -> bool:
        needs = self._needs(keys)
        return bool(needs) and self._base.computes(needs)

    def fact(self, fact: Fact) -> np.ndarray:
        if self._own(fact.keys):
            return super().fact(fact)
        return self._base.fact(fact.renamed({key: self._passed[key] for key in fact.keys}))

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        if self._own(keys):
            return super().spans(keys, rows, starts, stops)
        found = self._base.spans(self._needs(keys), rows, starts, stops)
        return {key: found[self._passed[key]] for key in keys}

    def maps(self, keys: Sequence[str]) -> bool:
        return not self._own(keys) and self._base.maps(self._needs(keys))


class Layers(NamedTuple):
    """Some columns of a source, as `taker(take)` over a `take` of the columns `keys` of `base`."""

    base: Source
    keys: Sequence[str]
    taker: Callable[[Taker], Taker]


def layers(source: Source, keys: Sequence[str]) -> Layers:
    """Down to the first source that is not Lazy, whose rows are the same."""
    if not isinstance(source, Lazy):
        return Layers(source, keys, lambda take: take)
    base, needs, beneath = layers(source._base, source._needs(keys))
    return Layers(base, needs, lambda take: source._taker_over(keys, beneath(take)))


def by_row(take: Take, count: int) -> Take:
    """A Take whose table no batch will own, and whose `rows` can be picked from."""
    return take if take.rows is not None else Take(take.values(), np.arange(count))


def column_names(source: Source, keys: Any, method: str) -> list[str]:
    """The columns in `keys`, which is a name or a list of them."""
    if not isinstance(keys, str) and not hasattr(keys, "__iter__"):
        raise ValueError(f"The keys of {method} must be a list of column names, not {keys!r:.80}.")
    names = [keys] if isinstance(keys, str) else list(keys)
    for name in names:
        if not isinstance(name, str) or name not in source.schema:
            close = difflib.get_close_matches(str(name), list(source.schema), 1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise ValueError(
                f"{method} asks for {name!r}, which {source.name} lacks. {hint}Its columns are "
                f"{list(source.schema)}."
            )
    if not names:
        raise ValueError(f"The keys of {method} are empty. Name some of {list(source.schema)}.")
    return source.names(names) if isinstance(keys, (set, frozenset)) else names


class Selected(Lazy):
    """Some of the base's columns, given as {new name: old name}."""

    def __init__(self, base: Source, names: Mapping[str, str]) -> None:
        super().__init__(base, {new: base.schema[old] for new, old in names.items()}, names)

    def _over(self, base: Source, rows: np.ndarray | None) -> Source:
        return Selected(base, self._passed)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint_of("select", self._base.stream_fingerprint, sorted(self._passed.items()))

    def content_key(self) -> str:
        return fingerprint_of("select", self._base.content_key(), list(self._passed.items()))

    def narrowed(self, keys: Sequence[str]) -> Source:
        same = all(self._passed.get(key) == key for key in keys)
        found = self._base.narrowed(keys) if same else self
        return self if found is self._base else found


def select(source: Source, keys: str | Sequence[str] | Mapping[str, str]) -> Source:
    if not isinstance(keys, Mapping):
        return Selected(source, {name: name for name in column_names(source, keys, "select")})
    swapped = [old for old, new in keys.items() if old in source.schema and isinstance(new, str)]
    if wrong := [old for old in swapped if keys[old] not in source.schema]:
        raise ValueError(
            f"{source.name} has no column {keys[wrong[0]]!r}. select takes {{new name: old name}}, "
            f"as in {{{keys[wrong[0]]!r}: {wrong[0]!r}}}. Its columns are {list(source.schema)}."
        )
    column_names(source, keys.values(), "select")
    return Selected(source, dict(keys))


class Beside(Lazy):
    """The base's columns and those of `other`, which is read singly or else held in memory."""

    def __init__(self, base: Source, other: Source) -> None:
        self._other = other
        kept = {name: name for name in base.schema if name not in other.schema}
        own = {n: in_place_of(base.schema.get(n), c) for n, c in other.schema.items()}
        super().__init__(base, base.schema | own, kept)
        self.made_from = [base, other]
        if column_with(self.schema, Role.LABEL) in other.schema:
            self.classes = base.classes if other.classes is None else other.classes

    def _push_into(self, part: MixturePart, rows: RowNumbers | None) -> MixturePart:
        source = Beside(whole_part(part, self._base.schema), Subset(self._other, part.rows))
        return dataclasses.replace(part, source=source, constants={})

    def _complete(self, takes: Takes, asked: Asked) -> Takes:
        other = self._other if self._other.access.singly else self._other.in_memory()
        return other.taker(asked.keys, None, in_place)(asked)

    @property
    def taken_bytes(self) -> int:
        return self._base.taken_bytes + self._other.taken_bytes

    @property
    def slow(self) -> bool:
        return super().slow or self._other.access.singly

    def computes(self, keys: Keys = None) -> bool:
        own = self._own(keys)
        return super().computes(keys) or (bool(own) and self._other.computes(own))

    def fact(self, fact: Fact) -> np.ndarray:
        theirs = len(self._own(fact.keys)) == len(fact.keys)
        return self._other.fact(fact) if theirs else super().fact(fact)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint_of("beside", [source.stream_fingerprint for source in self.made_from])

    def content_key(self) -> str:
        return fingerprint_of("beside", [source.content_key() for source in self.made_from])


def _can_be_held(source: Source) -> bool:
    if source.loaded or not source.access.stable:
        return source.loaded
    if source.access.fits or source.computes() or not source.lazy:
        return source.access.fits
    with source.open() as read:  # Its `row_bytes` count the columns that were left out.
        size = mean_row_bytes(read(source.sample_rows()), source.schema)
    return size * len(source) <= blocks.MEMORY_LIMIT


def with_columns(source: Source, given: Any) -> Source:
    other = from_arrays(given) if isinstance(given, Mapping) else as_source(given)
    if isinstance(other, Table) and not other.access.fits:  # Such as a memmap: any row is at hand.
        other = Table(other.columns, other.schema)
    if len(other) != len(source):
        raise ValueError(
            f"with_columns puts rows side by side, and {source.name} has {len(source)} but "
            f"{other.name} has {len(other)}. Give it one row for each, in the same order."
        )
    if not other.access.singly and not _can_be_held(other):
        raise ValueError(
            f"with_columns wants any row of {other.name} at any time, but that is read "
            f"{other.access.how.value}, and cannot be held in memory. Pass "
            "other.select(keys).cache() with only the columns that you need: that is held up to 2 "
            "GiB, and read singly if its rows are large. Or call other.with_columns(source)."
        )
    return Beside(source, other)
