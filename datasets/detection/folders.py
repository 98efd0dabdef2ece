"""Finding photos and their annotation files, in the folders that labelling tools write."""

import os
from collections.abc import Iterator, Sequence

from towerfeed.datasets.images.image_files import FolderWalk, nfc
from towerfeed.datasets.images.images import _read_files as read_files
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import storage
from towerfeed.inputs.sources.content import paths_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of

_VALIDATION = ("val", "valid", "validation")
_TRIED = 8  # names, to learn how they relate to their folder
_RUN = 1024  # files
_WORTH_STORING = 256  # annotation files


def spellings(split: str) -> list[str]:
    """The names that tools give a split, with the given one first."""
    if not isinstance(split, str) or not split:
        raise ValueError(f"split must be a name, such as 'train', not {split!r}.")
    return list(dict.fromkeys([split, *(_VALIDATION if split in _VALIDATION else ())]))


def photos_in(folder: str) -> list[str]:
    """The photos in and below a folder, sorted."""
    return sorted(FolderWalk().below(folder, (os.path.realpath(folder),)), key=nfc)


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def join(folder: str, name: str) -> str:
    """The path that a file in `folder` means by `name`. It never leads to another store."""
    name = name.replace("\\", "/")
    if not storage.is_url(folder):
        return os.path.normpath(os.path.join(folder, name))
    scheme, _, path = folder.rpartition("://")
    host, _, path = path.partition("/")
    return f"{scheme}://{host}{os.path.normpath(f'/{path}/{name}'.replace('//', '/'))}"


def located(folder: str, names: Sequence[str], listed_in: str) -> list[str]:
    """The photo that each of `names` means. Locally, all must be there.

    Tools write names that start with folders of their own. If no name leads to a file, all lose
    their first folders, as few as it takes.
    """
    tried = names[:: -(-len(names) // _TRIED)]
    paths = [join(folder, name) for name in names]
    if not any(storage.exists(join(folder, name)) for name in tried):
        for kept in range(max(len(_parts(name)) for name in tried), 0, -1):
            if any(storage.exists(join(folder, "/".join(_parts(n)[-kept:]))) for n in tried):
                paths = [join(folder, "/".join(_parts(name)[-kept:])) for name in names]
                break
    owners: dict[str, str] = {}
    for path, name in zip(paths, names, strict=True):
        if (owner := owners.setdefault(path, name)) != name and _parts(owner) != _parts(name):
            raise DataError(
                f"{listed_in} lists {owner!r} and {name!r}, and both would be {path}. Pass the "
                "folder that these names start from."
            )
    wanted = paths[:: -(-len(paths) // _TRIED)] if storage.is_url(folder) else paths
    if missing := [path for path in wanted if not storage.exists(path)]:
        raise MissingDataError(
            f"{listed_in} lists {names[paths.index(missing[0])]!r}, but {missing[0]} does not "
            f"exist ({len(missing)} of {len(wanted)} photos looked for are missing). Pass the "
            "folder that the names start from, or remove the entries of photos that you lack."
        )
    return paths


class Listings(dict[str, dict[str, str]]):
    """For each folder that is asked for, the paths in it, by `_key`."""

    def __missing__(self, folder: str) -> dict[str, str]:
        try:
            names = storage.names(folder)
        except NotADirectoryError:
            names = []
        self[folder] = {_key(name): f"{folder}/{name}" for name in names if name[0] != "."}
        return self[folder]

    def find(self, *paths: str) -> str | None:
        """The first of `paths` that is there, but for its suffix's case and its accents' form."""
        splits = (path.rpartition("/") for path in paths)
        return next(filter(None, (self[top].get(_key(name)) for top, _, name in splits)), None)


def _key(name: str) -> str:
    stem, dot, suffix = nfc(name).rpartition(".")
    return stem + dot + suffix.lower() if dot else suffix


def contents(paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Each path with its file's bytes."""
    for at in range(0, len(paths), _RUN):
        run = list(paths[at : at + _RUN])
        yield from zip(run, read_files(run), strict=True)


def key_of(files: Sequence[str], *parts: object) -> str | None:
    """What the tables made from these annotation files and JSON values are stored under."""
    return fingerprint_of(paths_key(files), *parts) if len(files) >= _WORTH_STORING else None
