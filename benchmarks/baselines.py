"""What towerfeed is measured against: usual pipelines, and ceilings that do no work."""

import itertools
import json
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.measure import BATCH


def _shift(image: tf.Tensor) -> tf.Tensor:
    padded = tf.pad(image, [[2, 2], [2, 2], [0, 0]])
    return tf.cast(tf.image.random_crop(padded, [28, 28, 1]), tf.float32) / 255


def _distort(image: tf.Tensor) -> tf.Tensor:
    image = tf.cast(tf.image.random_crop(image, [24, 24, 3]), tf.float32)
    image = tf.image.random_brightness(tf.image.random_flip_left_right(image), 63)
    image = tf.image.per_image_standardization(tf.image.random_contrast(image, 0.2, 1.8))
    return tf.transpose(image, [2, 0, 1])


def textbook(dataset: str, rows: dict[str, np.ndarray], batch_size: int) -> tf.data.Dataset:
    """Cache, shuffle, parallel map, batch, prefetch. It gives only the image and one-hot label."""
    images, augment = rows["image"], _shift
    if dataset == "cifar10":
        images, augment = images.transpose(0, 2, 3, 1), _distort
    examples = tf.data.Dataset.from_tensor_slices((images, rows["label"])).cache()
    examples = examples.shuffle(len(images)).repeat()
    examples = examples.map(lambda x, y: (augment(x), tf.one_hot(y, 10)), tf.data.AUTOTUNE)
    return examples.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def constant(element: Any) -> tf.data.Dataset:
    """Ceiling: the same tensors for ever."""
    return tf.data.Dataset.from_tensors(element).repeat()


def constant_towers(towers: Sequence[dict[str, Any]]) -> Iterator[Any]:
    """Ceiling: the same tensors put on their devices, by the cheapest calls TensorFlow has."""
    tensors = list(
        {id(v): v for tower in towers for v in tower.values() if tf.is_tensor(v)}.values()
    )
    devices, types = [t.device for t in tensors], [t.dtype.as_datatype_enum for t in tensors]
    iterator = iter(constant(tuple(tensors)))
    resource = tf.nest.flatten(iterator, expand_composites=True)[0]
    while True:
        flat = tf.raw_ops.IteratorGetNext(
            iterator=resource, output_types=types, output_shapes=[None] * len(types)
        )
        yield [tensor._copy_to_device(d) for tensor, d in zip(flat, devices, strict=True)]


def gather_and_cast(images: np.ndarray, values: int) -> Iterator[np.ndarray]:
    """Ceiling for one core of NumPy: picks rows and casts `values` of each, into a reused array."""
    table = np.ascontiguousarray(images.reshape(len(images), -1)[:, :values])
    order = np.random.default_rng(0).permutation(len(table))[: len(table) // BATCH * BATCH]
    picked, out = np.empty((BATCH, values), np.uint8), np.empty((BATCH, values), np.float32)
    for rows in itertools.cycle(order.reshape(-1, BATCH)):
        out[:] = table.take(rows, 0, picked, "clip")
        yield out


def peer_rate(command: Sequence[str], dataset: str, seconds: float) -> float:
    """A peer script runs in its own process and environment, and reports its best rate."""
    arguments = [*command, dataset, str(BATCH), str(seconds)]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=900)
    return json.loads(done.stdout.splitlines()[-1])["images_per_s"]


def token_windows(path: str, vectors: dict[str, np.ndarray], classes: list[str]) -> tf.data.Dataset:
    """A generator of shuffled windows of seven vectors, from ids that are already in memory."""
    with open(path) as lines:
        pairs = [line.split() for line in lines if line != "\n"]
    numbers = {word: number for number, word in enumerate(vectors, 1)}
    table = np.array([np.zeros(50), *vectors.values()], np.float32)
    ids = np.pad([numbers.get(word, 0) for word, _ in pairs], 3)
    labels = np.array([classes.index(label) for _, label in pairs], np.int32)

    def generate() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            for row in np.random.permutation(len(labels)):
                yield table[ids[row : row + 7]].ravel(), labels[row]

    spec = tf.TensorSpec([350]), tf.TensorSpec([], tf.int32)
    dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)
    return dataset.batch(BATCH).prefetch(tf.data.AUTOTUNE)


def write_examples(rows: dict[str, np.ndarray], path: str) -> None:
    """The plain conversion loop, from arrays that are already decoded."""
    with tf.io.TFRecordWriter(path) as writer:
        for image, label in zip(rows["image"], rows["label"].tolist(), strict=True):
            example = tf.train.Example()
            feature = example.features.feature
            feature["image_raw"].bytes_list.value.append(image.tobytes())
            for key, value in (("height", 28), ("width", 28), ("depth", 1), ("label", label)):
                feature[key].int64_list.value.append(value)
            writer.write(example.SerializeToString())
