"""`towerfeed cache`: lists what is cached, with sizes, and removes entries."""

import os
import time

import tqdm
from absl.flags import FlagValues

from towerfeed.inputs.caching import entries
from towerfeed.inputs.caching.entries import Entry
from towerfeed.inputs.files import storage

_SHOWN = 12  # letters of a key


def run(flags: FlagValues, paths: list[str]) -> int:
    if len(paths) > 1:
        raise ValueError("cache takes one FOLDER at the most. To remove, pass --remove=NAME,NAME.")
    folder = _folder(paths[0]) if paths else entries.default_folder()
    found = entries.entries(folder)
    for link in filter(os.path.islink, entries.inner_folders(folder)):
        _say(f"{link} is a link, which is not followed. To look there, pass it as the FOLDER.")
    if flags.remove is None:
        _list(found, folder)
        return 0
    chosen = _chosen(found, flags.remove, folder)
    failures = [failure for entry in chosen if (failure := _remove(entry))]
    if not chosen:
        _say(f"Nothing is cached in {folder}.")
    for failure in failures:
        _say(failure)
    return 1 if failures else 0


def _folder(path: str) -> str:
    folder = storage.normalise(path, "FOLDER")
    if storage.is_url(folder):
        return folder
    if os.path.isfile(folder):
        raise ValueError(f"{folder} is no folder. Pass the `folder` that cache was given.")
    if not os.path.exists(folder):
        raise ValueError(f"{folder} does not exist. To remove an entry, pass --remove=NAME.")
    return folder


def _say(line: str) -> None:
    """Names of files and sources may hold line breaks, or a terminal's commands."""
    print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line))


def _size(size: int) -> str:
    return tqdm.tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size}B"


def _name(entry: Entry) -> str:
    return entry.name if entry.state == "stored" else entry.name[:_SHOWN]


def _list(found: list[Entry], folder: str) -> None:
    if not found:
        _say(f"Nothing is cached in {folder}.")
        return
    rows = [("NAME", "SIZE", "LAST USED", "STATE", "WHAT")]
    for entry in found:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        used = used if entry.used else "?"
        rows.append((_name(entry), _size(entry.size), used, entry.state, entry.about))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _say("  ".join(map(str.ljust, row[:-1], widths)) + f"  {row[-1]}")
    total = _size(sum(entry.size for entry in found))
    _say(f"{total} in {folder}. To remove entries, add --remove=NAME,NAME or --remove=all.")


def _chosen(found: list[Entry], names: list[str], folder: str) -> list[Entry]:
    """Raises if any name is wrong, so that nothing is removed."""
    if names == ["all"]:
        return found
    known = {name for entry in found for name in (entry.name, _name(entry))}
    for name in names or [""]:
        if name not in known:
            raise ValueError(f"{folder} has no entry {name!r}. Leave out --remove to list them.")
    return [entry for entry in found if {entry.name, _name(entry)} & set(names)]


def _remove(entry: Entry) -> str | None:
    """Gives the reason if it stays."""
    if entry.kept:
        return f"{_name(entry)} stays: it {entry.kept}."
    try:
        entry.remove()
    except OSError as error:
        return f"{_name(entry)} stays: {error.filename} cannot be removed ({error.strerror})."
    _say(f"Removed {_name(entry)} ({_size(entry.size)}): {entry.about}")
    return None
