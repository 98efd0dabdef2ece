"""Columns of numbers whose rows have one shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.gather import gather
from towerfeed.inputs.columns.kind import Kind, in_order
from towerfeed.inputs.columns.schema import Column, Placed


class Dense(Kind):
    def has(self, column: Column) -> bool:
        return True

    def holds(self, values: Any) -> bool:
        return isinstance(values, np.ndarray)

    def blank(self, column: Column, count: int) -> np.ndarray:
        return np.zeros((count, *column.shape), column.dtype)

    def join(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> np.ndarray:
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        return np.concatenate(parts, out=allocate(shape, np.result_type(*{p.dtype for p in parts})))

    def size(self, values: Any) -> int:
        return values.nbytes

    def conform(self, values: Any, column: Column) -> Any:
        array = np.array(values, order="C")
        fits = array.ndim and array.shape[1:] == column.shape
        fits = fits and np.can_cast(array.dtype, column.dtype, "equiv")
        return self.declared(array, column) if fits else None

    def hashed(self, values: Any, column: Column) -> tuple[np.ndarray, ...]:
        return (self.declared(values, column),)

    def declared(self, values: Any, column: Column) -> np.ndarray:
        return values.astype(column.dtype, copy=False)

    def assemble(self, column: Column, parts: Sequence[Placed], allocate: Allocate) -> np.ndarray:
        take, slots = parts[0]
        if len(parts) == 1 and take.rows is None and self.holds(take.table) and in_order(slots):
            return self.declared(take.table, column)
        out = allocate((sum(len(slots) for _, slots in parts), *column.shape), column.dtype)
        for take, slots in parts:
            check_cancelled()
            gather(out, slots, take)
        return out


DENSE = Dense()
