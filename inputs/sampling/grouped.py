"""Steps of rows that are alike in some number, such as their length."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.measures import Measure
from towerfeed.inputs.sampling.opening import open_drawn
from towerfeed.inputs.sampling.stream import Order, Piece, RearrangedStream, Stream
from towerfeed.inputs.sampling.windows import RecentCache
from towerfeed.inputs.sources.source import Source

POOL_STEPS = 64  # at most. Part of the order.


class Grouping:
    """Opens streams that sort each pool of steps of another stream, `inner`, by a measure."""

    def __init__(
        self, source: Source, order: Order, measure: Callable[[Source], Measure], batch_size: int
    ) -> None:
        source.check_listable("Grouping")
        self.inner: Callable[[Source, Order], Stream] | None = order.sampler
        open_drawn(source, order)  # If that holds the source, it is measured in memory.
        self.measure, self.batch_size = measure(source), batch_size

    def __call__(self, source: Source, order: Order) -> Stream:
        inner = open_drawn(source, dataclasses.replace(order, sampler=self.inner))
        apart = self.inner is None and _lanes_read_apart(source, order)
        return _GroupedStream(inner, order, self, (order.lanes or 1) if apart else 1)


def _lanes_read_apart(source: Source, order: Order) -> bool:
    """Whether lanes may have units of their own, so that a row must stay in its lane."""
    access = source.access  # A mixture's parts may change in the middle of a pool.
    return access.mixed or access.shuffle(order.shuffle_bytes, order.lanes) == "lanes"


class _GroupedStream(RearrangedStream):
    """Each of `lanes` sorts its own places of a pool, when it is first asked for one of them."""

    def __init__(self, inner: Stream, order: Order, grouping: Grouping, lanes: int) -> None:
        super().__init__(inner, grouping.measure.identity | {"batch_size": grouping.batch_size})
        # The same rows, stored otherwise, might keep to their lanes.
        if lanes < (order.lanes or 1):
            self.identity["grouping"] = "over all lanes"
        self._span, self._values, self._lanes = order.span, grouping.measure.values, lanes
        self._key = derive_key(order.seed, "pools") if order.shuffles else None
        # Sorting several epochs together would fill each step with copies of a few rows.
        rows = inner.pool or inner.epoch_length
        steps = POOL_STEPS if order.span else rows // grouping.batch_size
        self._steps = min(max(1, steps), POOL_STEPS)
        self.pool = self._steps * grouping.batch_size
        self._pools: RecentCache[np.ndarray] = RecentCache(8)
        self.windows_kept += self.pool // inner.reach  # two pools' windows

    def _sorted(self, number: int, lanes: np.ndarray) -> np.ndarray:
        """The inner stream's position for each of a pool's own, [turn, lane], in some lanes."""
        grid = np.arange(0, self.pool, self._lanes)[:, None] + lanes + number * self.pool
        flat, values = grid.ravel(), np.zeros(grid.size, self._values.dtype)
        real = flat if self._span is None else flat[flat < self._span.rows]
        for piece in self._inner.pieces(real, np.arange(len(real))):
            values[piece.slots] = self._values[piece.stored]
        values[len(real) :] = values.max()  # So padding stays at the end of each lane.
        grid = np.take_along_axis(grid, values.reshape(grid.shape).argsort(0, kind="stable"), 0)
        if self._key is None:
            return grid
        steps = permute(np.arange(self._steps) + number * self._steps, self._steps, self._key)
        return grid.reshape(self._steps, -1)[steps].reshape(grid.shape)

    def _in_pool(self, number: int, places: np.ndarray) -> np.ndarray:
        pool = self._pools.get(number, lambda _: np.full(self.pool, -1))
        if len(unknown := places[pool[places] < 0]):
            lanes = np.unique(unknown % self._lanes)
            # Threads that meet here write the same numbers.
            pool.reshape(-1, self._lanes)[:, lanes] = self._sorted(number, lanes)
        return pool[places]

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        pools, inner = np.divmod(positions, self.pool)
        for number in np.unique(pools).tolist():
            own = pools == number
            inner[own] = self._in_pool(number, inner[own])
        ascending = np.argsort(inner)
        return self._inner.pieces(inner[ascending], slots[ascending])
