"""A labelled picture of one step, as each tower gets it."""

import contextlib
from typing import Any

import numpy as np

from towerfeed.inputs.adapters.numpy import open_steps
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.columns.batches import pick
from towerfeed.inputs.columns.schema import describe
from towerfeed.inputs.inspect.captions import captions, printable
from towerfeed.inputs.inspect.explain import check_step
from towerfeed.inputs.inspect.objects import draw_objects
from towerfeed.inputs.inspect.panels import panels
from towerfeed.inputs.runtime.meter import Meter

_MOST_TOWERS = 16
_MOST_LINES = 24
_WRAPPED_LINES = 4  # With fewer lines than this, a tower's rows go on in another.
_SMALL_SIDE = 100
_SMALL, _LARGE = (12, 0.9), (8, 1.5)  # columns, and the inches of each
_STRIPS = 3, 1.0, 4.0  # columns, and the height and width of each
_LETTERS_AN_INCH = 16
_TEXT = {"parse_math": False, "usetex": False}


def draw(feed: ResolvedFeed, num_gpus: int, title: str) -> Any:
    """A Matplotlib figure of the feed's first step: a line for each tower and image column.

    Raises:
        ValueError: The step has no images, or is past an evaluation's end.
    """
    figures, schedule = optional("matplotlib.figure", "show"), feed.schedule
    check_step(schedule)
    with contextlib.closing(open_steps(feed, meter=Meter())) as steps:
        batch = next(steps)
    towers = max(1, num_gpus)
    rows = schedule.batch_size // towers
    first_rows = np.arange(min(rows, _SMALL[0] * max(1, _WRAPPED_LINES // towers)))
    places = np.arange(min(towers, _MOST_TOWERS))[:, None] * rows + first_rows
    batch = pick(batch, places.ravel())
    real = batch["mask"] != 0 if "mask" in batch else np.ones(places.size, bool)
    shown = list(panels(batch, schedule, real).items())[:_MOST_LINES]
    if not shown:
        raise ValueError(
            f"There is nothing to draw: no column holds images, clips or spectrograms. "
            f"The rows of {schedule.source.name} "
            f"have {describe(schedule.schema)}. Print a step, or feed.explain(step), instead."
        )

    sizes = [p.shape[:2] for _, pictures in shown for p in pictures if p is not None]
    height, width = np.median(sizes or [(1, 1)], 0)
    columns, inches = _SMALL if height < _SMALL_SIDE else _LARGE
    wide = inches * min(max(1, round(width / height)), 4) if height < _SMALL_SIDE else inches
    if height >= _SMALL_SIDE and width >= 3 * height:  # clips and spectrograms
        columns, inches, wide = _STRIPS
    lines, columns = min(len(places), _MOST_LINES // len(shown)), min(columns, rows)
    wraps = min(max(1, _WRAPPED_LINES // (towers * len(shown))), -(-rows // columns))
    count = min(rows, wraps * columns)
    texts = captions(batch, schedule, places.ravel(), int(wide * _LETTERS_AN_INCH))
    tall = inches * len(shown) + 0.125 * (1 + max(text.count("\n") for text in texts))
    size = max(6, 0.5 + wide * columns), 0.4 + tall * lines * wraps
    figure = figures.Figure(size, layout="constrained")
    grid = figure.subplots(lines * wraps * len(shown), columns, squeeze=False)

    for (tower, wrap, number, column), axes in np.ndenumerate(
        grid.reshape(lines, wraps, len(shown), columns)
    ):
        row, (key, pictures) = tower * len(first_rows) + wrap * columns + column, shown[number]
        axes.set(xticks=[], yticks=[])
        if wrap * columns + column >= count:
            axes.remove()
            continue
        if (picture := pictures[row]) is not None:
            axes.imshow(picture)
            if real[row]:
                draw_objects(axes, batch, schedule, key, row)
        elif real[row]:
            axes.text(0.5, 0.5, "unreadable", ha="center", va="center", size=7)
        if not number:
            axes.set_title(texts[row], size=7, **_TEXT)
        if not column:
            name = f"\n{printable(key, int(inches * 12))}" * (len(shown) > 1)
            axes.set_ylabel(f"tower {tower}{name}", size=9 if name else 10, **_TEXT)
    cut = f": {count} of {rows} rows a tower" if count < rows else ""
    cut += f", {lines} of {towers} towers" if lines < towers else ""
    figure.suptitle(printable(title, 70) + cut, size=10, **_TEXT)
    return figure
