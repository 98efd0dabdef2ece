"""The PyTorch and JAX views beside NumPy's, a rank's share of the work, and a cold start."""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

import towerfeed
from benchmarks import data
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave

RANKS = 8

_COLD_START = """
import json, re, sys, time, numpy, towerfeed
images = numpy.random.default_rng(0).integers(0, 256, (int(sys.argv[1]), 28, 28), numpy.uint8)
source = towerfeed.from_arrays({"image": images})
next(towerfeed.Feed(source, 1024, seed=1, recipe=towerfeed.Recipe(shift=2)).numpy())
now, status = time.time(), open("/proc/self/status").read()
print(json.dumps([now, int(re.findall(r"VmHWM:\\s*(\\d+)", status)[0]) * 1024 / 1e6]))
"""


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _cold_start(rows: int) -> tuple[float, float]:
    """Seconds from starting Python to the first batch, and the peak in MB until then."""
    start = time.time()
    out = subprocess.check_output([sys.executable, "-c", _COLD_START, str(rows)])
    end, peak = json.loads(out)
    return end - start, peak


def frameworks(work: str, settings: Settings) -> Iterator[Figure]:
    """PyTorch and JAX on the CPU: thousands of images a second at batch 1024, and ratios"""
    for dataset in ("mnist", "cifar10"):
        feed = data.feed(data.records(work, dataset, settings.rows(data.ROWS[dataset])), dataset)
        views: dict[str, Callable[[towerfeed.Feed], Iterable[Any]]] = {
            "numpy()": lambda feed: feed.numpy(),
            "torch()": lambda feed: _epochs(feed.torch()),
            "jax()": lambda feed: map(_arrived, feed.jax(jax.devices("cpu")[0])),
            "a rank's numpy()": lambda feed: feed.numpy(shard=(3, RANKS)),
            "a rank's torch()": lambda feed: _epochs(feed.torch(shard=(3, RANKS))),
        }
        timed = {name: Rate(view(feed), BATCH, settings) for name, view in views.items()}
        rates = interleave(timed, settings.rounds)
        for name in ("numpy()", "torch()", "jax()"):
            yield Figure(f"{dataset}: {name}", rates[name] / 1000)
        for name in ("torch()", "jax()"):
            yield Figure(f"{dataset}: {name} / numpy()", rates[name] / rates["numpy()"], 0.8)
        for name in ("numpy()", "torch()"):
            share = np.divide(timed[f"a rank's {name}"].cpu, timed[name].cpu)
            name = f"{dataset}: CPU time of {name}, a rank of {RANKS} / the whole step"
            yield Figure(name, share, at_most=1 / 6)
    rows = settings.rows(data.ROWS["mnist"])
    seconds, peak = np.transpose([_cold_start(rows) for _ in range(settings.rounds)])
    name = f"from starting Python to the first numpy() batch of {rows:,} images"
    yield Figure(f"{name}: seconds", seconds, at_most=1.5)
    yield Figure(f"{name}: peak MB", peak, at_most=250)


def _arrived(batch: dict[str, Any]) -> dict[str, Any]:
    batch["images"].block_until_ready()
    return batch
