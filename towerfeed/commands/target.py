"""What a command looks at: a named data set in a folder, or whatever `from_path` opens."""

import os
from types import ModuleType
from typing import Any

import numpy as np
from absl.flags import FlagValues

from towerfeed import Step, transforms
from towerfeed.datasets.discovery.any_path import from_path
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.catalog import registry
from towerfeed.inputs.columns.roles import media_role
from towerfeed.inputs.columns.schema import Batch, Role
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.media.containers import lacks_video
from towerfeed.inputs.pictures.picture import SAMPLED_ROWS, holds_pictures
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.record_table import table_of
from towerfeed.inputs.sources.source import Source

Path = str | list[str]
Sources = dict[str, Source]  # by title

_MEDIA = Role.AUDIO, Role.VIDEO
_FOR_NAMED_SETS = ("dataset", "shift", "pad", "num_targets", "num_pairs", "validate", "shuffled")


def run(command: ModuleType, flags: FlagValues, path: Path | None) -> int:
    """Calls the command's `run(flags)` for a named data set, or its `run_on(flags, sources)`.

    A PATH is first given to `from_path`, and --data_dir is first searched for named data sets.
    A command with `run_broken(flags, path, error)` is also called when PATH does not open.
    """
    if path is not None and flags.data_dir:
        raise ValueError("Give a PATH or --data_dir, not both.")
    named = any(flags[name].present for name in _FOR_NAMED_SETS)
    if flags.table and not named:
        path = path or flags.data_dir
    if path is None or named:
        flags["data_dir"].value = path or flags.data_dir
        if isinstance(path, list):
            raise ValueError("A named data set has one folder, and several paths were given.")
        if not flags.data_dir:
            raise ValueError("A PATH or --data_dir is required: where the data is.")
        try:
            return command.run(flags)
        except registry.SplitNotFoundError as error:
            if named:
                raise
            try:
                sources = _open(flags, flags.data_dir)
            except DataError:
                raise error from None
        return command.run_on(flags, sources)
    try:
        sources = _open(flags, path)
    except DataError as error:
        if isinstance(path, str) and (name := _named_set_in(path)):
            flags["dataset"].value, flags["data_dir"].value = name, path
            return command.run(flags)
        if not hasattr(command, "run_broken"):
            raise
        return command.run_broken(flags, path, error)
    return command.run_on(flags, sources)


def _open(flags: FlagValues, path: Path) -> Sources:
    folder = storage.normalise(path, "PATH") if isinstance(path, str) else ""
    tables = manifest.read(folder) if folder and not set("*?{") & set(folder) else {}
    if flags.table:
        if flags.table not in tables:
            raise DataError(
                f"--table must be one of those in {path}: {', '.join(tables) or 'none'}."
            )
        tables = {flags.table: tables[flags.table]}
    if tables:
        return {name: table_of(folder, name, entry) for name, entry in tables.items()}
    source = from_path(path)
    return {source.name: source}


def _named_set_in(path: str) -> str | None:
    if not os.path.exists(path := storage.normalise(path)):
        return None
    for dataset in map(registry.get, registry.names()):
        for split in dataset.splits:
            try:
                dataset.open_split(path, split)
                return dataset.name
            except DataError:
                continue
    return None


def the_one(flags: FlagValues, sources: Sources) -> tuple[str, Source]:
    """Of several tables, the one that is named for --split."""
    fitting = [title for title in sources if title.endswith(flags.split or "train")]
    titles = fitting if len(sources) > 1 else list(sources)
    if len(titles) != 1:
        raise ValueError(f"There are the tables {', '.join(sources)}. Choose one with --table.")
    return titles[0], sources[titles[0]]


def sampled_files(source: Source) -> Batch:
    """The first few rows of each column of bytes, but for those whose role tells what they are."""
    keys = [name for name, column in source.schema.items() if column.is_text and not column.shape]
    keys = [name for name in keys if source.schema[name].role not in _MEDIA]
    if not keys or not len(source):
        return {}
    with source.open(keys) as read:
        rows = read(np.arange(min(len(source), SAMPLED_ROWS)))
    return {name: rows[name] for name in keys}


def pictures_in(sample: Batch) -> Batch:
    """Those of the `sampled_files` that are encoded images."""
    return {name: files for name, files in sample.items() if holds_pictures(files)}


def media_columns(source: Source, sample: Batch) -> dict[str, Role]:
    """Those that hold encoded sounds or videos, by their role or its `sampled_files`."""
    found = {n: c.role for n, c in source.schema.items() if c.role in _MEDIA and c.is_text}
    for name, files in sample.items():
        if role := media_role(files):
            found[name] = Role.AUDIO if all(map(lacks_video, files.tolist())) else role
    return found


def media_recipe(source: Source, sample: Batch) -> list[Step]:
    """A usual recipe for its first column of sounds or videos, or none."""
    for key, role in media_columns(source, sample).items():
        if role is Role.AUDIO:
            return [
                transforms.DecodeAudio(16_000, 10, key=key),
                transforms.LogMel(16_000, 400, 160, 80),
            ]
        return [transforms.DecodeVideo(16, 4, key), transforms.RandomResizedCrop(224)]
    return []


def feed_of(flags: FlagValues, source: Source, recipe: Any = None) -> Feed:
    """A training feed, or for --split=test an evaluation."""
    if flags.split not in (None, "train", "test"):
        raise ValueError(f"--split must be train or test, not {flags.split!r}.")
    evaluate = flags.split == "test"
    return Feed(
        source,
        flags.batch_size,
        flags.num_gpus,
        flags.seed or 0,
        evaluate,
        flags.eval_shard if evaluate else None,
        recipe,
        shuffle_bytes=flags.shuffle_bytes,
        lanes=flags.lanes,
    )
