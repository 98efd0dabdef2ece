"""From the `paths` that a user gives to the files that they mean."""

import os
import re
from collections.abc import Collection, Iterable

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File, find
from towerfeed.inputs.files.signatures import refuse_pointer
from towerfeed.inputs.files.stores import base_name, concurrently, is_hidden

Paths = storage.PathLike | Iterable[storage.PathLike]

MAX_FILES = 2**20
_TYPES = re.compile(
    r"\.(jsonl?|pbtxt|md|rst|txt|ya?ml|toml|xml|html?|pdf|log|lock|py|ipynb|sh|cfg|ini|csv|tsv|xlsx"
    r"|jpe?g|png|gif|webp|svg|idx|index|crc|md5|sha1|sha256|npy|npz|pkl|pt|h5|zip"
    r"|parquet|arrow|feather|tar|tgz|tfrecords?|array_record)$"
)
_NOTES = re.compile(r"(readme|licen[cs]e|notice|copying|(md5|sha\d+)sums)$")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|eval|dev)(?:ing|idation|id)?(?![a-z])")


def expand(paths: Paths, suffixes: Collection[str] | None = None) -> list[File]:
    """The files that `paths` means, in row order: at least one, and no Git LFS pointer.

    `paths` is a file, folder, glob or brace pattern (`a-{000..127}.tar`, `{a,b}.tar`), local or a
    URL, or a list of those. Lists and braces keep their order; a folder, with all below it, and a
    glob are sorted. In those two, names that start with "." or "_" are skipped. So, with one
    warning, are files named as a known type that is not among `suffixes`, such as (".tar",
    ".tgz"); a last ".gz" does not count. With `suffixes=None` no type is skipped. A file that is
    named outright is never skipped.
    """
    given = [paths] if isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable) else paths
    if isinstance(given, (set, frozenset)):
        given = sorted(given, key=str)
    names = [name for path in given for name in _unbrace(storage.normalise(path, "paths"))]
    if not names:
        raise ValueError("paths is an empty list. If it came from a glob, that matched nothing.")
    files: list[File] = []
    for name, file in zip(names, _find_all(names, patterns=True), strict=True):
        files += [file] if file else _members(name, suffixes)
    for file in files:
        refuse_pointer(file)
    return files


def describe(files: list[File]) -> str:
    """A short name for messages."""
    return files[0].path + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def _unbrace(path: str) -> list[str]:
    match = _BRACES.search(path)
    if not match or os.path.exists(path):
        return [path]
    first, last, choices = match.groups()
    tails = _unbrace(path[match.end() :])
    count = choices.count(",") + 1 if choices else abs(int(last) - int(first)) + 1
    if count * len(tails) > MAX_FILES:
        raise ValueError(f"{path} names more than {MAX_FILES:,} files. Check the range.")
    if choices:
        middles = choices.split(",")
    else:
        padded = any(len(end) > 1 and end[0] == "0" for end in (first, last))
        width, step = max(len(first), len(last)) * padded, 1 if int(first) <= int(last) else -1
        middles = [str(int(first) + step * number).zfill(width) for number in range(count)]
    return [path[: match.start()] + middle + tail for middle in middles for tail in tails]


def _is_pattern(path: str) -> bool:
    if path.startswith("http"):  # There "?" starts a query, and brackets may hold a host.
        return "*" in path.partition("?")[0]
    return re.search(r"[*?[]", path) is not None and not os.path.lexists(path)


def _find_all(names: list[str], patterns: bool = False) -> list[File | None]:
    def one(name: str) -> File | None:
        return None if patterns and _is_pattern(name) else find(name)

    return concurrently(one, names) if any(map(storage.is_url, names)) else list(map(one, names))


def walk(folder: str) -> Iterable[str]:
    """The files in and below a folder that are not hidden. Locally, its own come first."""
    return storage.store_of(folder).walk(folder)


def _matches(pattern: str) -> list[str]:
    found = storage.store_of(pattern).glob(pattern)
    # A hidden name counts only where the pattern spells out how it starts.
    parts = pattern.split("/")
    if not any(is_hidden(part) and re.search(r"[*?[]", part) for part in parts):
        found = [n for n in found if not any(is_hidden(p) and p not in parts for p in n.split("/"))]
    if not found:
        raise MissingDataError(f"No file matches {pattern}. Check the pattern.")
    return found


def _is_other(path: str, suffixes: Collection[str] | None) -> bool:
    name = base_name(path).lower().removesuffix(".gz")
    if suffixes is None or name.endswith(tuple(suffixes)):
        return False
    return bool(_TYPES.search(name) or _NOTES.match(name))


def _members(path: str, suffixes: Collection[str] | None) -> list[File]:
    """The files of a folder or glob."""
    is_pattern = _is_pattern(path)
    names = _matches(path) if is_pattern else list(walk(path))
    known = dict(zip(names, _find_all(names), strict=True)) if is_pattern else {}
    if is_pattern:
        names = [inner for n, file in known.items() for inner in ([n] if file else walk(n))]
    names = sorted(set(names))
    others = [name for name in names if _is_other(name, suffixes)]
    if others and not (is_pattern and others == names):  # Such a pattern asks for that type.
        listed = ", ".join(map(base_name, others[:5])) + (", ..." if len(others) > 5 else "")
        if others == names:
            raise DataError(
                f"{path} holds only files of other types ({listed}). Check the path, or let "
                "towerfeed.from_path pick the reader."
            )
        warn(f"Skipped {len(others)} file(s) of other types in {path}: {listed}")
        names = sorted(set(names) - set(others))
    unknown = [name for name in names if name not in known]
    known |= zip(unknown, _find_all(unknown), strict=True)
    files = [file for name in names if (file := known[name])]
    if not files:
        raise MissingDataError(f"{path} holds no files. Check the path.")
    splits = {m for name in names for m in _SPLIT.findall(name[len(path) :].lower())[:1]}
    if not is_pattern and "train" in splits and len(splits) > 1:
        warn(
            f"{path} holds files named as {' and '.join(sorted(splits))}, and all are read as one "
            "source. To read one split, pass a glob, such as '*train*'."
        )
    return files
