"""Repeated augmentation: each row of another stream, several times running."""

from collections.abc import Iterator

import numpy as np

from towerfeed.inputs.base.seeds import MAX_POSITION
from towerfeed.inputs.sampling.stream import Order, Piece, RearrangedStream, Stream


class RepeatedStream(RearrangedStream):
    """Place q of a lane shows the row at place `q // repeats` of that lane of `inner`."""

    def __init__(self, inner: Stream, order: Order) -> None:
        super().__init__(inner, {"repeats": order.repeats})
        self._lanes, self._stride = order.lanes or 1, (order.lanes or 1) * order.repeats
        self.reach = min(inner.reach * order.repeats, MAX_POSITION)

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        drawn = positions // self._stride * self._lanes + positions % self._lanes
        return self._inner.pieces(drawn, slots)
