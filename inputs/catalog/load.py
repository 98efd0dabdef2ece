"""`load`: a feed of a registered data set."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.catalog import registry, splits
from towerfeed.inputs.catalog.capsule_keys import CapsuleKeys, check_labels
from towerfeed.inputs.catalog.options import DEFAULT_SHIFT, NUM_PAIRS, Options
from towerfeed.inputs.catalog.pairs import Pairs
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.sampling.stream import Span
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.transforms.small.recipe import Recipe

Where = Callable[[Mapping[str, np.ndarray]], npt.ArrayLike]


def load(
    dataset: str,
    split: str,
    data_dir: storage.PathLike | None = None,
    *,
    batch_size: int = 128,
    num_gpus: int = 0,
    seed: int | None = None,
    num_targets: int = 1,
    validate: bool = False,
    evaluate: bool = False,
    shuffled: bool = False,
    shift: int | None = None,
    pad: int = 0,
    eval_shard: str | int | tuple[int, int] | None = None,
    num_pairs: int = NUM_PAIRS,
    recipe: Recipe | None = None,
    where: Where | None = None,
    shuffle_bytes: int | None = None,
    lanes: int | None = None,
    shuffle: bool = True,
    repeats: int = 1,
) -> Feed:
    """A Feed of "mnist", "norb", "cifar10", "affnist" or a data set added by `register`.

    Args:
        split: "train" or "test", which evaluates.
        data_dir: Holds our records, else the raw download, else the 2017 capsule records.
        num_targets: 2 overlays two digits: MultiMNIST, with `num_pairs` pairs for each digit.
        validate: Holds out the first sixth of the training rows, which "test" then gives.
        shuffled: Pools train and test, and splits them again in one fixed way.
        shift: The largest random shift; by default 2, or 4 for MultiMNIST.
        pad: Width of a zero border, added before the shift.
        recipe: Replaces the data set's own recipe, `shift` and `pad`.
        where: Given {name: every row} of the small columns, returns a mask of rows to keep.
        shuffle: False trains in stored order. It has nothing to do with `shuffled`.

    The other arguments are Feed's.
    """
    given = locals()
    fields = {field.name: given[field.name] for field in dataclasses.fields(Options)}
    return load_options(Options(**fields), recipe, where)


def load_options(
    options: Options, recipe: Recipe | None = None, where: Where | None = None
) -> Feed:
    dataset = registry.get(options.dataset)
    _check_applicable(dataset, options, recipe)
    source, ready_made = _open(dataset, options)
    if options.shuffled:
        warn(
            "shuffled=True pools the training and test rows and splits them again, so results "
            "are not comparable with the official split."
        )
    num_classes = splits.count_classes(dataset, options.data_dir)
    if source.loaded:
        labels = source.read_columns(["label"])["label"]
        check_labels(labels, source.index(np.arange(len(source))), num_classes, source.name)
    if where is not None:
        source = splits.select(source, where)
    if options.paired and not ready_made:
        source = Pairs(source, options.num_pairs)
    if recipe is None:
        recipe = _recipe(dataset, options, ready_made)
    shard = options.eval_shard
    if options.evaluate:
        shard = Span.parse(shard, len(source), dataset.shard_rows)
    about = {
        "dataset": dataset.name,
        "split": options.split,
        "validate": options.validate,
        "shuffled": options.shuffled,
        "num_targets": options.paired and 2,
        "num_pairs": isinstance(source, Pairs) and options.num_pairs,
    }
    return Feed(
        source,
        options.batch_size,
        options.num_gpus,
        options.seed,
        options.evaluate,
        shard,
        CapsuleKeys(recipe, num_classes, about),
        shuffle_bytes=options.shuffle_bytes,
        lanes=options.lanes,
        shuffle=options.shuffle,
        repeats=options.repeats,
    )


def _open(dataset: registry.Dataset, options: Options) -> tuple[Source, bool]:
    """The rows, and whether they already hold their shifts, padding and pairs."""
    try:
        return splits.open_rows(dataset, options), False
    except registry.SplitNotFoundError:
        source = dataset.open_ready_made(options) if dataset.open_ready_made else None
        if source is None:
            raise
    log.info(
        "Reading %s %s from %s, as there are no converted records or raw files.",
        *(dataset.name, options.split, source.name),
    )
    return splits.prepared(dataset, source, options), True


def _check_applicable(dataset: registry.Dataset, options: Options, recipe: Recipe | None) -> None:
    for name, asked in (("num_targets", options.paired), ("shuffled", options.shuffled)):
        if asked and name not in dataset.takes:
            able = [n for n in registry.names() if name in registry.get(n).takes]
            raise ValueError(
                f"{name}={getattr(options, name)} works only with {' and '.join(able)}, not "
                f"{dataset.name}. Leave it at its default."
            )
    for name, defaults in (("shift", (None, DEFAULT_SHIFT)), ("pad", (0,))):
        value = getattr(options, name)
        if recipe is not None and value not in (defaults[0], getattr(recipe, name, None)):
            raise ValueError(f"`recipe` replaces {name}={value}. Use Recipe({name}={value}, ...).")
        if recipe is None and name not in dataset.takes and value not in defaults:
            warn(f"{name}={value} does not apply to {dataset.name}, and is ignored.")
    if options.num_pairs != NUM_PAIRS and not options.paired:
        warn(f"num_pairs={options.num_pairs} applies only with num_targets=2, and is ignored.")


def _recipe(dataset: registry.Dataset, options: Options, ready_made: bool) -> Recipe:
    changes: dict[str, Any] = {"layout": "flat"} if options.paired else {}
    for name, value in (("shift", options.shift_in_use), ("pad", options.pad_in_use)):
        if name in dataset.takes:
            changes[name] = 0 if ready_made else value
    return dataclasses.replace(dataset.recipe, **changes)
