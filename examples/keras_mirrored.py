"""Keras on every GPU, or on logical CPUs. With --checkpoint_dir, a killed run resumes exactly.

python examples/keras_mirrored.py --data_dir=D --num_gpus=2 --seed=1
"""

import tensorflow as tf
from absl import flags
from network import classifier

import towerfeed
from towerfeed.flags import define_input_flags, feed_from_flags, program

EPOCHS = flags.DEFINE_integer("epochs", 2, "Passes over the training rows.")
CHECKPOINT_DIR = flags.DEFINE_string("checkpoint_dir", None, "Save here, and resume from here.")


def main() -> None:
    train, test = feed_from_flags("train"), feed_from_flags("test")
    program.start_tensorflow(train.num_gpus)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    strategy = tf.distribute.MirroredStrategy(devices[: max(1, train.num_gpus)])
    images, labels, _ = train.keras().element_spec
    with strategy.scope():
        model = classifier(images.shape[1:], labels.shape[1])

    # Without checkpoints, this is:
    # model.fit(train.keras(), epochs=..., steps_per_epoch=train.steps_per_epoch)
    towerfeed.fit(model, train, epochs=EPOCHS.value, checkpoint_dir=CHECKPOINT_DIR.value, verbose=2)
    _, accuracy = model.evaluate(test.keras(), verbose=0)
    print(f"test accuracy {accuracy:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    define_input_flags()
    program.run(main, __doc__)
