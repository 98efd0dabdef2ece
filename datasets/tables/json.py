"""JSON Lines files, and arrays of objects, read in place after one pass that finds their rows."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from towerfeed.datasets.shards.selection import Names
from towerfeed.datasets.tables import json_runs
from towerfeed.datasets.tables.arrow_leaves import Leaf
from towerfeed.datasets.tables.column_plan import ColumnPlan, TableLeaves, select
from towerfeed.datasets.tables.json_columns import BatchParser, JsonColumns
from towerfeed.datasets.tables.json_fields import Field, Survey
from towerfeed.datasets.tables.table_files import Batches, TableFiles, indexed, table_index
from towerfeed.datasets.tables.unpacking import Unpacker, codec_of, unpacked
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.schema import Role
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.signatures import kind_of, unreadable
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

# These decide the units of compressed files, so they are part of the order.
_SMALL_BYTES = 2**22  # Up to this size, the units are those of a plain file.
_PACKED_UNIT_BYTES = 2**26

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


def _warn_of_text(files: list[File], columns: JsonColumns, names: dict[str, str]) -> None:
    surprises = [(name, why) for name, stored in names.items() if (why := columns.surprise(stored))]
    for name, ((file, line), cause) in surprises[:1]:
        others = ", ".join(repr(other) for other, _ in surprises[1:6])
        warn(
            f"{files[file].path}, line {line}: {names[name]!r} {cause}, so the column holds JSON "
            f"text, with strings in quotes. For plain text, pass schema={{{name!r}: bytes}}, and "
            "fill= for any nulls." + f" The same goes for {others}." * bool(others)
        )


class JsonFiles(TableFiles):
    kind = "JSON"

    def __init__(self, files: list[File], *choices: Any) -> None:
        files, found = indexed(files, self.kind, "json1", _index)
        columns = JsonColumns(_all_fields(files, found), *choices)
        leaves = columns.leaves()
        shards = [TableLeaves(file.path, leaves) for file in files]
        selection = select(shards, describe(files), *choices)
        plan = ColumnPlan(shards, selection, lambda name, _: columns.statistics(name, len(files)))
        for name, stored in selection.names.items():
            if columns.is_json(stored):
                plan.schema[name] = dataclasses.replace(plan.schema[name], role=Role.JSON)
        _warn_of_changes(files, found)
        _warn_of_text(files, columns, selection.names)
        self._steps, self._unpacker = columns.steps(selection.names.values()), Unpacker()
        super().__init__(files, found, plan)
        kinds = sorted((name, leaves[name].kind) for name in self._steps)
        self.fingerprint = fingerprint_of(self.fingerprint, kinds)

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
        fill: {name: the value for a null}. Without it, a null is NaN for floats, else an error.
    """
    if not isinstance(keys, str | Mapping | None):
        keys = list(keys)
    return JsonFiles(expand(paths, (".json", ".jsonl")), keys, schema, fill)
