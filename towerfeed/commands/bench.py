"""`towerfeed bench`: the rate of the user's own feed."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from absl.flags import FlagValues

from towerfeed.flags import feed_from_flags, program


def _steps_a_second(open_steps: Callable[[], Iterable[Any]], seconds: float) -> float:
    """An evaluation that ends early is opened again, and that counts towards its time."""
    steps, start = 0, time.perf_counter()
    while True:
        for _ in open_steps():
            steps += 1
            if (elapsed := time.perf_counter() - start) >= seconds:
                return steps / elapsed


def run(flags: FlagValues) -> int:
    start = time.perf_counter()
    feed = feed_from_flags(flags.split or "train", flags)
    opening = time.perf_counter() - start
    program.start_tensorflow(feed.num_gpus)
    start = time.perf_counter()
    dataset = feed.dataset()
    next(iter(dataset))
    print(
        f"first batch     {opening + time.perf_counter() - start:.2f} s, after importing TensorFlow"
    )
    for name, open_steps in (("feed.dataset()", lambda: dataset), ("feed.towers()", feed.towers)):
        rate = _steps_a_second(open_steps, flags.seconds)
        print(f"{name:<15} {rate * feed.batch_size:,.0f} images/s, {rate:,.0f} steps/s")
    return 0
