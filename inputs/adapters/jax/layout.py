"""Which rows of a step each device holds."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from towerfeed.inputs.runtime.schedule import Slices


def as_sharding(given: Any) -> Sharding:
    """From a Sharding, a device, or a Mesh, whose first axis splits the rows.

    A PartitionSpec refers to the mesh of `jax.set_mesh`. None is that mesh, or else all devices.
    """
    current = jax.sharding.get_mesh()
    if given is None:
        given = Mesh(np.array(jax.devices()), ("data",)) if current.empty else current
    if isinstance(given, PartitionSpec) and not current.empty:
        return NamedSharding(current, given)
    if isinstance(given, Mesh) and given.axis_names:
        return NamedSharding(given, PartitionSpec(given.axis_names[0]))
    if isinstance(given, jax.Device):
        return jax.sharding.SingleDeviceSharding(given)
    if not isinstance(given, (NamedSharding, jax.sharding.SingleDeviceSharding)):
        raise ValueError(
            "sharding must be a NamedSharding, such as NamedSharding(mesh, PartitionSpec('data')), "
            f"a Mesh, a device, or under jax.set_mesh a PartitionSpec, not {given!r}."
        )
    return given


def for_axes(sharding: Sharding, count: int) -> Sharding:
    """`sharding` for an array with `count` axes, which may be fewer than it names."""
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) <= count:
        return sharding
    spec = PartitionSpec(*tuple(sharding.spec)[:count])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def slice_of_each_device(sharding: Sharding) -> dict[Any, int]:
    """The slices are equal runs of rows, numbered from 0. Several devices may hold the same."""
    size = len(sharding.device_set)  # Any number of slices divides this.
    indices = for_axes(sharding, 1).devices_indices_map((size,))
    runs = {device: range(size)[rows] for device, (rows,) in indices.items()}
    return {device: run.start // len(run) for device, run in runs.items()}


def own_slices(sharding: Sharding) -> Slices:
    """The slices that this process's devices hold."""
    held = slice_of_each_device(sharding)
    mine = sorted({held[device] for device in sharding.addressable_devices})
    if not mine:
        raise ValueError(
            f"The sharding has no device of process {jax.process_index()}. Build its mesh from "
            "jax.devices()."
        )
    return Slices(max(held.values()) + 1, tuple(mine))


def own_parts(name: str, shape: tuple[int, ...], sharding: Sharding) -> dict[Any, Any]:
    """For each of this process's devices, its index into an array of the process's own rows."""
    slices, held = own_slices(sharding), slice_of_each_device(sharding)
    rows = shape[0] // slices.count
    try:
        sharding.shard_shape(shape)
    except ValueError as error:
        raise ValueError(
            f"Column {name!r} has the shape {shape}, which {sharding} does not divide. Split "
            "only the first axis, or pad the column."
        ) from error
    parts, indices, own = {}, sharding.devices_indices_map(shape), sharding.addressable_devices
    for device in [device for device in indices if device in own]:
        first = slices.mine.index(held[device]) * rows
        parts[device] = (slice(first, first + rows), *indices[device][1:])
    return parts
