"""The one file that says which records a folder holds. docs/reference/records.md gives its form."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.limits import MAX_ROWS
from towerfeed.inputs.columns.roles import Categories
from towerfeed.inputs.columns.schema import Column, Role, Schema, check_schema
from towerfeed.inputs.files import files, storage
from towerfeed.inputs.files.signatures import refuse_pointer
from towerfeed.inputs.sources import blocks

FILE_NAME = "towerfeed-manifest.json"
FORMAT_VERSION = 3
MAX_MANIFEST_BYTES = 2**30
MAX_BLOCKS = 2**24  # More would pass that.
MAX_BLOCK_BYTES = 2**31
MAX_INDEXED_BYTES = 2**32 - 1  # in a shard whose rows are read singly
SHARD_SUFFIX = r"-[0-9a-f]{12}\.tfrecord-\d+-of-\d+(\.gz)?"
INDEX_SUFFIX = r"-[0-9a-f]{12}\.index"
TABLE_NAME = re.compile(r"\w[\w.-]{0,99}")


class NewerFormatError(DataError):
    """A later release wrote the records."""


class Block(NamedTuple):
    offset: int
    size: int
    rows: int
    hash: str  # of the bytes as stored; with an index, of the block's part of that


class Shard(NamedTuple):
    file: str
    blocks: list[Block]

    @property
    def size(self) -> int:
        return self.blocks[-1].offset + self.blocks[-1].size


@dataclasses.dataclass(frozen=True)
class Entry:
    """One table of records, such as a data set's split.

    Attributes:
        version: The format of this table. Version 1 has neither of the next two, and only
            version 3 has its columns' roles and its classes' ids.
        index: The file that says where each row is, if rows are read singly. Each shard is then
            one block.
    """

    rows: int
    row_bytes: int
    fingerprint: str
    compression: str | None
    schema: Schema
    shards: list[Shard]
    version: int = 1
    classes: list[str] | None = None
    index: str | None = None


def block_hash(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksum(tables: Any) -> str:
    return block_hash(json.dumps(tables, sort_keys=True, separators=(",", ":")).encode())


def _fields(name: str, c: Column, version: int) -> dict[str, Any]:
    fields = dict(name=name, shape=c.shape, dtype=c.dtype.str, layout=c.layout, sparse=c.sparse)
    if version < 3:
        return fields
    role, padding = c.role and c.role.name.lower(), np.asarray(c.padding).item()
    return fields | {"role": role, "padding": padding, "mirror": c.mirror}


def _table(entry: Entry) -> dict[str, Any]:
    later = ("version", "classes", "index") if entry.version == 1 else ()
    table = {key: value for key, value in vars(entry).items() if key not in later}
    table["schema"] = [_fields(*column, entry.version) for column in entry.schema.items()]
    table["shards"] = [shard._asdict() for shard in entry.shards]
    if entry.version > 2:
        table["category_ids"] = getattr(entry.classes, "ids", None)
    return table


def write(folder: str, entries: Mapping[str, Entry]) -> None:
    tables = {name: _table(entry) for name, entry in entries.items()}
    version = max((entry.version for entry in entries.values()), default=1)
    document = {"format_version": version, "checksum": checksum(tables), "tables": tables}
    with storage.write_atomically(os.path.join(folder, FILE_NAME)) as file:
        file.write(json.dumps(document).encode() + b"\n")


def read(folder: str) -> dict[str, Entry]:
    """The tables in a folder; none if it has no manifest."""
    path = os.path.join(folder, FILE_NAME)
    try:
        file = files.File.at(path)
    except MissingDataError:
        return {}
    refuse_pointer(file)
    if file.size > MAX_MANIFEST_BYTES:
        raise DataError(f"{path} passes the limit of 1 GiB. Write the rows to several folders.")
    content = file.read()
    try:
        document = json.loads(content)
        version = integer("format_version", document["format_version"], 1)
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, and this towerfeed reads up to "
                f"{FORMAT_VERSION}. Upgrade towerfeed."
            )
        if document["checksum"] != checksum(document["tables"]):
            raise ValueError("its checksum does not match")
        return {name: _entry(table, version) for name, table in document["tables"].items()}
    except NewerFormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged ({type(error).__name__}: {error}). Restore it, or convert again."
        ) from error


def _column(
    version: int, /, name: str, shape: Any, dtype: Any, layout: Any, sparse: Any, **meaning: Any
) -> tuple[str, Column]:
    known = re.fullmatch(r"[<|][biufcS]\d{1,8}", dtype) or (version > 1 and dtype == "|O")
    if not known or (sparse and (len(shape) != 1 or dtype == "|O")):
        raise ValueError(f"column {name!r} has an unknown type")
    sizes = [None if n is None and version > 1 else integer("shape", n, 1) for n in shape]
    declared = _meaning(sizes, **meaning) if version > 2 else {}
    return name, Column(tuple(sizes), dtype, layout, bool(sparse), **declared)


def _meaning(shape: list[Any], role: Any, padding: Any, mirror: Any) -> dict[str, Any]:
    if not isinstance(padding, (int, float)):
        raise ValueError(f"padding is {padding!r}")
    if mirror and sorted(mirror) != list(range(shape[1])):
        raise ValueError("mirror is no order of the points")
    role, mirror = role and Role[role.upper()], tuple(mirror) if mirror else None
    return {"role": role, "padding": padding, "mirror": mirror}


def _file(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,200}", name):
        raise ValueError(f"{name!r} is not a file in this folder")
    return name


def _shard(file: str, stored: Any, indexed: bool) -> Shard:
    if not stored or (indexed and len(stored) > 1):
        raise ValueError(f"{file!r} has {len(stored)} blocks")
    shard = Shard(_file(file), [])
    for offset, size, rows, digest in stored:
        end = shard.size if shard.blocks else 0
        shard.blocks.append(
            Block(
                integer("offset", offset, end, end),
                integer("size", size, 1, MAX_INDEXED_BYTES if indexed else MAX_BLOCK_BYTES),
                integer("rows", rows, 1, size if indexed else blocks.MAX_BLOCK_ROWS),
                str(digest),
            )
        )
    return shard


def _entry(table: Any, highest: int) -> Entry:
    version = integer("version", table.get("version", 1), 1, highest)
    classes, index = (table["classes"], table["index"]) if version > 1 else (None, None)
    if classes is not None and classes != list(map(str, classes)):
        raise ValueError("classes is not a list of names")
    if version > 2 and table["category_ids"] is not None:
        classes = Categories(classes or (), table["category_ids"])
    shards = [_shard(s["file"], s["blocks"], index is not None) for s in table["shards"]]
    rows = sum(block.rows for shard in shards for block in shard.blocks)
    schema = check_schema(dict(_column(version, **column) for column in table["schema"]))
    dense = sum(c.nbytes for c in schema.values() if version == 1 or not c.is_text)
    if table["compression"] not in ((None, "gzip") if index is None else (None,)):
        raise ValueError(f"compression is {table['compression']!r}")
    # Deflate shrinks data at most 1032 times, so the files bound what decoding may allocate.
    room = sum(shard.size for shard in shards) * (1032 if table["compression"] else 1)
    return Entry(
        integer("rows", table["rows"], max(1, rows), min(rows, MAX_ROWS)),
        integer(
            "row_bytes",
            table["row_bytes"],
            max(1, dense),
            max(dense, 2**31) if dense * rows <= room else 0,
        ),
        str(table["fingerprint"]),
        table["compression"],
        schema,
        shards,
        version,
        classes,
        None if index is None else _file(index),
    )
