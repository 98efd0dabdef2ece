"""Feeding the replicas of a tf.distribute strategy, on one machine or several."""

from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters import agreement
from towerfeed.inputs.adapters.pinning import warn_of_pinned_parts
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline
from towerfeed.inputs.runtime.schedule import Slices

_BYTES_AHEAD = 2**23  # on each device


def distribute(feed: ResolvedFeed, strategy: tf.distribute.Strategy) -> Any:
    """A distributed dataset in which replica i gets slice i of each step."""
    if not isinstance(strategy, tf.distribute.Strategy):
        raise ValueError(f"strategy must be a tf.distribute.Strategy, not {strategy!r}.")
    schedule, replicas = feed.schedule, strategy.num_replicas_in_sync
    # The default strategy, of one replica, raises if it is asked for its devices.
    local = len(strategy.extended.worker_devices) if replicas > 1 else 1

    def gather(row: np.ndarray) -> np.ndarray:
        mine = row.astype(np.float32)[None]  # Every backend gathers floats.
        rows = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(mine))
        return strategy.gather(rows, axis=0).numpy()

    # Comparing comes first: a worker that left on an error of its own would hang the others.
    if replicas > local:
        each = agreement.exchange(feed.describe() | {"replicas a worker": local}, gather)
        agreement.check(each[:: each[0]["replicas a worker"]])
    if schedule.batch_size % replicas:
        raise ValueError(
            f"batch_size={schedule.batch_size} does not divide among the strategy's {replicas} "
            f"replicas. Use a multiple of {replicas}."
        )

    def own_slices(context: tf.distribute.InputContext) -> tf.data.Dataset:
        count = replicas // context.num_input_pipelines
        first = context.input_pipeline_id * count
        slices = Slices(replicas, tuple(range(first, first + count)))
        feed.monitor.note_slices(slices)
        warn_of_pinned_parts(schedule, slices)
        return Pipeline(feed, slices).dataset()

    ahead = _BYTES_AHEAD * replicas // (schedule.batch_size * schedule.row_bytes)
    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=min(ahead + 1, 8))
    return strategy.distribute_datasets_from_function(own_slices, options)
