"""A feed as a tf.data.Dataset."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters.agreement import check_drawn_seed
from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.adapters.tensorflow import bridge
from towerfeed.inputs.adapters.tensorflow.maps import Maps
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, as_written, split_rows
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import SEEDS, Producer
from towerfeed.inputs.runtime.schedule import WHOLE, Slices


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Builds datasets that have one element for each of a step's `slices.mine`."""

    outlet: Outlet
    slices: Slices = WHOLE

    def __post_init__(self) -> None:
        if self.outlet.seed_drawn:  # A strategy, or `Dataset.shard`, may yet divide whole steps.
            check_drawn_seed(self.slices)

    @functools.cached_property
    def _maps(self) -> Maps:
        return Maps(self.outlet.maps)

    @property
    def _even(self) -> bool:
        """Whether tf.data can cut calls into steps."""
        return all(column.even for column in self.outlet.schedule.schema.values())

    def producer(self, meter: Meter) -> Producer:
        slices = WHOLE if self._maps else self.slices  # A function may mix a step's rows.
        return Producer(
            self.outlet.schedule,
            slices,
            meter,
            for_maps=bool(self._maps),
            single_steps=not self._even,
        )

    def _open(self) -> tuple[Producer, Meter]:
        meter = self.outlet.monitor.new_meter()
        return self.producer(meter), meter

    def dataset(self, opener: bridge.Opener | None = None) -> tf.data.Dataset:
        """Each iterator has a Producer of its own: by default a new one."""
        schedule, slices = self.outlet.schedule, self.slices
        size, aliases = schedule.batch_size // slices.count, schedule.chain.aliases
        schema = schedule.schema | ({SEEDS: Column((2,), np.int64)} if self._maps else {})
        rows = schedule.batch_size if self._maps else size * len(slices.mine)
        # Whoever gives an opener also closes its Producer, which ends any wait.
        watchful, known = opener is None and not self.outlet.quick, None if self._even else rows
        dataset = bridge.calls(opener or self._open, schema, aliases, known, watchful)
        if self._even:  # rebatch gives views of a call's buffers; unbatch would copy.
            rows = rows if self._maps else size
            dataset = dataset.rebatch(rows, drop_remainder=True)
        if self._maps:
            dataset = self._maps.applied(dataset)
        if rows > size:
            wanted = slices.mine if self._maps else range(len(slices.mine))
            dataset = dataset.flat_map(as_written(lambda b: _parts(b, rows // size, wanted)))
        steps = schedule.steps
        count = tf.data.INFINITE_CARDINALITY if steps is None else steps * len(slices.mine)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
        return dataset.with_options(_options(slices))


def _parts(batch: Tensors, count: int, wanted: range | tuple[int, ...]) -> tf.data.Dataset:
    parts = split_rows(batch, count)
    singles = [tf.data.Dataset.from_tensors(parts[number]) for number in wanted]
    return functools.reduce(tf.data.Dataset.concatenate, singles)


def _options(slices: Slices) -> tf.data.Options:
    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    # If a strategy is given whole steps, cutting them by rows gives each worker its own slices.
    sharding = policies.DATA if slices is WHOLE else policies.OFF
    options.experimental_distribute.auto_shard_policy = sharding
    # Calls already run ahead. One more prefetch thread would cost a hand-over every step.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.enabled = False
    return options
