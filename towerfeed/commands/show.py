"""`towerfeed show`: a labelled picture of one step."""

import os

from absl.flags import FlagValues

from towerfeed.commands import target
from towerfeed.flags import feed_from_flags
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.inspect.figure import draw


def _kind(flags: FlagValues) -> str:
    kind = os.path.splitext(flags.output)[1][1:].lower()
    if kind not in ("png", "jpg", "jpeg", "pdf", "svg"):
        raise ValueError(f"--output must end in .png, .jpg, .pdf or .svg, not be {flags.output!r}.")
    return kind


def _write(flags: FlagValues, kind: str, feed: Feed, title: str) -> int:
    resolved, output = feed._resolve_after(flags.step, "--step"), storage.normalise(flags.output)
    if resolved.schedule.steps == 0:
        raise ValueError(
            f"--step={flags.step} is past this evaluation's {feed.steps_per_epoch} steps."
        )
    seed = "" if feed.evaluate else f"seed {feed.seed}, "
    figure = draw(resolved, feed.num_gpus, f"{title}, {seed}step {flags.step}")
    with storage.write_atomically(output) as file:
        figure.savefig(file, format=kind, dpi=110)
    print(f"Wrote {output}")
    return 0


def run(flags: FlagValues) -> int:
    split = flags.split or "train"
    return _write(flags, _kind(flags), feed_from_flags(split, flags), f"{flags.dataset} {split}")


def run_on(flags: FlagValues, sources: target.Sources) -> int:
    title, source = target.the_one(flags, sources)
    sample = target.sampled_files(source)
    recipe = [] if target.pictures_in(sample) else target.media_recipe(source, sample)
    return _write(flags, _kind(flags), target.feed_of(flags, source, recipe), title)
