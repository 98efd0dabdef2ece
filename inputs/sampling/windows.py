"""Shuffled blocks, grouped in windows whose rows are shuffled."""

import numpy as np

from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.native.permutation import permute
from towerfeed.inputs.sampling.recent import Recent
from towerfeed.inputs.sampling.stream import Order, Stream
from towerfeed.inputs.sampling.tracks import Stretch, Track
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.access import How
from towerfeed.inputs.sources.generator import CHUNKS_PER_WINDOW
from towerfeed.inputs.sources.memory import fits_in_memory, in_memory, run_starts
from towerfeed.inputs.sources.source import Source


class Windows(Track, Stream):
    def __init__(self, source: Source, order: Order) -> None:
        self._seed, self.epoch_length = order.seed, order.epoch_length or len(source)
        access, size = source.access, order.shuffle_bytes or blocks.SHUFFLE_BYTES
        chunks = access.how is How.CHUNKS
        starts = run_starts(source) if chunks else blocks.starts(len(source), source.row_bytes)
        self._firsts, self._lengths = starts[:-1], np.diff(starts)
        longest = int(self._lengths.max()) if chunks else blocks.rows_per_block(source.row_bytes)
        fit = max(1, size // (longest * source.row_bytes))
        count = -(-len(self._firsts) // (min(fit, CHUNKS_PER_WINDOW) if chunks else fit))
        self._cuts = np.arange(count + 1) * len(self._firsts) // count
        self._epochs: Recent[tuple[np.ndarray, np.ndarray]] = Recent()
        # A window's blocks come from all over, so each window would run most chunks again.
        scattered = not chunks and access.units is not None
        held = not chunks and (count == 1 or (scattered and fits_in_memory(source)))
        super().__init__(source, in_memory(source) if held or access.resident else None)
        if self._table is None:
            self.reach = max(1, len(source) // count // 2)
        if self._table is None and scattered:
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

    def stretch(self, place: int) -> Stretch:
        epoch, offset = divmod(place, self.epoch_length)
        order, before = self._epochs.get(epoch, self._epoch)
        number = int(before.searchsorted(offset, "right")) - 1
        chosen = np.sort(order[self._cuts[number] : self._cuts[number + 1]])
        return Stretch(
            place - offset + int(before[number]),
            place - offset + min(int(before[number + 1]), self.epoch_length),
            self._firsts[chosen],
            self._lengths[chosen],
            derive_key(self._seed, "window", epoch, number),
        )
