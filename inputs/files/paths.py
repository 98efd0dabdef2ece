"""From the `paths` that a user gives to the files that they mean."""

import fnmatch
import os
import re
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import delta, storage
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
_NUMBERED = re.compile(r"(.*?)(\d+)(-of-(\d+))")
# What editors, backups, browsers, gsutil, Hadoop and other copiers put around a file's name.
_LEFTOVER = re.compile(
    r"^#(.*)#$|^~\$|(?:\.~\d+~|~|_\.gstmp|\._copying_|\.[0-9a-f]{8}\.partial|\.(?:bak\d*|backup"
    r"|old|orig|save|swp|te?mp|part|partial|filepart|incomplete|aria2|!qb|(?:cr|op)?download))$"
)
_COPY = re.compile(
    r"(?i)( ?\(\d+\)|[ _.-]+(copy|backup|bak|old|orig)( ?\d+)?)(?=\.|$)|\.(\d+|gz|zst)$"
)
# AWS's tools add eight random hex digits until a download is done. A date or a hash has one case.
_UNFINISHED = re.compile(r"\.(?=\w*[a-f])(?=\w*[A-F])[0-9a-fA-F]{8}$")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|eval|dev)(?:ing|idation|id)?(?![a-z])")


def expand(paths: Paths, suffixes: Collection[str] | None = None) -> list[File]:
    """The files that `paths` means, in row order: at least one, and no Git LFS pointer.

    `paths` is a file, folder, glob or brace pattern (`a-{000..127}.tar`, `{a,b}.tar`), local or a
    URL, or a list of those. Lists and braces keep their order; a folder, with all below it, and a
    glob are sorted. In those two, names that start with "." or "_" are skipped. So, with one
    warning, are files named as a known type that is not among `suffixes`, such as (".tar",
    ".tgz"); a last ".gz" does not count. With `suffixes=None` no type is skipped. Backups and
    partial downloads are skipped with a warning, and what a Delta table has removed without one.
    A file that is named outright is never skipped. A missing "-00002-of-00004" costs a warning.
    """
    paths = storage.located(paths)
    given: list[Any] = paths if isinstance(paths, list) else [paths]
    names = [name for path in given for name in _unbrace(storage.normalise(path, "paths"))]
    if not names:
        raise ValueError("paths is an empty list. If it came from a glob, that matched nothing.")
    files: list[File] = []
    found = _find_all(names, patterns=True)
    for name, file in zip(names, found, strict=True):
        files += [file] if file else _members(name, suffixes)
    if len(given) > 1:  # Such a list often comes from a glob.
        _warn_of_missing([file.path for file in found if file and not file.is_remote], None)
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
    head = path[: match.start()]
    return [storage.like(path, f"{head}{middle}{tail}") for middle in middles for tail in tails]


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


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(base_name, names[:5])) + (", ..." if len(names) > 5 else "")


def _without_other_types(
    path: str, names: list[str], suffixes: Collection[str] | None
) -> list[str]:
    others = [name for name in names if _is_other(name, suffixes)]
    if not others or (others == names and _is_pattern(path)):  # Such a pattern asks for that type.
        return names
    if others == names:
        raise DataError(
            f"{path} holds only files of other types ({_listed(others)}). Check the path, or let "
            "towerfeed.from_path pick the reader."
        )
    warn(f"Skipped {len(others)} file(s) of other types in {path}: {_listed(others)}")
    return sorted(set(names) - set(others))


def _form(name: str) -> str:
    return re.sub(r"\d+", "0", name.lower())


def is_leftover(path: str, forms: Container[str] = ()) -> bool:
    """Whether a file is named as a backup or partial download of a known type, or of `forms`.

    Those are other files' names, stems and extensions, with 0 for each number. The mark alone does
    not say so: Dask names its CSV files 0.part, 1.part and so on.
    """
    name, marks = _LEFTOVER.subn(r"\1", base_name(path).lower())
    like_data = _form(name) in forms or os.path.splitext(name)[1] in forms
    return bool(marks and (like_data or _TYPES.search(name.removesuffix(".gz"))))


def _without_leftovers(path: str, names: list[str]) -> list[str]:
    marked = {name for name in names if _LEFTOVER.search(base_name(name).lower())}
    forms = {_form(base_name(name)) for name in names if marked and name not in marked}
    forms |= {part for form in forms for part in os.path.splitext(form) if part}
    leftovers = sorted(name for name in marked if is_leftover(name, forms))
    if leftovers and leftovers != names:
        warn(
            f"Skipped {len(leftovers)} backup(s) or partial download(s) in {path}: "
            f"{_listed(leftovers)}. To read such a file, list it in the paths."
        )
        names = sorted(set(names) - set(leftovers))
    # These may as well be data: a browser gives such names to different files, too.
    every = set(names)
    copies = [n for n in names if (original := _COPY.sub("", n)) != n and original in every]
    copies += filter(_UNFINISHED.search, names)
    if copies := copies or (names if leftovers == names and not _is_pattern(path) else []):
        warn(
            f"{path} holds files named as copies or partial downloads, and they are read too: "
            f"{_listed(copies)}. If they are not data, move them out."
        )
    return names


def _numbered_sets(names: Iterable[str]) -> dict[tuple[str, str, int], dict[int, re.Match[str]]]:
    """{(folder, stem, total): {number: match}} of names such as "train-00002-of-00004"."""
    sets: dict[tuple[str, str, int], dict[int, re.Match[str]]] = {}
    for folder, name in (os.path.split(path) for path in names if "-of-" in path):
        if match := _NUMBERED.match(name):
            sets.setdefault((folder, match[1], int(match[4])), {})[int(match[2])] = match
    return sets


def _warn_of_missing(names: list[str], pattern: str | None) -> None:
    """Warns of a numbered shard that is not among `names`, unless it was left out on purpose.

    It was if `pattern` would not match its name. In a list, which has no pattern, it was if the
    list names only one of the set, or not all that their folder has.
    """
    for (folder, stem, total), shards in _numbered_sets(names).items():
        if len(shards) >= total or not max(shards) <= total <= MAX_FILES:
            continue
        if pattern is None:
            there = (f"{folder}/{n}" for n in storage.names(folder) if not is_leftover(n))
            if not 1 < len(shards) == len(_numbered_sets(there).get((folder, stem, total), ())):
                continue
        one, start = shards[min(shards)], int(total in shards)  # Some tools count from 1.
        numbers = (number for number in range(start, start + total) if number not in shards)
        absent = (f"{stem}{n:0{len(one[2])}}{one.string[one.end(2) :]}" for n in numbers)
        # A pattern that does not match the shards themselves matched their folder.
        meant = pattern if pattern and fnmatch.fnmatchcase(one.string, pattern) else "*"
        if missing := next((name for name in absent if fnmatch.fnmatchcase(name, meant)), None):
            warn(
                f"{folder}/{missing} is missing (an unfinished download?), so only {len(shards)} "
                f"of {total} shards are read. Fetch the rest or, if you mean only these, name "
                "them with braces, as in {00000..00003} or {00000,00002}."
            )


def _warn_of_splits(folder: str, names: list[str]) -> None:
    splits = {m for name in names for m in _SPLIT.findall(name[len(folder) :].lower())[:1]}
    if "train" in splits and len(splits) > 1:
        word = next(m[0] for name in names if (m := re.search("(?i)train", name[len(folder) :])))
        pattern = f"{folder.rstrip('/')}/**/*{word}*"
        warn(
            f"{folder} holds files named as {' and '.join(sorted(splits))}, and all are read as "
            f"one source. To read one split, pass a glob, such as '{pattern}'."
        )


def _members(path: str, suffixes: Collection[str] | None) -> list[File]:
    """The files of a folder or glob."""
    is_pattern = _is_pattern(path)
    names = _matches(path) if is_pattern else list(walk(path))
    known = dict(zip(names, _find_all(names), strict=True)) if is_pattern else {}
    if is_pattern:
        names = [inner for n, file in known.items() for inner in ([n] if file else walk(n))]
    names = _without_other_types(path, sorted(set(names)), suffixes)
    names = delta.current_files(path, _without_leftovers(path, names))
    unknown = [name for name in names if name not in known]
    known |= zip(unknown, _find_all(unknown), strict=True)
    files = [file for name in names if (file := known[name])]
    if not files:
        raise MissingDataError(f"{path} holds no files. Check the path.")
    if not is_pattern:
        _warn_of_splits(path, names)
    _warn_of_missing(names, base_name(path) if is_pattern else "*")
    return files
