"""Arrow files and Hugging Face's save_to_disk folders, read in place."""

import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables import table_files
from towerfeed.datasets.tables.arrow_in_memory import InMemoryTable
from towerfeed.datasets.tables.arrow_ipc import IdleReaders, IpcReader
from towerfeed.datasets.tables.arrow_leaves import Leaf, Statistics, leaves_of, unnest
from towerfeed.datasets.tables.arrow_messages import Message, Messages
from towerfeed.datasets.tables.column_plan import ColumnPlan, select
from towerfeed.datasets.tables.table_files import Batches, TableFiles, indexed, table_index
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.paths import describe, expand
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.source import Source

_PART_BYTES = 2**25  # Of an uncompressed batch, a part costs no more than its own size.
_AHEAD_BYTES = 2**16, 2**22  # Usually, and to index a remote file.
_CACHE = re.compile(r"cache-[0-9a-f]+.*\.arrow")


def _messages(reader: IpcReader) -> Iterator[Message]:
    for message in (walk := reader.messages.walk()):
        yield message
        # Deltas take linear time only if all are known at once. That adds to `decoded`, which
        # decides the units, so it waits until the fact "compressed" is settled.
        if reader.messages.has_deltas and reader.decoded > reader.messages.file.size:
            yield from list(walk)


def _walk(reader: IpcReader) -> Iterator[tuple[int, Iterator[Any]]]:
    """Each record batch's length and its parts, in which only nulls and lengths are sure."""
    for number, message in enumerate(_messages(reader)):
        count, length = (message.stop - message.body) // _PART_BYTES + 1, message.rows
        cuts = itertools.pairwise(length * part // count for part in range(count + 1))
        part = functools.partial(reader.rows, number, length, values=False)
        yield length, itertools.starmap(part, cuts)


def _walker(file: File) -> IpcReader:
    if file.head(4) == b"FEA1":
        raise DataError(
            f"{file.path} is in Feather's version 1, which is not Arrow's format. Pass "
            "pyarrow.feather.read_table(path) instead."
        )
    return IpcReader(Messages(file, _AHEAD_BYTES[file.is_remote]))


def _values(file: File, name: str) -> Iterator[Any]:
    path = leaves_of((reader := _walker(file)).schema)[name].path
    return (unnest(part.column(path[0]), path)[1] for _, parts in _walk(reader) for part in parts)


def _index(file: File) -> Index:
    reader, lengths, rows = _walker(file), [], 0
    leaves, messages = leaves_of(reader.schema), reader.messages
    statistics = {name: Statistics() for name, leaf in leaves.items() if leaf.dtype}
    for length, parts in _walk(reader):
        for part in parts:
            for name, seen in statistics.items():
                seen.add(part.column(leaves[name].path[0]), leaves[name], rows)
            rows += len(part)
        lengths.append(length)
    facts = {
        "leaves": json.dumps(leaves),
        "fields": json.dumps(reader.schema.names),
        "surveys": {name: vars(seen) for name, seen in statistics.items()},
        "stream": messages.is_stream,
        "closed": messages.closed,
        "compressed": reader.decoded > file.size,
    }
    offsets, needs = np.array(messages.offsets, np.int64), np.array(messages.needs, np.int32)
    return table_index(lengths, file.size, facts, offsets=offsets, needs=needs)


@dataclasses.dataclass
class _StoredBatch:
    """Stands for a record batch, and reads the rows that are sliced from it."""

    reader: IpcReader
    number: int
    length: int

    def __len__(self) -> int:
        return self.length

    def slice(self, first: int, count: int) -> Any:
        return self.reader.rows(self.number, self.length, first, first + count)


class ArrowFiles(TableFiles):
    kind = "arrow"

    def __init__(self, files: list[File], *choices: Any) -> None:
        files, found = indexed(files, self.kind, "arrow1", _index)
        shards = table_files.stored_leaves(files, found)
        seen = [index.facts.pop("surveys") for index in found]
        plan = ColumnPlan(
            shards,
            select(shards, describe(files), *choices),
            lambda name, _: [Statistics(**each.get(name, {})) for each in seen],
            table_files.empty_in(files, self.kind, _values),
        )
        self._readers = IdleReaders()
        if not any(index.facts["compressed"] for index in found):
            self.unit_bytes = _PART_BYTES
        super().__init__(files, found, plan)
        if cut := [f.path for f, i in zip(files, found, strict=True) if not i.facts["closed"]]:
            warn(f"{cut[0]} has no end mark, so it may be cut short. Its whole batches are read.")

    def arrow_schema(self, shard: int) -> Any:
        return self._reader(shard, ()).schema

    def _reader(self, shard: int, names: Collection[str]) -> IpcReader:
        facts, arrays = self._indexes[shard].facts, self._indexes[shard].arrays
        found = (arrays["offsets"], arrays["needs"]) if facts["stream"] else None
        fields = [n for n, name in enumerate(json.loads(facts["fields"])) if name in names]
        return IpcReader(Messages(self.files[shard], _AHEAD_BYTES[0], found), fields)

    def batches(self) -> Batches:
        def read(shard: int, number: int, leaves: dict[str, Leaf]) -> Iterator[Any]:
            key = shard, frozenset(leaf.path[0] for leaf in leaves.values())
            first, stop = self._indexes[shard].arrays["starts"][number : number + 2].tolist()
            with self._readers.use(key, lambda: self._reader(*key)) as reader:
                yield _StoredBatch(reader, number, stop - first)

        return read


def _json_file(folder: str, name: str) -> dict[str, Any]:
    """A JSON file of Hugging Face's, or {} if there is none."""
    try:
        content = File.at(os.path.join(folder, name)).read()
    except FileNotFoundError:
        return {}
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise DataError(f"{folder}/{name} is damaged ({error}). Restore the file.") from error


def _files(path: storage.PathLike) -> list[File]:
    path = storage.normalise(path, "data")
    if os.path.isdir(path) or (storage.is_url(path) and not re.search(r"[*?{]|\.arrow$", path)):
        if splits := _json_file(path, "dataset_dict.json").get("splits"):
            if len(splits) > 1:
                raise DataError(
                    f"{path} holds the splits {', '.join(splits)}. Pass the folder of one, such as "
                    f"{path}/{splits[0]}."
                )
            return _files(os.path.join(path, splits[0]))
        state = _json_file(path, "state.json")
        names = [entry["filename"] for entry in state.get("_data_files") or ()]
        listed = [path.rstrip("/") + f"/{name}" for name in names]
        if state.get("_indices_data_files"):  # Today's datasets would silently ignore them.
            raise DataError(
                f"{path} keeps its choice and order of rows in a table of indices, which cannot be "
                f"read. For all stored rows, pass the list of its data files: {listed}."
            )
        if listed:
            return expand(listed)
    files = expand(path, (".arrow", ".feather"))
    return [file for file in files if not _CACHE.fullmatch(file.name)] or files


def from_arrow(
    data: storage.PathLike | Sized,
    keys: Names = None,
    *,
    schema: Declared | None = None,
    fill: Mapping[str, Any] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Arrow data, in place. The other arguments, and the columns, are as in `from_parquet`.

    `data` is a pyarrow Table or RecordBatch, a Hugging Face Dataset, its `save_to_disk` folder, or
    the paths of Arrow files or streams. A pandas or Polars DataFrame is converted to a Table.
    """
    if not isinstance(data, (str, os.PathLike, list, tuple)):
        return InMemoryTable(data, keys, schema, fill)
    given = list(data) if isinstance(data, (list, tuple)) else [data]
    listed = storage.located(given, storage_options, download_dir, download_limit)
    files = [file for path in listed for file in _files(path)] or expand([])
    return ArrowFiles(files, keys, schema, fill)
