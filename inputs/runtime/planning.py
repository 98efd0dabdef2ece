"""Resolves a Feed's options, once, into the objects that the engine works with."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES, MAX_BATCH_ROWS, MAX_ROWS, MAX_TOWERS
from towerfeed.inputs.runtime.builder import BatchBuilder
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling import measures
from towerfeed.inputs.sampling.grouped import Grouping
from towerfeed.inputs.sampling.stream import Order, Span
from towerfeed.inputs.sampling.weighted import Balance, Weights
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.chain import Chain, bind, steps_of
from towerfeed.inputs.transforms.rows import Rows


def check_batching(batch_size: int, num_gpus: int, name: str = "batch_size") -> tuple[int, int]:
    num_gpus = integer("num_gpus", num_gpus, 0, MAX_TOWERS)
    return integer(name, batch_size, max(1, num_gpus), MAX_BATCH_ROWS), num_gpus


@dataclasses.dataclass(frozen=True, eq=False)
class FeedOptions:
    """See Feed."""

    batch_size: int
    num_gpus: int
    evaluate: bool
    eval_shard: Any
    recipe: Any
    shuffle_bytes: int | None
    lanes: int | None
    weights: Any
    balance: str | None
    group_by_length: str | None
    on_error: str
    shuffle: bool
    repeats: int
    group_by: Any

    def __post_init__(self) -> None:
        batch_size, num_gpus = check_batching(self.batch_size, self.num_gpus)
        if batch_size % max(1, num_gpus):
            raise ValueError(
                f"batch_size={batch_size} does not divide among num_gpus={num_gpus} towers. "
                f"Use a multiple of {num_gpus}."
            )
        if self.eval_shard is not None and not self.evaluate:
            raise ValueError(
                "eval_shard applies only to evaluation. Drop it, or set evaluate=True."
            )
        if self.on_error not in ("raise", "mask"):
            raise ValueError(f"on_error must be 'raise' or 'mask', not {self.on_error!r}.")
        if not isinstance(self.shuffle, (bool, np.bool_)):
            raise ValueError(
                f"shuffle must be True or False, not {self.shuffle!r}. The size of a window is "
                "shuffle_bytes."
            )
        fields = {"batch_size": batch_size, "num_gpus": num_gpus, "recipe": steps_of(self.recipe)}
        fields["repeats"] = integer("repeats", self.repeats, 1, MAX_BATCH_ROWS)
        for name, most in (("shuffle_bytes", 2**40), ("lanes", MAX_BATCH_ROWS)):
            if getattr(self, name) is not None:
                fields[name] = integer(name, getattr(self, name), 1, most)
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if batch_size % (self.lanes or 1):
            raise ValueError(
                f"lanes={self.lanes} must divide batch_size={batch_size}, so that every step has "
                "as many rows of each lane. Change one of them."
            )
        self._check_sampling()

    def for_evaluation(self) -> "FeedOptions":
        """What an evaluation of another source keeps. Arrays belong to this one's rows."""
        training: dict[str, Any] = {"weights": None, "balance": None, "on_error": "raise"}
        training |= {"shuffle": True, "repeats": 1}
        if not isinstance(self.group_by, str):
            training["group_by"] = None
        return dataclasses.replace(self, evaluate=True, eval_shard=None, **training)

    def _check_sampling(self) -> None:
        drawn = [name for name in ("weights", "balance") if getattr(self, name) is not None]
        if len(drawn) > 1:
            raise ValueError("`weights` and `balance` each decide which rows come. Give only one.")
        if drawn and self.evaluate:
            raise ValueError(f"Evaluation counts each row once, so it takes no `{drawn[0]}`.")
        if self.repeats > 1 and self.evaluate:
            raise ValueError("Evaluation counts each row once, so it takes no `repeats`.")
        if drawn and not self.shuffle:
            raise ValueError(
                f"`{drawn[0]}` draws rows at random, and shuffle=False keeps the stored order. "
                "Drop one of the two."
            )
        if self.group_by is not None and self.group_by_length is not None:
            raise ValueError("`group_by` and `group_by_length` each sort the rows. Give only one.")

    def measure(self, source: Source) -> measures.Measure:
        """What the rows are grouped by."""
        if self.group_by is None:
            return measures.by_length(source, self.group_by_length)
        return measures.by_value(source, self.group_by, self.evaluate)


def plan(source: Source, options: FeedOptions, seed: int) -> Schedule:
    if not 0 < len(source) <= MAX_ROWS:
        raise DataError(f"{source.name} has {len(source)} rows; a feed needs from 1 to 2**48.")
    span = Span.parse(options.eval_shard, len(source)) if options.evaluate else None
    order = Order(seed, span, options.shuffle_bytes, options.lanes)
    order = dataclasses.replace(order, shuffle=bool(options.shuffle), repeats=options.repeats)
    schedule = Schedule(source, order, Chain({}), options.batch_size, options.on_error == "mask")

    def sample(chain: Chain) -> Rows:
        with BatchBuilder(dataclasses.replace(schedule, chain=chain)) as builder:
            return builder.sample()

    evaluate, key = bool(options.evaluate), options.group_by
    key = key if isinstance(key, str) else None
    chain = bind(options.recipe, source.schema, evaluate, sample, options.batch_size, key)
    schedule = dataclasses.replace(schedule, chain=chain)
    if options.batch_size * schedule.row_bytes > MAX_BATCH_BYTES:
        raise ValueError(
            f"batch_size={options.batch_size} rows of {schedule.row_bytes} bytes pass the limit "
            f"of {MAX_BATCH_BYTES >> 30} GiB a step. Lower batch_size."
        )
    if options.weights is not None:
        order = dataclasses.replace(order, sampler=Weights(source, order, options.weights))
    if options.balance is not None:
        order = dataclasses.replace(order, sampler=Balance(source, order, options.balance))
    if options.group_by is not None or options.group_by_length is not None:
        grouping = Grouping(source, order, options.measure, options.batch_size)
        order = dataclasses.replace(order, sampler=grouping)
    return dataclasses.replace(schedule, order=order)
