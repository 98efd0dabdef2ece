"""Measures towerfeed beside baselines, ceilings and peers, and prints Markdown tables.

    python -m benchmarks [--only=loaders,windows] [--peers=FOLDER --peer_pythons=PYTHON,...]

A whole run needs Linux, the dev extra, 16 GB of disk and of free memory, and an idle machine.
"""

import gc
import glob
import logging
import os
import subprocess
import sys
import tempfile
import warnings

from absl import flags

from benchmarks.measure import Settings
from towerfeed.flags import program

ONLY = flags.DEFINE_list("only", [], "The sections to run; all by default.")
ROUNDS = flags.DEFINE_integer("rounds", 5, "Interleaved rounds.", 1)
SECONDS = flags.DEFINE_float("seconds", 2, "A contender's time in a round.", 0.001)
SCALE = flags.DEFINE_float("scale", 1, "Shrinks the data, to check that all runs.", 1e-4, 1)
PEERS = flags.DEFINE_string("peers", None, "A folder of NAME_peer.py scripts.")
PYTHONS = flags.DEFINE_list("peer_pythons", [], "Interpreters that have peers installed.")
PLOT = flags.DEFINE_string("plot", None, "Where to draw the loaders' rates.")


def installed_peers() -> dict[str, list[str]]:
    """The command of each peer script that one of the interpreters can import."""
    peers = {}
    for path in sorted(glob.glob(f"{glob.escape(PEERS.value)}/*_peer.py")) if PEERS.value else ():
        name = os.path.basename(path).removesuffix("_peer.py")
        for python in [*PYTHONS.value, sys.executable]:
            if not subprocess.run([python, path, "--help"], capture_output=True).returncode:
                peers[name] = [python, path]
                break
        else:
            print(f"Not installed, so left out: {name}", file=sys.stderr)
    return peers


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    program.start_tensorflow(8)
    from benchmarks import images, own_data, plot, scale, shuffling

    warnings.filterwarnings("ignore", "num_gpus=")
    logging.getLogger("towerfeed").setLevel(logging.ERROR)
    functions = [images.loaders, images.towers, images.datasets, images.training]
    functions += [scale.start, scale.conversion, scale.windows, shuffling.mixing]
    sections = {f.__name__: f for f in [*functions, own_data.own_data, own_data.own_memory]}
    if not set(ONLY.value) <= sections.keys():
        raise ValueError(f"--only takes some of {','.join(sections)}.")
    settings = Settings(ROUNDS.value, SECONDS.value, SCALE.value, installed_peers())
    with tempfile.TemporaryDirectory() as work:
        for name in ONLY.value or sections:
            print(f"\n| {sections[name].__doc__} | Median | Range | Target |\n|---|--:|--:|---|")
            figures = list(sections[name](work, settings))
            print(*figures, sep="\n", flush=True)
            if name == "loaders" and PLOT.value:
                plot.draw(figures, list(settings.peers), PLOT.value)
            gc.collect()


if __name__ == "__main__":
    program.run(main, __doc__)
