"""What would help a consumer that waits for a feed. Each remedy is one that this feed can take."""

from collections.abc import Iterator, Sequence

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.records.record_table import RecordTable
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.transform import Step, Target


def advice(schedule: Schedule, recipe: Sequence[Step], maps: bool, cause: str | None) -> str:
    """The end of a sentence, and another. `cause` is a key of `Meter.busy`, or None for neither."""
    more_cores = f"more cores than the {cores()} that it uses"
    if cause == "reading":
        remedies = [r for source in _innermost(schedule.source) for r in _for_reading(source)]
        if schedule.source.computes():
            remedies[:0] = "`cache` after the source's map", "more `processes` in map"
    elif cause == "transforming" and recipe:
        remedies = [more_cores, "a lighter recipe", *_for_recipe(schedule, recipe)]
    elif maps:
        cause, remedies = "the functions of feed.map", [more_cores, "lighter functions"]
    else:
        cause, remedies = "handing over steps", ["a larger batch_size"]
    listed = "; ".join(dict.fromkeys(remedies)) or more_cores
    return f"mostly for {cause}. What would help: {listed}."


def _innermost(source: Source) -> Iterator[Source]:
    """The sources that are read for it: itself, unless it is in memory or made from others."""
    if source.loaded:
        return
    for base in source.made_from:
        yield from _innermost(base)
    if not source.made_from:
        yield source


def _for_reading(source: Source) -> Iterator[str]:
    from towerfeed.inputs.sources.indexed import Indexed  # It brings multiprocessing.

    if isinstance(source, Indexed):
        yield "more `processes` or `threads` in from_dataset"
    elif isinstance(source, RecordTable) or source.origin(0):
        yield "faster or local storage"
    if not isinstance(source, RecordTable):
        yield "converting the source once, with write_records"


def _for_recipe(schedule: Schedule, recipe: Sequence[Step]) -> Iterator[str]:
    from towerfeed.inputs.transforms.images.step import ImageStep
    from towerfeed.inputs.transforms.user.map_rows import MapRows

    for step, target in (pair for given in recipe for pair in given.unpacked(Target())):
        if isinstance(step, MapRows) and not (step.training_only and schedule.evaluate):
            yield "more `processes` in MapRows"
        image = schedule.source.schema.get(target.key or "image")
        if isinstance(step, ImageStep) and image is not None and image.is_text:
            yield "smaller photos, from write_records(max_side=, quality=)"
