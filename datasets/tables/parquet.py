"""Parquet files, read in place."""

import bisect
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from towerfeed.datasets.shards.selection import Names, Selection
from towerfeed.datasets.shards.spans import merged
from towerfeed.datasets.tables import hive, table_files
from towerfeed.datasets.tables.arrow_leaves import (
    OBJECT_BYTES,
    Leaf,
    Statistics,
    leaves_of,
    pa,
    pc,
    unnest,
)
from towerfeed.datasets.tables.column_plan import ColumnPlan, TableLeaves, select
from towerfeed.datasets.tables.table_files import Batches, TableFiles, indexed, table_index
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File, FileStream, read_views
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.signatures import unreadable
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources import fact_passes
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source
from towerfeed.inputs.sources.subset import Subset

pq: Any = optional("pyarrow.parquet", "arrow")

MAX_FOOTER_BYTES = 2**28
_FETCHED_BYTES = 2**26  # The most that is fetched at once. Larger row groups are streamed.
_STREAMED_BYTES = 2**22
_SPARE_PART = 10  # Remotely, up to a tenth more than the wanted columns is fetched.
_BATCH_BYTES = 2**23  # decoded at a time
_KEPT_FOOTER_BYTES = 2**23  # Parsed, they are about ten times as large.
_SAMPLED_ROWS = 64
_SCAN_BUFFER = 2**16
_NANOSECONDS = "timestamp[ns"


def _read_footer(file: File) -> bytes:
    end = file.read(file.size - 8) if file.size >= 12 else b""
    size = int.from_bytes(end[:4], "little") + 8
    if end[4:] == b"PARE":
        raise DataError(f"{file.path} is encrypted. Use its key to write a plain copy.")
    if end[4:] != b"PAR1" or size > file.size - 4:
        raise unreadable(file, "is cut short or is not Parquet: it has no footer", "parquet")
    if size > MAX_FOOTER_BYTES:
        raise DataError(f"{file.path} has a footer of over 256 MiB. Write fewer row groups a file.")
    return file.read(file.size - size)


def _parse(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))


class _PrefetchedFile(FileStream):
    """Reads are fetched together, where Arrow would ask one by one. Others pass through."""

    _starts: Sequence[int] = ()
    _runs: Sequence[bytes | memoryview] = ()

    def fetch(self, ranges: list[tuple[int, int]]) -> None:
        """Holds these ascending (start, size) ranges, in place of the last ones."""
        gap = 1023  # Some writers put a chunk's metadata after it.
        if self._file.is_remote and ranges:  # A few more bytes cost less than another request.
            gap = max(gap, sum(size for _, size in ranges) // len(ranges) // _SPARE_PART)
        ranges = merged(ranges, gap)
        self._starts = self._runs = ()
        self._runs = read_views([(self._file, start, size) for start, size in ranges])
        self._starts = [start for start, _ in ranges]

    def read(self, size: Any = -1) -> Any:
        at = self.tell()
        run = bisect.bisect_right(self._starts, at) - 1
        if run < 0 or not 0 <= size <= self._starts[run] + len(self._runs[run]) - at:
            return super().read(size)
        self.seek(at + size)
        return memoryview(self._runs[run])[at - self._starts[run] :][:size]


class _Reached(Exception):
    pass


class _Unread(FileStream):
    def read(self, size: Any = -1) -> Any:
        raise _Reached


def _checked_schema(file: File, metadata: Any, int96_unit: str) -> Any:
    """Raises if a column chunk's description is damaged. It reads nothing.

    `RowGroupMetaData.column` would abort the process on one. Planning to read ahead looks at
    every chunk too, but raises.
    """
    options = {"metadata": metadata, "pre_buffer": True, "coerce_int96_timestamp_unit": int96_unit}
    reader = pq.ParquetFile(pa.PythonFile(_Unread(file), "r"), **options)
    with contextlib.suppress(_Reached):
        next(reader.iter_batches(1, use_threads=False), None)
    return reader.schema_arrow


class _RowGroupReader:
    """One file, for one thread. Arrow reads on that thread, so nothing outlives a call."""

    def __init__(self, file: File, metadata: Any, int96_unit: str) -> None:
        self.metadata, stream = metadata, _PrefetchedFile(file)
        self._fetch = stream.fetch
        options = {"metadata": metadata, "pre_buffer": False, "page_checksum_verification": True}
        options["coerce_int96_timestamp_unit"] = int96_unit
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


def _index(int96_unit: str, file: File) -> Index:
    """All of it comes from the footer."""
    metadata = _parse(footer := _read_footer(file))
    leaves = leaves_of(_checked_schema(file, metadata, int96_unit))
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
    # An early version of Arrow's Rust writer left the total at 0.
    if min(lengths, default=0) < 0 or metadata.num_rows not in (0, sum(lengths)):
        raise unreadable(file, "is damaged: its row groups do not add up", "parquet")
    facts: dict[str, Any] = {"leaves": json.dumps(leaves), "footer": len(footer)}
    facts["int96"] = any(column.physical_type == "INT96" for column in metadata.schema)
    facts["hash"] = xxhash.xxh3_128_hexdigest(footer)
    return table_index(lengths, file.size, facts, items=items, sizes=sizes, nulls=nulls)


def _fields(file: File, name: str, rows: Callable[[], int]) -> Iterator[tuple[Leaf, Any]]:
    """A leaf with its field, from the first row on. `rows()` is the size of a group's batches.

    INT96 times come in microseconds.
    """
    reader, buffer = _RowGroupReader(file, _parse(_read_footer(file)), "us"), _SCAN_BUFFER
    leaf = leaves_of(reader.schema)[name]
    for group in range(reader.metadata.num_row_groups):
        for batch in reader.batches(group, [leaf.number], min(max(1, rows()), 2**16), buffer):
            buffer = 0  # Most scans end in the first group, which is therefore not fetched whole.
            yield leaf, batch.column(0)


def _values(file: File, name: str) -> Iterator[Any]:
    return (unnest(field, leaf.path)[1] for leaf, field in _fields(file, name, lambda: 1024))


def _scan(whole: bool, name: str, file: File) -> Index:
    """Of a column's first rows, or with `whole` of as many as it takes to know its shape."""
    seen, first = Statistics(), 0

    def rows() -> int:
        return _BATCH_BYTES * first // max(1, seen.size) if first else _SAMPLED_ROWS

    for leaf, field in _fields(file, name, rows):
        seen.add(field, leaf, first)
        first += len(field)
        if not whole or seen.varies(len(leaf.sizes) - 1):
            break
    return Index(vars(seen))


def _scans(files: list[File], name: str, whole: bool) -> list[Statistics]:
    scan, what = functools.partial(_scan, whole), "lists" if whole else "sample"
    found = table_files.column_indexes(files, "parquet", what, name, scan)
    return [Statistics(**index.facts) for index in found]


def _int96_scan(name: str, file: File) -> Index:
    """Whether a column that is read as nanoseconds holds INT96 times too far from 1970 for that."""
    for leaf, field in _fields(file, name, lambda: 2**16):
        if leaf.kind.startswith(_NANOSECONDS):  # It is stored so.
            break
        for time in pc.min_max(unnest(field, leaf.path)[1].cast(pa.int64())).as_py().values():
            if abs(time or 0) > 2**63 // 1000:
                return Index({"far": str(np.datetime64(time, "us").astype("M8[D]"))})
    return Index({"far": ""})


def _refuse_far_times(
    files: list[File], found: list[Index], shards: list[TableLeaves], name: str
) -> None:
    """Arrow would silently wrap them round. INT96 has no statistics, so the column is read once."""
    suspects = [
        file
        for file, index, shard in zip(files, found, shards, strict=True)
        if name in shard.leaves and shard.leaves[name].kind.startswith(_NANOSECONDS)
        if index.facts.get("int96", True)  # Older indexes do not say.
    ]
    scans = table_files.column_indexes(suspects, "parquet", "int96", name, _int96_scan)
    for file, index in zip(suspects, scans, strict=True):
        if index.facts["far"]:
            raise DataError(
                f"In {file.path}, {name!r} holds the date {index.facts['far']}, and nanoseconds "
                "reach only from 1677 to 2262. Pass int96_unit='us', or leave it out of keys."
            )


def _statistics(
    files: list[File], found: list[Index], shards: list[TableLeaves], name: str, shaped: bool
) -> list[Statistics]:
    statistics = [Statistics() for _ in files]
    if name in shards[0].folders:
        for seen, shard, index in zip(statistics, shards, found, strict=True):
            seen.null = "the folder" if shard.folders[name] is None else ""
            seen.size = 8 * index.facts["rows"]  # Rows share one object.
        return statistics
    leaves = {n: shard.leaves[name] for n, shard in enumerate(shards) if name in shard.leaves}
    if unknown := [n for n, leaf in leaves.items() if shaped and None in leaf.sizes]:
        scans = _scans([files[unknown[0]]], name, True)
        depth = max(len(leaf.sizes) for leaf in leaves.values())
        if not scans[0].varies(depth - 1):  # Else no other file can change the shape.
            scans = _scans([files[n] for n in unknown], name, True)
        for n, scan in zip(unknown, scans, strict=False):
            statistics[n] = scan
    # A footer has only the encoded size, which is far too low for values that repeat.
    texts = [files[n] for n, leaf in leaves.items() if leaf.dtype == "O"]
    sample = _scans(texts[:1], name, False)[0] if texts else Statistics()
    for n, leaf in leaves.items():
        seen, arrays = statistics[n], found[n].arrays
        items, null = arrays["items"].item(leaf.number), arrays["nulls"].item(leaf.number)
        if leaf.dtype == "O":
            sampled = items * sample.size // max(1, sample.items)
            seen.size = max(arrays["sizes"].item(leaf.number) + items * OBJECT_BYTES, sampled)
        else:
            seen.size = items * np.dtype(leaf.dtype).itemsize
        if null:
            seen.null = f"row group {null - 1}"
        if leaf.sizes and None not in leaf.sizes:
            seen.ranges = [[size, size] for size in leaf.sizes if size is not None]
    return statistics


class ParquetFiles(TableFiles):
    kind = "parquet"
    if_huge = (
        "has row groups of over 512 MiB. Each is read in parts, and each part decodes all that "
        "comes before it. For full speed, write smaller row groups."
    )

    def __init__(self, files: list[File], int96_unit: str, partitions: bool, *choices: Any) -> None:
        self._int96_unit, usual = int96_unit, int96_unit == "ns"
        version = "parquet1" if usual else f"parquet1-{int96_unit}"
        files, found = indexed(files, self.kind, version, functools.partial(_index, int96_unit))
        shards = table_files.stored_leaves(files, found)

        def choose(shards: list[TableLeaves]) -> Selection:
            return select(shards, describe(files), *choices)

        shards, selection = (
            hive.partitioned(shards, choose) if partitions else (shards, choose(shards))
        )
        seen = functools.partial(_statistics, files, found, shards)
        plan = ColumnPlan(shards, selection, seen, table_files.empty_in(files, self.kind, _values))
        if usual and any(index.facts.get("int96", True) for index in found):
            for name in selection.names.values():
                _refuse_far_times(files, found, shards, name)
        for index in found:
            del index.arrays["items"], index.arrays["sizes"], index.arrays["nulls"]
        super().__init__(files, found, plan)
        self.options = self.chosen_options()
        if self.options:
            self.fingerprint = fingerprint_of(self.fingerprint, self.options)

    def chosen_options(self) -> object:
        unit = None if self._int96_unit == "ns" else self._int96_unit
        shards, stored = self._plan.shards, self._plan.selection.names.values()
        names = sorted(set(stored).intersection(shards[0].folders))
        values = [repr([shard.folders[name] for name in names]) for shard in shards if names]
        return [unit, fingerprint_of(values)] if names else unit

    def lender(self, keys: Keys) -> Reader:
        names = self.names(keys)
        decode = self._decoder_by(self._plan.lending(names), names)
        return contextlib.nullcontext(lambda rows: self._read(decode, rows) if names else {})

    def fact(self, fact: Fact) -> np.ndarray:
        """One of folders alone is computed once for each file, which is not read."""
        names, folders = self._plan.selection.names, self._plan.shards[0].folders
        if not all(names[key] in folders for key in fact.keys):
            return super().fact(fact)
        firsts = Subset(self, self.part_starts[:-1])
        found = fact_passes.of_runs(firsts, fact, np.array([0, len(firsts)]), 1)
        return found.repeat(np.diff(self.part_starts))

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
        file, size = self.files[shard], self._indexes[shard].facts["footer"]
        return _RowGroupReader(file, self._footer(file, size), self._int96_unit)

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
    int96_unit: str = "ns",
    partitions: bool = False,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """The rows of Parquet files. A row group is read whole, but only its columns in `keys`.

    Lists with one length everywhere have that shape, and others are ragged. A struct's fields are
    named "outer/inner", and Hugging Face's {bytes, path} struct is a bytes column.

    Args:
        paths: A file, folder, glob, brace range or list, local or any fsspec URL.
        keys: The columns to read: a list, or {new name: stored name}. The default is all.
        schema: {name: a dtype, or (shape, dtype)}. With a shape, bytes are taken as raw numbers.
        fill: {name or pattern: the value for a null}. Without it, a null is NaN for floats, and
            otherwise an error.
        int96_unit: What Spark's and Hive's INT96 timestamps count: "ns", or "us" to reach dates
            before 1677 and after 2262.
        partitions: Makes a column of each folder named like day=3: int64 if all its values are
            whole numbers, else bytes. A `filter` whose `keys` are such columns reads no rows.
        storage_options: The arguments of a URL's fsspec file system, such as keys.
        download_dir: A local folder that keeps what was fetched, up to `download_limit` bytes.
    """
    if int96_unit not in ("ns", "us"):
        raise ValueError(f"int96_unit must be 'ns' or 'us', not {int96_unit!r}.")
    if not isinstance(partitions, (bool, np.bool_)):
        raise ValueError(f"partitions must be True or False, not {partitions!r}. keys picks them.")
    paths = storage.located(paths, storage_options, download_dir, download_limit)
    files = expand(paths, (".parquet",))
    source = ParquetFiles(files, int96_unit, partitions, keys, schema, fill)
    folders = [set(hive.folders_of(file.path).items()) for file in files]
    differing = {name for name, _ in set.union(*folders) - set.intersection(*folders)}
    if keys is None and (lost := sorted(differing - source.schema.keys())):
        warn(
            f"{source.name} lie in folders named {lost[0]}=..., which does not become a column. To "
            "have it, pass partitions=True."
        )
    return source
