"""mixup through feed.map. The result does not depend on the number of GPUs.

python examples/mixup.py --data_dir=D --seed=1
"""

from typing import Any

import tensorflow as tf
from network import classifier

from towerfeed.flags import define_input_flags, feed_from_flags, program

ALPHA = 0.2


def mixup(batch: dict[str, Any], seeds: tf.Tensor) -> dict[str, Any]:
    """Blends each row with the next, by a Beta(ALPHA, ALPHA) weight from the row's own seed."""
    gammas = tf.map_fn(
        lambda seed: tf.random.stateless_gamma([2], seed, ALPHA, dtype=tf.float64),
        seeds,
        fn_output_signature=tf.float64,
    )
    weights = tf.cast(gammas[:, 0] / tf.reduce_sum(gammas, 1), tf.float32)
    for key in ("images", "labels"):
        weight = tf.reshape(weights, [-1] + [1] * (batch[key].shape.rank - 1))
        batch[key] = weight * batch[key] + (1 - weight) * tf.roll(batch[key], -1, axis=0)
    return batch


def main() -> None:
    train, test = feed_from_flags("train").map(mixup), feed_from_flags("test")
    images, labels, _ = train.keras().element_spec
    model = classifier(images.shape[1:], labels.shape[1])
    model.fit(train.keras(), epochs=2, steps_per_epoch=train.steps_per_epoch, verbose=2)
    _, accuracy = model.evaluate(test.keras(), verbose=0)
    print(f"test accuracy {accuracy:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    define_input_flags()
    program.run(main, __doc__)
