"""Arrow files and Hugging Face's save_to_disk folders, read in place."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables import table_files
from towerfeed.datasets.tables.arrow_in_memory import InMemoryTable
from towerfeed.datasets.tables.arrow_ipc import IpcReader
from towerfeed.datasets.tables.arrow_leaves import Leaf, Statistics, leaves_of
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

_MAPPED_UNIT_BYTES = 2**25  # Part of a mapped batch costs no more than its own size.
_CACHE = re.compile(r"cache-[0-9a-f]+.*\.arrow")


def _index(file: File) -> Index:
    is_stream, lengths, rows, decoded = file.head(6) != b"ARROW1", [], 0, 0
    reader = IpcReader(file, is_stream)
    schema = reader.schema
    leaves = leaves_of(schema)
    statistics = {name: Statistics() for name, leaf in leaves.items() if leaf.dtype}
    for batch in reader.walk():
        for name, seen in statistics.items():
            seen.add(batch.column(leaves[name].path[0]), leaves[name], rows)
        lengths.append(len(batch))
        rows, decoded = rows + len(batch), decoded + batch.get_total_buffer_size()
    file.check()
    facts = {
        "leaves": json.dumps(leaves),
        "fields": json.dumps(schema.names),
        "surveys": {name: vars(seen) for name, seen in statistics.items()},
        "stream": is_stream,
        "closed": reader.closed,
        "compressed": decoded > file.size,
    }
    offsets, needs = np.array(reader.offsets, np.int64), np.array(reader.needs, np.int32)
    return table_index(lengths, file.size, facts, offsets=offsets, needs=needs)


class ArrowFiles(TableFiles):
    kind = "arrow"

    def __init__(self, files: list[File], *choices: Any) -> None:
        files, found = indexed(files, self.kind, "arrow1", _index)
        shards = table_files.stored_leaves(files, found)
        seen = [index.facts.pop("surveys") for index in found]
        chosen = select(shards, describe(files), *choices)
        plan = ColumnPlan(shards, chosen, lambda n, _: [Statistics(**s.get(n, {})) for s in seen])
        if not any(index.facts["compressed"] for index in found):
            self.unit_bytes = _MAPPED_UNIT_BYTES
        super().__init__(files, found, plan)
        if cut := [f.path for f, i in zip(files, found, strict=True) if not i.facts["closed"]]:
            warn(f"{cut[0]} has no end mark, so it may be cut short. Its whole batches are read.")

    def arrow_schema(self, shard: int) -> Any:
        return self._reader(shard).schema

    def _reader(self, shard: int) -> IpcReader:
        return IpcReader(self.files[shard], self._indexes[shard].facts["stream"])

    def batches(self) -> Batches:
        reader = functools.lru_cache(1)(self._reader)

        def read(shard: int, number: int, leaves: dict[str, Leaf]) -> Iterator[Any]:
            facts, arrays = self._indexes[shard].facts, self._indexes[shard].arrays
            needed = {leaf.path[0] for leaf in leaves.values()}
            fields = [n for n, name in enumerate(json.loads(facts["fields"])) if name in needed]
            yield reader(shard).batch(number, fields, arrays["offsets"], arrays["needs"])

        return read

    @contextlib.contextmanager
    def reading(self, shard: int) -> Iterator[None]:
        file = self.files[shard]
        check = (lambda: None) if file.is_remote else file.check  # A mapping would not notice.
        check()
        with super().reading(shard):
            yield
        check()

    def checked(self, batch: Any) -> Any:
        batch.validate(full=True)  # Arrow follows offsets without looking at them.
        return batch


def _json_file(folder: str, name: str) -> dict[str, Any]:
    """A JSON file of Hugging Face's, or {} if there is none."""
    try:
        content = File.at(f"{folder.rstrip('/')}/{name}").read()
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
            return _files(f"{path}/{splits[0]}")
        state = _json_file(path, "state.json")
        if state.get("_indices_data_files"):
            raise DataError(
                f"{path} keeps its order in a table of indices. Open it with "
                "datasets.load_from_disk, and pass that Dataset."
            )
        if listed := state.get("_data_files"):
            return expand([f"{path.rstrip('/')}/{entry['filename']}" for entry in listed])
    files = expand(path, (".arrow", ".feather"))
    return [file for file in files if not _CACHE.fullmatch(file.name)] or files


def from_arrow(
    data: Any,
    keys: Names = None,
    *,
    schema: Declared | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Source:
    """Arrow data, in place. The other arguments, and the columns, are as in `from_parquet`.

    `data` is a pyarrow Table or RecordBatch, a Hugging Face Dataset, its `save_to_disk` folder, or
    the paths of Arrow files or streams. A pandas or Polars DataFrame is converted to a Table.
    """
    if not isinstance(data, (str, os.PathLike, list, tuple)):
        return InMemoryTable(data, keys, schema, fill)
    listed = data if isinstance(data, (list, tuple)) else [data]
    files = [file for path in listed for file in _files(path)] or expand([])
    return ArrowFiles(files, keys, schema, fill)
