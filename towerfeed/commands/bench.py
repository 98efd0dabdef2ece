"""`towerfeed bench`: the rate of the user's own feed."""

import importlib.util
import time
from collections.abc import Callable, Iterable
from typing import Any

from absl.flags import FlagValues

from towerfeed import Feed, transforms
from towerfeed.commands import target
from towerfeed.datasets.media.media_files import MediaFiles
from towerfeed.flags import feed_from_flags, program
from towerfeed.inputs.adapters.numpy import open_steps
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.columns.roles import column_with, named_as_mask
from towerfeed.inputs.columns.schema import Role
from towerfeed.inputs.inspect.captions import printable
from towerfeed.inputs.runtime.meter import Meter


def _steps_a_second(opened: Callable[[], Iterable[Any]], seconds: float) -> float:
    """An evaluation that ends early is opened again, and that counts towards its time."""
    steps, start = 0, time.perf_counter()
    while True:
        for _ in opened():
            steps += 1
            if (elapsed := time.perf_counter() - start) >= seconds:
                return steps / elapsed


def run(flags: FlagValues) -> int:
    start = time.perf_counter()
    feed = feed_from_flags(flags.split or "train", flags)
    opening = time.perf_counter() - start
    if importlib.util.find_spec("tensorflow") is None:
        return _of_numpy(feed, start, "images", flags.seconds)
    program.start_tensorflow(feed.num_gpus)
    start = time.perf_counter()
    dataset = feed.dataset()
    next(iter(dataset))
    print(
        f"first batch     {opening + time.perf_counter() - start:.2f} s, after importing TensorFlow"
    )
    for name, opened in (("feed.dataset()", lambda: dataset), ("feed.towers()", feed.towers)):
        rate = _steps_a_second(opened, flags.seconds)
        print(f"{name:<15} {rate * feed.batch_size:,.0f} images/s, {rate:,.0f} steps/s")
    return 0


def run_on(flags: FlagValues, sources: target.Sources) -> int:
    source = target.the_one(flags, sources)[1]
    recipe: Any = None
    image, mask = (column_with(source.schema, role) for role in (Role.IMAGE, Role.MASK))
    sample = target.sampled_files(source)
    pictures = sorted(target.pictures_in(sample), key=lambda n: (n != image, named_as_mask(n)))
    if pictures:
        key, masks = pictures[0], [name for name in pictures[1:] if name == mask]
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        recipe = transforms.Compose(steps, key, masks)
        print(f"recipe          RandomResizedCrop(224), RandomHorizontalFlip() on {printable(key)}")
    elif isinstance(source, MediaFiles) and (recipe := target.media_recipe(source, sample)):
        print(f"recipe          {', '.join(type(step).__name__ for step in recipe)}")
    start = time.perf_counter()
    feed = target.feed_of(flags, source, recipe)
    return _of_numpy(feed, start, "images" if pictures else "rows", flags.seconds)


def _of_numpy(feed: Feed, start: float, unit: str, seconds: float) -> int:
    # With a meter of its own, the feed does not complain that this loop only waits for it.
    unread = [open_steps(feed._resolve(), meter=Meter())]
    next(unread[0])
    print(f"first batch     {time.perf_counter() - start:.2f} s, after opening the path")
    rate = _steps_a_second(
        lambda: unread.pop() if unread else open_steps(feed._resolve(), meter=Meter()), seconds
    )
    # An evaluation's padding costs nothing, and is not counted.
    rows = rate * (feed.num_examples / feed.steps_per_epoch if feed.evaluate else feed.batch_size)
    print(f"feed.numpy()    {rows:,.0f} {unit}/s, {rate:,.1f} steps/s on {cores()} core(s)")
    return 0
