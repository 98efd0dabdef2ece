"""The random numbers of steps, which follow from the seed and a row's position."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from towerfeed.inputs.base.seeds import hash64
from towerfeed.inputs.transforms.rows import Rows


class Draws:
    """Random numbers for the steps of a recipe, which must ask in their order."""

    def __init__(
        self, rows: Rows, seen: collections.Counter[str], prefix: str, positions: np.ndarray
    ) -> None:
        self.rows, self._seen, self._prefix = rows, seen.copy(), prefix
        self._positions = positions.astype(np.uint64)[:, None]

    def draw(self, step: object, count: int) -> np.ndarray:
        """[rows, count] multiples of 2**-32 in [0, 1), by the step's class and its number in it."""
        kind = type(step).__name__
        keys = hash64(self.rows.work.key(kind, self._seen[kind]), self._positions)
        self._seen[kind] += 1
        return (hash64(keys, np.arange(count, dtype=np.uint64)) >> 32) * 2.0**-32

    def note(self, name: str, on: np.ndarray, draws: Callable[[], Iterable[Any]]) -> None:
        """For `feed.explain`, which alone pays for `draws()`."""
        if self.rows.notes is not None:
            values = found.tolist() if isinstance(found := draws(), np.ndarray) else found
            noted = [value if used else None for value, used in zip(values, on, strict=True)]
            self.rows.note(self._prefix + name, noted)


def between(draws: np.ndarray, ends: Any) -> np.ndarray:
    return ends[0] + (ends[1] - ends[0]) * draws


def below(draws: np.ndarray, limit: Any) -> np.ndarray:
    return (draws * limit).astype(np.int64)
