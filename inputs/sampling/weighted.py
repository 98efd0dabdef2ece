"""Rows drawn in proportion to their weights, or evenly by class."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from towerfeed.inputs.base.seeds import derive_key, hash64
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import describe
from towerfeed.inputs.native.jit import Kernel, Value, Variable, compiled
from towerfeed.inputs.native.permutation import permute, permute_each
from towerfeed.inputs.sampling.stream import Order, RandomAccessStream, Stream
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

_BITS = 53


class _Sampler:
    """Opens streams. A subclass sets `_identity`, and defines `_rows(positions, seed)`."""

    _identity: dict[str, Any]
    _rows: Callable[..., np.ndarray]

    def __call__(self, source: Source, order: Order) -> Stream:
        rows = functools.partial(self._rows, seed=order.seed)
        return RandomAccessStream(source, order, rows, self._identity)


def _check_any_row(source: Source, order: Order, option: str) -> None:
    """Either option may want any row at any time."""
    way_out = (
        "mix the classes, or groups of like weight, in the ratios that you want: "
        "towerfeed.mix([Part(towerfeed.subset(source, rows), ratio=...), ...])"
    )
    if source.access.mixed:
        raise ValueError(f"`{option}` would override a mixture's ratios. Instead, {way_out}.")
    source.check_listable(f"`{option}`")
    if source.access.singly:
        return
    if order.shuffle_bytes is not None:
        raise ValueError(
            f"`{option}` draws from all rows, which windows cannot serve. Drop shuffle_bytes, or "
            f"{way_out}."
        )
    if not source.access.resident and not source.access.fits:
        raise ValueError(
            f"`{option}` draws from all rows, and {source.name} is over 2 GiB, so it is read in "
            f"windows. Load it into arrays for from_arrays, or {way_out}."
        )
    source.in_memory()


@compiled(7)
def _search_kernel(k: Kernel, *arguments: Value) -> None:
    out, positions, count, key, totals, guide, shift = arguments
    for i in k.range(count):
        point = hash64(key, k.load(positions + i * 8)) >> (64 - _BITS)
        low, high = (Variable(k.load(guide + ((point >> shift) + n) * 8)) for n in (0, 1))
        with k.loop_while(lambda low=low, high=high: low.get() < high.get()):  # type: ignore[misc]
            middle = (low.get() + high.get()) >> 1
            within = point < k.load(totals + middle * 8)
            low.set(within.choose(low.get(), middle + 1))
            high.set(within.choose(middle, high.get()))
        k.store(out + i * 8, low.get())


class Weights(_Sampler):
    """Every position draws a row, independently."""

    def __init__(self, source: Source, order: Order, weights: Any) -> None:
        _check_any_row(source, order, "weights")
        weights = np.asarray(weights)
        if weights.shape != (len(source),) or weights.dtype.kind not in "biuf":
            raise ValueError(
                f"weights must hold one number for each of the {len(source)} rows, not "
                f"{weights.dtype} {list(weights.shape)}. For a weight a class, pass "
                "class_weights[labels]; for a column's, source.read_columns([name])[name]."
            )
        if len(wrong := np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))):
            raise ValueError(
                f"weights must be finite and not negative, and row {wrong[0]} has "
                f"{weights[wrong[0]]}. Give 0 to a row that should never come."
            )
        if not weights.any():
            raise ValueError("weights are all 0, so no row could come. Make some positive.")
        totals = np.cumsum(weights.astype(np.float64) / float(weights.max()))
        self._totals = (totals / totals[-1] * 2.0**_BITS).astype(np.int64)
        # The guide narrows each search to a row or two, wherever the weight lies.
        self._shift = _BITS - min(len(source).bit_length(), 24)
        points = (np.arange(2 ** (_BITS - self._shift) + 1) << self._shift).clip(0, 2**_BITS - 1)
        self._guide = self._totals.searchsorted(points, "right").astype(np.int64)
        self._identity = {"weights": fingerprint_of(self._totals)[:16]}

    def _rows(self, positions: np.ndarray, seed: int) -> np.ndarray:
        positions = np.ascontiguousarray(positions)
        rows, key = np.empty_like(positions), derive_key(seed, "weights")
        _search_kernel()(rows, positions, len(rows), key, self._totals, self._guide, self._shift)
        return rows


class Balance(_Sampler):
    """Rounds of one row a class. Each class runs through epochs of its own."""

    def __init__(self, source: Source, order: Order, key: Any) -> None:
        column = source.schema.get(key) if isinstance(key, str) else None
        if column is None or column.shape:
            raise ValueError(
                f"balance must name a column with one class a row, not {key!r}. The source has "
                f"{describe(source.schema)}."
            )
        _check_any_row(source, order, "balance")
        labels = source.read_columns([key])[key]
        if labels.dtype.kind in "fc" and len(wrong := np.flatnonzero(labels != labels.round())):
            raise ValueError(
                f"balance needs classes, and row {wrong[0]} has the {key!r} {labels[wrong[0]]}. "
                "For continuous values, use `weights`."
            )
        _, classes, self._sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self._by_class, self._starts = np.argsort(classes, kind="stable"), offsets_of(self._sizes)
        self._identity = {"balance": key}

    def _rows(self, positions: np.ndarray, seed: int) -> np.ndarray:
        count = len(self._sizes)
        classes = permute(positions, count, derive_key(seed, "classes"))
        keys = hash64(derive_key(seed, "class rows"), np.arange(count, dtype=np.uint64))
        places = permute_each(positions // count, self._sizes[classes], keys[classes])
        return self._by_class[self._starts[classes] + places]
