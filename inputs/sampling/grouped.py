"""Steps of rows of like length."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.columns.schema import describe
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.opening import open_stream
from towerfeed.inputs.sampling.stream import Order, Piece, Stream
from towerfeed.inputs.sampling.windows import RecentCache
from towerfeed.inputs.sources import facts
from towerfeed.inputs.sources.source import Source

POOL_STEPS = 64  # at most. Part of the order.


class Grouping:
    """Opens streams that sort each pool of steps of another stream, `inner`, by length."""

    def __init__(self, source: Source, order: Order, key: Any, batch_size: int) -> None:
        column = source.schema.get(key) if isinstance(key, str) else None
        # A short set's rows may all happen to have one length, as PadSequences also allows.
        even = not any(each.ragged for each in source.schema.values())
        even = even and column is not None and len(column.shape) == 1 and not column.sparse
        if column is None or not (even or column.ragged or (column.is_text and not column.shape)):
            raise ValueError(
                f"group_by_length must name a column whose rows vary in length, not {key!r}. The "
                f"source has {describe(source.schema)}."
            )
        source.check_listable("group_by_length")
        self.inner: Callable[[Source, Order], Stream] | None = order.sampler
        open_stream(source, order)  # If that holds the source, the lengths come from memory.
        self.key, self.batch_size = key, batch_size
        lengths = facts.lengths(source.schema, [key])
        self.lengths = np.zeros(len(source), np.uint32) if even else source.fact(lengths)

    def __call__(self, source: Source, order: Order) -> Stream:
        inner = open_stream(source, dataclasses.replace(order, sampler=self.inner))
        return _GroupedStream(inner, order, self)


class _GroupedStream(Stream):
    def __init__(self, inner: Stream, order: Order, grouping: Grouping) -> None:
        self._inner, self._span, self._lengths = inner, order.span, grouping.lengths
        self._key = derive_key(order.seed, "pools")
        # Sorting several epochs together would fill each step with copies of a few rows.
        steps = POOL_STEPS if order.span else inner.epoch_length // grouping.batch_size
        self._steps = min(max(1, steps), POOL_STEPS)
        self._size = self._steps * grouping.batch_size
        self._pools: RecentCache[np.ndarray] = RecentCache(8)
        self.epoch_length, self.reach, self.singly = inner.epoch_length, inner.reach, inner.singly
        self.windows_kept = inner.windows_kept + self._size // inner.reach  # two pools' windows
        self.advice = inner.advice
        grouped = {"group_by_length": grouping.key, "batch_size": grouping.batch_size}
        self.identity = inner.identity | grouped

    def _pool(self, number: int) -> np.ndarray:
        """The inner stream's position for each of a pool's own."""
        first = number * self._size
        count = self._size if self._span is None else min(self._size, self._span.rows - first)
        slots, lengths = np.arange(count), np.empty(count, np.uint32)
        for piece in self._inner.pieces(slots + first, slots):
            lengths[piece.slots] = self._lengths[piece.stored]
        by_length = np.argsort(lengths, kind="stable") + first
        if self._span is not None:
            return by_length
        steps = permute(np.arange(self._steps) + number * self._steps, self._steps, self._key)
        return by_length.reshape(self._steps, -1)[steps].ravel()

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        pools, places = np.divmod(positions, self._size)
        numbers = np.unique(pools).tolist()
        inner = np.concatenate(
            [self._pools.get(n, self._pool)[places[pools == n]] for n in numbers]
        )
        ascending = np.argsort(inner)
        return self._inner.pieces(inner[ascending], slots[ascending])
