"""Puts each tower's rows on its device."""

import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow.dataset import (
    MapFunction,
    Pipeline,
    Tensors,
    global_batches,
)
from towerfeed.inputs.adapters.tensorflow.stepping import Stepper, on_a_thread
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.runtime.schedule import Schedule


def tower_devices(num_gpus: int) -> list[str]:
    """One device a tower. TensorFlow would silently run a missing GPU's tower elsewhere."""
    gpus, cpus = (_devices(kind) if num_gpus or kind == "CPU" else [] for kind in ("GPU", "CPU"))
    if not num_gpus:
        return cpus[:1]
    if not gpus:
        warn(f"num_gpus={num_gpus}, but TensorFlow sees no GPU, so the towers are on the CPU.")
        return [cpus[i % len(cpus)] for i in range(num_gpus)]
    if len(gpus) < num_gpus:
        raise ValueError(
            f"num_gpus={num_gpus}, but TensorFlow sees {len(gpus)}. Lower num_gpus, or check "
            "CUDA_VISIBLE_DEVICES."
        )
    return gpus[:num_gpus]


def _devices(kind: str) -> list[str]:
    if tf.executing_eagerly():
        return [device.name for device in tf.config.list_logical_devices(kind)]
    # Listing logical devices would start the eager runtime and claim the GPUs before the user's
    # Session has set its own options.
    physical = tf.config.get_visible_devices(kind)
    count = sum(len(tf.config.get_logical_device_configuration(d) or [d]) for d in physical)
    return [f"/device:{kind}:{i}" for i in range(count)]


def graph_towers(schedule: Schedule, devices: list[str]) -> list[Tensors]:
    """Tower dicts in the current tf.compat.v1 graph, which advance together on every run."""
    with tf.device("/cpu:0"), tf.name_scope("towerfeed"):
        pipeline = global_batches(schedule, (), len(devices))
        towers = tf.compat.v1.data.make_one_shot_iterator(pipeline.dataset).get_next()
    return _completed(copy_to_devices(towers, devices), pipeline, schedule)


def eager_towers(
    schedule: Schedule, maps: Sequence[MapFunction], devices: list[str]
) -> Iterator[list[Tensors]]:
    """One list of tower dicts a step."""
    with tf.device("/cpu:0"):
        pipeline = global_batches(schedule, maps, len(devices))
        step = Stepper(iter(pipeline.dataset), pipeline)
    placed = _placed(step, pipeline.dataset.element_spec, devices)
    steps = (_completed(towers, pipeline, schedule) for towers in placed)
    return steps if all("CPU" in device for device in devices) else run_ahead(steps)


def _completed(towers: list[Tensors], pipeline: Pipeline, schedule: Schedule) -> list[Tensors]:
    for tower in towers:
        for alias, name in pipeline.aliases.items():
            tower[alias] = tower[name]
        tower.update(schedule.renderer.constants)
    return towers


def _placed(step: Stepper, spec: Sequence[Tensors], devices: list[str]) -> Iterator[list[Tensors]]:
    names, shared = sorted(spec[0]), step.dense and all("CPU" in device for device in devices)
    while True:
        try:
            flat = step()
        except tf.errors.OutOfRangeError:
            return
        if not shared:
            yield copy_to_devices(tf.nest.pack_sequence_as(spec, flat), devices)
            continue
        # With dozens of tensors a step, tf.nest and tf.identity would cost more than the batch.
        # Between CPU devices this copy shares the buffer. The first tower is already in place.
        tensors = iter(flat)
        yield [dict(zip(names, tensors, strict=False))] + [
            {name: next(tensors)._copy_to_device(device) for name in names}
            for device in devices[1:]
        ]


def copy_to_devices(towers: Sequence[Tensors], devices: list[str]) -> list[Tensors]:
    placed = []
    for device, tower in zip(devices, towers, strict=True):
        with tf.device(device):
            flat = tf.identity_n(tf.nest.flatten(tower, expand_composites=True))
        placed.append(tf.nest.pack_sequence_as(tower, flat, expand_composites=True))
    return placed


def run_ahead(steps: Iterator[list[Tensors]]) -> Iterator[list[Tensors]]:
    """Takes the next step on another thread, so that copies to GPUs overlap with training."""
    take = functools.partial(next, steps, None)
    ahead = on_a_thread(take)
    while (step := ahead.result()) is not None:
        ahead = on_a_thread(take)
        yield step
