"""Finds the rows that a data set's name and options stand for."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.catalog import capsule_keys
from towerfeed.inputs.catalog.options import Options
from towerfeed.inputs.catalog.registry import MAX_CLASSES, Dataset, SplitNotFoundError
from towerfeed.inputs.columns.roles import column_with, image_key
from towerfeed.inputs.columns.schema import Role, describe
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.record_table import open_table
from towerfeed.inputs.sources.concat import Concat
from towerfeed.inputs.sources.derived import Renamed
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.subset import Subset, fixed_halves
from towerfeed.inputs.sources.user_source import as_source

_SMALL_BYTES = 256  # a row, in the columns that `where` gets


def open_stored(dataset: Dataset, data_dir: str | None, split: str) -> Source:
    """One stored split: our records if the folder has them, else the data set's own files."""
    table = f"{dataset.name}-{split}"
    entry = manifest.read(data_dir).get(table) if data_dir else None
    if data_dir and entry:
        source: Source = open_table(data_dir, table, entry)
    else:
        source = as_source(dataset.open_split(data_dir, split))
    why = "records come first" if entry else "there are no converted records"
    log.info("Reading %s %s from %s, as %s.", dataset.name, split, source.name, why)
    return _with_standard_names(source)


def _with_standard_names(source: Source) -> Source:
    """`source` with its image and label columns called `image` and `label`."""
    schema = source.schema
    label = column_with(schema, Role.LABEL) or "label"
    if label not in schema or schema[label].shape or schema[label].dtype.kind not in "iu":
        raise DataError(
            f"A data set needs a column 'label' with one integer a row, and {source.name} has "
            f"{describe(schema)}. For other data, use towerfeed.Feed."
        )
    names = {name: name for name in schema} | {image_key(schema): "image", label: "label"}
    if clash := set(names.values()) & set(capsule_keys.KEYS):
        raise DataError(f"Batches have their own {clash.pop()!r}. Rename that column.")
    return source if all(old == new for old, new in names.items()) else Renamed(source, names)


def prepared(dataset: Dataset, source: Source, options: Options) -> Source:
    """`source` as the recipe will see it, in memory if that is where it will end up."""
    if not len(source):
        raise DataError(f"{source.name} has no rows. Replace it with a complete file.")
    if dataset.prepare:
        source = dataset.prepare(source)
    if source.access.loads_whole(options.shuffle_bytes, options.lanes):
        source.in_memory()
    return source


def open_rows(dataset: Dataset, options: Options) -> Source:
    """The rows of `options.split`, after `shuffled` and `validate`."""

    def stored(split: str) -> Source:
        return prepared(dataset, open_stored(dataset, options.data_dir, split), options)

    testing = options.split == "test"
    if "validation" in dataset.splits:
        if options.validate:
            return stored("validation" if testing else "train")
        try:
            return stored(options.split)
        except SplitNotFoundError:
            with contextlib.suppress(SplitNotFoundError):
                if not testing:
                    return stored("train_and_validation")
            raise
    wanted = "train" if options.validate else options.split
    if options.shuffled:
        train, test = stored("train"), stored("test")
        pool = Concat([train, test], f"{train.name} and {test.name}")
        source = fixed_halves(pool, len(test), "shuffled")[wanted == "test"]
    else:
        source = stored(wanted)
    if not options.validate:
        return source
    held_out = len(source) // 6
    if not held_out:
        raise DataError(
            f"validate holds out a sixth of the training rows, and {source.name} has only "
            f"{len(source)}. Use at least 6, or turn validate off."
        )
    parts = [np.asarray(part.rows) for part in source.mixture_parts if len(part.rows)]
    if all(rows[-1] >= held_out for rows in parts):
        return Subset(source, range(held_out) if testing else range(held_out, len(source)))
    # The first sixth would take a whole part from a mixture, so each part gives its own.
    chosen = np.zeros(len(source), bool)
    for rows in parts:
        chosen[rows[: len(rows) // 6]] = True
    return Subset(source, np.flatnonzero(chosen == testing))


class _Columns(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"`where` has the columns {list(self)}, not {name!r}.")


def select(source: Source, where: Callable[[Mapping[str, np.ndarray]], Any]) -> Source:
    """The rows for which `where`, given the small columns whole, is true."""
    small = [n for n, c in source.schema.items() if n != "image" and 0 < c.nbytes <= _SMALL_BYTES]
    columns = _Columns(source.read_columns(small), index=source.index(np.arange(len(source))))
    mask = np.asarray(where(columns))
    if mask.dtype != bool or mask.shape != (len(source),):
        raise ValueError(
            f"`where` must return one bool for each of the {len(source)} rows, not {mask.dtype} "
            f"{list(mask.shape)}. For example: lambda c: c['label'] < 5"
        )
    if not mask.any():
        raise ValueError(f"`where` keeps none of the rows of {source.name}. Loosen it.")
    return Subset(source, np.flatnonzero(mask))


def count_classes(dataset: Dataset, data_dir: str | None) -> int:
    """The declared number, else one that is the same whichever split is being fed."""
    if dataset.num_classes:
        return dataset.num_classes
    highest = 0
    for split in dataset.splits:
        with contextlib.suppress(FileNotFoundError, KeyError):
            labels = open_stored(dataset, data_dir, split).read_columns(["label"])["label"]
            highest = max(highest, int(labels.max(initial=0)))
    return min(highest + 1, MAX_CLASSES)
