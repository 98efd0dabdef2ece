"""Hive's folders, such as day=3/country=NZ, as columns that have one value in each file."""

import functools
import re
import urllib.parse
from collections.abc import Callable

from towerfeed.datasets.shards.selection import Selection
from towerfeed.datasets.tables.arrow_leaves import Leaf
from towerfeed.datasets.tables.column_plan import TableLeaves
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Column

_NULL = b"__HIVE_DEFAULT_PARTITION__"
_NULLS_AMONG_NUMBERS = (_NULL, b"NULL", b"")  # Older versions of DuckDB write NULL.


def folders_of(path: str) -> dict[str, bytes]:
    """The unescaped value of each name=value folder in a file's path. The innermost counts."""
    if path.startswith("http"):  # An address escapes the folders' names once more.
        path = urllib.parse.unquote(path.partition("?")[0])
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        urllib.parse.unquote(name): urllib.parse.unquote_to_bytes(
            value.encode(errors="surrogateescape")
        )
        for name, equals, value in pairs
        if name and equals
    }


def _is_whole(value: bytes) -> bool:
    return bool(re.fullmatch(rb"-?[0-9]{1,19}", value)) and -(2**63) <= int(value) < 2**63


def _with_columns(
    shards: list[TableLeaves], found: list[dict[str, bytes]], numeric: dict[str, bool]
) -> list[TableLeaves]:
    kinds = {n: ("int64", "int64") if whole else ("bytes", "O") for n, whole in numeric.items()}
    added = {name: Leaf([name], *kind, [], [], role="folder") for name, kind in kinds.items()}
    shared = {id(shard.leaves): shard.leaves for shard in shards}
    extended = functools.cache(lambda key: shared[key] | added)

    def value(name: str, text: bytes) -> int | bytes | None:
        if numeric[name]:
            return None if text in _NULLS_AMONG_NUMBERS else int(text)
        return None if text == _NULL else text

    return [
        TableLeaves(s.name, extended(id(s.leaves)), {n: value(n, own[n]) for n in numeric})
        for s, own in zip(shards, found, strict=True)
    ]


def partitioned(
    shards: list[TableLeaves], select: Callable[[list[TableLeaves]], Selection]
) -> tuple[list[TableLeaves], Selection]:
    """The shards with their folders' columns, in place of stored ones, and the user's choice."""
    found = [folders_of(shard.name) for shard in shards]
    names = dict.fromkeys((name for own in found for name in own), False)
    if not names:
        raise DataError(
            f"{shards[0].name} lies in no folder named like day=3. Check the path, or leave out "
            "partitions=True."
        )
    selection = select(_with_columns(shards, [dict.fromkeys(names, b"")] * len(shards), names))
    numeric: dict[str, bool] = {}
    for new, name in selection.names.items():
        if name not in names:
            continue
        has = {name in own: shard.name for shard, own in zip(shards, found, strict=True)}
        if False in has:
            raise DataError(
                f"{has[True]} lies in a folder {name}=..., and {has[False]} in none. Pass only "
                f"the files of one layout, or leave {name!r} out of keys."
            )
        as_text = selection.is_overridden(new) and selection.column(new, Column((), bytes)).is_text
        values = {own[name] for own in found}.difference(_NULLS_AMONG_NUMBERS)
        numeric[name] = numeric.get(name, True) and not as_text and all(map(_is_whole, values))
    return _with_columns(shards, found, numeric), selection
