"""A Producer's calls, cut into steps: the thinnest adapter."""

import itertools
from collections.abc import Iterator, Mapping

from towerfeed.inputs.adapters.agreement import check_drawn_seed
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.steps import Resources, Steps
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import Producer
from towerfeed.inputs.runtime.schedule import WHOLE, Slices


def cut_steps(call: Batch, rows: int, aliases: Mapping[str, str]) -> Iterator[Batch]:
    for first in range(0, len(call["mask"]), rows):
        step = {name: values[first : first + rows] for name, values in call.items()}
        for alias, name in aliases.items():
            step[alias] = step[name]
        yield step


def array_steps(
    feed: ResolvedFeed, resources: Resources, slices: Slices = WHOLE
) -> tuple[Iterator[Batch], dict[str, int]]:
    """The given slices of each step, joined; and the width of each sparse column."""
    if feed.seed_drawn:
        check_drawn_seed(slices)
    if feed.maps:
        from towerfeed.inputs.adapters.tensorflow.dataset import mapped_arrays

        return mapped_arrays(feed, resources, slices)
    feed.monitor.note_slices(slices)
    schedule, aliases = feed.schedule, feed.schedule.chain.aliases
    producer = resources.add(Producer(schedule, slices, resources.meter))
    calls = (cut_steps(call, producer.rows, aliases) for call in iter(producer.take, None))
    widths = {name: column.shape[0] for name, column in schedule.schema.items() if column.sparse}
    return itertools.chain.from_iterable(calls), widths


def open_steps(
    feed: ResolvedFeed, slices: Slices = WHOLE, meter: Meter | None = None
) -> Steps[Batch]:
    """What `feed.numpy()` returns. With a `meter` of its own, it is left out of `feed.stats()`."""
    return Steps(feed, lambda feed, resources: array_steps(feed, resources, slices)[0], meter)
