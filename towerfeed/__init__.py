"""A multi-GPU input pipeline on tf.data: one stream for any number of devices.

Importing it defines no flag and does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from towerfeed.inputs.arrays import from_arrays
from towerfeed.inputs.checkpoint import Checkpoint
from towerfeed.inputs.errors import DataError, MissingDataError
from towerfeed.inputs.features import get_features
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.generator import GeneratorError, from_generator
from towerfeed.inputs.loading import load
from towerfeed.inputs.mixing import Part, mix
from towerfeed.inputs.recipe import Recipe
from towerfeed.inputs.records.reader import from_records
from towerfeed.inputs.records.writer import write_records
from towerfeed.inputs.registry import register, register_module
from towerfeed.inputs.schema import Column, SparseRows
from towerfeed.inputs.views import split

if TYPE_CHECKING:
    from towerfeed import flags as flags
    from towerfeed.datasets.own.caffe import from_lmdb
    from towerfeed.datasets.own.images import from_images
    from towerfeed.datasets.own.nnef import from_nnef, write_nnef
    from towerfeed.datasets.own.sparse import from_libsvm
    from towerfeed.datasets.own.tfds import from_tfds
    from towerfeed.datasets.own.token_windows import from_tokens
    from towerfeed.inputs.keras_fit import fit

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Column",
    "DataError",
    "Feed",
    "GeneratorError",
    "MissingDataError",
    "Part",
    "Recipe",
    "SparseRows",
    "fit",
    "from_arrays",
    "from_generator",
    "from_images",
    "from_libsvm",
    "from_lmdb",
    "from_nnef",
    "from_records",
    "from_tfds",
    "from_tokens",
    "get_features",
    "load",
    "mix",
    "register",
    "split",
    "write_nnef",
    "write_records",
]

_LAZY = {
    "fit": "inputs.keras_fit",
    "from_images": "datasets.own.images",
    "from_libsvm": "datasets.own.sparse",
    "from_lmdb": "datasets.own.caffe",
    "from_nnef": "datasets.own.nnef",
    "from_tfds": "datasets.own.tfds",
    "from_tokens": "datasets.own.token_windows",
    "write_nnef": "datasets.own.nnef",
}

for _name in ("mnist", "norb", "cifar10", "affnist"):
    register_module(_name, f"towerfeed.datasets.{_name}")


def __getattr__(name: str) -> Any:
    if name == "flags":
        return importlib.import_module("towerfeed.flags")
    if name in _LAZY:
        return getattr(importlib.import_module(f"towerfeed.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'towerfeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "flags"]
