"""One shuffle an epoch, of a source whose rows can be had in any order."""

from collections.abc import Iterator

import numpy as np

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.stream import Order, Piece, Stream
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.memory import in_memory
from towerfeed.inputs.sources.source import Source


class AnyRow(Stream):
    """Rows from memory, or read singly. A subclass defines `rows`."""

    def __init__(self, source: Source, order: Order) -> None:
        self.singly = source.access.how is How.ROWS
        self._source = source if self.singly else in_memory(source)
        self.epoch_length = order.epoch_length or len(source)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        rows = self.rows(positions)
        yield Piece(slots, rows, self._source, rows)


class Whole(AnyRow):
    def __init__(self, source: Source, order: Order) -> None:
        super().__init__(source, order)
        self._key = derive_key(order.seed, "rows")
        self.identity = {"order": "rows"} if self.singly else {}

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return permute(positions, len(self._source), self._key, self.epoch_length)
