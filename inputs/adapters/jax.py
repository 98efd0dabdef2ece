"""What `feed.jax()` returns: global arrays, of which a process computes its own devices' rows."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from towerfeed.inputs.adapters import agreement
from towerfeed.inputs.adapters.numpy import array_steps
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.steps import Resources, Steps, ahead
from towerfeed.inputs.base.extras import needs
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.runtime.schedule import Slices
from towerfeed.inputs.sources.fingerprint import fingerprint_of

with needs("jax"):
    import jax
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

ShardingLike: TypeAlias = "Sharding | Mesh | PartitionSpec | jax.Device | None"

_NARROWER = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in (("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8"))
}
_X64 = "call jax.config.update('jax_enable_x64', True)"
_REMEDIES = {
    "bytes": "Decode it with a step from towerfeed.transforms",
    "ragged": "Make it dense with transforms.PadSequences or towerfeed.pack",
    "sparse": "Make it dense with transforms.MapRows",
}
_SHAPES_KEPT = 1024

# JAX's public calls all end in this one, after checks that take longer than a batch of small
# images does. The first array of each shape takes the public way, as all do if JAX moves this.
_batched_put: Any = getattr(sys.modules.get("jaxlib.xla_client"), "batched_device_put", None)


def global_steps(feed: ResolvedFeed, given: ShardingLike = None) -> Iterator[dict[str, jax.Array]]:
    """Dicts of global arrays. This process computes only the rows that its own devices hold."""
    sharding = _as_sharding(given)
    # Comparing comes first: a process that left on an error of its own would hang the others.
    if not sharding.is_fully_addressable:
        _compare_processes(feed, sharding)
        _check_widths(feed.schedule.schema)
    for name, column in () if feed.maps else feed.schedule.schema.items():
        if column.is_text or column.sparse or column.ragged:
            kind = "bytes" if column.is_text else "sparse" if column.sparse else "ragged"
            raise _refusal(name, kind)
    slices, place = _own_slices(sharding), _Placer(sharding, feed.schedule.batch_size)

    def start(feed: ResolvedFeed, resources: Resources) -> Iterator[dict[str, jax.Array]]:
        steps = map(place, array_steps(feed, resources, slices)[0])
        return ahead(steps, resources) if _copies(sharding) else steps

    return Steps(feed, start)


def _copies(sharding: Sharding) -> bool:
    """A CPU device uses the very memory that the Producer has filled ahead."""
    devices: set[Any] = sharding.addressable_devices
    return any(device.platform != "cpu" for device in devices)


def _compare_processes(feed: ResolvedFeed, sharding: Sharding) -> None:
    held = sorted((device.id, n) for device, n in _slice_of_each_device(sharding).items())
    more = {"the sharding's fingerprint": fingerprint_of(held), "jax_enable_x64": _has_x64()}
    with jax.transfer_guard("allow"):
        each = agreement.exchange(feed.describe() | more, multihost_utils.process_allgather)
    agreement.check(each, "host")


def _check_widths(schema: Schema) -> None:
    """A global array has one shape, so every process must know it."""
    for name, column in schema.items():
        if column.width and column.width.computed:
            raise ValueError(
                f"A function computes the lengths of {name!r}, or a step drops boxes, so each "
                "process would pad it to a width of its own, and a JAX array has one shape. Pass "
                "PadSequences(length=...)."
            )
        if column.sides and column.sides.height.computed:
            raise ValueError(
                f"A function computes the sizes of {name!r}, so each process would give it a size "
                "of its own, and a JAX array has one shape. Pass PadImages(size=...)."
            )


def _as_sharding(given: Any) -> Sharding:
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
        return SingleDeviceSharding(given)
    if not isinstance(given, (NamedSharding, SingleDeviceSharding)):
        raise ValueError(
            "sharding must be a NamedSharding, such as NamedSharding(mesh, PartitionSpec('data')), "
            f"a Mesh, a device, or under jax.set_mesh a PartitionSpec, not {given!r}."
        )
    return given


def _for_axes(sharding: Sharding, count: int) -> Sharding:
    """`sharding` for an array with `count` axes, which may be fewer than it names."""
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) <= count:
        return sharding
    spec = PartitionSpec(*tuple(sharding.spec)[:count])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _slice_of_each_device(sharding: Sharding) -> dict[Any, int]:
    """The slices are equal runs of rows, numbered from 0. Several devices may hold the same."""
    size = len(sharding.device_set)  # Any number of slices divides this.
    indices = _for_axes(sharding, 1).devices_indices_map((size,))
    runs = {device: range(size)[rows] for device, (rows,) in indices.items()}
    return {device: run.start // len(run) for device, run in runs.items()}


def _own_slices(sharding: Sharding) -> Slices:
    """The slices that this process's devices hold."""
    held = _slice_of_each_device(sharding)
    mine = sorted({held[device] for device in sharding.addressable_devices})
    if not mine:
        raise ValueError(
            f"The sharding has no device of process {jax.process_index()}. Build its mesh from "
            "jax.devices()."
        )
    return Slices(max(held.values()) + 1, tuple(mine))


def _own_parts(name: str, shape: tuple[int, ...], sharding: Sharding) -> dict[Any, Any]:
    """For each of this process's devices, its index into an array of the process's own rows."""
    slices, held = _own_slices(sharding), _slice_of_each_device(sharding)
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


def _has_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64)


def _refusal(name: str, kind: str) -> ValueError:
    return ValueError(
        f"Column {name!r} is {kind}, which a JAX array cannot hold. {_REMEDIES[kind]}, leave it "
        "out of the source, or use feed.numpy()."
    )


class _Placer:
    """Called with a process's rows of a step. It keeps the x64 setting of the thread that made it.

    Without x64, JAX narrows 64-bit numbers and says nothing, whatever becomes of them. Here a
    number that does not fit is an error, and rounding gets one warning a column.
    """

    def __init__(self, sharding: Sharding, batch_size: int) -> None:
        self._x64, self._rounded = _has_x64(), set[str]()
        put = functools.partial(_putter, sharding, batch_size, self._x64)
        self._putter = functools.lru_cache(_SHAPES_KEPT)(put)

    def __call__(self, step: Batch) -> dict[str, jax.Array]:
        # These copies are asked for, but JAX's guard knows that only of `jax.device_put`.
        with jax.transfer_guard_host_to_device("allow"):
            return self._placed(step)

    def _placed(self, step: Batch) -> dict[str, jax.Array]:
        arrays, made = {}, dict[int, jax.Array]()
        for name, values in step.items():
            if (array := made.get(id(values))) is None:
                if not isinstance(values, np.ndarray):
                    raise _refusal(name, "sparse" if isinstance(values, SparseRows) else "ragged")
                wide = values.itemsize >= 8 and not self._x64 and values.dtype in _NARROWER
                own = self._narrowed(name, values) if wide else values
                array = made[id(values)] = self._putter(name, own.shape, own.dtype)(own)
            arrays[name] = array
        return arrays

    def _narrowed(self, name: str, values: np.ndarray) -> np.ndarray:
        dtype = _NARROWER[values.dtype]
        if dtype.kind in "iu":
            narrow = values.astype(dtype)
            lost = narrow != values
        else:
            with np.errstate(over="ignore"):
                narrow = values.astype(dtype)
            lost = np.isinf(narrow) & np.isfinite(values)
        if np.count_nonzero(lost):
            raise ValueError(
                f"Column {name!r} holds {values[lost][0]}, which does not fit in {dtype}, and JAX "
                f"has no {values.dtype} until you {_X64}. Do that, or store smaller numbers."
            )
        watched = dtype.kind in "fc" and name not in self._rounded
        if watched and not np.array_equal(narrow, values, equal_nan=True):
            self._rounded.add(name)
            warn(
                f"Column {name!r} is rounded from {values.dtype} to {dtype} for JAX. Store it as "
                f"{dtype}, or {_X64}."
            )
        return narrow


def _putter(
    sharding: Sharding, batch_size: int, x64: bool, name: str, own: tuple[int, ...], dtype: np.dtype
) -> Callable[[np.ndarray], jax.Array]:
    """A function from a column's own rows, of shape `own`, to its global array."""
    if dtype.hasobject:
        raise _refusal(name, "bytes")
    shape, sharding = (batch_size, *own[1:]), _for_axes(sharding, len(own))
    parts = _own_parts(name, shape, sharding)
    devices, indices, kind = list(parts), list(parts.values()), None
    whole = sharding.shard_shape(shape) == own
    targets = [SingleDeviceSharding(d, memory_kind=sharding.memory_kind) for d in devices]

    def put(values: np.ndarray) -> jax.Array:
        nonlocal kind
        pieces = [values] * len(devices) if whole else [values[index] for index in indices]
        if kind is not None:
            return _batched_put(kind, sharding, pieces, devices, enable_x64=x64)
        with jax.enable_x64(x64):
            placed = jax.device_put(pieces, targets)
            array = jax.make_array_from_single_device_arrays(shape, sharding, placed)
        kind = array.aval if _batched_put else None
        return array

    return put
