"""Trains a small network on several towers, then evaluates it exactly. Copy it to start your own.

    python train_example.py --dataset=mnist --data_dir=D --num_gpus=2 --max_steps=1500

With no GPU, each tower gets a logical CPU device.
"""

from typing import Any

from absl import flags

import towerfeed
from towerfeed.flags import define_input_flags, feed_from_flags, program

FLAGS = flags.FLAGS
Tower = dict[str, Any]


def channels_last(tower: Tower) -> Any:
    from keras import ops

    images, height, depth = tower["images"], tower["height"], tower["depth"]
    if len(images.shape) == 2:  # MultiMNIST is flat.
        return ops.reshape(images, (-1, height, height, depth))
    return images if images.shape[-1] == depth else ops.transpose(images, (0, 2, 3, 1))


def build_model(tower: Tower) -> Any:
    import keras

    return keras.Sequential(
        [
            keras.Input(channels_last(tower).shape[1:]),
            keras.layers.Conv2D(32, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(64, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(tower["num_classes"]),
        ]
    )


def train(model: Any, feed: towerfeed.Feed, devices: list[str]) -> None:
    import keras
    import tensorflow as tf

    rate = keras.optimizers.schedules.CosineDecay(3e-3, max(1, FLAGS.max_steps))
    optimizer = keras.optimizers.Adam(rate)
    optimizer.build(model.trainable_variables)

    @tf.function
    def train_step(towers: list[Tower]) -> Any:
        losses, gradients = [], []
        for device, tower in zip(devices, towers, strict=True):
            with tf.device(device):
                with tf.GradientTape() as tape:
                    logits = model(channels_last(tower), training=True)
                    targets = tower["labels"] / tower["num_targets"]
                    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))
                losses.append(loss)
                gradients.append(tape.gradient(loss, model.trainable_variables))
        optimizer.apply([tf.reduce_mean(each, 0) for each in zip(*gradients, strict=True)])
        return tf.reduce_mean(losses)

    first, checkpoint = 0, None
    if FLAGS.checkpoint_dir:
        variables = model.weights + optimizer.variables
        checkpoint = towerfeed.Checkpoint(FLAGS.checkpoint_dir, feed, variables)
        feed, first = checkpoint.feed, checkpoint.step
        print(f"starting after step {first}", flush=True)
    for step, towers in zip(range(first + 1, FLAGS.max_steps + 1), feed.towers(), strict=False):
        loss, last = train_step(towers), step == FLAGS.max_steps
        if checkpoint and (step % FLAGS.save_every == 0 or last):
            checkpoint.save(step=step)
        if step % 100 == 0 or last:
            print(f"step {step}/{FLAGS.max_steps} loss {float(loss):.4f}", flush=True)


def evaluate(model: Any, feed: towerfeed.Feed) -> tuple[int, int]:
    """Rows whose every label is among the top guesses, and rows in all. Padding has mask 0."""
    import tensorflow as tf

    @tf.function
    def count_right(tower: Tower) -> Any:
        guesses = tf.math.top_k(model(channels_last(tower)), tower["num_targets"]).indices
        right = tf.reduce_min(tf.gather(tower["labels"], guesses, batch_dims=1), 1)
        return tf.reduce_sum(right * tower["mask"])

    right = total = 0
    for towers in feed.towers():
        for tower in towers:
            with tf.device(tower["images"].device):
                right += int(count_right(tower))
            total += int(tf.reduce_sum(tower["mask"]))
    return right, total


def main() -> None:
    feed = feed_from_flags("train")
    # MultiMNIST has 1000 test pairs a digit. Unless asked for more, test on one.
    few_pairs = FLAGS.num_targets == 2 and not FLAGS["num_pairs"].present and not FLAGS.eval_shard
    test_feed = feed_from_flags("test", num_pairs=1 if few_pairs else FLAGS.num_pairs)
    program.start_tensorflow(FLAGS.num_gpus)
    import keras

    keras.utils.set_random_seed(feed.seed % 2**32)
    towers = next(feed.towers())
    model = build_model(towers[0])
    train(model, feed, [tower["images"].device for tower in towers])
    right, total = evaluate(model, test_feed)
    print(f"test accuracy {right / max(1, total):.4f} on {total} examples")


if __name__ == "__main__":
    define_input_flags()
    flags.DEFINE_integer("max_steps", 1500, "Train until this step.", lower_bound=0)
    flags.DEFINE_integer("save_every", 100, "Steps between checkpoints.", lower_bound=1)
    flags.DEFINE_string("checkpoint_dir", None, "Save here, and resume from here.")
    program.run(main, __doc__)
