"""Which Parquet files in a Delta table's folder are part of the table now.

An update or a compaction writes new files, and leaves the old ones there until a vacuum.
"""

import json
import os
import re
import urllib.parse
from typing import Any

from towerfeed.inputs.base import checks
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.stores import concurrently

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[\w-]{36})?\.(parquet|json)")
_COLUMNS = ["add.path", "add.deletionVector.storageType", "sidecar.path"]
_PARTITIONS = re.compile(r"(/[^/]*(=|%3D)[^/]*)+$")


def current_files(path: str, names: list[str]) -> list[str]:
    """`names`, the members of a folder or glob, less those that their tables no longer hold."""
    folders = {os.path.dirname(name) for name in names if name.endswith(".parquet")}
    tables = {storage.like(folder, _PARTITIONS.sub("", folder)) for folder in folders}
    # With column mapping, files lie in folders with random names of two characters.
    tables |= {table[:-3] for table in tables if re.search(r"/\w\w$", table)} - {""}
    ordered = sorted(tables)
    remote = storage.is_url(path)
    logs = concurrently(_log_names, ordered) if remote else list(map(_log_names, ordered))
    for table, log in zip(ordered, logs, strict=True):
        if not log:
            continue
        try:
            live = _live_files(table, log)
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            warn(
                f"The log of the Delta table {table} cannot be followed ({error}), so files that "
                "it has removed may be read. List those of deltalake.DeltaTable(path).file_uris()."
            )
        else:
            names = _restricted(names, table, live, whole=f"{table}/".startswith(path))
    return names


def _restricted(names: list[str], table: str, live: dict[str, bool], whole: bool) -> list[str]:
    """`names` without the table's old files. `whole` is whether they should have all its others."""
    plain = {_unescaped(name): name for name in names}
    if partly := [name for name in plain if live.get(name)]:
        raise DataError(
            f"The Delta table {table} marks rows of {partly[0]} as deleted, and towerfeed does not "
            "read deletion vectors. Run REORG TABLE ... APPLY (PURGE) on it, or export it."
        )
    if whole and (absent := sorted(live.keys() - plain.keys())):
        warn(f"The Delta table {table} lacks {len(absent)} of its files, such as {absent[0]}.")
    kept = [name for key, name in plain.items() if key in live or not name.startswith(f"{table}/")]
    if not kept:
        warn(f"None of these files is still in the Delta table {table}, but all are read.")
    return kept or names


def _unescaped(path: str) -> str:
    return urllib.parse.unquote(path) if path.startswith("http") else path


def _log_names(table: str) -> list[str]:
    try:
        return storage.names(table + "/_delta_log")
    except OSError:  # Some servers refuse what they do not have.
        return []


def _live_files(table: str, log: list[str]) -> dict[str, bool]:
    """{path: whether it has a deletion vector}, from the last checkpoint and the commits since."""
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, log)):
        checkpoints.setdefault((int(match[1]), int(match[2] or 1)), []).append(match[0])
    whole = [(v, parts[:count]) for (v, count), parts in checkpoints.items() if len(parts) >= count]
    version, parts = max(whole, default=(-1, []))
    commits = {int(m[1]): m[0] for m in map(_COMMIT.fullmatch, log) if m and int(m[1]) > version}
    if not (parts or commits) or max(commits, default=version) != version + len(commits):
        raise ValueError("some of its commits are missing")
    live: dict[str, bool] = {}
    steps = [table + f"/_delta_log/{name}" for name in (*parts, *commits.values())]
    for actions in concurrently(_actions, steps):
        for kind in ("remove", "add"):  # A new deletion vector is both, for the same path.
            for file in filter(None, (action.get(kind) for action in actions)):
                name = re.sub("^file:/+", "/", urllib.parse.unquote(file["path"]))
                name = name if storage.is_url(name) else os.path.join(_unescaped(table), name)
                if kind == "add":
                    live[name] = bool(file.get("deletionVector"))
                else:
                    live.pop(name, None)
    return live


def _actions(path: str) -> list[dict[str, Any]]:
    content = File.at(path).read()
    if path.endswith(".json"):
        actions = [json.loads(line) for line in content.splitlines() if line.strip()]
    else:
        arrow, parquet = (checks.optional(name, "arrow") for name in ("pyarrow", "pyarrow.parquet"))
        checkpoint = parquet.ParquetFile(arrow.BufferReader(content))
        actions = checkpoint.read(_COLUMNS, use_threads=False).to_pylist()
    for sidecar in [action["sidecar"]["path"] for action in actions if action.get("sidecar")]:
        actions += _actions(os.path.dirname(path) + f"/_sidecars/{os.path.basename(sidecar)}")
    return actions
