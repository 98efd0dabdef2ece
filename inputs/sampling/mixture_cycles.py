"""The order in which a mixture's parts take their turns within one cycle."""

import functools
import heapq
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.columns.ragged import offsets_of


class Cycle:
    """Parts are numbered as `weights` are, and each has as many turns as its weight.

    Attributes:
        owners: The part at each place.
        turns: How many earlier places that part has.
        by_part: `part * len + place` for all turns, ascending. Each part's start at `firsts`.
    """

    def __init__(self, weights: Sequence[int], places: np.ndarray) -> None:
        """`places` has those of all turns: the first part's in order, then the next part's."""
        self.weights, self.firsts = np.array(weights, np.int64), offsets_of(weights)
        parts, turns = _all_turns(weights)
        self.owners, self.turns = np.empty_like(parts), np.empty_like(parts)
        self.owners[places], self.turns[places] = parts, turns
        self.by_part = parts * len(parts) + places

    def __len__(self) -> int:
        return len(self.owners)

    def place(self, part: int, turn: int) -> int:
        """Where a part's turn falls, if the cycle repeats."""
        cycles, turn = divmod(turn, int(self.weights[part]))
        return (cycles - part) * len(self) + int(self.by_part[self.firsts[part] + turn])

    def before(self, parts: np.ndarray, places: np.ndarray) -> np.ndarray:
        """How many turns `parts` have before `places`, if the cycle repeats."""
        cycles, places = np.divmod(places, len(self))
        found = self.by_part.searchsorted(parts * len(self) + places)
        return cycles * self.weights[parts] + found - self.firsts[parts]


def _all_turns(weights: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each turn's part, and its number in that part."""
    parts = np.repeat(np.arange(len(weights), dtype=np.int64), weights)
    return parts, np.arange(len(parts)) - offsets_of(weights)[parts]


def by_midpoints(ratios: Sequence[int]) -> Cycle:
    """Turn j of a part with ratio r falls at time (j + 1/2) / r; ties go to the earlier part."""
    parts, turns = _all_turns(ratios)
    times = (turns + 0.5) / np.array(ratios)[parts]
    return Cycle(ratios, np.argsort(np.argsort(times, kind="stable")))


@functools.lru_cache(64)
def by_tijdeman(weights: tuple[int, ...]) -> Cycle:
    """No part is ever a whole turn from its share, however many parts there are.

    Of the parts that are at least 1/m behind, each place goes to the one that would first be
    1 - 1/m behind, where m is 2 * parts - 2. Ties go to the earlier part.
    """
    parts, turns = _all_turns(weights)
    total, m = len(parts), max(2, 2 * len(weights) - 2)
    weight = np.array(weights, np.int64)[parts]
    # Both numbers are so small that their quotients compare in floats as they do exactly.
    by_deadline = np.argsort((m * (turns + 1) - 1) / weight, kind="stable")
    earliest = (((m * turns + 1) * total - 1) // (m * weight))[by_deadline]
    ready: list[list[int]] = [[] for _ in range(total)]
    for rank, place in enumerate(earliest.tolist()):
        ready[place].append(rank)
    waiting, taken = list[int](), []
    for ranks in ready:
        for rank in ranks:
            heapq.heappush(waiting, rank)
        taken.append(heapq.heappop(waiting))
    return Cycle(weights, np.argsort(by_deadline[taken]))
