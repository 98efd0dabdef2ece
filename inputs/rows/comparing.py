"""Whether two results of a user's function are the same."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.sparse import SparseRows

_ROUNDING = 1e-4  # of a value, for sums of float32 in another order
_CANCELLING = 1e-5  # of the largest value, for sums that come to about 0
_TIPPED = 0.01  # of whole numbers, which such a sum may have made 1 more or less


def equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind in "fcV")


def close(one: np.ndarray, other: np.ndarray) -> bool:
    """Equal but for rounding. BLAS adds in an order that depends on how many rows it is given."""
    if equal(one, other) or one.dtype.kind in "bSO":
        return equal(one, other)
    if one.dtype.kind in "iu":
        gaps = np.maximum(one, other) - np.minimum(one, other)
        return bool(gaps.max() == 1 < one.max() and gaps.mean() <= _TIPPED)
    rounding = {"float16": 2**-9, "bfloat16": 2**-6}.get(one.dtype.name, _ROUNDING)
    one, other = (
        each.astype(complex if each.dtype.kind == "c" else float) for each in (one, other)
    )
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rounding, _CANCELLING * largest, equal_nan=True)


def differing(
    one: Mapping[str, Any],
    other: Mapping[str, Any],
    same: Callable[[np.ndarray, np.ndarray], bool] = equal,
) -> list[str]:
    """The names under which two rows or batches differ. `same` compares values of one shape."""

    def alike(a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if isinstance(a, Ragged):
            return equal(a.offsets, b.offsets) and alike(a.values, b.values)
        if isinstance(a, SparseRows):
            places = equal(a.starts, b.starts) and equal(a.columns, b.columns)
            return places and alike(a.values, b.values)
        if not isinstance(a, np.ndarray):
            return bool(a == b)
        if a.shape != b.shape or a.dtype.hasobject != b.dtype.hasobject:
            return False
        return all(map(alike, a.flat, b.flat)) if a.dtype.hasobject else same(a, b)

    return [name for name in {**one, **other} if not alike(one.get(name), other.get(name))]
