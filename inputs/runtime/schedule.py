"""A feed's arithmetic: from steps, and slices of them, to positions."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.limits import MAX_SLICES
from towerfeed.inputs.base.seeds import MAX_POSITION
from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.sampling.stream import Order
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.chain import Chain


class Slices(NamedTuple):
    """Each step is cut into `count` equal slices, of which those in `mine` are wanted, in order."""

    count: int = 1  # type: ignore[assignment]
    mine: tuple[int, ...] = (0,)

    @classmethod
    def of_rank(cls, shard: Any) -> Slices:
        """From None, or (rank, world)."""
        if shard is None:
            return cls()
        if not isinstance(shard, (tuple, list)) or len(shard) != 2:
            raise ValueError(f"shard must be (rank, world), such as (0, 4), not {shard!r}.")
        world = integer("shard's world", shard[1], 1, MAX_SLICES)
        return cls(world, (integer(f"shard's rank (world is {world})", shard[0], 0, world - 1),))

    def places(self, batch_size: int) -> np.ndarray:
        """The wanted rows of a step."""
        rows, rest = divmod(batch_size, self.count)
        if rest:
            raise ValueError(
                f"batch_size={batch_size} does not divide into {self.count} slices, one for each "
                f"rank or device. Use a multiple of {self.count}."
            )
        return (np.array(self.mine)[:, None] * rows + np.arange(rows)).ravel()


WHOLE = Slices()


@dataclasses.dataclass(frozen=True)
class Schedule:
    """All that decides a feed's batches. Step 0 starts `position` rows into the stream."""

    source: Source
    order: Order
    chain: Chain
    batch_size: int
    mask_errors: bool = False
    position: int = 0

    @property
    def evaluate(self) -> bool:
        return self.order.span is not None

    @property
    def schema(self) -> Schema:
        """The columns of a batch, without the chain's aliases."""
        return self.chain.schema | {"mask": Column((), np.float32)}

    @property
    def row_bytes(self) -> int:
        usual = [
            Column(c.sides.shape(c.shape, c.sides.usual), c.dtype) if c.sides else c
            for c in self.schema.values()
        ]
        return max(sum(column.nbytes for column in usual), self.source.taken_bytes)

    @property
    def steps(self) -> int | None:
        """Steps left in an evaluation; None when training, which never ends."""
        span = self.order.span
        return (
            None if span is None else max(0, -(-(span.padded - self.position) // self.batch_size))
        )

    def after(self, steps: int, name: str = "start_step") -> Schedule:
        """The schedule whose step 0 is this one's step `steps`."""
        steps = integer(name, steps, 0, (MAX_POSITION - self.position) // self.batch_size)
        return dataclasses.replace(self, position=self.position + steps * self.batch_size)

    def positions(self, first: int, steps: int, places: np.ndarray) -> np.ndarray:
        """The positions at some `places` of several steps. A step lists its rows lane by lane."""
        if lanes := self.order.lanes:
            lane, turn = np.divmod(places, self.batch_size // lanes)
            places = turn * lanes + lane
        starts = self.position + np.arange(first, first + steps) * self.batch_size
        return (starts[:, None] + places).ravel()
