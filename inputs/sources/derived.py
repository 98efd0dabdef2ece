"""Sources made from another's rows, without copying them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import declared
from towerfeed.inputs.columns.kind import in_order
from towerfeed.inputs.columns.schema import Batch, Schema, Take
from towerfeed.inputs.rows.identity import function_key
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import Access, RowNumbers, find_rows, rows_at, rows_below
from towerfeed.inputs.sources.content import arrays_key, schema_key
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.parted import read_in_groups
from towerfeed.inputs.sources.source import Keys, MixturePart, Read, Source
from towerfeed.inputs.sources.spans import SpansByKey
from towerfeed.inputs.sources.taking import Asked, Runs, Stored, Taker, Takes


class Derived(Source):
    """Some `rows` of `base`, or with None all of them with other columns.

    All that it inherits is passed on here. Over a mixture, a subclass must define `_over`.
    """

    def __init__(
        self, base: Source, rows: RowNumbers | None, schema: Schema, access: Access
    ) -> None:
        self._rows = range(len(base)) if rows is None else rows
        super().__init__(base.name, schema, len(self._rows), access)
        self._base, self.made_from, self.classes = base, [base], base.classes
        self.mixture_parts = tuple(self._push_into(part, rows) for part in base.mixture_parts)

    def _over(self, base: Source, rows: np.ndarray | None) -> Source:
        """The same kind of source, made from another `base`."""
        raise NotImplementedError

    def _push_into(self, part: MixturePart, rows: RowNumbers | None) -> MixturePart:
        """Each part is derived as the whole is, so the mixture keeps its ratios."""
        if rows is None:
            source = self._over(whole_part(part, self._base.schema), None)
            return dataclasses.replace(part, source=source, constants={})
        places, own = find_rows(part.rows, np.asarray(rows, np.int64))
        return dataclasses.replace(part, source=self._over(part.source, own), rows=places)

    def index(self, rows: np.ndarray) -> np.ndarray:
        return self._base.index(rows_at(self._rows, rows))

    def origin(self, row: int) -> str | None:
        return self._base.origin(int(self._rows[row]))

    def beneath(self, row: int) -> tuple[Source, int]:
        return self._base, int(self._rows[row])

    @property
    def shard_starts(self) -> np.ndarray:
        if not isinstance(self._rows, range) and not in_order(self._rows):
            return super().shard_starts
        return np.union1d(rows_below(self._rows, self._base.shard_starts), [0, len(self)])

    def computes(self, keys: Keys = None) -> bool:
        return self._base.computes(keys)

    def fact(self, fact: Fact) -> np.ndarray:
        if not self.mixture_parts or not (fact.costly or self.computes(fact.keys)):
            return super().fact(fact)
        parts = [part for part in self.mixture_parts if len(part.source)]
        found = np.concatenate([whole_part(part, self.schema).fact(fact) for part in parts])
        return found[np.argsort(np.concatenate([np.asarray(part.rows) for part in parts]))]

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        if self._base.access.hashed_whole and self.access.hashed_whole and known_by_rows(self):
            return self.fingerprint
        whole = isinstance(self._rows, range) and len(self) == len(self._base)
        if whole and self.schema != self._base.schema:
            return fingerprint_of(self._base.stream_fingerprint, schema_parts(self.schema))
        return fingerprint_of(self._base.stream_fingerprint, np.asarray(self._rows))


class Mapped(Derived):
    """`function(batch)` of a source's rows. The function must pickle."""

    def __init__(
        self, name: str, schema: Schema, function: Callable[[Batch], Batch], base: Source
    ) -> None:
        self._function = function
        super().__init__(base, None, schema, base.access.after_map(schema))
        self.name = name

    def _over(self, base: Source, rows: np.ndarray | None) -> Source:
        return Mapped(self.name, self.schema, self._function, base)

    def _needs(self, keys: Keys) -> Keys:
        return None

    def computes(self, keys: Keys = None) -> bool:
        return self._base.computes(self._needs(keys))

    def content_key(self) -> str:
        function = function_key(self._function, "towerfeed's own")
        return fingerprint_of(self._base.content_key(), function, schema_key(self.schema))

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        # A block of the base at a time: the function may shrink rows a great deal.
        starts = blocks.starts(len(self), self._base.row_bytes)
        with self._base.open(self._needs(keys)) as read:
            yield lambda rows: read_in_groups(starts, rows, lambda _, r: self._function(read(r)))


def _rename(names: Mapping[str, str], columns: Batch) -> Batch:
    return {names[name]: column for name, column in columns.items()}


class Renamed(Mapped):
    """A source whose columns have the new `names`, given as {old: new} for all of them."""

    def __init__(self, base: Source, names: Mapping[str, str]) -> None:
        rename = functools.partial(_rename, names)
        super().__init__(base.name, rename(base.schema), rename, base)
        self._names = names

    def _needs(self, keys: Keys) -> Keys:
        return keys and [old for old, new in self._names.items() if new in keys]


class Extended(Derived):
    """A source with a larger `schema`: wider types, and `constants`, which are one-row tables."""

    def __init__(self, base: Source, schema: Schema, constants: Batch) -> None:
        self._constants = constants
        super().__init__(base, None, schema, base.access)
        self.lazy = base.lazy

    def _over(self, base: Source, rows: np.ndarray | None) -> Source:
        return Extended(base, self.schema, self._constants)

    def _own(self, keys: Keys) -> list[str]:
        return [name for name in self.names(keys) if name not in self._constants]

    def _with_constants(self, takes: Takes, count: int) -> Takes:
        first = np.zeros(count, np.int64)
        return takes | {name: Take(table, first) for name, table in self._constants.items()}

    def computes(self, keys: Keys = None) -> bool:
        return self._base.computes(self._own(keys))

    def content_key(self) -> str:
        constants = arrays_key(self._constants)
        return fingerprint_of(self._base.content_key(), constants, schema_key(self.schema))

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        def extend(asked: Asked) -> Takes:
            takes = take(asked._replace(keys=self._own(asked.keys)))
            return self._with_constants(takes, len(asked.rows))

        take = self._base.taker(self._own(keys), runs, stored)
        return extend

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        forward = self._constants.keys().isdisjoint(keys)
        return (self._base.spans if forward else super().spans)(keys, rows, starts, stops)

    def maps(self, keys: Sequence[str]) -> bool:
        return self._constants.keys().isdisjoint(keys) and self._base.maps(keys)

    def fact(self, fact: Fact) -> np.ndarray:
        forward = self._constants.keys().isdisjoint(fact.keys)
        return self._base.fact(fact) if forward else super().fact(fact)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return self._with_constants(self._base.take(rows), len(rows))

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        def extend(rows: np.ndarray) -> Batch:
            batch = {name: table.repeat(len(rows), 0) for name, table in self._constants.items()}
            batch |= read(rows) if own else {}
            # Text is left as it is held: at the mixture's width it could be far larger.
            numbers = {name: batch[name] for name in names if not self.schema[name].is_text}
            return {name: batch[name] for name in names} | declared(numbers, self.schema)

        names, own = self.names(keys), self._own(keys)
        with self._base.open(None if keys is None else own) as read:
            yield extend


class _WholePart(Extended):
    """A state knows a part by its own rows, whatever other parts the mixture has."""

    @property
    def stream_fingerprint(self) -> str:
        return self._base.stream_fingerprint


def known_by_rows(source: Source) -> bool:
    """Whether a state may hash its rows: no function makes them, and none has a part's number."""
    return not source.computes() and not _has_part(source)


def _has_part(source: Source) -> bool:
    return isinstance(source, _WholePart) or any(map(_has_part, source.made_from))


def whole_part(part: MixturePart, schema: Schema) -> Source:
    """A part's rows with all the columns, in `schema`, of its mixture."""
    return _WholePart(part.source, schema, part.constants)


class SideBySide(Derived):
    """The columns of equally long sources that are read in blocks."""

    def __init__(self, *sources: Source) -> None:
        first = sources[0]
        for source in sources:
            if len(source) != len(first):
                raise DataError(
                    f"{first.name} has {len(first)} rows but {source.name} has {len(source)}, so "
                    "they do not belong together. Replace the one that is from another set."
                )
        schema = {name: column for source in sources for name, column in source.schema.items()}
        access = Access(threads=min(source.access.threads for source in sources))
        super().__init__(first, None, schema, access)
        self.made_from = sources

    def content_key(self) -> str:
        return fingerprint_of("side by side", [source.content_key() for source in self.made_from])

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        wanted = [s for s in self.made_from if keys is None or not s.schema.keys().isdisjoint(keys)]
        with contextlib.ExitStack() as stack:
            reads = [stack.enter_context(source.open()) for source in wanted]
            yield lambda rows: {n: v for read in reads for n, v in read(rows).items()}
