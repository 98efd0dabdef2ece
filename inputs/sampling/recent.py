"""The few latest results of a costly function of an epoch's or a pool's number."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Threads may share it. It does not keep the function, so its owner is in no cycle."""

    def __init__(self, within: int = 1) -> None:
        self._within = within
        self._known: dict[int, T] = {}

    def get(self, number: int, compute: Callable[[int], T]) -> T:
        if (found := self._known.get(number)) is None:
            found = compute(number)
            near = {n: v for n, v in self._known.items() if abs(n - number) <= self._within}
            self._known = near | {number: found}
        return found
