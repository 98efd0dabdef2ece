"""MultiMNIST: names both digits, and reconstructs each from the code and its class.

python examples/multimnist.py --data_dir=D
"""

import itertools
from typing import Any

import keras
import tensorflow as tf
from absl import flags
from network import convnet

import towerfeed
from towerfeed.flags import program

DATA_DIR = flags.DEFINE_string("data_dir", None, "Holds MNIST.", required=True)
STEPS = flags.DEFINE_integer("steps", 2000, "Training steps.")
TEST_PAIRS = flags.DEFINE_integer("test_pairs", 1, "Pairs a test digit; the paper has 1000.")
TARGETS = (("recons_image", "recons_label"), ("spare_image", "spare_label"))


def main() -> None:
    train = towerfeed.load("mnist", "train", DATA_DIR.value, num_targets=2, seed=1)
    test = towerfeed.load(
        "mnist", "test", DATA_DIR.value, num_targets=2, num_pairs=TEST_PAIRS.value
    )
    encoder = convnet((36, 36, 1), 10 * 17)  # For each class: one logit, and a code of 16.
    decoder = keras.Sequential(
        [
            keras.Input((26,)),
            keras.layers.Dense(256, "relu"),
            keras.layers.Dense(36 * 36, "sigmoid"),
        ]
    )
    optimizer, weights = keras.optimizers.Adam(), encoder.weights + decoder.weights

    @tf.function
    def forward(batch: dict[str, Any]) -> tuple[tf.Tensor, tf.Tensor]:
        """Logits, and each row's squared error over its two reconstructions."""
        codes = tf.reshape(encoder(tf.reshape(batch["images"], [-1, 36, 36, 1])), [-1, 10, 17])
        error = 0.0
        for image, label in TARGETS:
            chosen = tf.one_hot(batch[label], 10)
            code = tf.einsum("bc,bcd->bd", chosen, codes[..., 1:])
            error += tf.reduce_sum((decoder(tf.concat([code, chosen], 1)) - batch[image]) ** 2, 1)
        return codes[..., 0], error

    @tf.function
    def train_step(batch: dict[str, Any]) -> None:
        with tf.GradientTape() as tape:
            logits, error = forward(batch)
            naming = tf.nn.sigmoid_cross_entropy_with_logits(batch["labels"], logits)
            loss = tf.reduce_mean(tf.reduce_sum(naming, 1) + 0.005 * error)
        optimizer.apply(tape.gradient(loss, weights), weights)

    for batch in itertools.islice(train.dataset(), STEPS.value):
        train_step(batch)
    right = errors = 0.0
    for batch in test.dataset():
        logits, error = forward(batch)
        guessed = tf.gather(batch["labels"], tf.math.top_k(logits, 2).indices, batch_dims=1)
        right += float(tf.reduce_sum(tf.reduce_min(guessed, 1) * batch["mask"]))
        errors += float(tf.reduce_sum(error * batch["mask"]))
    print(f"squared reconstruction error {errors / test.num_examples:.2f} a pair")
    print(f"test accuracy {right / test.num_examples:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
