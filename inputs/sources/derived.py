"""Sources made from another's rows, without copying them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import declared
from towerfeed.inputs.columns.schema import Batch, Schema, Take
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import Access, RowNumbers, find_rows, rows_at
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.parted import read_in_groups
from towerfeed.inputs.sources.source import Keys, Located, MixturePart, Read, Source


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
            source = self._over(Extended(part.source, self._base.schema, part.constants), None)
            return dataclasses.replace(part, source=source, constants={})
        places, own = find_rows(part.rows, np.asarray(rows, np.int64))
        return dataclasses.replace(part, source=self._over(part.source, own), rows=places)

    def index(self, rows: np.ndarray) -> np.ndarray:
        return self._base.index(rows_at(self._rows, rows))

    def origin(self, row: int) -> str | None:
        return self._base.origin(int(self._rows[row]))

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        if self._base.access.hashed_whole and self.access.hashed_whole:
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

    def _over(self, base: Source, rows: np.ndarray | None) -> Source:
        return Extended(base, self.schema, self._constants)

    def locate(self, rows: np.ndarray) -> Located:
        forward = self.access.resident and not self._constants
        return self._base.locate(rows) if forward else super().locate(rows)

    def fact(self, fact: Fact) -> np.ndarray:
        forward = self._constants.keys().isdisjoint(fact.keys)
        return self._base.fact(fact) if forward else super().fact(fact)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        first = np.zeros(len(rows), np.int64)
        return self._base.take(rows) | {n: Take(t, first) for n, t in self._constants.items()}

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        def extend(rows: np.ndarray) -> Batch:
            batch = {name: table.repeat(len(rows), 0) for name, table in self._constants.items()}
            batch |= read(rows) if own else {}
            # Text is left as it is held: at the mixture's width it could be far larger.
            numbers = {name: batch[name] for name in names if not self.schema[name].is_text}
            return {name: batch[name] for name in names} | declared(numbers, self.schema)

        names = [name for name in self.schema if keys is None or name in keys]
        own = [name for name in names if name not in self._constants]
        with self._base.open(None if keys is None else own) as read:
            yield extend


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

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        wanted = [s for s in self.made_from if keys is None or not s.schema.keys().isdisjoint(keys)]
        with contextlib.ExitStack() as stack:
            reads = [stack.enter_context(source.open()) for source in wanted]
            yield lambda rows: {n: v for read in reads for n, v in read(rows).items()}
