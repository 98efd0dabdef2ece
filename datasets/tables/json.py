"""JSON Lines files, and arrays of objects, read in place after one pass that finds their rows."""

import collections
import copy
import dataclasses
import json
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.shards.shards import Decode
from towerfeed.datasets.tables import json_runs
from towerfeed.datasets.tables.arrow_leaves import Leaf
from towerfeed.datasets.tables.column_plan import ColumnPlan, TableLeaves, select
from towerfeed.datasets.tables.json_columns import BatchParser, JsonColumns
from towerfeed.datasets.tables.json_fields import Field, Survey
from towerfeed.datasets.tables.table_files import Batches, TableFiles, indexed, table_index
from towerfeed.datasets.tables.unpacking import Unpacker, codec_of, unpacked
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.schema import RESERVED, Role
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.signatures import kind_of, unreadable
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

# These decide the units of compressed files, so they are part of the order.
_SMALL_BYTES = 2**22  # Up to this size, the units are those of a plain file.
_PACKED_UNIT_BYTES = 2**26

_MOST_NOTES = 3  # at a time
_NOTES = {
    "surrogate": "a string has half of a surrogate pair, which is read as U+FFFD",
    "repeated": "an object has a key twice, and only its last value is read",
}


def _index(file: File) -> Index:
    if kind_of(file) not in (None, "gzip", "zstd", "empty"):
        raise unreadable(file, "is not JSON")
    codec, survey, digest = codec_of(file), Survey(file.path), xxhash.xxh3_128()
    lengths, offsets, in_array = [], [0], False
    for run in json_runs.runs(unpacked(file, codec), file.path):
        digest.update(run.text)
        lengths.append(survey.add(run))
        offsets[-1:], in_array = [run.offset, run.offset + len(run.text)], run.in_array
    facts: dict[str, Any] = {"codec": codec, "array": in_array, "hash": digest.hexdigest()}
    facts["fields"] = json.dumps(survey.rows.stored())  # As text, it takes far less memory.
    facts |= {"surrogate": survey.parser.surrogate, "repeated": survey.parser.repeated}
    return table_index(lengths, survey.rows.size, facts, offsets=np.array(offsets, np.int64))


def _all_fields(files: list[File], found: list[Index]) -> Field:
    """It takes the fact "fields" from each index."""
    rows = Field()
    for number, (file, index) in enumerate(zip(files, found, strict=True)):
        rows.merge(json.loads(index.facts.pop("fields")), number)
        rows.limit_keys(file.path, 1)
    return rows


def _warn_of_changes(files: list[File], found: list[Index]) -> None:
    for fact, note in _NOTES.items():
        for file, index in zip(files, found, strict=True):
            if index.facts[fact]:
                warn(f"{file.path}, line {index.facts[fact]}: {note}. Later rows may have more.")
                break


def _lone_keys(file: File) -> set[str] | None:
    """The keys of a file that is one object, however it is indented."""
    try:
        value = json.loads(file.read())
    except (ValueError, RecursionError):
        return None
    return set(value) if isinstance(value, dict) else None


def _without_descriptions(files: list[File], where: str) -> list[File]:
    """A folder's files, less those such as info.json: one object, unlike the others' rows."""
    forms = [re.sub(r"\d+", "0", file.name) for file in files]
    counts = collections.Counter(forms)
    small = [
        file
        for file, form in zip(files, forms, strict=True)
        if counts[form] == 1 and form.endswith(".json") and file.size <= _SMALL_BYTES
    ]
    found = zip(small, concurrently(_lone_keys, small), strict=True) if len(files) > 1 else ()
    lone = {file: keys for file, keys in found if keys is not None}
    if not 0 < len(lone) < len(files):
        return files
    with warnings.catch_warnings(action="ignore"):  # They come when the source is opened.
        known = _all_fields(*_indexed([file for file in files if file not in lone])).fields.keys()
    if unlike := [file for file, keys in lone.items() if 2 * len(keys & known) <= len(keys)]:
        warn(
            f"Skipped {len(unlike)} file(s) in {where} with one object that is unlike the rows, "
            f"such as {unlike[0].name}. To read such a file, pass a list of paths."
        )
    return [file for file in files if file not in unlike]


def _indexed(files: list[File]) -> tuple[list[File], list[Index]]:
    return indexed(files, JsonFiles.kind, "json1", _index)


def _with_defaults(given: Any, defaults: dict[str, Any]) -> Any:
    return defaults | dict(given or {}) if isinstance(given, Mapping | None) else given


def _all_names(stored: Collection[str]) -> dict[str, str]:
    """{new name: stored name}. Batches have an `index` and a `mask` of their own."""
    names = {}
    for name in stored:
        new = name
        while new in (*RESERVED, "") or (new != name and new in stored):
            new = f"stored_{new}"
        names[new] = name
    return names


class JsonFiles(TableFiles):
    kind = "JSON"

    def __init__(self, files: list[File], keys: Names, schema: Any, fill: Any) -> None:
        files, found = _indexed(files)
        self._fields, self._choices = _all_fields(files, found), (keys, schema, fill)
        self._choose(files, found)
        _warn_of_changes(files, found)

    def _choose(self, files: list[File], found: list[Index], whole: Sequence[str] = ()) -> None:
        """Without `keys`, the objects in `whole` stay JSON text."""
        keys, schema, fill = self._choices
        columns = JsonColumns(self._fields, whole if keys is None else keys, schema, fill)
        leaves = columns.leaves()
        shards = [TableLeaves(file.path, leaves) for file in files]
        if every := keys is None:
            schema, fill = (
                _with_defaults(schema, columns.schema),
                _with_defaults(fill, columns.fill),
            )
        selection = select(
            shards, describe(files), _all_names(leaves) if every else keys, schema, fill
        )
        plan = ColumnPlan(shards, selection, lambda name, _: columns.statistics(name, len(files)))
        self._notes: dict[str, str] = {}
        for name, stored in selection.names.items():
            if stored in columns.notes:
                (file, line), note = columns.notes[stored]
                self._notes[name] = (
                    f"{files[file].path}, line {line}: {stored!r} {note.format(stored)}"
                )
            if columns.is_json(stored):
                plan.schema[name] = dataclasses.replace(plan.schema[name], role=Role.JSON)
        self._warn_of([] if every else list(self._notes))
        self._steps, self._unpacker = columns.steps(selection.names.values()), Unpacker()
        super().__init__(files, found, plan)
        self.options = self.chosen_options()
        self.fingerprint = fingerprint_of(self.fingerprint, self.options)

    def chosen_options(self) -> object:
        leaves = self._plan.leaves(list(self.schema), 0)
        return sorted((name, leaf.kind) for name, leaf in leaves.items())

    def narrowed(self, keys: Sequence[str]) -> Source:
        """A group is read whole, as `keys` would have it, unless a column in it was named."""
        chosen, schema, fill = self._choices
        named, other = [*keys, *(schema or ()), *(fill or ())], copy.copy(self)
        groups = [key for key in keys if key not in self.schema and self._has_group(key)]
        whole = [key for key in groups if not any(name.startswith(f"{key}/") for name in named)]
        if whole and chosen is None:
            other._choose(self.files, self._indexes, whole)
        return TableFiles.narrowed(other, keys)

    def _warn_of(self, names: list[str]) -> None:
        """Once for each column, so that those which nobody reads cost no warning."""
        notes = {name: note for name in names if (note := self._notes.pop(name, ""))}
        for note in list(notes.values())[:_MOST_NOTES]:
            warn(note)
        if others := list(notes)[_MOST_NOTES:]:
            warn(f"{len(others)} more columns have nulls or mixed types: {others!r:.300}")

    def decoder(self, names: list[str]) -> Decode:
        self._warn_of(names)
        return super().decoder(names)

    def units_in(self, shard: int, size: int) -> np.ndarray:
        """They follow from the values alone, and not from the runs, whose bytes may differ."""
        facts = self._indexes[shard].facts
        if facts["codec"] and facts["bytes"] > _SMALL_BYTES:
            size = _PACKED_UNIT_BYTES
            self.sequential |= facts["bytes"] > size
        count = min(-(-facts["bytes"] // size), facts["rows"])
        return np.array([n * facts["rows"] // count for n in range(count)], np.int64)

    def batches(self) -> Batches:
        parsers: dict[tuple[str, ...], BatchParser] = {}

        def read(shard: int, number: int, leaves: dict[str, Leaf]) -> Iterator[Any]:
            file, index = self.files[shard], self._indexes[shard]
            bounds = index.arrays["offsets"][[number, number + 1, -1]].tolist()
            stored = self._unpacker.read(file, index.facts["codec"], *bounds)
            if (names := tuple(leaves)) not in parsers:
                parsers[names] = BatchParser(leaves, self._steps)
            yield parsers[names].parse(json_runs.run_of(stored, index.facts["array"]), file.path)

        return read


def from_json(
    paths: Paths,
    keys: Names = None,
    schema: Declared | None = None,
    fill: Mapping[str, Any] | None = None,
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """JSON Lines, or one array of objects a file; plain, gzip or zstd. The first call indexes them.

    All rows decide the columns, which are those that `from_parquet` would make, such as
    "messages/role". A missing key is a null. A value that fits no column, such as one of mixed
    types, stays JSON text.

    Args:
        paths: A file, folder, glob, brace range or list, local or any fsspec URL.
        keys: The columns to read: a list, or {new name: stored name}. The default is all. The name
            of an object, or of a list of objects, gives it whole, as JSON text.
        schema: {name: a dtype, or (shape, dtype)}.
        fill: {name: the value for a null}. Without it, a null is NaN for floats. Otherwise it is
            an error in a column that `keys` or `schema` names, and else empty or NaN, with a
            warning when the column is read.
    """
    if not isinstance(keys, str | Mapping | None):
        keys = list(keys)
    paths = storage.located(paths, storage_options, download_dir, download_limit)
    files = expand(paths, (".json", ".jsonl"))
    if isinstance(paths, str | os.PathLike):
        files = _without_descriptions(files, str(paths))
    return JsonFiles(files, keys, schema, fill)
