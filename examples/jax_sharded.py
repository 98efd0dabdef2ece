"""Trains with a jitted step on every device that JAX sees. Run it again, and it resumes.

python examples/jax_sharded.py --data_dir=D --seed=1 --steps=1000 --checkpoint=run.npz
"""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from towerfeed.flags import define_input_flags, feed_from_flags, program

STEPS = flags.DEFINE_integer("steps", 1000, "Training steps in all, over every restart.", 0)
PATH = flags.DEFINE_string("checkpoint", "jax_sharded_run.npz", "The file to resume from.")
EVERY = flags.DEFINE_integer("save_every", 100, "Steps between checkpoints.", 1)

Arrays = dict[str, jax.Array]


def logits(weights: Arrays, images: jax.Array) -> jax.Array:
    return jax.nn.relu(images.reshape(len(images), -1) @ weights["hidden"]) @ weights["out"]


@jax.jit
def update(weights: Arrays, batch: Arrays) -> Arrays:
    def loss(weights: Arrays) -> jax.Array:
        scores = jax.nn.log_softmax(logits(weights, batch["images"]))
        return -(batch["labels"] * scores).sum(1).mean()

    return jax.tree.map(lambda value, slope: value - 0.2 * slope, weights, jax.grad(loss)(weights))


@jax.jit
def count(weights: Arrays, batch: Arrays) -> jax.Array:
    hit = logits(weights, batch["images"]).argmax(1) == batch["recons_label"]
    return jnp.stack([(hit * batch["mask"]).sum(), batch["mask"].sum()]).astype(int)


def main() -> None:
    mesh, path = Mesh(np.array(jax.devices()), ("data",)), Path(PATH.value)
    by_rows, everywhere = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
    train, test = feed_from_flags("train"), feed_from_flags("test")
    first, rng = next(test.numpy()), np.random.default_rng(0)
    shapes = {"hidden": (first["images"][0].size, 256), "out": (256, first["labels"].shape[1])}
    weights = {name: rng.normal(0, 0.05, shape).astype("f4") for name, shape in shapes.items()}
    start = 0
    if path.exists():
        with np.load(path) as saved:
            train, start = train.restore(json.loads(saved["state"].item())), int(saved["step"])
            weights = {name: saved[name] for name in weights}
    weights = jax.device_put(weights, everywhere)

    for step, batch in zip(range(start + 1, STEPS.value + 1), train.jax(by_rows), strict=False):
        weights, previous = update(weights, batch), weights
        jax.block_until_ready(previous)  # A long queue of steps can deadlock JAX's CPU devices.
        if step % EVERY.value == 0 or step == STEPS.value:
            state = json.dumps(train.state(step - start))  # A restored feed counts from its start.
            with open(f"{path}.part", "wb") as file:
                np.savez(file, state=state, step=step, **weights)
            os.replace(file.name, path)

    right, total = np.sum([np.asarray(count(weights, batch)) for batch in test.jax(by_rows)], 0)
    print(f"test accuracy {right / total:.4f} on {total} examples")


if __name__ == "__main__":
    define_input_flags()
    program.run(main, __doc__)
