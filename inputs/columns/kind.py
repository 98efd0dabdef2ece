"""What each kind of column knows how to do, and the plainest kind. `batches.py` lists them."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.gather import gather
from towerfeed.inputs.columns.schema import Column, Placed, Take


class Kind(Protocol):
    """Every kind's values have `len`, and take `[rows]` for an array of rows or a slice."""

    def blank(self, column: Column, count: int) -> Any:
        """`count` rows of zeros, or empty ones."""

    def join(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> Any:
        """The rows of two or more `parts`, one after another."""

    def size(self, values: Any) -> int:
        """The bytes of content."""

    def conform(self, values: Any, column: Column) -> Any:
        """Rows that a user's code gave, as a copy that is safe to use; None if they do not fit."""

    def hashed(self, values: Any, column: Column) -> tuple[np.ndarray, ...]:
        """Arrays of numbers that stand for the content, however it is held."""

    def declared(self, values: Any, column: Column) -> Any:
        """`values` with the column's own dtype, as `Source.read` gives them."""

    def assemble(self, column: Column, parts: Sequence[Placed], allocate: Allocate) -> Any:
        """New values, in which each part has its slots. Together the parts fill every slot."""
        pieces = [self.declared(take.values(), column) for take, _ in parts]
        slots = np.concatenate([slots for _, slots in parts])
        values = self.join(pieces) if len(pieces) > 1 else pieces[0]
        return values if in_order(slots) else values[np.argsort(slots)]


def in_order(slots: np.ndarray) -> bool:
    return bool((slots[1:] > slots[:-1]).all())


class Dense(Kind):
    """Numbers whose rows have one shape."""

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

    def as_it_is(self, column: Column, take: Take) -> np.ndarray | None:
        """The take's table, if that is its rows and needs no copy."""
        whole = take.rows is None and isinstance(take.table, np.ndarray)
        return self.declared(take.table, column) if whole else None

    def assemble(self, column: Column, parts: Sequence[Placed], allocate: Allocate) -> np.ndarray:
        take, slots = parts[0]
        whole = self.as_it_is(column, take) if len(parts) == 1 else None
        if whole is not None and in_order(slots):
            return whole
        out = allocate((sum(len(slots) for _, slots in parts), *column.shape), column.dtype)
        for take, slots in parts:
            check_cancelled()
            gather(out, slots, take)
        return out


DENSE = Dense()
