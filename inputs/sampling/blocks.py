"""Shuffled blocks, grouped in windows whose rows are shuffled."""

import numpy as np

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.stream import Order, Stream, Window
from towerfeed.inputs.sampling.windows import (
    RecentCache,
    WindowSequence,
)
from towerfeed.inputs.sources.source import Source


class BlockStream(WindowSequence, Stream):
    def __init__(self, source: Source, order: Order) -> None:
        self._seed, self.epoch_length = order.seed, order.epoch_length or len(source)
        access, size = source.access, order.window_bytes
        starts, most = access.window_blocks(size)
        self._firsts, self._lengths = starts[:-1], np.diff(starts)
        count = -(-len(self._firsts) // most)
        self._cuts = np.arange(count + 1) * len(self._firsts) // count
        self._epochs: RecentCache[tuple[np.ndarray, np.ndarray]] = RecentCache()
        held = access.windows_are_held(count == 1 or (access.scattered and access.fits))
        super().__init__(source, source.in_memory() if held else None)
        if self._table is None:
            self.reach = max(1, len(source) // count // 2)
        if self._table is None and access.scattered:
            self.advice = (
                f"These rows of {source.name} are shuffled in blocks, so each window runs most of "
                "its chunks again. Give from_generator only the chunks that you want, or pick "
                "rows with towerfeed.subset, which keeps chunks together.",
            )

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """An epoch's order of blocks, and the rows before each of its windows."""
        count = len(self._firsts)
        order = permute(np.arange(count) + epoch * count, count, derive_key(self._seed, "blocks"))
        return order, np.append(0, np.cumsum(self._lengths[order]))[self._cuts]

    def window(self, place: int) -> Window:
        epoch, offset = divmod(place, self.epoch_length)
        order, before = self._epochs.get(epoch, self._epoch)
        number = int(before.searchsorted(offset, "right")) - 1
        chosen = np.sort(order[self._cuts[number] : self._cuts[number + 1]])
        return Window(
            self,
            place - offset + int(before[number]),
            place - offset + min(int(before[number + 1]), self.epoch_length),
            self._firsts[chosen],
            self._lengths[chosen],
            derive_key(self._seed, "window", epoch, number),
        )
