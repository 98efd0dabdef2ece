"""A tf.compat.v1 tower loop, as in the 2017 capsule code.

python examples/v1_towers.py --data_dir=D
"""

import contextlib
from typing import Any

import tensorflow as tf
from absl import flags

import towerfeed
from towerfeed.flags import program

v1 = tf.compat.v1
DATA_DIR = flags.DEFINE_string("data_dir", None, "Holds MNIST.", required=True)
NUM_GPUS = flags.DEFINE_integer("num_gpus", 2, "Towers.")
STEPS = flags.DEFINE_integer("steps", 500, "Training steps.")


def logits(features: dict[str, Any]) -> tf.Tensor:
    pixels = features["height"] ** 2 * features["depth"]
    with v1.variable_scope("model", reuse=v1.AUTO_REUSE):
        weights = v1.get_variable("weights", [pixels, features["num_classes"]])
    return tf.reshape(features["images"], [-1, pixels]) @ weights


def main() -> None:
    with tf.Graph().as_default():
        train, test = (
            towerfeed.get_features(split, 128, NUM_GPUS.value, DATA_DIR.value, 1, "mnist", seed=1)
            for split in ("train", "test")
        )
        losses, right, seen = [], [], []
        for tower, held_out in zip(train, test, strict=True):
            with tf.device(tower["images"].device):
                loss = tf.nn.softmax_cross_entropy_with_logits(tower["labels"], logits(tower))
                losses.append(tf.reduce_mean(loss))
                hit = tf.argmax(logits(held_out), 1, tf.int32) == held_out["recons_label"]
                right.append(tf.reduce_sum(tf.cast(hit, tf.float32) * held_out["mask"]))
                seen.append(tf.reduce_sum(held_out["mask"]))
        optimizer = v1.train.AdamOptimizer(0.01)
        update = optimizer.minimize(tf.reduce_mean(losses), colocate_gradients_with_ops=True)
        counts, totals = tf.stack([tf.add_n(right), tf.add_n(seen)]), [0, 0]

        with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
            session.run(v1.global_variables_initializer())
            for _ in range(STEPS.value):
                session.run(update)  # One run for all towers: each run takes a new step.
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while True:
                    totals = session.run(counts).astype(int) + totals
    print(f"test accuracy {totals[0] / totals[1]:.4f} on {totals[1]} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
