"""The flags of the conversion scripts."""

import dataclasses
import os
import sys

from absl import flags

from towerfeed.inputs.files import storage

_READ_TIME_FLAGS = {
    "shift": "shift",
    "pad": "pad",
    "multi_targets": "num_targets=2",
    "num_pairs": "num_pairs",
}


@dataclasses.dataclass(frozen=True)
class ConvertOptions:
    data_dir: str
    output_dir: str
    split: str | None = None
    max_shard: int | None = None
    compression: str | None = None
    download: bool = False
    mirrors: tuple[str, ...] = ()


def define_converter_flags() -> None:
    flags.DEFINE_string("data_dir", None, "Holds the raw download.")
    flags.DEFINE_string("output_dir", None, "Where the records go; data_dir by default.")
    flags.DEFINE_string("split", None, "The one split to convert; by default, all that are found.")
    flags.DEFINE_string("compression", None, "gzip, or none.")
    flags.DEFINE_integer("max_shard", 0, "Most rows in one file.", 0)
    flags.DEFINE_bool("download", False, "First fetch missing raw files.")
    flags.DEFINE_list("mirrors", [], "Base URLs to download from instead.")
    for name in _READ_TIME_FLAGS:
        kind = flags.DEFINE_bool if name == "multi_targets" else flags.DEFINE_integer
        kind(name, None, "Ignored: this now applies when reading.")


def options_from_flags() -> ConvertOptions:
    values = flags.FLAGS
    if not values.data_dir:
        raise ValueError(
            "--data_dir is required: the folder that holds, or is to hold, the download."
        )
    for name, option in _READ_TIME_FLAGS.items():
        if values[name].present:
            print(
                f"Note: --{name} now applies when reading. Records hold each image once; pass "
                f"{option} to get_features or load.",
                file=sys.stderr,
            )
    data_dir = storage.normalise(values.data_dir)
    beside = os.path.dirname(data_dir) if os.path.isfile(data_dir) else data_dir
    return ConvertOptions(
        data_dir,
        storage.normalise(values.output_dir or beside, "--output_dir"),
        values.split,
        values.max_shard or None,
        values.compression,
        values.download,
        tuple(mirror.rstrip("/") + "/" for mirror in values.mirrors),
    )
