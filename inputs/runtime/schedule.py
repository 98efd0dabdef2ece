"""A feed's arithmetic: from steps and towers to positions, and from positions to NumPy batches."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.order import MAX_POSITION, derive_key, row_seeds
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.render import Renderer
from towerfeed.inputs.sampling.streams import Order, Piece, Stream, open_stream
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.source import Source

MAX_BATCH_ROWS = 2**24
MAX_BATCH_BYTES = 2**34
SEEDS = "towerfeed/seeds"

# One call computes several steps, to spread the cost of entering Python.
_BYTES_AHEAD = 150 * 10**6  # over all the calls that run at once, unless single steps are larger
_MOST_BYTES_AHEAD = 2**30
_CALL_ROWS = 2**14
_CALL_STEPS = 64  # A batch that someone holds keeps its whole call in memory.


@dataclasses.dataclass(frozen=True)
class Shard:
    """Evaluation rows [start, stop), padded to `span` so that all shards take equal steps."""

    start: int
    stop: int
    span: int

    @classmethod
    def parse(cls, shard: Any, rows: int, run: int | None = None) -> Shard:
        """From None, (k, n) or "k/n"; or from a bare k, where a data set has runs of `run` rows."""
        if shard is None:
            return cls(0, rows, rows)
        parts = shard
        if isinstance(shard, str) and re.fullmatch(r"\s*\d+\s*(/\s*\d+\s*)?", shard):
            parts = [int(part) for part in shard.split("/")]
        elif isinstance(shard, (int, np.integer)):
            parts = [shard]
        if isinstance(parts, (tuple, list)) and len(parts) == 2:
            count = integer("eval_shard's n", parts[1], 1)
            k = integer(
                f"eval_shard's k (shards count from 0; n is {count})", parts[0], 0, count - 1
            )
            return cls(k * rows // count, (k + 1) * rows // count, -(-rows // count))
        if run and isinstance(parts, list) and len(parts) == 1:
            k = integer(f"eval_shard (a run of {run} rows)", parts[0], 0, (rows - 1) // run)
            return cls(k * run, min(rows, (k + 1) * run), min(rows, run))
        raise ValueError(
            f'eval_shard must be "k/n" or (k, n), such as "0/4" for the first of four shards, '
            f"not {shard!r}."
        )


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All that decides a feed's batches. Step 0 starts `position` rows into the stream."""

    source: Source
    renderer: Renderer
    batch_size: int
    seed: int
    shuffle_bytes: int | None
    shard: Shard | None  # None when training
    position: int = 0

    def open_stream(self) -> Stream:
        return open_stream(
            self.source, Order(None if self.shard else self.seed, self.shuffle_bytes)
        )

    @property
    def row_bytes(self) -> int:
        dense = sum(column.nbytes for column in self.renderer.schema.values())
        return max(dense, self.source.row_bytes)

    @property
    def steps(self) -> int | None:
        """Steps left in an evaluation; None when training, which never ends."""
        if self.shard is None:
            return None
        return max(0, -(-(self.shard.span - self.position) // self.batch_size))

    def after(self, steps: int, name: str = "start_step") -> Schedule:
        """The schedule whose step 0 is this one's step `steps`."""
        steps = integer(name, steps, 0, (MAX_POSITION - self.position) // self.batch_size)
        return dataclasses.replace(self, position=self.position + steps * self.batch_size)


class Producer:
    """Computes slices `mine` of each step's `slices`, several consecutive slices a call.

    With several `towers`, a call's rows are grouped by tower, so that one cut serves all its steps.

    Attributes:
        rows: Rows in a slice.
        total: Slices in all, or None for an endless stream.
        per_call: Slices in a call.
        parallel: How many calls are worth running at once.
    """

    def __init__(
        self,
        schedule: Schedule,
        slices: int = 1,
        mine: range = range(1),
        seeds: bool = False,
        towers: int = 0,
    ) -> None:
        self.schedule, self._mine, self.seeds, self.towers = schedule, mine, seeds, towers
        self.rows = schedule.batch_size // slices
        self.total = None if schedule.steps is None else schedule.steps * len(mine)
        self._stream = schedule.open_stream()
        self._key = derive_key(schedule.seed, "draws")
        self._seed_key = derive_key(schedule.seed, "map")
        self._loaded: collections.deque[int] = collections.deque(maxlen=64)
        reach = self._stream.reach * len(mine) // slices
        threads = min(blocks.cores() + 1, 16)  # One is usually waiting for the GIL.
        rows = _BYTES_AHEAD // threads // schedule.row_bytes
        rows = min(rows, _CALL_ROWS, _CALL_STEPS * len(mine) * self.rows, reach)
        sparse = any(column.sparse for column in schedule.renderer.schema.values())
        self.per_call = 1 if sparse else max(1, rows // self.rows)  # tf.data cannot cut those.
        rows = self.per_call * self.rows
        fit = max(2, _MOST_BYTES_AHEAD // (rows * schedule.row_bytes))
        self.parallel = max(1, min(threads, fit, reach // rows))
        self._pool = Pool(spare=4 * (self.parallel + 2))
        schedule.renderer.compile()

    def may_wait(self, number: int) -> bool:
        """Whether slice `number` may still have to wait for files or a generator."""
        call, place = divmod(number, self.per_call)
        return not place and self._stream.reach < MAX_POSITION and call not in self._loaded

    def __call__(self, call: int) -> Batch:
        """The slices of the given call, joined."""
        schedule, mine, first = self.schedule, self._mine, call * self.per_call
        count = self.per_call if self.total is None else min(self.per_call, self.total - first)
        start = schedule.position + (schedule.shard.start if schedule.shard else 0)
        slots = np.arange(count * self.rows)
        if len(mine) * self.rows == schedule.batch_size:
            positions = slots + (start + first * self.rows)
        else:
            steps, towers = np.divmod(np.arange(first, first + count), len(mine))
            firsts = start + steps * schedule.batch_size + (mine.start + towers) * self.rows
            positions = (firsts[:, None] + slots[: self.rows]).ravel()
        real = int(positions.searchsorted(schedule.shard.stop)) if schedule.shard else len(slots)
        by_slot = positions
        if self.towers > 1:
            slots = slots.reshape(self.towers, count, -1).swapaxes(0, 1).ravel()
            by_slot = positions.reshape(count, self.towers, -1).swapaxes(0, 1).ravel()
        pieces: Iterable[Piece] = (
            self._stream.pieces(positions[:real], slots[:real]) if real else ()
        )
        if len(slots) <= self._stream.reach:  # A longer call must let go of windows as it goes.
            pieces = list(pieces)
            self._loaded.append(call)
        batch = schedule.renderer.render(pieces, by_slot, slots[real:], self._key, self._pool)
        if self.seeds:
            batch[SEEDS] = row_seeds(by_slot, self._seed_key)
        return batch
