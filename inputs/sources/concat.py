"""Several sources as one, one after another."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.roles import stored_layout
from towerfeed.inputs.columns.schema import Lengths, Schema, describe
from towerfeed.inputs.sources import spans
from towerfeed.inputs.sources.access import Access, after_concat
from towerfeed.inputs.sources.derived import Extended, known_by_rows, whole_part
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.parted import PartedSource
from towerfeed.inputs.sources.source import Keys, MixturePart, Reader, Source
from towerfeed.inputs.sources.spans import SpansByKey
from towerfeed.inputs.sources.taking import Asked, Runs, Stored, Taker, Takes, merged
from towerfeed.inputs.sources.user_source import SourceLike, as_source


def common_schema(schemas: Sequence[Schema], noun: str) -> Schema:
    """The schema that holds the rows of all. Messages call each of them a `noun`."""
    common = dict(schemas[0])
    for number, schema in enumerate(schemas):
        if schema.keys() != common.keys():
            hint = "; `constants` can supply a missing one" * (noun == "part")
            raise ValueError(
                f"{noun.title()} {number} has the keys {sorted(schema)} but {noun} 0 has "
                f"{sorted(common)}. Give the {noun}s the same keys{hint}."
            )
        for name, column in schema.items():
            first = common[name]
            forms = {(c.shape, c.sparse, stored_layout(c)) for c in (first, column)}
            dtype = np.promote_types(first.dtype, column.dtype)
            kinds = {first.dtype.kind, column.dtype.kind}
            # Widening is safe. Bytes beside floats, say, are probably on different scales.
            alike = len(kinds) == 1 or kinds | {dtype.kind} in ({"i", "u"}, {"S", "O"})
            if len(forms) > 1 or not alike:
                raise ValueError(
                    f"{name!r} is {column} in {noun} {number} but {first} before it. Give every "
                    f"{noun} the same shape and kind of value."
                )
            lengths = column.lengths if column.lengths is Lengths.COMPUTED else first.lengths
            common[name] = dataclasses.replace(first, dtype=dtype, lengths=lengths)
    return common


def _same_classes(one: Source, other: Source) -> bool:
    """A user's source may hold them in a list, a tuple or an array."""
    if one.classes is None or other.classes is None:
        return one.classes is other.classes
    return list(one.classes) == list(other.classes)


class Joined(PartedSource):
    """The rows of `parts`, which have one schema."""

    def __init__(self, parts: Sequence[Source], name: str, access: Access) -> None:
        schema = common_schema([part.schema for part in parts], "source")
        super().__init__(name, schema, [len(part) for part in parts], access)
        self.made_from, self.lazy = parts, any(part.lazy for part in parts)
        if all(_same_classes(part, parts[0]) for part in parts):
            self.classes = parts[0].classes

    def open_part(self, part: int, keys: Keys) -> Reader:
        return self.made_from[part].open(keys)

    def lender(self, keys: Keys) -> Reader:
        return self._reader_by(lambda part, keys: self.made_from[part].lend(keys), keys)

    def origin(self, row: int) -> str | None:
        part, row = self.part_of(row)
        return self.made_from[part].origin(row)

    def beneath(self, row: int) -> tuple[Source, int]:
        part, row = self.part_of(row)
        return self.made_from[part], row

    def fact(self, fact: Fact) -> np.ndarray:
        return np.concatenate([part.fact(fact) for part in self.made_from])

    @property
    def shard_starts(self) -> np.ndarray:
        pairs = zip(self.made_from, self.part_starts, strict=False)
        return np.unique(np.concatenate([part.shard_starts + first for part, first in pairs]))

    def computes(self, keys: Keys = None) -> bool:
        return any(part.computes(keys) for part in self.made_from)

    def content_key(self) -> str:
        return fingerprint_of(type(self).__name__, [part.content_key() for part in self.made_from])

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        takers, before, starts = dict[int, tuple[Taker, int]](), 0, self.part_starts
        for number, part in enumerate(self.made_from):
            own = runs and runs.within(*starts[number : number + 2])
            if own is None or len(own.firsts):
                takers[number] = part.taker(keys, own, stored), before
                before += 0 if own is None else int(own.lengths.sum())

        def take(asked: Asked) -> Takes:
            numbers, parts = starts.searchsorted(asked.rows, "right") - 1, []
            for number in np.unique(numbers).tolist():
                slots, (taker, before) = np.flatnonzero(numbers == number), takers[number]
                rows, places = asked.rows[slots] - starts[number], asked.places[slots] - before
                parts.append((taker(asked._replace(rows=rows, places=places)), slots))
            return merged(parts, self.schema, asked)

        return take

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        numbers, found = self.part_starts.searchsorted(rows, "right") - 1, []
        for number in np.unique(numbers).tolist():
            slots = np.flatnonzero(numbers == number)
            own = rows[slots] - self.part_starts[number], starts[slots], stops[slots]
            found.append((self.made_from[number].spans(keys, *own), slots))
        return spans.merged(found)

    def maps(self, keys: Sequence[str]) -> bool:
        return all(part.maps(keys) for part in self.made_from)


class Concat(Joined):
    """Parts that are in memory or make chunks are shuffled as blocks, unless `in_place`."""

    def __init__(self, parts: Sequence[Source], name: str, in_place: bool = False) -> None:
        for part in parts:
            if part.schema != parts[0].schema:
                raise DataError(
                    f"{part.name} ({describe(part.schema)}) cannot follow {parts[0].name} "
                    f"({describe(parts[0].schema)}). Join only files whose rows are alike."
                )
        shares = operator.attrgetter("ratio", "main", "usage", "name", "phases")
        if len({tuple(map(shares, part.mixture_parts)) for part in parts}) > 1:
            raise ValueError(
                f"Joining {name} would lose a mixture's ratios. Join only mixtures of the same "
                "ratios, or join their parts and then mix."
            )
        access = after_concat([part.access for part in parts], parts[0].schema, in_place)
        super().__init__(parts, name, access)
        by_part = zip(*[part.mixture_parts for part in parts], strict=True)
        self.mixture_parts = tuple(self._join(alike, in_place) for alike in by_part)

    def _join(self, alike: Sequence[MixturePart], in_place: bool) -> MixturePart:
        """Mixtures with the same ratios join part by part."""
        whole = [whole_part(part, self.schema) for part in alike]
        rows = [np.asarray(p.rows, np.int64) + self.part_starts[n] for n, p in enumerate(alike)]
        source = Concat(whole, self.name, in_place)
        return dataclasses.replace(alike[0], source=source, rows=np.concatenate(rows), constants={})

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        if self.access.hashed_whole and known_by_rows(self):
            return self.fingerprint
        return fingerprint_of("concat", [part.stream_fingerprint for part in self.made_from])


def concat(sources: Sequence[SourceLike]) -> Source:
    """The rows of `sources`, which have the same keys, in turn. `index` counts through them all."""
    if not isinstance(sources, (list, tuple)) or not sources:
        raise ValueError("concat takes a list of sources, such as concat([a, b]).")
    parts = [as_source(source) for source in sources]
    named = [part for part in parts if part.classes is not None]
    for part in named:
        if not _same_classes(part, named[0]):
            raise ValueError(
                f"{named[0].name} and {part.name} have different classes, so their labels mean "
                "different things. Open both with the same `classes`."
            )
    schema = common_schema([part.schema for part in parts], "source")
    parts = [part if part.schema == schema else Extended(part, schema, {}) for part in parts]
    more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
    return Concat(parts, parts[0].name + more, in_place=True)
