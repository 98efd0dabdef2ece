"""What each kind of column knows how to do. `batches.py` names the kinds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.columns.schema import Column, Placed


class Kind:
    """Every kind's values have `len`, and take `[rows]` for an array of rows or a slice."""

    def has(self, column: Column) -> bool:
        raise NotImplementedError

    def holds(self, values: Any) -> bool:
        raise NotImplementedError

    def blank(self, column: Column, count: int) -> Any:
        """`count` rows of zeros, or empty ones."""
        raise NotImplementedError

    def join(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> Any:
        """The rows of two or more `parts`, one after another."""
        raise NotImplementedError

    def size(self, values: Any) -> int:
        """The bytes of content."""
        raise NotImplementedError

    def conform(self, values: Any, column: Column) -> Any:
        """Rows that a user's code gave, as a copy that is safe to use; None if they do not fit."""
        raise NotImplementedError

    def hashed(self, values: Any, column: Column) -> tuple[np.ndarray, ...]:
        """Arrays of numbers that stand for the content, however it is held."""
        raise NotImplementedError

    def declared(self, values: Any, column: Column) -> Any:
        """`values` with the column's own dtype, as `Source.read` gives them."""
        raise NotImplementedError

    def assemble(self, column: Column, parts: Sequence[Placed], allocate: Allocate) -> Any:
        """New values, in which each part has its slots. Together the parts fill every slot."""
        pieces = [self.declared(take.values(), column) for take, _ in parts]
        slots = np.concatenate([slots for _, slots in parts])
        values = self.join(pieces) if len(pieces) > 1 else pieces[0]
        return values if in_order(slots) else values[np.argsort(slots)]


def in_order(slots: np.ndarray) -> bool:
    return bool((slots[1:] > slots[:-1]).all())
