"""Parquet files, read in place."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables.arrow_columns import (
    OBJECT_BYTES,
    Leaf,
    Survey,
    blaming,
    class_names,
    leaves_of,
)
from towerfeed.datasets.tables.parquet_file import Reader, check_chunks, footer_size, parse_footer
from towerfeed.datasets.tables.table_columns import ColumnPlan, TableFile, select
from towerfeed.datasets.tables.tables import Batches, Tables, indexed, shards_of, table_index
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import indexes
from towerfeed.inputs.files.index_file import Index
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.signatures import unreadable
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

_BATCH_BYTES = 2**23  # decoded at a time
_KEPT_FOOTER_BYTES = 2**23  # Parsed, they are about ten times as large.
_SAMPLED_ROWS = 64
_SCAN_BUFFER = 2**16


def _open(file: File) -> tuple[bytes, Any, Reader]:
    footer = file.read(file.size - footer_size(file))
    metadata = parse_footer(footer)
    return footer, metadata, Reader(file, metadata)


def _index(file: File) -> Index:
    """All of it comes from the footer."""
    with blaming(file, "parquet"):
        footer, metadata, reader = _open(file)
        check_chunks(file, metadata)
        leaves = leaves_of(reader.schema)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        items, sizes, nulls = (np.zeros(metadata.num_columns, np.int64) for _ in range(3))
        for leaf in leaves.values():
            chunks = [group.column(leaf.number) for group in groups]
            stored = metadata.schema.column(leaf.number).physical_type
            if any(chunk.physical_type != stored for chunk in chunks):  # Arrow would abort.
                raise unreadable(file, "is damaged: its footer contradicts itself", "parquet")
            items[leaf.number] = sum(chunk.num_values for chunk in chunks)
            sizes[leaf.number] = sum(chunk.total_uncompressed_size for chunk in chunks)
            # The count of nulls in a list also has its empty lists.
            counted = [] if leaf.sizes else [chunk.statistics for chunk in chunks]
            found = (n + 1 for n, known in enumerate(counted) if known and known.null_count)
            nulls[leaf.number] = 1 if leaf.kind == "null" and not leaf.sizes else next(found, 0)
    lengths = [group.num_rows for group in groups]
    if min(lengths, default=0) < 0 or sum(lengths) != metadata.num_rows:
        raise unreadable(file, "is damaged: its row groups do not add up", "parquet")
    facts = {"leaves": json.dumps(leaves), "footer": len(footer)}
    facts["hash"] = xxhash.xxh3_128_hexdigest(footer)
    return table_index(lengths, file.size, facts, items=items, sizes=sizes, nulls=nulls)


def _scan(name: str, whole: bool, file: File) -> Index:
    """Surveys a column's first rows, or with `whole` as many as it takes to know its shape."""
    survey, first = Survey(), 0
    with blaming(file, "parquet"):
        _, metadata, reader = _open(file)
        leaf = leaves_of(reader.schema)[name]
        for group in range(metadata.num_row_groups):
            rows = _BATCH_BYTES * first // max(1, survey.size) if first else _SAMPLED_ROWS
            buffer = 0 if first else _SCAN_BUFFER
            for batch in reader.batches(group, [leaf.number], min(max(1, rows), 2**16), buffer):
                survey.add(batch.column(0), leaf, first)
                first += len(batch)
                if not whole or survey.varies(len(leaf.sizes) - 1):
                    return Index(vars(survey))
    return Index(vars(survey))


def _scans(files: list[File], name: str, whole: bool) -> list[Survey]:
    """Each column has indexes of its own, so that only those in `keys` are ever decoded."""
    kind = f"parquet1-{'lists' if whole else 'sample'}-{fingerprint_of(name)[:16]}"
    found = indexes(files, kind, functools.partial(_scan, name, whole))
    return [Survey(**index.facts) for index in found]


def _surveys(
    files: list[File], found: list[Index], shards: list[TableFile], name: str, shaped: bool
) -> list[Survey]:
    surveys = [Survey() for _ in files]
    leaves = {n: shard.leaves[name] for n, shard in enumerate(shards) if name in shard.leaves}
    if unknown := [n for n, leaf in leaves.items() if shaped and None in leaf.sizes]:
        first = _scans([files[unknown[0]]], name, True)[0]
        if first.varies(len(leaves[unknown[0]].sizes) - 1):  # No other file can change that.
            surveys[unknown[0]] = first
        else:
            for n, scan in zip(
                unknown, _scans([files[n] for n in unknown], name, True), strict=True
            ):
                surveys[n] = scan
    # A footer has only the encoded size, which is far too low for values that repeat.
    texts = [files[n] for n, leaf in leaves.items() if leaf.dtype == "O"]
    sample = _scans(texts[:1], name, False)[0] if texts else Survey()
    for n, leaf in leaves.items():
        survey, arrays = surveys[n], found[n].arrays
        items, size, null = (int(arrays[key][leaf.number]) for key in ("items", "sizes", "nulls"))
        if leaf.dtype == "O":
            sampled = items * sample.size // max(1, sample.items)
            survey.size = max(size + items * OBJECT_BYTES, sampled)
        else:
            survey.size = items * np.dtype(leaf.dtype).itemsize
        if null:
            survey.null = f"row group {null - 1}"
        if None not in leaf.sizes:
            survey.ranges = [[size, size] for size in leaf.sizes if size is not None]
    return surveys


class _Footers:
    """The latest footers, parsed. They do not travel in a pickle."""

    def __init__(self) -> None:
        self._kept: dict[File, tuple[Any, int]] = {}
        self._size, self._lock = 0, Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Footers, ()

    def get(self, file: File, size: int) -> Any:
        if known := self._kept.get(file):
            return known[0]
        metadata = parse_footer(file.read(file.size - size))
        with self._lock:
            self._size += 0 if file in self._kept else size
            self._kept[file] = metadata, size
            while self._size > _KEPT_FOOTER_BYTES and len(self._kept) > 1:
                self._size -= self._kept.pop(next(iter(self._kept)))[1]
        return metadata


class Parquet(Tables):
    kind = "parquet"
    if_huge = (
        "has row groups of over 512 MiB. Each is read in parts, and each part decodes all that "
        "comes before it. For full speed, write smaller row groups."
    )

    def __init__(self, files: list[File], *choices: Any) -> None:
        files, found = indexed(files, "parquet1", _index)
        shards = shards_of(files, found)
        selection = select(shards, describe(files), *choices)
        plan = ColumnPlan(shards, selection, functools.partial(_surveys, files, found, shards))
        for index in found:
            del index.arrays["items"], index.arrays["sizes"], index.arrays["nulls"]
        self._footers = _Footers()
        super().__init__(files, found, shards, plan)
        if plan.labelled:
            shard, name = plan.labelled
            self.classes = class_names(self._reader(shard).schema)[name]

    def _reader(self, shard: int) -> Reader:
        file = self.files[shard]
        return Reader(file, self._footers.get(file, self._indexes[shard].facts["footer"]))

    def batches(self) -> Batches:
        reader = functools.lru_cache(1)(self._reader)
        rows = max(1, _BATCH_BYTES // self._row_bytes)

        def read(shard: int, group: int, leaves: dict[str, Leaf]) -> Iterator[Any]:
            return reader(shard).batches(group, sorted(x.number for x in leaves.values()), rows)

        return read


def from_parquet(
    paths: Paths,
    keys: Names = None,
    *,
    schema: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Source:
    """The rows of Parquet files. A row group is read whole, but only its columns in `keys`.

    Lists with one length everywhere have that shape, and others are ragged. A struct's fields are
    named "outer/inner", and Hugging Face's {bytes, path} struct is a bytes column.

    Args:
        paths: A file, folder, glob, brace range or list, local or any fsspec URL.
        keys: The columns to read: a list, or {new name: stored name}. The default is all.
        schema: {name: a dtype, or (shape, dtype)}. With a shape, bytes are taken as raw numbers.
        fill: {name: the value for a null}. Without it, a null is NaN for floats, else an error.
    """
    files = expand(paths, (".parquet",))
    source = Parquet(files, keys, schema, fill)
    folders = [{part for part in file.path.split("/")[:-1] if "=" in part} for file in files]
    differing = {part.split("=")[0] for part in set.union(*folders) - set.intersection(*folders)}
    if keys is None and (lost := sorted(differing - source.schema.keys())):
        warn(
            f"{source.name} lie in folders named {lost[0]}=..., which does not become a column. To "
            "have it, read each folder as a towerfeed.Part with its own constants, and mix them."
        )
    return source
