"""One of two processes under jax.distributed, each with two devices: process.py NUMBER."""

import itertools
import json
import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from tests.inputs.adapters.feeds import numbers
from towerfeed import transforms as T
from towerfeed.inputs.runtime.builder import BatchBuilder

me = int(sys.argv[1])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize("127.0.0.1:22000", 2, me)
devices, computed, compute = np.array(jax.devices()), [], BatchBuilder.compute


def noted(builder, positions, *arguments):
    if builder.schedule.evaluate:
        computed.extend(positions.tolist())
    return compute(builder, positions, *arguments)


BatchBuilder.compute = noted
meshes = {
    "default": None,
    "model axis within a process": Mesh(devices.reshape(2, 2), ("data", "model")),
    "model axis across processes": Mesh(devices.reshape(2, 2).T, ("data", "model")),
    "interleaved": Mesh(devices[[0, 2, 1, 3]], ("data",)),
}
found, totals = {}, jax.jit(lambda b: jax.numpy.stack([b["mask"].sum(), b["x"].sum()]))
for name, mesh in meshes.items():
    computed.clear()
    train = [
        process_allgather(b["x"], tiled=True) for b in itertools.islice(numbers().jax(mesh), 3)
    ]
    sums = [np.asarray(totals(batch)) for batch in numbers(17, evaluate=True).jax(mesh)]
    found[name] = {
        "train": np.concatenate(train).tolist(),
        "evaluation": sum(sums).tolist(),
        "computed": sorted({position % 8 for position in computed}),
    }
with jax.set_mesh(meshes["model axis within a process"]), jax.transfer_guard("disallow"):
    guarded = next(numbers().jax())["x"]
found["guarded"] = np.asarray(guarded.addressable_data(0)).tolist()
if me == 0:
    found["alone"] = next(numbers().jax(devices[0]))["x"].tolist()
counting = T.MapRows(lambda row, _: {"t": np.ones(row["index"], "i4")})
for name, step in {"own": T.PadSequences(multiple=1), "fixed": T.PadSequences(40)}.items():
    sharding = jax.local_devices()[0] if name == "own" else None
    found[name] = next(numbers(recipe=[counting, step]).jax(sharding))["t"].shape
for name, start in {
    "computed": lambda: numbers(recipe=[counting, T.PadSequences()]).jax(),
    "seed": lambda: numbers(seed=me).jax(),
    "no seed": lambda: numbers(seed=None).jax(),
    "no seed for a shard": lambda: numbers(seed=None).numpy(shard=(me, 2)),
    "data": lambda: numbers(40 + me).jax(),
    "start": lambda: numbers().jax(start_step=me),
    "batch size": lambda: numbers(batch_size=8 + me).jax(),
    "sharding": lambda: numbers().jax(meshes["interleaved"] if me else None),
}.items():
    try:
        start()
    except ValueError as error:
        found[name] = str(error)
print(json.dumps(found))
