"""Collecting batches from TensorFlow's views. Importing this makes eight logical CPUs."""

import functools
import itertools

import numpy as np
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
)


def to_numpy(value):
    # to_dense refuses unsorted, repeated or out-of-range indices, so this also checks validity.
    return np.asarray(tf.sparse.to_dense(value) if isinstance(value, tf.SparseTensor) else value)


def joined(batches):
    """The rows of batch or tower dicts, end to end."""
    batches = list(batches)
    names = [name for name, value in batches[0].items() if not isinstance(value, int)]
    return {name: np.concatenate([to_numpy(batch[name]) for batch in batches]) for name in names}


def take(feed, steps=None, start_step=0):
    return joined(itertools.islice(feed.dataset(start_step), steps))


def take_towers(feed, steps=None):
    return joined(tower for step in itertools.islice(feed.towers(), steps) for tower in step)


def take_replicas(feed, strategy, steps=None):
    steps = itertools.islice(feed.distribute(strategy), steps)
    return joined(part for step in steps for part in strategy.experimental_local_results(step))


@functools.cache  # Two strategies on the same devices would clash over their collective keys.
def mirrored(count):
    return tf.distribute.MirroredStrategy([f"/cpu:{i}" for i in range(count)])
