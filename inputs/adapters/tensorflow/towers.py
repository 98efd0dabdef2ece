"""Puts each tower's rows on its device."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.steps import Resources, Steps, ahead, producer_steps
from towerfeed.inputs.adapters.tensorflow import private
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline, mapped_steps
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, flat_arrays, from_flat, split_rows
from towerfeed.inputs.base.extras import install_command
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.runtime.producer import Producer

_HOST = "/device:CPU:0"
# A GPU's kernels and functions take these in host memory, so each step would copy them back.
_HOST_TYPES = (tf.int32, tf.string)


def tower_devices(num_gpus: int) -> list[str]:
    """One device a tower. TensorFlow would silently run a missing GPU's tower elsewhere."""
    gpus, cpus = (_devices(kind) if num_gpus or kind == "CPU" else [] for kind in ("GPU", "CPU"))
    if not num_gpus:
        return cpus[:1]
    if not gpus:
        warn(
            f"num_gpus={num_gpus}, but TensorFlow sees no GPU, so the towers are on the CPU. If "
            f"this machine has one, add CUDA's libraries. Run: {install_command('gpu')}"
        )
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


def _is_cpu(device: str) -> bool:
    return "CPU" in device.upper()


def graph_towers(feed: ResolvedFeed, devices: list[str]) -> list[Tensors]:
    """Tower dicts in the current tf.compat.v1 graph, which advance together on every run."""
    chain = feed.schedule.chain
    with tf.device(_HOST), tf.name_scope("towerfeed"):
        step = tf.compat.v1.data.make_one_shot_iterator(Pipeline(feed).dataset()).get_next()
        own = {name: value for name, value in step.items() if name not in chain.aliases}
        towers = list(map(_placed, split_rows(own, len(devices)), devices))
    return [
        t | {a: t[name] for a, name in chain.aliases.items()} | {**chain.constants} for t in towers
    ]


def eager_towers(feed: ResolvedFeed, num_gpus: int) -> Steps[list[Tensors]]:
    """One list of tower dicts a step."""
    if not tf.executing_eagerly():
        raise RuntimeError(
            "feed.towers() is a Python iterator. Call it outside tf.function and pass each step "
            "in; in a tf.compat.v1 graph, use get_features."
        )
    devices = tower_devices(num_gpus)
    even = all(column.even for column in feed.schedule.schema.values())
    quick = even and not feed.maps and all(map(_is_cpu, devices))
    return Steps(feed, functools.partial(_shared_towers if quick else _any_towers, devices))


def _shared_towers(
    devices: list[str], feed: ResolvedFeed, resources: Resources
) -> Iterator[list[Tensors]]:
    """Towers on CPUs, which share a call's buffers.

    A step has dozens of tensors. Making each from an array would cost more than the batch does,
    so one op cuts a column for all the towers of a call.
    """
    producer = resources.add(Producer(feed.schedule, meter=resources.meter))
    aliases, constants = feed.schedule.chain.aliases, feed.schedule.chain.constants

    def cut(call: Batch) -> Iterator[list[Tensors]]:
        count, move = len(call["mask"]) // producer.rows * len(devices), private.on_device
        with tf.device(_HOST):
            parts = [(n, tf.split(private.shared_tensor(v, _HOST), count)) for n, v in call.items()]
        for first in range(0, count, len(devices)):
            towers = []
            for number, device in enumerate(devices, first):
                tower = {name: move(tensors[number], device) for name, tensors in parts}
                for alias, name in aliases.items():
                    tower[alias] = tower[name]
                tower.update(constants)
                towers.append(tower)
            yield towers

    return itertools.chain.from_iterable(map(cut, iter(producer.take, None)))


def _any_towers(
    devices: list[str], feed: ResolvedFeed, resources: Resources
) -> Iterator[list[Tensors]]:
    """Towers of any columns. GPUs get theirs ahead, and all at once, each from its own thread."""
    tower, numbers = _tower(feed, devices), range(len(devices))

    def split(step: Tensors) -> tuple[Tensors, ...]:
        with tf.device(_HOST):
            return split_rows(step, len(devices))

    steps: Iterator[Any]
    if feed.maps:
        steps = map(split, mapped_steps(feed, resources))
    else:
        steps = producer_steps(feed, resources)
    if all(map(_is_cpu, devices)):
        return map(lambda step: [tower(step, n) for n in numbers], steps)
    copiers = [resources.add(Threads(1, f"copier-{n}")) for n in numbers]
    started = map(lambda step: [copiers[n].submit(tower, step, n) for n in numbers], steps)
    return map(lambda copies: [copy.result() for copy in copies], ahead(started, resources))


def _tower(feed: ResolvedFeed, devices: list[str]) -> Callable[[Any, int], Tensors]:
    """What makes a tower's dict, on its device, from a step of arrays or of `split_rows`."""
    schema, chain, shares = feed.schedule.schema, feed.schedule.chain, list(map(_is_cpu, devices))
    rows, aliases = feed.schedule.batch_size // len(devices), {} if feed.maps else chain.aliases
    constants = dict(chain.constants)

    def tensor(values: Any, column: Column, cpu: str) -> Any:
        if isinstance(values, np.ndarray):
            return private.shared_tensor(values, cpu)
        flat = (private.shared_tensor(array, cpu) for array in flat_arrays(values))
        with tf.device(cpu):
            return from_flat(flat, column, len(values))

    def make(step: Any, number: int) -> Tensors:
        if feed.maps:
            tower = _placed(step[number], devices[number])
        else:
            own = slice(number * rows, (number + 1) * rows)
            cpu = devices[number] if shares[number] else _HOST
            tower = {name: tensor(step[name][own], column, cpu) for name, column in schema.items()}
            tower = tower if shares[number] else _placed(tower, devices[number])
        return tower | {alias: tower[name] for alias, name in aliases.items()} | constants

    return make


def _placed(tower: Tensors, device: str) -> Tensors:
    """`tower` after one op that copies it. Unlike a tensor's own copy, an op releases the GIL."""
    stay = () if _is_cpu(device) else _HOST_TYPES
    moving = {name: value for name, value in tower.items() if value.dtype not in stay}
    with tf.device(device):
        if all(isinstance(value, tf.Tensor) for value in moving.values()):  # tf.nest is slow.
            flat = tf.raw_ops.IdentityN(input=list(moving.values()))
            return tower | dict(zip(moving, flat, strict=True))
        flat = tf.identity_n(tf.nest.flatten(moving, expand_composites=True))
        return tower | tf.nest.pack_sequence_as(moving, flat, expand_composites=True)
