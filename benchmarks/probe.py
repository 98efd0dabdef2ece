"""Start-up time and peak memory, each measured in a process of its own. Needs Linux's /proc."""

import itertools
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import towerfeed
from towerfeed.flags import program


class Run(NamedTuple):
    """Seconds to the first batch, and MB above an idle TensorFlow at the peak."""

    first_batch: float
    peak: float
    growth: float  # from the end of the second epoch on


def megabytes(field: str) -> float:
    with open("/proc/self/status") as status:
        return int(re.findall(rf"{field}:\s*(\d+)", status.read())[0]) * 1024 / 1e6


def in_a_new_process(
    function: Callable[..., Any], *arguments: Any, idle: Any = program.start_tensorflow
) -> Any:
    """`idle` runs first, if it is not None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), idle) as pool:
        return pool.submit(function, *arguments).result()


def run_feed(open_feed: Callable[[], towerfeed.Feed], epochs: float, start_step: int = 0) -> Run:
    idle, start = megabytes("VmRSS"), time.perf_counter()
    feed = open_feed()
    steps = iter(feed.dataset(start_step))
    next(steps)
    first_batch, settled = time.perf_counter() - start, np.inf
    for step, _ in enumerate(itertools.islice(steps, round(epochs * feed.steps_per_epoch))):
        if step == 2 * feed.steps_per_epoch:
            settled = megabytes("VmHWM")
    return Run(first_batch, megabytes("VmHWM") - idle, megabytes("VmHWM") - settled)


def peak_of(work: Callable[[], Any]) -> float:
    idle = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - idle


def fresh_runs(rounds: int, open_feed: Callable[[], towerfeed.Feed], *arguments: Any) -> Run:
    """`run_feed` in `rounds` new processes. Each field holds every round's value."""
    runs = [in_a_new_process(run_feed, open_feed, *arguments) for _ in range(rounds)]
    return Run(*np.transpose(runs))
