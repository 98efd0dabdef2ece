"""The built-in data sets in a folder that TensorFlow Datasets prepared."""

import hashlib
import json
import os
from collections.abc import Callable, Collection

import numpy as np

from towerfeed.datasets.discovery.search import Search
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.sources.derived import Mapped
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.subset import Subset


def find_prepared(
    search: Search,
    names: Collection[str],
    split: str,
    schema: Schema,
    convert: Callable[[Batch], Batch],
) -> list[Source]:
    """`split` of each prepared data set with one of `names`, in the raw files' order."""
    sources: list[Source] = []
    for file in search.loose("dataset-info-json"):
        try:
            info = json.loads(file.read(2**30))
            wanted = info["name"] in names and split in [part["name"] for part in info["splits"]]
        except (ValueError, LookupError, TypeError):
            continue
        if wanted:
            from towerfeed.datasets.shards.tfds import from_tfds

            stored = from_tfds(os.path.dirname(file.path), split)
            if not stored.access.fits:
                raise DataError(f"{stored.name} is too large for {info['name']}. Use from_tfds.")
            if not info.get("disableShuffling"):
                stored.in_memory()
                stored = Subset(stored, _places(split, len(stored)), keep_index=False)
            sources.append(Mapped(stored.name, schema, convert, stored))
    return sources


def _places(split: str, count: int) -> np.ndarray:
    """Where each raw row went. TFDS sorts rows by the MD5 of the split's name and row number."""
    keys = [
        hashlib.md5(f"{split}{row}".encode(), usedforsecurity=False).digest()
        for row in range(count)
    ]
    return np.argsort(sorted(range(count), key=keys.__getitem__))
