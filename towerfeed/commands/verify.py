"""`towerfeed verify`: reads everything under a folder that towerfeed would."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
from absl.flags import FlagValues

from towerfeed.datasets.discovery import records_2017
from towerfeed.datasets.discovery.search import Search
from towerfeed.inputs.base import storage
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.catalog import registry
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.reader import table_of
from towerfeed.inputs.sources.memory import run_starts
from towerfeed.inputs.sources.outside import as_source
from towerfeed.inputs.sources.source import Source


def _others(folder: str, names: list[str]) -> Iterator[tuple[str, Callable[[], Source | None]]]:
    """What may be there besides our records, and how to open it."""
    for dataset in map(registry.get, names):
        for split in dataset.splits:
            yield f"{dataset.name} {split}", functools.partial(dataset.open_split, folder, split)
    search = Search(folder, "mnist")
    for name in records_2017.names(search):
        yield name, functools.partial(records_2017.open_named, search, name, 10)


def _read_all(source: Source) -> None:
    with source.open() as read:
        for first, stop in itertools.pairwise(run_starts(source)):
            read(np.arange(first, stop))


def run(flags: FlagValues) -> int:
    folder = storage.normalise(flags.data_dir)
    tables, good, problems = manifest.read(folder), 0, []
    for table, entry in tables.items():
        found = table_of(folder, table, entry).problems()
        problems += found
        if not found:
            good += 1
            print(f"ok       {table}: {entry.rows} records in {len(entry.shards)} file(s)")
    if not tables and storage.exists(folder) and (shards := _our_shards(folder)):
        problems.append(f"{shards[0]} has no {manifest.FILE_NAME} beside it. Convert again.")
    names = [flags.dataset] if flags["dataset"].present else registry.names()
    for title, open_source in _others(folder, names):
        try:
            source = as_source(open_source())
            _read_all(source)
            good += 1
            print(f"ok       {title}: {len(source)} rows in {source.name}")
        except registry.SplitNotFoundError:
            continue
        except DataError as error:
            if not storage.exists(folder):
                raise
            problems.append(str(error))
    if not good and not problems:
        raise MissingDataError(
            f"{folder} holds no records and no known data set. Check --data_dir."
        )
    for problem in dict.fromkeys(problems):
        print(f"PROBLEM  {problem}")
    return int(bool(problems))


def _our_shards(folder: str) -> list[str]:
    ours = re.compile(".*" + manifest.SHARD_SUFFIX)
    return [path for path in Search(folder, "mnist").paths if ours.fullmatch(path)]
