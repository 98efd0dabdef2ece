"""Puts each tower's rows on its device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters.numpy import open_steps
from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.adapters.tensorflow import private
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline
from towerfeed.inputs.adapters.tensorflow.stepping import StepIterator
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, flat_arrays, from_flat, split_rows
from towerfeed.inputs.base.messages import warn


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


def graph_towers(outlet: Outlet, devices: list[str]) -> list[Tensors]:
    """Tower dicts in the current tf.compat.v1 graph, which advance together on every run."""
    chain = outlet.schedule.chain
    with tf.device("/cpu:0"), tf.name_scope("towerfeed"):
        step = tf.compat.v1.data.make_one_shot_iterator(Pipeline(outlet).dataset()).get_next()
        own = {name: value for name, value in step.items() if name not in chain.aliases}
        towers = copy_to_devices(split_rows(own, len(devices)), devices)
    return [t | {a: t[name] for a, name in chain.aliases.items()} | chain.constants for t in towers]


class Towers(Iterator[list[Tensors]]):
    """One list of tower dicts a step. Threads may share it, and its first error is final."""

    def __init__(self, outlet: Outlet, devices: list[str]) -> None:
        schedule, self._devices, self._mapped = outlet.schedule, devices, bool(outlet.maps)
        self._schema, self._constants = schedule.schema, schedule.chain.constants
        self._aliases = {} if outlet.maps else schedule.chain.aliases
        rows = schedule.batch_size // len(devices)
        self._cuts = [slice(n * rows, (n + 1) * rows) for n in range(len(devices))]
        self._steps: Iterator[Any]
        if outlet.maps:
            with tf.device("/cpu:0"):
                self._steps = StepIterator(Pipeline(outlet), outlet.monitor.new_meter())
        else:
            self._steps = open_steps(outlet)

    def __next__(self) -> list[Tensors]:
        step, devices = next(self._steps), self._devices
        if self._mapped:
            with tf.device("/cpu:0"):
                towers = copy_to_devices(split_rows(step, len(devices)), devices)
        else:
            towers = [self._tower(step, *each) for each in zip(self._cuts, devices, strict=True)]
        for tower in towers:
            for alias, name in self._aliases.items():
                tower[alias] = tower[name]
            tower.update(self._constants)
        return towers

    def _tower(self, step: dict[str, Any], rows: slice, device: str) -> Tensors:
        tower = {}
        for name, column in self._schema.items():
            values = step[name][rows]
            if isinstance(values, np.ndarray):
                tower[name] = private.shared_tensor(values, device)
            else:
                flat = (private.shared_tensor(array, device) for array in flat_arrays(values))
                with tf.device(device):
                    tower[name] = from_flat(flat, column, len(values))
        return tower


def copy_to_devices(towers: Sequence[Tensors], devices: list[str]) -> list[Tensors]:
    placed = []
    for device, tower in zip(devices, towers, strict=True):
        with tf.device(device):
            flat = tf.identity_n(tf.nest.flatten(tower, expand_composites=True))
        placed.append(tf.nest.pack_sequence_as(tower, flat, expand_composites=True))
    return placed
