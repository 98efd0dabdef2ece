"""Trains Keras on folders of photos, one sub-folder a class, with the standard ImageNet recipe.

python examples/photo_classifier.py --train=D/train --test=D/val --num_gpus=2 --checkpoint_dir=C
"""

import keras
import tensorflow as tf
from absl import flags

import towerfeed
from towerfeed import transforms as T
from towerfeed.flags import program

TRAIN = flags.DEFINE_string("train", None, "The folder of training photos.", required=True)
TEST = flags.DEFINE_string("test", None, "The folder of test photos.", required=True)
SIZE = flags.DEFINE_integer("size", 224, "The side of the crop.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Photos in a step, over all towers.")
NUM_GPUS = flags.DEFINE_integer("num_gpus", 1, "Towers. With no GPU, they are logical CPUs.")
EPOCHS = flags.DEFINE_integer("epochs", 2, "Passes over the training photos.")
CHECKPOINT_DIR = flags.DEFINE_string("checkpoint_dir", None, "Save here, and resume from here.")


def network(classes: int) -> keras.Model:
    """Small enough for a CPU. For real work, take one from keras.applications."""
    layers = [keras.layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (16, 32, 64)]
    layers += [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(classes)]
    model = keras.Sequential([keras.Input((SIZE.value, SIZE.value, 3)), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return model


def main() -> None:
    photos = towerfeed.from_images(TRAIN.value)
    recipe = [
        T.RandomResizedCrop(SIZE.value),  # At 224, evaluation takes the centre of a side of 256.
        T.RandomHorizontalFlip(),
        T.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ]
    train = towerfeed.Feed(photos, BATCH_SIZE.value, NUM_GPUS.value, seed=1, recipe=recipe)
    test = train.for_evaluation(towerfeed.from_images(TEST.value, classes=photos.classes))

    program.start_tensorflow(train.num_gpus)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    with tf.distribute.MirroredStrategy(devices[: max(1, train.num_gpus)]).scope():
        model = network(len(photos.classes))
    towerfeed.fit(model, train, epochs=EPOCHS.value, checkpoint_dir=CHECKPOINT_DIR.value, verbose=2)
    _, accuracy = model.evaluate(test.keras(), verbose=0)
    print(f"test accuracy {accuracy:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
