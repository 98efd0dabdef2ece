"""The picture of the `loaders` table."""

from collections.abc import Sequence

import matplotlib.figure
import numpy as np

from benchmarks.measure import Figure


def draw(figures: Sequence[Figure], peers: Sequence[str], path: str) -> None:
    by_name = {figure.name: figure for figure in figures}
    names = ["towerfeed", *peers, "textbook tf.data"]
    picture = matplotlib.figure.Figure((8, 1.1 + 0.35 * len(names)), layout="constrained")
    for axes, dataset in zip(
        picture.subplots(1, 2, sharey=True), ("mnist", "cifar10"), strict=True
    ):
        rates = [by_name[f"{dataset}: {name}"] for name in names]
        medians = np.array([rate.median for rate in rates])
        ends = np.array([[min(rate.values), max(rate.values)] for rate in rates]).T
        colours = ["tab:blue"] + ["silver"] * (len(names) - 1)
        bars = axes.barh(names, medians, xerr=np.abs(ends - medians), color=colours)
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
        axes.set(title=dataset, xlim=(0, 1.2 * ends.max()), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    picture.supxlabel("Thousands of images a second at batch 1024: median and range", size=10)
    picture.savefig(path, dpi=110)
