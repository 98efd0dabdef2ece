"""Steps as NumPy arrays: what `feed.numpy()` gives, and what PyTorch and JAX start from."""

from collections.abc import Iterator

from towerfeed.inputs.adapters.agreement import check_drawn_seed
from towerfeed.inputs.adapters.pinning import warn_of_pinned_parts
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.steps import Resources, Steps, producer_steps
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.schedule import WHOLE, Slices


def array_steps(
    feed: ResolvedFeed, resources: Resources, slices: Slices = WHOLE
) -> tuple[Iterator[Batch], dict[str, int]]:
    """The given slices of each step, joined; and the width of each sparse column."""
    if feed.seed_drawn:
        check_drawn_seed(slices)
    warn_of_pinned_parts(feed.schedule, slices)
    if feed.maps:
        from towerfeed.inputs.adapters.tensorflow.dataset import mapped_arrays

        return mapped_arrays(feed, resources, slices)
    feed.monitor.note_slices(slices)
    widths = {name: c.shape[0] for name, c in feed.schedule.schema.items() if c.sparse}
    return producer_steps(feed, resources, slices), widths


def open_steps(
    feed: ResolvedFeed, slices: Slices = WHOLE, meter: Meter | None = None
) -> Steps[Batch]:
    """What `feed.numpy()` returns. With a `meter` of its own, it is left out of `feed.stats()`."""
    return Steps(feed, lambda feed, resources: array_steps(feed, resources, slices)[0], meter)
