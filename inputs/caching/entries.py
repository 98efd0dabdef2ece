"""What a cache folder holds, and removing it.

The folder may be the user's own. So only files of the kinds that we write count, and never a link.
"""

import collections
import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Iterator

from towerfeed.inputs.caching import layout
from towerfeed.inputs.files import claims, index_cache, storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.known_files import KnownFiles, each

_KEY = re.compile("[0-9a-f]{32}")
_INDEX = r"[0-9a-f]{32}\.(\w+).*"
_PIECE, _SUMMARY, _DESCRIPTION = r"\d{8}\.piece", layout.SUMMARY, re.escape(layout.DESCRIPTION)
_MADE = rf"\d{{8}}\.(piece|input)|[0-9a-f]+\.(arrays|ticket)|{_SUMMARY}|{_DESCRIPTION}"
_WORK = rf"({_MADE})(\.claim|\.[0-9a-f]{{16}}\.partial)?"
_DESCRIPTION_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Entry:
    """A cached source, or all the stored indexes or facts of one kind.

    Attributes:
        about: What it was made from. This is the user's text.
        files: In the order in which they are safe to remove.
        used: When it was last opened or written, in seconds since 1970. 0 if that is not known.
        folders: Those that it has to itself, innermost first.
        kept: Why it must not be removed, if so.
    """

    name: str
    state: str
    about: str
    files: list[str]
    size: int
    used: float
    folders: tuple[str, ...] = ()
    kept: str = ""

    def remove(self) -> None:
        """What others put in its folders stays, and so do those folders."""
        first, *rest = self.files
        for paths in ([first], rest[:-1], rest[-1:]):
            each(storage.discard, paths, storage.is_url(first))
        for folder in self.folders:
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def default_folder() -> str:
    return os.path.dirname(layout.default_folder())


def inner_folders(folder: str) -> list[str]:
    """Where sources and indexes lie, if `folder` is a user's cache folder."""
    defaults = layout.default_folder(), index_cache.cache_folder()
    return [os.path.join(folder, os.path.basename(path)) for path in defaults]


def entries(folder: str) -> list[Entry]:
    """Those in `folder` and its `inner_folders`: sources, latest first, and then indexes."""
    if storage.is_url(folder):
        return _remote_sources(folder.rstrip("/"))
    folders = [folder, *(path for path in inner_folders(folder) if not os.path.islink(path))]
    found = [
        entry
        for path in folders
        for entry in _listing(path)
        if _KEY.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
    ]
    sources = sorted(filter(None, map(_source, found)), key=lambda entry: -entry.used)
    return [*sources, *_indexes(folders)]


def _listing(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(found)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _files(folder: str, pattern: str) -> dict[str, os.stat_result]:
    """Another process may rename or remove one at any moment."""
    found = {}
    for entry in _listing(folder):
        if re.fullmatch(pattern, entry.name) and entry.is_file(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError):
                found[entry.path] = entry.stat(follow_symlinks=False)
    return found


def _description(path: str) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(facts := json.loads(File.at(path).head(_DESCRIPTION_BYTES)), dict):
            return facts
    return {}


def _is_live(path: str, status: os.stat_result) -> bool:
    """One look cannot show whether another machine renews its claim, so its age has to."""
    fresh = time.time() - status.st_mtime < claims.EXPIRY_SECONDS
    return path.endswith(".claim") and fresh and claims.is_held(path)


def _account(facts: dict[str, object], finished: bool, pieces: int) -> tuple[str, str, str]:
    """An Entry's `state`, `about` and `kept`."""
    about = f"{facts['rows']} rows of {facts['name']}" if {"rows", "name"} <= facts.keys() else "?"
    if facts.get("format_version", layout.FORMAT_VERSION) != layout.FORMAT_VERSION:
        return "another format", about, "is of another release. Remove it with that one"
    return "finished" if finished else f"{pieces} of {facts.get('pieces', '?')} pieces", about, ""


def _remote_sources(folder: str) -> list[Entry]:
    """A store says neither when one was last used, nor whether it is being computed."""
    kinds = _SUMMARY, f"{layout.PIECES}/{_PIECE}", f"{layout.WORK}/{_WORK}", _DESCRIPTION
    known, found = KnownFiles(), []
    paths: dict[str, list[list[str]]] = collections.defaultdict(lambda: [[] for _ in kinds])
    for path in known.listing(folder):
        key, _, name = path[len(folder) + 1 :].partition("/")
        for number, kind in enumerate(kinds if _KEY.fullmatch(key) else ()):
            paths[key][number] += [path] * bool(re.fullmatch(kind, name))
    for key, (summary, pieces, work, described) in sorted(paths.items()):
        if described:
            state, about, kept = _account(_description(*described), bool(summary), len(pieces))
            files = summary + pieces + work + described
            size = sum(file.size for file in known.find(files) if file)
            found.append(Entry(key, state, about, files, size, 0, kept=kept))
    return found


def _source(folder: os.DirEntry[str]) -> Entry | None:
    inner = [os.path.join(folder, name) for name in (layout.PIECES, layout.WORK)]
    kinds = zip(inner, (_PIECE, _WORK), strict=True)
    pieces, work = ({} if os.path.islink(path) else _files(path, names) for path, names in kinds)
    summary, described = _files(folder.path, _SUMMARY), _files(folder.path, _DESCRIPTION)
    begun = any(os.path.basename(path).startswith(layout.DESCRIPTION) for path in work)
    if not (described or begun):
        return None
    facts = _description(*described) if described else {}
    state, about, kept = _account(facts, bool(summary), len(pieces))
    if not kept and any(map(_is_live, work, work.values())):
        state, kept = f"{state}, running", "is being computed. Stop that job first"
    # Without its summary it is unfinished, and with its description it is still ours.
    files = summary | pieces | work | described
    size, used = _totals(list(files.values()))
    return Entry(folder.name, state, about, list(files), size, used, (*inner, folder.path), kept)


def _indexes(folders: list[str]) -> Iterator[Entry]:
    kinds: dict[str, dict[str, os.stat_result]] = collections.defaultdict(dict)
    for folder in folders:
        for path, status in _files(folder, _INDEX).items():
            if index_cache.is_index(path):
                kinds[re.split(r"\W", os.path.basename(path))[1]][path] = status
    for kind, files in sorted(kinds.items()):
        about = f"{len(files)} file(s) of indexes or facts"
        yield Entry(kind, "stored", about, list(files), *_totals(list(files.values())))


def _totals(files: list[os.stat_result]) -> tuple[int, float]:
    return sum(file.st_size for file in files), max(file.st_mtime for file in files)
