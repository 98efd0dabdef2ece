"""What `feed.jax()` returns."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from towerfeed.inputs.adapters import agreement
from towerfeed.inputs.adapters.jax import layout
from towerfeed.inputs.adapters.jax.arrays import Placer, has_x64, refusal
from towerfeed.inputs.adapters.numpy import array_steps
from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.adapters.steps import Resources, Steps, ahead
from towerfeed.inputs.sources.fingerprint import fingerprint_of

_DESCRIPTION_BYTES = 4096


def global_steps(outlet: Outlet, sharding: Any = None) -> Iterator[dict[str, jax.Array]]:
    """Dicts of global arrays. This process computes only the rows that its own devices hold."""
    sharding = layout.as_sharding(sharding)
    # Comparing comes first: a process that left on an error of its own would hang the others.
    if not sharding.is_fully_addressable:
        agreement.check(_descriptions(outlet, sharding), "host")
    for name, column in () if outlet.maps else outlet.schedule.schema.items():
        if column.is_text or column.sparse or column.ragged:
            kind = "bytes" if column.is_text else "sparse" if column.sparse else "ragged"
            raise refusal(name, kind)
    slices, place = layout.own_slices(sharding), Placer(sharding, outlet.schedule.batch_size)

    def start(outlet: Outlet, resources: Resources) -> Iterator[dict[str, jax.Array]]:
        steps = map(place, array_steps(outlet, resources, slices)[0])
        return ahead(steps, resources) if _copies(sharding) else steps

    return Steps(outlet, start)


def _copies(sharding: Sharding) -> bool:
    """A CPU device uses the very memory that the Producer has filled ahead."""
    devices: set[Any] = sharding.addressable_devices
    return any(device.platform != "cpu" for device in devices)


def _descriptions(outlet: Outlet, sharding: Sharding) -> list[dict[str, Any]]:
    held = sorted((device.id, n) for device, n in layout.slice_of_each_device(sharding).items())
    mine = outlet.describe() | {
        "the sharding's fingerprint": fingerprint_of(held),
        "jax_enable_x64": has_x64(),
    }
    text = np.frombuffer(json.dumps(mine).encode().ljust(_DESCRIPTION_BYTES), np.uint8)
    with jax.transfer_guard("allow"):
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(text)]
