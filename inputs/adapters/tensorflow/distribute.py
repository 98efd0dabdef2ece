"""Feeding the replicas of a tf.distribute strategy, on one machine or several."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow.dataset import MapFunction, replica_batches
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.state import differences

_DESCRIPTION_BYTES = 2048
_BYTES_AHEAD = 2**23  # on each device


def distribute(
    schedule: Schedule,
    maps: Sequence[MapFunction],
    strategy: tf.distribute.Strategy,
    describe: Callable[[], dict[str, Any]],
) -> Any:
    """A distributed dataset in which replica i gets slice i of each step."""
    if not isinstance(strategy, tf.distribute.Strategy):
        raise ValueError(f"strategy must be a tf.distribute.Strategy, not {strategy!r}.")
    replicas, local = strategy.num_replicas_in_sync, len(strategy.extended.worker_devices)
    # Comparing comes first: a worker that left on an error of its own would hang the others.
    if replicas > local:
        _check_agreement(_exchange(strategy, describe() | {"replicas a worker": local}))
    if schedule.batch_size % replicas:
        raise ValueError(
            f"batch_size={schedule.batch_size} does not divide among the strategy's {replicas} "
            f"replicas. Use a multiple of {replicas}."
        )

    def own_slices(context: tf.distribute.InputContext) -> tf.data.Dataset:
        count = replicas // context.num_input_pipelines
        first = context.input_pipeline_id * count
        return replica_batches(schedule, maps, replicas, range(first, first + count))

    ahead = _BYTES_AHEAD * replicas // (schedule.batch_size * schedule.row_bytes)
    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=min(ahead + 1, 8))
    return strategy.distribute_datasets_from_function(own_slices, options)


def _exchange(strategy: tf.distribute.Strategy, mine: dict[str, Any]) -> list[dict[str, Any]]:
    """Every replica's description."""
    text = json.dumps(mine).encode().ljust(_DESCRIPTION_BYTES)
    row = np.frombuffer(text, np.uint8).astype(np.float32)[None]  # Every backend gathers floats.
    rows = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(row))
    gathered = strategy.gather(rows, axis=0).numpy().astype(np.uint8)
    return [json.loads(row.tobytes()) for row in gathered]


def _check_agreement(replicas: list[dict[str, Any]]) -> None:
    if any(replica["seed"] is None for replica in replicas):
        raise ValueError(
            "With seed=None each worker would draw its own seed. Pass one seed on every worker."
        )
    for number, replica in enumerate(replicas):
        worker = number // replicas[0]["replicas a worker"]
        if found := differences(replicas[0], replica, "on worker 0", f"on worker {worker}"):
            raise ValueError(
                f"The workers' feeds differ: {found}. Give every worker the same data, options "
                "and seed."
            )
