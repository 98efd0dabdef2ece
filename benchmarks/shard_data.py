"""Shards for the benchmark. Most are hard links to one file, so that gigabytes cost nothing."""

import io
import os
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SMALL_ROWS: dict[str, Callable[[np.random.Generator], dict[str, Any]]] = {
    "784-byte images": lambda rng: {"image": [rng.bytes(784)], "label": [int(rng.integers(10))]},
    "128 tokens": lambda rng: {"ids": rng.integers(50_000, size=128).tolist()},
    "20 numbers": lambda rng: {
        f"column{n}": [rng.random() if n % 2 else int(rng.integers(1000))] for n in range(20)
    },
}


def jpegs(folder: str | None, count: int) -> list[bytes]:
    """Up to `count` photos from a folder, or generated ones of ImageNet's usual size and bytes."""
    if folder:
        paths = [
            p for p in sorted(Path(folder).rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg")
        ]
        return [path.read_bytes() for path in paths[:count]]
    rng, photos = np.random.default_rng(0), []
    for _ in range(min(count, 32)):
        coarse = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize((500, 375))) + rng.normal(0, 7, (375, 500, 1))
        photos.append(stream := io.BytesIO())
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            stream, "JPEG", quality=95, subsampling=0
        )
    return [photo.getvalue() for photo in photos]


def linked(path: str, count: int) -> list[str]:
    paths = [f"{path}-{number:05}" for number in range(count)]
    for link in paths:
        os.link(path, link)
    return paths


def write_tfrecord(path: str, rows: Iterable[dict[str, list[Any]]], times: int = 1) -> str:
    import tensorflow as tf

    kinds, records = {bytes: "bytes_list", float: "float_list", int: "int64_list"}, []
    for row in rows:
        example = tf.train.Example()
        for name, values in row.items():
            getattr(example.features.feature[name], kinds[type(values[0])]).value.extend(values)
        records.append(example.SerializeToString())
    with tf.io.TFRecordWriter(path) as writer:
        for record in records * times:
            writer.write(record)
    return path


def small_rows(path: str, kind: str, size: float) -> str:
    """A TFRecord file of about `size` bytes."""
    rng = np.random.default_rng(0)
    content = Path(write_tfrecord(path, (SMALL_ROWS[kind](rng) for _ in range(256)))).read_bytes()
    Path(path).write_bytes(content * max(1, round(size / len(content))))
    return path


def photo_records(path: str, photos: Sequence[bytes]) -> str:
    return write_tfrecord(path, ({"image": [p], "label": [n]} for n, p in enumerate(photos)))


def photo_tar(path: str, photos: Sequence[bytes]) -> str:
    with tarfile.open(path, "w") as archive:
        for number, photo in enumerate(photos):
            for field, content in {"cls": b"%d" % number, "jpg": photo}.items():
                info = tarfile.TarInfo(f"{number:06}.{field}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return path


def photo_folder(folder: str, photos: Sequence[bytes], times: int) -> str:
    for number, photo in enumerate(photos):
        os.makedirs(place := f"{folder}/class{number:04}")
        Path(f"{place}/0.jpg").write_bytes(photo)
        for copy in range(1, times):
            os.link(f"{place}/0.jpg", f"{place}/{copy}.jpg")
    return folder
