"""Trains on several machines. Run it on each, with its own TF_CONFIG (see docs/guides/machines.md).

python examples/multi_worker.py --data_dir=D --seed=1 --batch_size=384
"""

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from network import convnet

from towerfeed.flags import define_input_flags, feed_from_flags, program

STEPS = flags.DEFINE_integer("steps", 500, "Training steps.")


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Before any other TensorFlow call.
    train, test = feed_from_flags("train"), feed_from_flags("test")
    batches = train.distribute(strategy)  # Stops every worker if their feeds differ.
    keras.utils.set_random_seed(train.seed % 2**32)
    with strategy.scope():
        model = convnet(train.dataset().element_spec["images"].shape[1:], 10)
        optimizer = keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)

    def update(batch: dict[str, Any]) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.softmax_cross_entropy_with_logits(
                batch["labels"], model(batch["images"])
            )
            loss = tf.reduce_sum(losses) / train.batch_size  # Replicas' gradients are summed.
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    def count(batch: dict[str, Any]) -> tf.Tensor:
        hit = tf.argmax(model(batch["images"]), 1, tf.int32) == batch["recons_label"]
        return tf.reduce_sum([tf.cast(hit, tf.float32) * batch["mask"], batch["mask"]], 1)

    train_step = tf.function(lambda batch: strategy.run(update, (batch,)))
    test_step = tf.function(lambda b: strategy.reduce("SUM", strategy.run(count, (b,)), None))
    for batch in itertools.islice(batches, STEPS.value):
        train_step(batch)
    counts = [test_step(batch).numpy() for batch in test.distribute(strategy)]
    right, total = np.sum(counts, 0, int)
    print(f"test accuracy {right / total:.4f} on {total} examples")


if __name__ == "__main__":
    define_input_flags()
    program.run(main, __doc__)
