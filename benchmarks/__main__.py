"""Measures towerfeed beside baselines, ceilings and peers, and prints Markdown tables.

    python -m benchmarks [--only=loaders,windows] [--photos=FOLDER] [--peer_pythons=PYTHON,...]

A whole run needs Linux, the dev extra, 16 GB of disk and of free memory, and an idle machine.
benchmarks/peers/README.md says how to install the peers.
"""

import gc
import glob
import importlib
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from typing import Any

from absl import flags

from benchmarks.measure import PEER_FOLDER, Settings
from towerfeed.flags import program

ONLY = flags.DEFINE_list("only", [], "The sections to run; all by default.")
ROUNDS = flags.DEFINE_integer("rounds", 5, "Interleaved rounds.", 1)
SECONDS = flags.DEFINE_float("seconds", 2, "A contender's time in a round.", 0.001)
SCALE = flags.DEFINE_float("scale", 1, "Shrinks the data, to check that all runs.", 1e-4, 1)
PEERS = flags.DEFINE_string("peers", PEER_FOLDER, "The folder of NAME_peer.py scripts.")
PYTHONS = flags.DEFINE_list("peer_pythons", [], "Interpreters that have peers installed.")
PHOTOS = flags.DEFINE_string("photos", None, "A folder of real photos, one folder a class.")
COCO = flags.DEFINE_string("coco", None, "A folder with COCO's val2017/ and annotations/.")
SOUNDS = flags.DEFINE_list("sounds", [], "Real speech at 16 kHz: files, or patterns.")
VIDEOS = flags.DEFINE_list("videos", [], "Real videos of 61 frames or more: files, or patterns.")
CORPUS = flags.DEFINE_string("corpus", None, "Real text, as peers/text_peer.py writes it.")
PLOT = flags.DEFINE_string("plot", None, "Where to draw the loaders' rates.")

# Each section is a function of its name, in the module given.
SECTIONS = {
    name: module
    for module, names in {
        "photos": "photos photo_records photo_folder",
        "detection": "detection",
        "annotations": "annotations",
        "media": "speech video long_files",
        "images": "loaders towers datasets training",
        "scale": "start conversion windows",
        "shuffling": "mixing",
        "own_data": "own_data own_memory",
        "sequences": "sequences sampling",
        "shards": "shard_photos shard_rows shard_scale",
        "stores": "bucket hub",
        "tables": "parquet criteo tables",
        "frameworks": "frameworks",
        "mixtures": "weighted_mixture",
        "own_steps": "own_steps",
        "deriving": "deriving",
        "caching": "caching",
        "json_files": "json_files",
        "text": "text",
        "packing": "packing many_documents",
    }.items()
    for name in names.split()
}
NEED_TENSORFLOW = {
    *("loaders", "towers", "datasets", "training", "start", "conversion", "windows", "mixing"),
    *("own_data", "own_memory", "shard_photos", "shard_rows", "shard_scale"),
}


def installed_peers() -> dict[str, list[str]]:
    """The command of each peer script that one of the interpreters can import."""
    peers = {}
    for path in sorted(glob.glob(f"{glob.escape(PEERS.value)}/*_peer.py")):
        name = os.path.basename(path).removesuffix("_peer.py")
        if name in ("photos", "text", "media"):  # Its section runs it.
            continue
        for python in [*PYTHONS.value, sys.executable]:
            if not subprocess.run([python, path, "--help"], capture_output=True).returncode:
                peers[name] = [python, path]
                break
        else:
            print(f"Not installed, so left out: {name}", file=sys.stderr)
    return peers


def main() -> None:
    if not set(ONLY.value) <= SECTIONS.keys():
        raise ValueError(f"--only takes some of {','.join(SECTIONS)}.")
    names = ONLY.value or list(SECTIONS)
    if NEED_TENSORFLOW.intersection(names):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Their towers are logical CPUs on any machine.
        program.start_tensorflow(8)
    warnings.filterwarnings("ignore", "num_gpus=")
    logging.getLogger("towerfeed").setLevel(logging.ERROR)
    peers = installed_peers() if "loaders" in names else {}
    data: dict[str, Any] = {
        f.name: f.value and os.path.abspath(f.value) for f in (PHOTOS, CORPUS, COCO)
    }
    for given in (SOUNDS, VIDEOS):
        data[given.name] = [path for pattern in given.value for path in sorted(glob.glob(pattern))]
    settings = Settings(
        ROUNDS.value,
        SECONDS.value,
        SCALE.value,
        peers,
        peer_folder=PEERS.value,
        peer_pythons=PYTHONS.value,
        **data,
    )
    with tempfile.TemporaryDirectory() as work:
        os.environ["TOWERFEED_CACHE"] = os.path.join(work, "cache")
        for name in names:
            section = getattr(importlib.import_module(f"benchmarks.{SECTIONS[name]}"), name)
            print(f"\n| {section.__doc__} | Median | Range | Target |\n|---|--:|--:|---|")
            figures = list(section(work, settings))
            print(*figures, sep="\n", flush=True)
            if name == "loaders" and PLOT.value:
                from benchmarks import plot  # It needs Matplotlib.

                plot.draw(figures, list(settings.peers), PLOT.value)
            gc.collect()


if __name__ == "__main__":
    program.run(main, __doc__)
