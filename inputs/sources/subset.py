"""Some of a source's rows."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.columns.gather import ranges
from towerfeed.inputs.columns.kind import in_order
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sources.access import RowNumbers, rows_at
from towerfeed.inputs.sources.derived import Derived
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Read, Source
from towerfeed.inputs.sources.spans import SpansByKey
from towerfeed.inputs.sources.taking import Asked, Runs, Stored, Taker, Takes, in_place
from towerfeed.inputs.sources.user_source import SourceLike, as_source


class Subset(Derived):
    """The given rows of a source. They should ascend, unless any row is quick to read.

    A generator's rows are shuffled as blocks are, unless `by_chunk` keeps its chunks as units.
    `version` is that of the `filter` that chose the rows.
    """

    def __init__(
        self,
        base: Source,
        rows: RowNumbers,
        keep_index: bool = True,
        by_chunk: bool = False,
        version: str | float | None = None,
    ) -> None:
        self._keep_index, self._by_chunk, self._version = keep_index, by_chunk, version
        access = base.access.after_subset(rows, by_chunk, base.loaded)
        super().__init__(base, rows, base.schema, access)
        self.lazy = base.lazy

    def _over(self, base: Source, rows: Any) -> Source:
        if self._version is not None:
            return Subset(base, rows, by_chunk=True, version=self._version)
        return _in_any_order(base, rows) if self._by_chunk else Subset(base, rows)

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        base = self._base.in_memory() if self.access.resident else self._base
        with base.open(keys) as read:
            yield lambda rows: read(rows_at(self._rows, rows))

    @contextlib.contextmanager
    def lender(self, keys: Keys) -> Iterator[Read]:
        with (self._base.lend if self.access.in_units else self._base.open)(keys) as read:
            yield lambda rows: read(rows_at(self._rows, rows))

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return self._base.in_memory().take(rows_at(self._rows, rows))

    def take_columns(self, rows: np.ndarray, keys: Sequence[str]) -> Takes:
        return self._base.in_memory().take_columns(rows_at(self._rows, rows), keys)

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        """The base is asked for runs of one row, and each source behind it gives a subset."""

        def picked(source: Any, keys: Sequence[str], runs: Runs | None) -> Taker:
            if runs is None or source.loaded:
                return in_place(source, keys, None)
            part = Subset(source, ranges(*runs))
            take = stored(part, keys, Runs.between(part.access.runs))
            return lambda asked: take(asked._replace(rows=asked.places))

        def take_rows(asked: Asked) -> Takes:
            places = asked.places if order is None else order[asked.places]
            return take(asked._replace(rows=rows_at(self._rows, asked.rows), places=places))

        order, base = None, self._base.in_memory() if self.access.resident else self._base
        if runs is None or base.loaded:
            take = base.taker(keys, None, in_place)
            return take_rows
        if not in_order(wanted := rows_at(self._rows, ranges(*runs))):
            wanted, order = np.unique(wanted, return_inverse=True)
        take = base.taker(keys, Runs(wanted, np.broadcast_to(1, len(wanted))), picked)
        return take_rows

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        base = self._base.in_memory() if self.access.resident else self._base
        return base.spans(keys, rows_at(self._rows, rows), starts, stops)

    def maps(self, keys: Sequence[str]) -> bool:
        return super().maps(keys) or self._base.maps(keys)

    def fact(self, fact: Fact) -> np.ndarray:
        costly = fact.costly or self.computes(fact.keys)  # It may raise on the rows left out.
        if self._base.access.shares_facts(len(fact.keys)) and not costly:
            return self._base.fact(fact)[self._rows]
        return super().fact(fact)

    def index(self, rows: np.ndarray) -> np.ndarray:
        return super().index(rows) if self._keep_index else rows

    def content_key(self) -> str:
        base, rows = self._base.key_with(self._version is not None), self._rows
        listed = [rows.start, rows.stop] if isinstance(rows, range) else rows
        return fingerprint_of("subset", base, listed, self._keep_index, self._version)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        rows = super().stream_fingerprint
        return rows if self._version is None else fingerprint_of(rows, self._version)


def _in_any_order(source: Source, rows: np.ndarray) -> Source:
    access = source.access
    if access.resident or access.singly or access.mixed or in_order(rows):
        return Subset(source, rows, by_chunk=True)
    wanted, places = np.unique(rows, return_inverse=True)
    ascending = Subset(source, wanted, by_chunk=True)
    if not ascending.access.fits:
        raise ValueError(
            f"{source.name} is read {access.how.value}, and these rows of it are too many "
            "to hold, so they must ascend without repeats. Pass np.unique(rows): a feed shuffles "
            "them anyway."
        )
    ascending.in_memory()
    return Subset(ascending, places)


def subset(source: SourceLike, rows: npt.ArrayLike) -> Source:
    """The rows with the given numbers, in that order, or those where a mask of bools is true.

    `index` stays what it is in `source`. A mixture keeps its ratios.
    """
    source = as_source(source)
    source.check_listable("subset")
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (len(source),):
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise ValueError(f"subset would keep none of the rows of {source.name}. Choose some.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise ValueError(
            f"rows must be row numbers, or one bool for each of the {len(source)} rows, not "
            f"{rows.dtype} {list(rows.shape)}."
        )
    if len(wrong := rows[(rows < 0) | (rows >= len(source))]):
        raise ValueError(f"{source.name} has rows 0 to {len(source) - 1}, not {wrong[0]}.")
    if len(rows) == len(source) > 2 and rows.max() <= 1:
        raise ValueError(
            f"rows has a 0 or a 1 for each row of {source.name}, which as row numbers would only "
            "repeat the first two. If it is a mask, pass np.asarray(rows, bool)."
        )
    return _in_any_order(source, rows.astype(np.int64))


def share(count: int, fraction: float) -> int:
    """floor(count * fraction), with the fraction read as written: 0.29 of 100 is 29."""
    return math.floor(count * Fraction(fraction).limit_denominator(10**9))


def fixed_halves(source: Source, second: int, purpose: str) -> tuple[Source, Source]:
    """Two disjoint subsets that no seed affects, the second with `second` rows."""
    source.check_listable(purpose)
    chosen = np.zeros(len(source), bool)
    chosen[permute(np.arange(second), len(source), derive_key(purpose))] = True
    return Subset(source, np.flatnonzero(~chosen)), Subset(source, np.flatnonzero(chosen))


def split(source: SourceLike, fraction: float) -> tuple[Source, Source]:
    """Two fixed, disjoint sources; the second has floor(len(source) * fraction) random rows."""
    source = as_source(source)
    if source.access.mixed:
        raise ValueError(
            "Splitting a mixture could leave a side without a part, and lose its ratios. Split "
            "its parts, then mix."
        )
    if not isinstance(fraction, (float, np.floating, Fraction)) or not 0 < fraction < 1:
        raise ValueError(f"fraction must be between 0 and 1, not {fraction!r}.")
    second = share(len(source), float(fraction))
    if not 0 < second < len(source):
        raise ValueError(
            f"fraction={fraction} of {len(source)} rows leaves one side empty. Choose another."
        )
    return fixed_halves(source, second, "split")
