"""Finding photos and their annotation files, in the folders that labelling tools write."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

from towerfeed.datasets.images.image_files import FolderWalk, nfc
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage, urls
from towerfeed.inputs.files.files import File, find
from towerfeed.inputs.files.lines import line_runs
from towerfeed.inputs.files.whole import read_files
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


def parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def join(folder: str, name: str) -> str:
    """The path that a file in `folder` means by `name`. It never leads to another store."""
    name = name.replace("\\", "/")
    if folder.startswith("/"):
        return os.path.normpath(name if name.startswith("/") else f"{folder}/{name}")
    scheme, _, rest = folder.rpartition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}/{os.path.normpath(f'/{path}/{name}').lstrip('/')}"


def lines(path: str, content: bytes) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for first, run in line_runs(io.BytesIO(content), path):
        for number, line in enumerate(map(str.strip, run), first):
            if line:
                yield number, line


def warn_if_unlabelled(photos: list[str], files: list[str], split: str, example: str) -> None:
    if not files and not split.startswith("test"):
        warn(f"No photo like {photos[0]} has an annotation file, as {example} would be.")


def _spelling(name: str) -> str:
    """What stays the same if a file's accents, or the case of its suffix, are written otherwise."""
    stem, dot, suffix = nfc(name).rpartition(".")
    return stem + dot + suffix.lower() if dot else suffix


class Folders:
    """The store that `root` lies in. Its methods take plain text, and add a URL's options."""

    def __init__(self, root: str) -> None:
        self.root, self._listings = root, dict[str, dict[str, str]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Folders, (self.root,)

    def _at(self, path: str) -> str:
        return storage.like(self.root, path)

    def first(self, folder: str, *names: str) -> str | None:
        """The path of the first of `names` that is in `folder`."""
        paths = (f"{folder}/{name}" for name in names)
        return next((path for path in paths if self.exists(path)), None)

    def exists(self, path: str) -> bool:
        return storage.exists(self._at(path))

    def is_file(self, path: str) -> bool:
        return find(self._at(path)) is not None

    def read(self, path: str) -> bytes:
        return File.at(self._at(path)).read()

    def contents(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Each path with its file's bytes."""
        for at in range(0, len(paths), _RUN):
            run = list(map(self._at, paths[at : at + _RUN]))
            yield from zip(run, read_files(run), strict=True)

    def listing(self, folder: str) -> dict[str, str]:
        """The names in a folder, each under itself and under its `_spelling`. It is listed once."""
        if folder not in self._listings:
            names = storage.names(self._at(folder)) if not os.path.isfile(folder) else []
            self._listings[folder] = {_spelling(n): n for n in names} | {n: n for n in names}
        return self._listings[folder]

    def find(self, *paths: str) -> str | None:
        """The first of `paths` that is in its folder's listing, as it is spelt there."""
        for folder, _, name in (path.rpartition("/") for path in paths):
            listing = self.listing(folder)
            if found := listing.get(name) or listing.get(_spelling(name)):
                return f"{folder}/{found}"
        return None

    def below(self, folder: str) -> tuple[list[str], list[str]]:
        """The sorted photos in and below a folder, and the other files."""
        walk = FolderWalk()
        photos = walk.below(self._at(folder), (os.path.realpath(folder),))
        if unread := walk.unread_pictures():
            warn(f"Passing over {unread.partition(' Or pass')[0]}")
        return sorted(map(str, photos), key=nfc), list(map(str, walk.others))

    def unsplit(self, folder: str) -> list[str]:
        """A folder's photos, unless some lie in folders below it, which may be splits."""
        photos = self.below(folder)[0]
        return [] if any("/" in photo[len(folder) + 1 :] for photo in photos) else photos

    def photos(self, folder: str, names: Sequence[str], listed_in: str) -> list[str]:
        """The photo that each of `names` means. All must be there; at a URL, a few are tried.

        Tools write names that start with folders of their own. If none leads to a file, all lose
        their first folders, as few as it takes.
        """

        def path(name: str, kept: int) -> str:
            return join(folder, "/".join(parts(name)[-kept:]) if kept else name)

        step = -(-len(names) // _TRIED)
        depths = (0, *range(max(len(parts(name)) for name in names[::step]), 0, -1))
        kept = next((k for k in depths if any(self.exists(path(n, k)) for n in names[::step])), 0)
        paths, owners = [path(name, kept) for name in names], dict[str, str]()
        for own, name in zip(paths, names, strict=True) if kept else ():
            if parts(owner := owners.setdefault(own, name)) != parts(name):
                raise DataError(
                    f"{listed_in} lists {owner!r} and {name!r}, and both would be {own}. Pass the "
                    "folder that these names start from."
                )
        if storage.is_url(folder):
            found = [own if at % step or self.exists(own) else "" for at, own in enumerate(paths)]
        else:
            found = [self.find(own) or "" for own in paths]
        if "" in found:
            raise MissingDataError(
                f"{listed_in} lists {names[found.index('')]!r}, but {paths[found.index('')]} does "
                f"not exist, like at least {found.count('') - 1} more. Pass the folder that the "
                "names start from, or remove the entries of the photos that you lack."
            )
        return found

    def key(self, files: Sequence[str], *values: object) -> str | None:
        """A key for the tables that follow from these files and JSON values, if worth storing."""
        if len(files) < _WORTH_STORING:
            return None
        return fingerprint_of(urls.key(self.root), paths_key(list(map(self._at, files))), *values)
