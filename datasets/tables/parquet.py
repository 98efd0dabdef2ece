"""Parquet files, read in place."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables import table_files
from towerfeed.datasets.tables.arrow_leaves import OBJECT_BYTES, Leaf, Statistics, leaves_of, pa
from towerfeed.datasets.tables.column_plan import ColumnPlan, TableLeaves, select
from towerfeed.datasets.tables.prefetch import PrefetchedFile
from towerfeed.datasets.tables.table_files import Batches, TableFiles, indexed, table_index
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.signatures import unreadable
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

pq: Any = optional("pyarrow.parquet", "arrow")

MAX_FOOTER_BYTES = 2**28
_FETCHED_BYTES = 2**26  # The most that is fetched at once. Larger row groups are streamed.
_STREAMED_BYTES = 2**22
_BATCH_BYTES = 2**23  # decoded at a time
_KEPT_FOOTER_BYTES = 2**23  # Parsed, they are about ten times as large.
_SAMPLED_ROWS = 64
_SCAN_BUFFER = 2**16


def _read_footer(file: File) -> bytes:
    end = file.read(file.size - 8) if file.size >= 12 else b""
    size = int.from_bytes(end[:4], "little") + 8
    if end[4:] == b"PARE":
        raise unreadable(file, "is encrypted", "parquet")
    if end[4:] != b"PAR1" or size > min(file.size - 4, MAX_FOOTER_BYTES):
        raise unreadable(file, "is cut short or is not Parquet: it has no footer", "parquet")
    return file.read(file.size - size)


def _parse(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))


class _Reached(Exception):
    pass


class _Unread(PrefetchedFile):
    def read(self, size: int = -1) -> Any:
        raise _Reached


def _check_chunks(file: File, metadata: Any) -> None:
    """Raises if a column chunk's description is damaged. It reads nothing.

    `RowGroupMetaData.column` would abort the process on one. Planning to read ahead looks at
    every chunk too, but raises.
    """
    reader = pq.ParquetFile(pa.PythonFile(_Unread(file), "r"), metadata=metadata, pre_buffer=True)
    with contextlib.suppress(_Reached):
        next(reader.iter_batches(1, use_threads=False), None)


class _RowGroupReader:
    """One file, for one thread. Arrow reads on that thread, so nothing outlives a call."""

    def __init__(self, file: File, metadata: Any) -> None:
        self.metadata, stream = metadata, PrefetchedFile(file)
        self._fetch = stream.fetch
        options = {"metadata": metadata, "pre_buffer": False, "page_checksum_verification": True}
        self._open = functools.cache(
            lambda buffer: pq.ParquetFile(pa.PythonFile(stream, "r"), buffer_size=buffer, **options)
        )

    @property
    def schema(self) -> Any:
        return self._open(0).schema_arrow

    def batches(self, group: int, columns: list[int], rows: int, buffer: int = 0) -> Iterator[Any]:
        """Record batches of up to `rows`. With `buffer`, pages are read as they are reached."""
        chunks = map(self.metadata.row_group(group).column, columns)
        ranges = sorted((_start(chunk), chunk.total_compressed_size) for chunk in chunks)
        if not buffer and sum(size for _, size in ranges) > _FETCHED_BYTES:
            buffer = max(2**16, min(_STREAMED_BYTES, _FETCHED_BYTES // len(columns)))
        self._fetch([] if buffer else ranges)
        return self._open(buffer).reader.iter_batches(rows, [group], columns, use_threads=False)


def _start(chunk: Any) -> int:
    return min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)


def _index(file: File) -> Index:
    """All of it comes from the footer."""
    metadata = _parse(footer := _read_footer(file))
    schema = _RowGroupReader(file, metadata).schema
    _check_chunks(file, metadata)
    leaves = leaves_of(schema)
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
    """Of a column's first rows, or with `whole` of as many as it takes to know its shape."""
    seen, first = Statistics(), 0
    reader = _RowGroupReader(file, _parse(_read_footer(file)))
    leaf = leaves_of(reader.schema)[name]
    for group in range(reader.metadata.num_row_groups):
        rows = _BATCH_BYTES * first // max(1, seen.size) if first else _SAMPLED_ROWS
        buffer = 0 if first else _SCAN_BUFFER
        for batch in reader.batches(group, [leaf.number], min(max(1, rows), 2**16), buffer):
            seen.add(batch.column(0), leaf, first)
            first += len(batch)
            if not whole or seen.varies(len(leaf.sizes) - 1):
                return Index(vars(seen))
    return Index(vars(seen))


def _scans(files: list[File], name: str, whole: bool) -> list[Statistics]:
    """Each column has indexes of its own, so that only those in `keys` are ever decoded."""
    version = f"parquet1-{'lists' if whole else 'sample'}-{fingerprint_of(name)[:16]}"
    found = table_files.indexes_of(files, "parquet", version, functools.partial(_scan, name, whole))
    return [Statistics(**index.facts) for index in found]


def _statistics(
    files: list[File], found: list[Index], shards: list[TableLeaves], name: str, shaped: bool
) -> list[Statistics]:
    statistics = [Statistics() for _ in files]
    leaves = {n: shard.leaves[name] for n, shard in enumerate(shards) if name in shard.leaves}
    if unknown := [n for n, leaf in leaves.items() if shaped and None in leaf.sizes]:
        scans = _scans([files[unknown[0]]], name, True)
        if not scans[0].varies(len(leaves[unknown[0]].sizes) - 1):  # Else no other file matters.
            scans = _scans([files[n] for n in unknown], name, True)
        for n, scan in zip(unknown, scans, strict=False):
            statistics[n] = scan
    # A footer has only the encoded size, which is far too low for values that repeat.
    texts = [files[n] for n, leaf in leaves.items() if leaf.dtype == "O"]
    sample = _scans(texts[:1], name, False)[0] if texts else Statistics()
    for n, leaf in leaves.items():
        seen, arrays = statistics[n], found[n].arrays
        items, size, null = (int(arrays[key][leaf.number]) for key in ("items", "sizes", "nulls"))
        if leaf.dtype == "O":
            sampled = items * sample.size // max(1, sample.items)
            seen.size = max(size + items * OBJECT_BYTES, sampled)
        else:
            seen.size = items * np.dtype(leaf.dtype).itemsize
        if null:
            seen.null = f"row group {null - 1}"
        if None not in leaf.sizes:
            seen.ranges = [[size, size] for size in leaf.sizes if size is not None]
    return statistics


class ParquetFiles(TableFiles):
    kind = "parquet"
    if_huge = (
        "has row groups of over 512 MiB. Each is read in parts, and each part decodes all that "
        "comes before it. For full speed, write smaller row groups."
    )

    def __init__(self, files: list[File], *choices: Any) -> None:
        files, found = indexed(files, self.kind, "parquet1", _index)
        shards = table_files.stored_leaves(files, found)
        selection = select(shards, describe(files), *choices)
        plan = ColumnPlan(shards, selection, functools.partial(_statistics, files, found, shards))
        for index in found:
            del index.arrays["items"], index.arrays["sizes"], index.arrays["nulls"]
        super().__init__(files, found, plan)

    def arrow_schema(self, shard: int) -> Any:
        return self._reader(shard).schema

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_footer"}

    @functools.cached_property
    def _footer(self) -> Callable[[File, int], Any]:
        """Gives a file's footer of that size, parsed. It keeps the latest."""
        kept = _KEPT_FOOTER_BYTES // max(index.facts["footer"] for index in self._indexes)
        return functools.lru_cache(max(1, kept))(lambda f, size: _parse(f.read(f.size - size)))

    def _reader(self, shard: int) -> _RowGroupReader:
        file = self.files[shard]
        return _RowGroupReader(file, self._footer(file, self._indexes[shard].facts["footer"]))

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
    schema: Declared | None = None,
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
    source = ParquetFiles(files, keys, schema, fill)
    folders = [{part for part in file.path.split("/")[:-1] if "=" in part} for file in files]
    differing = {part.split("=")[0] for part in set.union(*folders) - set.intersection(*folders)}
    if keys is None and (lost := sorted(differing - source.schema.keys())):
        warn(
            f"{source.name} lie in folders named {lost[0]}=..., which does not become a column. To "
            "have it, read each folder as a towerfeed.Part with its own constants, and mix them."
        )
    return source
