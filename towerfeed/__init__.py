"""A multi-GPU input pipeline on tf.data: one stream for any number of devices.

Importing it defines no flag and imports no framework.
"""

import functools
import importlib
from typing import TYPE_CHECKING

from towerfeed.inputs.adapters.torch.loader import Loader
from towerfeed.inputs.base.errors import DataError, GeneratorError, MissingDataError
from towerfeed.inputs.base.extras import MissingExtraError
from towerfeed.inputs.catalog.features import get_features
from towerfeed.inputs.catalog.load import load
from towerfeed.inputs.catalog.registry import register, register_module
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.records.reader import from_records
from towerfeed.inputs.records.writer import write_records
from towerfeed.inputs.sources.arrays import from_arrays
from towerfeed.inputs.sources.concat import concat
from towerfeed.inputs.sources.generator import from_generator
from towerfeed.inputs.sources.mixture import Part, mix
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.subset import split, subset
from towerfeed.inputs.sources.user_source import as_source
from towerfeed.inputs.training.checkpoint import Checkpoint
from towerfeed.inputs.transforms.small.recipe import Recipe
from towerfeed.inputs.transforms.transform import Step

if TYPE_CHECKING:
    from towerfeed import flags as flags
    from towerfeed import hf as hf
    from towerfeed import transforms as transforms
    from towerfeed.datasets.detection.coco import from_coco
    from towerfeed.datasets.detection.voc import from_voc
    from towerfeed.datasets.detection.yolo import from_yolo
    from towerfeed.datasets.discovery.any_path import from_path
    from towerfeed.datasets.formats.nnef import from_nnef, write_nnef
    from towerfeed.datasets.images.caffe import from_lmdb
    from towerfeed.datasets.images.images import from_images
    from towerfeed.datasets.media.media_files import from_audio, from_videos
    from towerfeed.datasets.shards.tfds import from_tfds
    from towerfeed.datasets.shards.tfrecords import from_tfrecords
    from towerfeed.datasets.shards.webdataset import from_webdataset
    from towerfeed.datasets.tables.arrow import from_arrow
    from towerfeed.datasets.tables.csv import from_csv
    from towerfeed.datasets.tables.json import from_json
    from towerfeed.datasets.tables.libsvm import from_libsvm
    from towerfeed.datasets.tables.mds import from_mds
    from towerfeed.datasets.tables.parquet import from_parquet
    from towerfeed.datasets.text.chat import tokenize_chat
    from towerfeed.datasets.text.token_file import from_token_file
    from towerfeed.datasets.text.token_windows import from_tokens
    from towerfeed.datasets.text.tokenize import tokenize
    from towerfeed.inputs.sources.indexed import from_dataset
    from towerfeed.inputs.sources.packing.pack import pack
    from towerfeed.inputs.training.fit import fit

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Column",
    "DataError",
    "Feed",
    "GeneratorError",
    "Loader",
    "MissingDataError",
    "Part",
    "Ragged",
    "Recipe",
    "Source",
    "SparseRows",
    "Step",
    "as_source",
    "concat",
    "fit",
    "from_arrays",
    "from_arrow",
    "from_audio",
    "from_coco",
    "from_csv",
    "from_dataset",
    "from_generator",
    "from_images",
    "from_json",
    "from_libsvm",
    "from_lmdb",
    "from_mds",
    "from_nnef",
    "from_parquet",
    "from_path",
    "from_records",
    "from_tfds",
    "from_tfrecords",
    "from_token_file",
    "from_tokens",
    "from_videos",
    "from_voc",
    "from_webdataset",
    "from_yolo",
    "get_features",
    "load",
    "mix",
    "pack",
    "register",
    "split",
    "subset",
    "tokenize",
    "tokenize_chat",
    "write_nnef",
    "write_records",
]

_MODULES = "flags", "hf", "transforms"
_LAZY = {
    "from_voc": "datasets.detection.voc",
    "from_yolo": "datasets.detection.yolo",
    "from_coco": "datasets.detection.coco",
    "from_audio": "datasets.media.media_files",
    "from_videos": "datasets.media.media_files",
    "from_mds": "datasets.tables.mds",
    "tokenize": "datasets.text.tokenize",
    "tokenize_chat": "datasets.text.chat",
    "from_dataset": "inputs.sources.indexed",
    "pack": "inputs.sources.packing.pack",
    "from_tfrecords": "datasets.shards.tfrecords",
    "from_webdataset": "datasets.shards.webdataset",
    "from_parquet": "datasets.tables.parquet",
    "from_arrow": "datasets.tables.arrow",
    "from_csv": "datasets.tables.csv",
    "from_json": "datasets.tables.json",
    "from_path": "datasets.discovery.any_path",
    "from_token_file": "datasets.text.token_file",
    "fit": "inputs.training.fit",
    "from_images": "datasets.images.images",
    "from_libsvm": "datasets.tables.libsvm",
    "from_lmdb": "datasets.images.caffe",
    "from_nnef": "datasets.formats.nnef",
    "from_tfds": "datasets.shards.tfds",
    "from_tokens": "datasets.text.token_windows",
    "write_nnef": "datasets.formats.nnef",
}

for _name in ("mnist", "norb", "cifar10", "affnist"):
    register_module(_name, f"towerfeed.datasets.{_name}")


def _refuse(error: Exception, /, *_: object, **__: object) -> None:
    raise error


def _lazy(name: str) -> object:
    if name in _MODULES:
        return importlib.import_module(f"towerfeed.{name}")
    if name in _LAZY:
        try:
            return getattr(importlib.import_module(f"towerfeed.{_LAZY[name]}"), name)
        except MissingExtraError as error:  # Only a call fails, so `import *` and help() work.
            return functools.partial(_refuse, error)
    raise AttributeError(f"module 'towerfeed' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would then accept any name.
    __getattr__ = _lazy


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
