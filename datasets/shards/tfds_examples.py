"""The records of TensorFlow Datasets, decoded to the shapes and types that their features declare.

TFDS's own NumPy decoder takes an image's stored values for its pixels, even a palette's indices.
"""

import functools
import io
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from PIL import Image

_GREYS, _COLOURS = ("1", "L", "LA"), ("P", "RGB", "RGBA")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested dict's leaves, named "outer/inner"."""
    leaves: dict[str, Any] = {}
    for key, value in sorted(tree.items()):
        nested = isinstance(value, Mapping)
        leaves |= flat(value, f"{prefix}{key}/") if nested else {prefix + key: value}
    return leaves


def parser(features: Any, names: Collection[str]) -> Callable[[bytes], dict[str, Any]]:
    """A function from a record to its flat features, of which only `names` are decoded."""
    decoders = _decoders(features, names, "")
    return lambda record: flat(features.deserialize_example_np(record, decoders=decoders))


def _decoders(feature: Any, names: Collection[str], prefix: str) -> Any:
    import tensorflow_datasets as tfds

    kinds = tfds.features
    if isinstance(feature, kinds.FeaturesDict):
        return {key: _decoders(inner, names, f"{prefix}{key}/") for key, inner in feature.items()}
    if isinstance(feature, kinds.Sequence) and not isinstance(feature, kinds.Dataset):
        return _decoders(feature.feature, names, prefix)
    if not any(f"{name}/".startswith(prefix) for name in names):
        return _Decoder(None)
    if isinstance(feature, kinds.Image):
        return _Decoder(functools.partial(_image, tuple(feature.shape), np.dtype(feature.np_dtype)))
    return None


class _Decoder:
    """What TFDS takes in `decoders`. It applies `decode` to each value, or gives None."""

    def __init__(self, decode: Callable[[bytes], np.ndarray] | None) -> None:
        self._decode = decode

    def setup(self, *, feature: Any) -> None:
        pass

    def decode_example_np(self, stored: Any) -> Any:
        if self._decode is None:
            return None
        if isinstance(stored, bytes):
            return self._decode(stored)
        return [self.decode_example_np(item) for item in stored]

    decode_batch_example_np = decode_ragged_example_np = decode_example_np


def _image(shape: tuple[int, ...], dtype: np.dtype, data: bytes) -> np.ndarray:
    if dtype == np.float32:  # A float's four bytes are stored as RGBA.
        return _image((*shape[:-1], 4), np.dtype(np.uint8), data).view(np.float32)
    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "BMP", "GIF", "WEBP")) as stored:
        if (stored.height, stored.width) != shape[-3:-1]:
            raise ValueError(f"an image of {list(shape)} is {stored.height} x {stored.width}")
        channels = shape[-1]
        known = _GREYS + _COLOURS if channels > 2 else _GREYS
        if dtype == np.uint8 and len(shape) == 3 and stored.mode in known:
            whole = stored.convert("RGBA") if stored.mode == "P" else stored
            return np.asarray(whole.convert(_MODES[channels])).reshape(shape)
    # 16 bits, CMYK, colour to grey and animations, as TFDS's own pipeline gives them.
    return _tensorflows_decoder(channels, dtype)(data).reshape(shape)


@functools.cache
def _tensorflows_decoder(channels: int, dtype: np.dtype) -> Callable[[bytes], np.ndarray]:
    """In a graph of its own, so that it runs whether or not the program is eager."""
    import tensorflow as tf

    with tf.Graph().as_default():
        data = tf.compat.v1.placeholder(tf.string, ())
        pixels = tf.io.decode_image(data, channels, tf.as_dtype(dtype))
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        session = tf.compat.v1.Session(config=config)
    return lambda encoded: session.run(pixels, {data: encoded})
