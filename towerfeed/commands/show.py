"""`towerfeed show`: a labelled picture of one step."""

import os

import numpy as np
from absl.flags import FlagValues

from towerfeed.flags import feed_from_flags
from towerfeed.inputs.base import storage
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.transforms.plan import Plan

_MOST_ROWS = 12
_MOST_TOWERS = 16


def _picture(image: np.ndarray, plan: Plan) -> np.ndarray:
    """[height, width] or [height, width, 3], from 0 to 1."""
    shape = (plan.out_height, plan.out_width, plan.channels)
    image = image.transpose(1, 2, 0) if plan.recipe.layout == "CHW" else image.reshape(shape)
    if plan.recipe.normalize != "scale" or plan.recipe.mean or plan.recipe.std:
        image = (image - image.min()) / (np.ptp(image) or 1)
    image = image.clip(0, 1)
    return image if plan.channels == 3 else np.hstack(list(image.transpose(2, 0, 1)))


def run(flags: FlagValues) -> int:
    figures = optional("matplotlib.figure", "show")
    split, output = flags.split or "train", storage.normalise(flags.output, "--output")
    kind = os.path.splitext(output)[1][1:].lower()
    if kind not in ("png", "jpg", "jpeg", "pdf", "svg"):
        raise ValueError(f"--output must end in .png, .jpg, .pdf or .svg, not be {flags.output!r}.")
    feed = feed_from_flags(split, flags)
    schedule, towers = feed._schedule.after(flags.step, "--step"), max(1, feed.num_gpus)
    if schedule.steps == 0:
        raise ValueError(
            f"--step={flags.step} is past this evaluation's {feed.steps_per_epoch} steps."
        )
    batch, plan, rows = (
        next(feed.numpy(flags.step)),
        schedule.chain.transforms[0]._painting.plan,
        feed.batch_size // towers,
    )
    assert plan is not None
    lines, columns = min(towers, _MOST_TOWERS), min(rows, _MOST_ROWS)
    width = 1 if plan.channels == 3 else plan.channels
    figure = figures.Figure(
        (max(6, 0.5 + 0.9 * width * columns), 0.4 + 1.15 * lines), layout="constrained"
    )
    for (tower, column), axes in np.ndenumerate(figure.subplots(lines, columns, squeeze=False)):
        row = tower * rows + column
        axes.imshow(_picture(batch["images"][row], plan), cmap="gray", vmin=0, vmax=1)
        label = "+".join(
            str(batch[key][row]) for key in ("recons_label", "spare_label") if key in batch
        )
        axes.set_title(
            f"class {label}\nrow {batch['index'][row]}" if batch["mask"][row] else "padding", size=7
        )
        axes.set(xticks=[], yticks=[], ylabel="" if column else f"tower {tower}")
    title = f"{flags.dataset} {split}, " + ("" if feed.evaluate else f"seed {feed.seed}, ")
    cut = f": {columns} of {rows} rows a tower" if columns < rows else ""
    cut += f", {lines} of {towers} towers" if lines < towers else ""
    figure.suptitle(f"{title}step {flags.step}{cut}", size=10, parse_math=False)
    storage.make_folder(os.path.dirname(output))
    with storage.write_atomically(output) as file:
        figure.savefig(file, format=kind, dpi=110)
    print(f"Wrote {output}")
    return 0
