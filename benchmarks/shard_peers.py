"""Other tools' loaders for the same shards."""

import io
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from towerfeed.inputs.columns.schema import Schema


def tf_data(paths: Sequence[str], schema: Schema, batch: int, batch_first: bool) -> Iterable[Any]:
    """Interleaved files and a batched parse_example. It neither shuffles nor keeps an order."""
    import tensorflow as tf

    kinds = {"O": tf.string, "f": tf.float32, "i": tf.int64}
    features = {n: tf.io.FixedLenFeature(c.shape, kinds[c.dtype.kind]) for n, c in schema.items()}
    freely = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}

    def records(path: Any) -> Any:
        each = tf.data.TFRecordDataset(path, buffer_size=2**20)
        return each.batch(batch, drop_remainder=True) if batch_first else each

    rows = tf.data.Dataset.from_tensor_slices(list(paths)).repeat().interleave(records, **freely)
    rows = rows if batch_first else rows.batch(batch)
    return rows.map(lambda r: tf.io.parse_example(r, features), **freely).prefetch(tf.data.AUTOTUNE)


def _cropped(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    """The Pillow calls of torchvision's RandomResizedCrop(224) and RandomHorizontalFlip."""
    image: Image.Image = Image.open(io.BytesIO(sample["jpg"]))
    image = image if image.mode == "RGB" else image.convert("RGB")
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            x, y = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((x, y, x + width, y + height))
            break
    image = image.resize((224, 224), Image.Resampling.BILINEAR)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
    return np.asarray(image), int(sample["cls"])


def web_loader(paths: Sequence[str], batch: int, workers: int) -> Iterable[Any]:
    """It shuffles encoded samples, and makes each batch in its worker."""
    import webdataset

    samples = webdataset.WebDataset(list(paths), resampled=True, shardshuffle=False)
    batches = samples.shuffle(1000).map(_cropped).batched(batch)
    return webdataset.WebLoader(batches, batch_size=None, num_workers=workers)
