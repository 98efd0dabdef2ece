"""Some of a source's rows."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.columns.kind import in_order
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sources.access import RowNumbers, rows_at
from towerfeed.inputs.sources.derived import Derived
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.source import Keys, Located, Read, Source
from towerfeed.inputs.sources.user_source import SourceLike, as_source


class Subset(Derived):
    """The given rows of a source. They should ascend, unless any row is quick to read.

    A generator's rows are shuffled as blocks are, unless `by_chunk` keeps its chunks as units.
    """

    def __init__(
        self, base: Source, rows: RowNumbers, keep_index: bool = True, by_chunk: bool = False
    ) -> None:
        self._keep_index, self._by_chunk = keep_index, by_chunk
        access = base.access.after_subset(rows, by_chunk, base.loaded)
        super().__init__(base, rows, base.schema, access)

    def _over(self, base: Source, rows: Any) -> Source:
        return _in_any_order(base, rows) if self._by_chunk else Subset(base, rows)

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        base = self._base.in_memory() if self.access.resident else self._base
        with base.open(keys) as read:
            yield lambda rows: read(rows_at(self._rows, rows))

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return self._base.in_memory().take(rows_at(self._rows, rows))

    def locate(self, rows: np.ndarray) -> Located:
        if self.access.resident:
            return self._base.locate(rows_at(self._rows, rows))
        return super().locate(rows)

    def fact(self, fact: Fact) -> np.ndarray:
        if self._base.access.shares_facts(len(fact.keys)):
            return self._base.fact(fact)[self._rows]
        return super().fact(fact)

    def index(self, rows: np.ndarray) -> np.ndarray:
        return super().index(rows) if self._keep_index else rows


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
