"""Turns a process's rows of a step into global arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding, SingleDeviceSharding

from towerfeed.inputs.adapters.jax import layout
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.columns.sparse import SparseRows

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


def has_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64)


def refusal(name: str, kind: str) -> ValueError:
    return ValueError(
        f"Column {name!r} is {kind}, which a JAX array cannot hold. {_REMEDIES[kind]}, leave it "
        "out of the source, or use feed.numpy()."
    )


class Placer:
    """Called with a process's rows of a step. It keeps the x64 setting of the thread that made it.

    Without x64, JAX narrows 64-bit numbers and says nothing, whatever becomes of them. Here a
    number that does not fit is an error, and rounding gets one warning a column.
    """

    def __init__(self, sharding: Sharding, batch_size: int) -> None:
        self._x64, self._rounded = has_x64(), set[str]()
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
                    raise refusal(name, "sparse" if isinstance(values, SparseRows) else "ragged")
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
        raise refusal(name, "bytes")
    shape, sharding = (batch_size, *own[1:]), layout.for_axes(sharding, len(own))
    parts = layout.own_parts(name, shape, sharding)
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
