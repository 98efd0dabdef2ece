"""Sources made from other sources, without copying them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.order import derive_key, permute
from towerfeed.inputs.columns.schema import Batch, Schema, Take, describe
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import PartedSource, Read, Source, as_source, read_in_groups


class Subset(Source):
    """Some rows of a source. They must ascend unless the source is in memory."""

    def __init__(self, base: Source, rows: np.ndarray | range, keep_index: bool = True) -> None:
        super().__init__(base.name, base.schema, len(rows))
        self._base, self._rows, self._keep_index = base, rows, keep_index
        self.resident, self.computed = base.is_loaded, base.computed

    def _in_base(self, rows: np.ndarray) -> np.ndarray:
        return rows + self._rows.start if isinstance(self._rows, range) else self._rows[rows]

    @contextlib.contextmanager
    def reader(self) -> Iterator[Read]:
        with self._base.open() as read:
            yield lambda rows: read(self._in_base(rows))

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return self._base.in_memory().take(self._in_base(rows))

    def index(self, rows: np.ndarray) -> np.ndarray:
        return self._base.index(self._in_base(rows)) if self._keep_index else rows

    @property
    def row_bytes(self) -> int:
        return self._base.row_bytes

    @property
    def threads(self) -> int:
        return self._base.threads

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        if not self.computed:
            return self.fingerprint
        return fingerprint_of(self._base.stream_fingerprint, np.asarray(self._rows))


class Concat(PartedSource):
    """The rows of several sources with one schema, one source after another."""

    def __init__(self, parts: Sequence[Source], name: str) -> None:
        for part in parts:
            if part.schema != parts[0].schema:
                raise DataError(
                    f"{part.name} ({describe(part.schema)}) cannot follow {parts[0].name} "
                    f"({describe(parts[0].schema)}). Join only files whose rows are alike."
                )
        super().__init__(name, parts[0].schema, [len(part) for part in parts])
        self._parts = parts

    def open_part(self, part: int) -> contextlib.AbstractContextManager[Read]:
        return self._parts[part].open()


class Mapped(Source):
    """`function(*batches)` over the same rows of equally long sources."""

    def __init__(
        self, name: str, schema: Schema, function: Callable[..., Batch], *bases: Source
    ) -> None:
        super().__init__(name, schema, len(bases[0]))
        self._function, self._bases = function, bases
        for base in bases:
            if len(base) != len(self):
                raise DataError(
                    f"{bases[0].name} has {len(self)} rows but {base.name} has {len(base)}, so "
                    "they do not belong together. Replace the one that is from another set."
                )
        self._starts = blocks.starts(len(self), max(base.row_bytes for base in bases))

    @contextlib.contextmanager
    def reader(self) -> Iterator[Read]:
        def apply(_: int, rows: np.ndarray) -> Batch:
            return self._function(*[read(rows) for read in reads])

        with contextlib.ExitStack() as stack:
            reads = [stack.enter_context(base.open()) for base in self._bases]
            # A block of the widest base at a time: the function may shrink rows a great deal.
            yield lambda rows: read_in_groups(self._starts, rows, apply)

    def index(self, rows: np.ndarray) -> np.ndarray:
        return self._bases[0].index(rows)

    @property
    def threads(self) -> int:
        return min(base.threads for base in self._bases)


def read_columns(source: Source, names: Sequence[str]) -> Batch:
    """Every row of a few small columns."""
    if source.is_loaded:
        takes = source.in_memory().take(np.arange(len(source)))
        return {name: takes[name].table[takes[name].rows] for name in names}
    schema = {name: source.schema[name] for name in names}
    small = Mapped(source.name, schema, lambda batch: {n: batch[n] for n in names}, source)
    starts = small.block_starts()
    return blocks.load(small, starts[:-1], np.diff(starts))


def share(count: int, fraction: float) -> int:
    """floor(count * fraction), with the fraction read as written: 0.29 of 100 is 29."""
    return math.floor(count * Fraction(fraction).limit_denominator(10**9))


def fixed_halves(source: Source, second: int, purpose: str) -> tuple[Source, Source]:
    """Two disjoint subsets that no seed affects, the second with `second` rows."""
    chosen = np.zeros(len(source), bool)
    chosen[permute(np.arange(second), len(source), derive_key(purpose))] = True
    return Subset(source, np.flatnonzero(~chosen)), Subset(source, np.flatnonzero(chosen))


def split(source: Any, fraction: float) -> tuple[Source, Source]:
    """Two fixed, disjoint sources; the second has floor(len(source) * fraction) random rows."""
    source = as_source(source)
    if hasattr(source, "parts"):
        raise ValueError("Splitting a mixture would lose its ratios. Split its parts, then mix.")
    if not isinstance(fraction, (float, np.floating, Fraction)) or not 0 < fraction < 1:
        raise ValueError(f"fraction must be between 0 and 1, not {fraction!r}.")
    second = share(len(source), float(fraction))
    if not 0 < second < len(source):
        raise ValueError(
            f"fraction={fraction} of {len(source)} rows leaves one side empty. Choose another."
        )
    return fixed_halves(source, second, "split")
