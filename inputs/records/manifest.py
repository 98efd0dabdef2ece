"""The one file that says which records a folder holds. docs/records.md gives its form."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from towerfeed.inputs.base import storage
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_ROWS
from towerfeed.inputs.columns.schema import Column, Schema, check_schema
from towerfeed.inputs.sources import blocks

FILE_NAME = "towerfeed-manifest.json"
FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 2**30
MAX_BLOCKS = 2**24  # More would pass that.
MAX_BLOCK_BYTES = 2**31
SHARD_SUFFIX = r"-[0-9a-f]{12}\.tfrecord-\d+-of-\d+(\.gz)?"
TABLE_NAME = re.compile(r"\w[\w.-]{0,99}")


class NewerFormatError(DataError):
    """A later release wrote the records."""


class Block(NamedTuple):
    offset: int
    size: int
    rows: int
    hash: str  # of the bytes as stored


class Shard(NamedTuple):
    file: str
    blocks: list[Block]

    @property
    def size(self) -> int:
        return self.blocks[-1].offset + self.blocks[-1].size


@dataclasses.dataclass(frozen=True)
class Entry:
    """One table of records, such as a data set's split."""

    rows: int
    row_bytes: int
    fingerprint: str
    compression: str | None
    schema: Schema
    shards: list[Shard]


def block_hash(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksum(tables: Any) -> str:
    return block_hash(json.dumps(tables, sort_keys=True, separators=(",", ":")).encode())


def write(folder: str, entries: Mapping[str, Entry]) -> None:
    tables = {
        name: {
            **vars(entry),
            "schema": [
                {"name": key, **vars(column), "dtype": column.dtype.str}
                for key, column in entry.schema.items()
            ],
            "shards": [shard._asdict() for shard in entry.shards],
        }
        for name, entry in entries.items()
    }
    document = {"format_version": FORMAT_VERSION, "checksum": checksum(tables), "tables": tables}
    with storage.write_atomically(os.path.join(folder, FILE_NAME)) as file:
        file.write(json.dumps(document).encode() + b"\n")


def read(folder: str) -> dict[str, Entry]:
    """The tables in a folder; none if it has no manifest."""
    path = os.path.join(folder, FILE_NAME)
    if not storage.exists(path):
        return {}
    try:
        if storage.stat(path)[0] > MAX_MANIFEST_BYTES:
            raise ValueError("it passes the limit of 1 GiB")
        with storage.open_file(path) as file:
            document = json.loads(file.read())
        version = integer("format_version", document["format_version"], 1)
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, and this towerfeed reads up to "
                f"{FORMAT_VERSION}. Upgrade towerfeed."
            )
        if document["checksum"] != checksum(document["tables"]):
            raise ValueError("its checksum does not match")
        return {name: _entry(table) for name, table in document["tables"].items()}
    except NewerFormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged ({type(error).__name__}: {error}). Restore it, or convert again."
        ) from error


def _column(name: str, shape: Any, dtype: Any, layout: Any, sparse: Any) -> tuple[str, Column]:
    if not re.fullmatch(r"[<|][biufcS]\d{1,8}", dtype) or (sparse and len(shape) != 1):
        raise ValueError(f"column {name!r} has an unknown type")
    return name, Column(tuple(integer("shape", n, 1) for n in shape), dtype, layout, bool(sparse))


def _shard(file: str, stored: Any) -> Shard:
    if not re.fullmatch(r"\w[\w.-]{0,200}", file) or not stored:
        raise ValueError(f"{file!r} is not a shard in this folder")
    shard = Shard(file, [])
    for offset, size, rows, digest in stored:
        end = shard.size if shard.blocks else 0
        shard.blocks.append(
            Block(
                integer("offset", offset, end, end),
                integer("size", size, 1, MAX_BLOCK_BYTES),
                integer("rows", rows, 1, blocks.MAX_BLOCK_ROWS),
                str(digest),
            )
        )
    return shard


def _entry(table: Any) -> Entry:
    shards = [_shard(shard["file"], shard["blocks"]) for shard in table["shards"]]
    rows = sum(block.rows for shard in shards for block in shard.blocks)
    schema = check_schema(dict(_column(**column) for column in table["schema"]))
    dense = sum(column.nbytes for column in schema.values())
    if table["compression"] not in (None, "gzip"):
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
    )
