"""`Source.map`: columns that a user's function computes as rows are taken."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import blank, join, kind_of, mean_row_bytes, pick
from towerfeed.inputs.columns.schema import RESERVED, Batch, Deferred, Schema, Take, check_schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.rows import functions
from towerfeed.inputs.rows.failures import naming
from towerfeed.inputs.rows.functions import Calls, Errors, Function, Inputs, Row
from towerfeed.inputs.rows.processes import ProcessPool
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.content import schema_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.lazy import Lazy, by_row, column_names
from towerfeed.inputs.sources.source import Keys, Source
from towerfeed.inputs.sources.taking import (
    Asked,
    Means,
    Takes,
    errors_in,
    failed,
    in_place,
)

_RUN_BYTES = 2**26  # of rows that one call is given or returns
_RUNS_EACH = 2  # of the rows that are taken, for each thread


def inputs_of(takes: Takes, schema: Schema, count: int, means: Means) -> Inputs:
    """Gives any ascending places among `count` rows of `schema`'s columns, as a new copy."""
    tables: Takes = {}

    def inputs(rows: np.ndarray) -> Batch:
        whole, batch = len(rows) == count, {}
        slots = rows if whole else np.arange(len(rows))
        for name, column in schema.items():
            take = takes[name]
            if not (whole and isinstance(take.table, Deferred)):  # That writes a new copy itself.
                take = tables[name] = tables.get(name) or by_row(take, count)
                take = take if whole else Take(take.table, take.rows[rows])
            batch[name] = kind_of(column).assemble(column, [(take, slots)], means.allocate)
        return batch

    return inputs


class _Sample(NamedTuple):
    """A function's `results` on a source's `sample_rows`, by their places among those."""

    inputs: Inputs
    results: dict[int, Row]
    errors: Errors
    describe: Callable[[int], str]

    @classmethod
    def of(cls, source: Source, function: Function, keys: Sequence[str]) -> "_Sample":
        rows, means = source.sample_rows(), Means(masks=True)
        takes = source.taker(keys, None, in_place)(Asked(rows, rows, keys, means))
        inputs = inputs_of(takes, {name: source.schema[name] for name in keys}, len(rows), means)
        before, describe = errors_in(takes), functools.partial(source.describe_at, rows)
        sound = np.delete(np.arange(len(rows)), list(before))
        results, errors = functions.sample_results(function, inputs, sound, describe)
        return cls(inputs, results, errors | before, describe)

    def columns(self, function: Function, schema: Schema) -> Batch:
        places = list(self.results)
        with naming(lambda at: f"On {self.describe(places[at])}, {function}"):
            return functions.collected(list(self.results.values()), schema)

    def hash(self, function: Function, schema: Schema) -> str:
        """Of floats it takes only the shapes. A mixture's types and `part` do not change it."""
        parts: list[object] = [list(self.results)]
        made = self.columns(function, schema) if self.results else {}
        for name in sorted(made.keys() - {"part"}):
            for row in functions.rows_of({name: made[name]}, len(self.results)):
                value, kind = row[name], schema[name].dtype.kind
                if isinstance(value, SparseRows):
                    parts, value = [*parts, value.columns.astype(np.int64)], value.values
                parts += [name, np.shape(value)]
                if kind in "SO":
                    items = [value] if isinstance(value, bytes) else value.ravel().tolist()
                    parts += [list(map(len, items)), np.frombuffer(b"".join(items), np.uint8)]
                elif kind in "biu":
                    parts.append(np.ravel(value).astype(np.int64))
        return fingerprint_of(*parts)


class Computed(Lazy):
    """The columns `made` in place of the base's `keys`. A row of them has about `size` bytes."""

    def __init__(
        self,
        base: Source,
        calls: Calls,
        keys: Sequence[str],
        made: Schema,
        size: int,
        results: str | None = None,
    ) -> None:
        self._calls, self._keys, self._made = calls, keys, made
        self._size, self._results = size, results
        self._given = {name: base.schema[name] for name in keys}
        passed = {name: name for name in base.schema if name not in keys and name not in made}
        names = [name for name in base.schema | made if name in passed or name in made]
        super().__init__(base, {name: (base.schema | made)[name] for name in names}, passed)
        self._most_rows = max(1, _RUN_BYTES // self.taken_bytes)
        self._spreads = self.slow or self.access.singly

    def _over(self, base: Source, rows: np.ndarray | None) -> Source:
        return Computed(base, self._calls, self._keys, self._made, self._size)

    def _inputs(self, keys: Sequence[str]) -> Sequence[str]:
        return self._keys

    def _complete(self, takes: Takes, asked: Asked) -> Takes:
        count, means, calls = len(asked.rows), asked.means, self._calls
        inputs = inputs_of(takes, self._given, count, means)
        describe, errors = functools.partial(self.describe_at, asked.rows), errors_in(takes)
        sound = np.delete(np.arange(count), list(errors)) if errors else np.arange(count)
        done: list[tuple[np.ndarray, Batch]] = []

        def run(start: int, stop: int) -> None:
            found, raised = calls(inputs, sound[start:stop], describe, means.masks)
            done.extend((rows, {name: made[name] for name in asked.keys}) for rows, made in found)
            errors.update(raised)

        if means.threads and self._spreads:
            grain = -(-count // (_RUNS_EACH * (calls.processes or calls.threads)))
            means.spread(calls, calls.threads, run, len(sound), min(grain, self._most_rows))
        else:  # Its caller has several steps under way.
            for start in range(0, len(sound), self._most_rows):
                run(start, start + self._most_rows)
        done.sort(key=lambda pair: pair[0][0])
        if errors:
            schema = {name: self.schema[name] for name in asked.keys}
            done.append((np.array(list(errors)), blank(schema, len(errors))))
        batch = join([made for _, made in done], means.allocate)
        if errors:
            batch = pick(batch, np.argsort(np.concatenate([rows for rows, _ in done])))
        return {name: Take(values, None) for name, values in batch.items()} | failed(errors, count)

    @property
    def taken_bytes(self) -> int:
        return max(self._base.taken_bytes, self._size)

    @property
    def slow(self) -> bool:
        return bool(self._calls.processes) or not self._calls.function.batched or super().slow

    @property
    def pools(self) -> frozenset[ProcessPool]:
        return super().pools | ({self._calls.pool} if self._calls.pool else set())

    def computes(self, keys: Keys = None) -> bool:
        return bool(self._own(keys)) or super().computes(keys)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        function, results = self._calls.function, self._results
        if results is None and len(self):
            results = _Sample.of(self._base, function, self._keys).hash(function, self._made)
        dropped = sorted(set(self._keys) - self._made.keys() - {"part"})
        base = self._base.stream_fingerprint
        return fingerprint_of("map", base, function.version, results, dropped)

    def content_key(self) -> str:
        return self.key_with(False)

    def key_with(self, versioned: bool) -> str:
        function = self._calls.function
        base = self._base.key_with(versioned or function.version is not None)
        return fingerprint_of("map", base, function.key(), self._keys, schema_key(self.schema))


def map_source(
    source: Source,
    fn: Callable[..., object],
    keys: Any,
    schema: Declared | None,
    batched: bool,
    processes: int,
    version: Any,
) -> Source:
    function = Function("map", fn, batched, version)
    keys = source.names(None if keys is None else column_names(source, keys, "map"))
    if not len(source):
        raise DataError(f"{source.name} is empty, so map cannot learn its function's columns.")
    sample = _Sample.of(source, function, keys)
    if not sample.results:
        raise sample.errors[min(sample.errors)]
    given = functions.rows_of(sample.inputs(np.array(list(sample.results))), len(sample.results))
    pairs = list(zip(given, sample.results.values(), strict=True))
    made = functions.guess_columns(function, {n: source.schema[n] for n in keys}, pairs, schema)
    if not made or made.keys() & RESERVED:
        raise ValueError(
            f"In {source.name}, {function} returned the columns {list(made)}. It must return at "
            "least one, and neither 'index' nor 'mask', which every batch has. To leave columns "
            "out, use select."
        )
    size = mean_row_bytes(sample.columns(function, check_schema(made)), made)
    calls = Calls(function, functools.partial(function.columns, made), processes)
    return Computed(source, calls, keys, made, size, sample.hash(function, made))
