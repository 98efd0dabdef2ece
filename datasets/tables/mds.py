"""MosaicML's MDS shards, read in place.

A shard is its number of samples, their offsets and its end, all uint32; a line of JSON; and then
the samples. index.json lists the shards, and names their columns.
"""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.selection import Names, Selection, convert
from towerfeed.datasets.shards.shards import Decode, Shards, Wanted, require_rows
from towerfeed.datasets.shards.spans import Spans
from towerfeed.datasets.tables.mds_columns import Encoding, bounds_of, encoding_of, values_of
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files import signatures, storage
from towerfeed.inputs.files.files import File, find, read_joined
from towerfeed.inputs.files.index_cache import Index, indexes, sample_hashes
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.rows.collecting import collect
from towerfeed.inputs.rows.failures import Misfit, naming
from towerfeed.inputs.rows.schemas import Declared, guess_column
from towerfeed.inputs.sources.source import Source

INDEX = "index.json"
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli"}
_SAMPLED_ROWS = 256  # Of the first shard, for arrays whose shape the index does not give.


class _Shard(NamedTuple):
    """What index.json says of one. `size` is before compression, and `codec` is Arrow's name."""

    file: File
    codec: str
    rows: int
    size: int
    columns: tuple[tuple[str, str, int], ...]  # name, encoding, size


def _file(path: str) -> File | None:
    try:
        return find(path)
    except MissingDataError:
        return None


def _listings(path: str) -> list[File]:
    """A folder's index.json or, where writers have not merged theirs, the highest ones below."""
    if own := _file(path) or _file(os.path.join(path, INDEX)):
        return [own]
    found = {os.path.dirname(f.path) + "/": f for f in expand(path) if f.name == INDEX}
    if not found:
        raise MissingDataError(
            f"{path} has no {INDEX}, which MDSWriter writes last. Pass the folder that it wrote, "
            "once it has finished."
        )
    tops = list[str]()
    for folder in sorted(found):
        tops += [] if tops and folder.startswith(tops[-1]) else [folder]
    return [found[folder] for folder in tops]


def _shard(listing: File, entry: dict[str, Any]) -> _Shard:
    if entry["format"] != "mds" or entry["version"] != 2:
        raise DataError(
            f"{listing.path} lists shards of the format {entry['format']!r}, version "
            f"{entry['version']}, not MDS 2. For JSON or CSV shards, use from_json or from_csv."
        )
    codec = (entry.get("compression") or "").partition(":")[0]
    forms = [(entry["zip_data"], _CODECS[codec])] if codec in _CODECS else []
    sizes = [int(size or 0) for size in entry["column_sizes"]]
    columns = tuple(zip(entry["column_names"], entry["column_encodings"], sizes, strict=True))
    rows, size = int(entry["samples"]), int(entry["raw_data"]["bytes"])
    if not 0 <= 4 * rows < size <= 2**32 or min(sizes) < 0:
        raise ValueError(f"{rows} samples in {size} bytes")
    for form, name in [*forms, (entry["raw_data"], "")]:
        if ".." in form["basename"].split("/"):
            raise ValueError(f"{form['basename']} is outside its folder")
        if file := _file(os.path.dirname(listing.path) + "/" + form["basename"]):
            if file.size != form["bytes"]:
                cause = f"has {file.size} bytes, where {listing.path} says {form['bytes']}"
                raise signatures.unreadable(
                    file, cause, "zstd", "gzip", "bzip2", remedy="Restore it."
                )
            return _Shard(file, name, rows, size, columns)
    stored = (forms[0][0] if forms else entry["raw_data"])["basename"]
    raise MissingDataError(
        f"{listing.path} lists {stored}, which is not there. "
        + (
            f"Unpack it: {codec} is not read."
            if codec and not forms
            else "Fetch the missing shards."
        )
    )


def _shards(listing: File) -> list[_Shard]:
    try:
        entries = json.loads(listing.read())["shards"]
        return concurrently(lambda entry: _shard(listing, entry), entries)
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"is not an {INDEX} of MDS shards ({error!r})"
        remedy = "Pass the folder that MDSWriter wrote."
        raise signatures.unreadable(listing, cause, remedy=remedy) from None


def _offsets(shard: _Shard, head: bytes) -> np.ndarray:
    """Checks the numbers with which a shard starts."""
    table = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    whole = len(table) == shard.rows + 2 and (table[0], table[-1]) == (shard.rows, shard.size)
    if not whole or (np.diff(table[1:], prepend=len(head)) < 0).any():
        cause = f"does not start as an MDS shard of {shard.rows} samples does"
        raise signatures.unreadable(shard.file, cause, "zstd", "gzip", remedy="Restore it.")
    return table[1:]


def _indexes(shards: list[_Shard]) -> list[Index]:
    """A compressed shard is one unit, so nothing is unpacked to open it."""
    plain = {shard.file: shard for shard in shards if not shard.codec}

    def build(file: File) -> Index:
        offsets = _offsets(plain[file], file.head(4 * plain[file].rows + 8))
        return Index({}, Spans(offsets).arrays() if plain[file].rows else {})

    packed = [shard.file for shard in shards if shard.codec]
    found = dict(zip(plain, indexes(list(plain), "mds1", build), strict=True))
    found |= {f: Index({}, {}, s) for f, s in zip(packed, sample_hashes(packed), strict=True)}
    facts = [{"rows": s.rows, "bytes": s.size, "single": not s.codec} for s in shards]
    return [dataclasses.replace(found[s.file], facts=f) for s, f in zip(shards, facts, strict=True)]


def _unpacked(shard: _Shard) -> tuple[np.ndarray, np.ndarray]:
    """All its bytes, and its samples' offsets."""
    from towerfeed.datasets.tables.unpacking import unpacked  # It needs an extra.

    try:
        data = unpacked(shard.file, shard.codec).read_buffer(shard.size + 1)
        if len(data) != shard.size:
            raise OSError(f"it does not hold {shard.size} bytes")
    except OSError as error:
        if error.errno:  # The disk's or the store's.
            raise
        raise DataError(f"{shard.file.path} is cut or damaged ({error}). Restore it.") from None
    raw = np.frombuffer(data, np.uint8)
    return raw, _offsets(shard, raw[: 4 * shard.rows + 8].tobytes())


class _Fetcher:
    """One thread's access to samples. It keeps the last shard that it unpacked."""

    def __init__(self, shards: list[_Shard], found: list[Index]) -> None:
        self._shards, self._indexes = shards, found
        self._kept: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def fetch(self, wanted: list[Wanted]) -> Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Runs of the samples, as bytes and each sample's start and stop in those."""
        for packed, run in itertools.groupby(wanted, lambda w: bool(self._shards[w.shard].codec)):
            parts = list(run)
            yield from map(self._from_packed, parts) if packed else [self._from_plain(parts)]

    def _from_packed(self, part: Wanted) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if part.shard not in self._kept:
            self._kept.clear()
            self._kept[part.shard] = _unpacked(self._shards[part.shard])
        raw, offsets = self._kept[part.shard]
        return raw, offsets[part.rows], offsets[part.rows + 1]

    def _from_plain(self, wanted: list[Wanted]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ranges, starts, stops, at = [], [], [], 0
        for number, rows in wanted:
            file, spans = self._shards[number].file, Spans.of(self._indexes[number])
            own, held = spans.cover(rows)
            first, offsets = 0, spans.offsets
            if spans.firsts is not None:  # The index leaves small samples' offsets in the file.
                first, count = int(held[0]), int(held[-1] - held[0]) + 2
                offsets = np.frombuffer(file.read(4 + 4 * first, 4 * count), "<u4")
            sizes = offsets[held - first + 1].astype(np.int64) - offsets[held - first]
            ends, places = at + sizes.cumsum(), held.searchsorted(rows)
            at += sum(size for _, size in own)
            if ends[-1] != at or sizes.min() < 0:
                raise DataError(f"{file.path} is not what was indexed. {signatures.REINDEX}")
            ranges += [(file, *each) for each in own]
            starts.append((ends - sizes)[places])
            stops.append(ends[places])
        return read_joined(ranges), np.concatenate(starts), np.concatenate(stops)


class Mds(Shards):
    noun = "sample"

    def __init__(self, listings: list[File], keys: Names, schema: Declared | None) -> None:
        self._shards = [shard for listing in listings for shard in _shards(listing) if shard.rows]
        files, found = [shard.file for shard in self._shards], _indexes(self._shards)
        require_rows(listings, found, "samples")
        self._columns = self._shards[0].columns
        if other := next((s for s in self._shards if s.columns != self._columns), None):
            raise DataError(
                f"{other.file.path} has the columns {[c[:2] for c in other.columns]}, unlike "
                f"{files[0].path}. Open the folders one by one, and join them with concat."
            )
        selection = Selection(
            [name for name, *_ in self._columns], describe(listings), keys, schema
        )
        self._found = {stored: self._stored(stored, found) for stored in selection.names.values()}
        for name, stored in selection.names.items():
            given = selection.column(name, self._found[stored])
            if self._encoding(stored).column is None and selection.is_overridden(name):
                self._found[stored] = given
        columns = {n: selection.column(n, self._found[s]) for n, s in selection.names.items()}
        total, rows = (sum(index.facts[fact] for index in found) for fact in ("bytes", "rows"))
        fixed = [column.nbytes for column in columns.values()]
        self.options = self._columns
        super().__init__(
            files, found, selection, columns, sum(fixed) if all(fixed) else total // rows + 48
        )

    def _encoding(self, stored: str) -> Encoding:
        _, name, size = next(column for column in self._columns if column[0] == stored)
        if (encoding := encoding_of(name)) is None or encoding.size != size:
            cause = "pickled, and loading a pickle runs its code" if name == "pkl" else "not read"
            raise DataError(
                f"In {self._shards[0].file.path}, {stored!r} has the encoding {name!r}, which is "
                f"{cause}. Name the other columns in keys=, or write it as 'ndarray' or 'json'."
            )
        return encoding

    def _values(self, stored: Iterable[str], *run: np.ndarray) -> dict[str, Any]:
        raw, starts, stops = run
        bounds = bounds_of(raw, starts, stops, [size for *_, size in self._columns])
        places = {name: at for at, (name, *_) in enumerate(self._columns)}
        return {
            n: values_of(run[0], bounds[:, places[n] :][:, :2], self._encoding(n)) for n in stored
        }

    def _stored(self, stored: str, found: list[Index]) -> Column:
        if column := self._encoding(stored).column:
            return column
        first = self._shards[0]
        rows = Wanted(0, np.arange(min(first.rows, _SAMPLED_ROWS)))
        with naming(lambda row: f"In {first.file.path}, sample {row}"):
            (run,) = _Fetcher(self._shards, found).fetch([rows])
            arrays = self._values([stored], *run)[stored]
        try:
            return guess_column(stored, arrays)
        except ValueError as error:
            raise DataError(f"In {first.file.path}, {error} Or leave it out of keys.") from None

    def units_in(self, shard: int, size: int) -> np.ndarray:
        index = self._indexes[shard]
        return Spans.of(index).units(size) if index.arrays else np.zeros(1, np.int64)

    def decoder(self, names: list[str]) -> Decode:
        fetcher, stored = _Fetcher(self._shards, self._indexes), self._selection.names

        def columns(run: tuple[np.ndarray, ...]) -> Batch:
            values = self._values({stored[name] for name in names}, *run)
            for key, rows in values.items():
                if isinstance(rows, list):
                    schema = {key: self._found[key]}
                    values[key] = collect(({key: r} for r in rows), len(rows), schema, None)[key]
            return {name: convert(values[stored[name]], self.schema[name]) for name in names}

        def decode(wanted: list[Wanted]) -> Batch:
            parts, done = [], 0
            for run in fetcher.fetch(wanted):
                try:
                    parts.append(columns(run))
                except Misfit as error:
                    raise Misfit(done + error.row, error.cause) from None
                done += len(run[1])
            return join(parts)

        return decode


def from_mds(
    path: Paths,
    keys: Names = None,
    *,
    schema: Declared | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """MosaicML's MDS shards, plain or compressed, in the order of their index.json.

    Pickled columns are refused, and never loaded.

    Args:
        path: The folder that MDSWriter wrote, or a list of such; local or a URL.
        keys: The columns to read: a list, or {new name: stored name}. The default is all.
        schema: {name: a dtype, or (shape, dtype)}. With a shape, bytes are taken as raw numbers.
    """
    path = storage.located(path, storage_options, download_dir, download_limit)
    given = [path] if isinstance(path, (str, os.PathLike)) else list(path)
    if not given:
        raise ValueError("path is an empty list. If it came from a glob, that matched nothing.")
    listings = [each for one in given for each in _listings(storage.normalise(one, "path"))]
    return Mds(listings, keys, schema)
