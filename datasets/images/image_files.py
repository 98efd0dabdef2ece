"""Which image files a folder or a list means, and which mask goes with each."""

import collections
import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from towerfeed.inputs.base.checks import existing
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.known_files import KnownFiles
from towerfeed.inputs.files.paths import is_leftover

SIZED_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"),
    *(".tif", ".tiff", ".webp"),
)
SUFFIXES = (*SIZED_SUFFIXES, ".jpe", ".jp2", ".mpo", ".pnm")
JPEG_SUFFIXES = (".jpg", ".jpeg")
_OTHER_PICTURES = (
    *(".heic", ".heif", ".hif", ".jxl", ".j2k", ".jpf", ".jpx", ".tga", ".pcx", ".psd", ".exr"),
    *(".hdr", ".dcm", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_DESKTOP = frozenset(("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"))
_NOTES = re.compile(r"(?i)^(readme|licen[cs]e)|\.(txt|md|csv|tsv|jsonl?|ya?ml|xml|zip|tar|gz|py)$")
_WORTH_LISTING = 64  # With this many files to find in a folder, one listing beats asking for each.

Files = storage.PathLike | Iterable[storage.PathLike | bytes]
Route = tuple[str, ...]  # the real paths of the folders that led to one, and then its own


class FileKind(NamedTuple):
    """What messages call a reader's files and the reader, and the names that it looks for."""

    noun: str
    call: str
    suffixes: tuple[str, ...]


IMAGES = FileKind("image", "from_images", SUFFIXES)


def nfc(name: str) -> str:
    """One spelling for each accented letter: a Mac stores "é" as "e" and an accent."""
    return unicodedata.normalize("NFC", name)


def _spelled(path: str, part: str) -> str:
    """A part of a path as a local copy has it. A web address escapes spaces and accents."""
    return unquote(part) if path.startswith("http") else str(part)


class _RemoteEntry(NamedTuple):
    """As much of an os.DirEntry as a store has."""

    path: str
    folder: bool

    def is_file(self) -> bool:
        return not self.folder

    def is_dir(self) -> bool:
        return self.folder

    def is_symlink(self) -> bool:
        return False


@dataclasses.dataclass
class FolderWalk:
    """Lists images, or files of another `kind`, in sorted order, and notes what it passes over.

    Attributes:
        sized: Whether to keep to `SIZED_SUFFIXES`, and sort names as they are spelled.
        skipped: The real path of a folder to leave out.
        known: The versions of the remote files that it has met.
    """

    sized: bool = False
    skipped: str | None = None
    others: list[str] = dataclasses.field(default_factory=list)
    broken: list[str] = dataclasses.field(default_factory=list)
    loops: list[str] = dataclasses.field(default_factory=list)
    backups: list[str] = dataclasses.field(default_factory=list)
    known: KnownFiles = dataclasses.field(default_factory=KnownFiles)
    kind: FileKind = IMAGES
    _remote: dict[str, dict[str, _RemoteEntry]] = dataclasses.field(default_factory=dict)

    def top(self, folder: str) -> tuple[dict[str, list[str]], list[str], list[str]]:
        """The images in and below each sub-folder, by its name; those beside them; broken links."""
        route, entries = (os.path.realpath(folder),), list(self._entries(folder))
        broken = list(self.broken)
        routes = {path: self._enter(path, route) for path, is_folder in entries if is_folder}
        inside = {
            _spelled(path, os.path.basename(path)): self.below(path, inner)
            for path, inner in routes.items()
            if inner
        }
        return inside, [path for path, is_folder in entries if not is_folder], broken

    def below(self, folder: str, route: Route) -> list[str]:
        """The images in and below a folder."""
        images = []
        for path, is_folder in self._entries(folder):
            if not is_folder:
                images.append(path)
            elif inner := self._enter(path, route):
                images += self.below(path, inner)
        return images

    def _enter(self, folder: str, route: Route) -> Route | None:
        real = os.path.join(route[-1], os.path.basename(folder))
        if os.path.islink(folder):
            real = os.path.realpath(folder)
            if any(os.path.commonpath([real, passed]) == real for passed in route):
                self.loops.append(folder)
                return None
        if real == self.skipped:
            return None
        if is_leftover(folder, ("", *self.kind.suffixes)):
            self.backups.append(folder)
        return *route, real

    def _listing(self, folder: str) -> Mapping[str, os.DirEntry[str] | _RemoteEntry]:
        """A store is listed once, with all that is below the first folder that is asked for."""
        if not storage.is_url(folder):
            with os.scandir(folder) as listing:
                return {entry.name: entry for entry in listing}
        if (folder := folder.rstrip("/")) not in self._remote:
            found: dict[str, dict[str, _RemoteEntry]] = {}
            for path in self.known.listing(folder):
                is_folder, path = path.endswith("/"), path.rstrip("/")
                while len(path) > len(folder):
                    above, _, name = path.rpartition("/")
                    seen, entries = above in found, found.setdefault(above, {})
                    entries[_spelled(path, name)] = _RemoteEntry(path, is_folder)
                    if is_folder:
                        found.setdefault(path, {})
                    is_folder, path = True, "" if seen else storage.like(path, above)
            if not found:
                raise MissingDataError(f"{folder} is no folder, or holds no files. Check the path.")
            self._remote |= found
        return self._remote[folder]

    def _entries(self, folder: str) -> Iterable[tuple[str, bool]]:
        """(path, whether it is a folder) for folders and images. Only links need a system call."""
        suffixes = SIZED_SUFFIXES if self.sized else self.kind.suffixes
        names = sorted(entries := self._listing(folder))
        if not self.sized and not all(map(str.isascii, names)):
            names.sort(key=nfc)
        for name in names:
            entry, lower = entries[name], name.lower()
            if name[0] == "." or lower in _DESKTOP:
                continue
            try:
                is_file = entry.is_file()
                is_folder = not is_file and entry.is_dir()
            except OSError:  # Links that lead to each other.
                is_file = is_folder = False
            is_broken = not (is_file or is_folder) and entry.is_symlink()
            if is_folder or ((is_file or is_broken) and lower.endswith(suffixes)):
                yield entry.path, is_folder
            elif is_broken and not _NOTES.search(name):
                self.broken.append(entry.path)
            else:
                self.others.append(entry.path)

    def unread_pictures(self) -> str | None:
        """What to say of files that are pictures, but of a type that is not looked for."""
        unread = [path for path in self.others if path.lower().endswith(SUFFIXES + _OTHER_PICTURES)]
        if not unread or self.kind != IMAGES:
            return None
        types = sorted({os.path.splitext(path)[1].lower() for path in unread})
        remedy = (
            "Leave out `size`, or pass the files as a list."
            if set(types) <= set(SUFFIXES)
            else "Convert them to JPEG or PNG. Or pass them as a list, if Pillow opens them: for "
            "HEIC it does after pillow_heif.register_heif_opener()."
        )
        return f"{len(unread)} file(s) of type {', '.join(types)}, such as {unread[0]}. {remedy}"

    def report(self, folder: str) -> None:
        nouns, suffixes = f"{self.kind.noun}s", self.kind.suffixes
        if unread := self.unread_pictures():
            warn(f"from_images passes over {unread}")
        if self.loops:
            warn(f"{self.loops[0]} leads back to a folder above it, so it is not followed.")
        if self.broken:
            warn(f"{self.broken[0]} is a link to nothing, so any {nouns} behind it are missing.")
        if self.backups:
            warn(
                f"{self.backups[0]} is named as a backup or an unfinished download, but its "
                f"{nouns} are read. If they should not be, move it out. If they should, rename it."
            )
        if leftovers := [path for path in self.others if is_leftover(path, suffixes)]:
            warn(f"Skipped {len(leftovers)} backup(s) or partial download(s), like {leftovers[0]}.")
        if inner := [path for path in self.others if os.path.dirname(path) != folder]:
            log.warning(
                "Ignoring %d files that are not named as %s, such as %s.",
                len(inner),
                nouns,
                inner[0],
            )


def _absolute(path: Any, name: str) -> str:
    """The absolute form of a path given as text, bytes or a path object."""
    return storage.normalise(os.fsdecode(path) if isinstance(path, bytes) else path, name)


def folder_at(path: Any, name: str) -> str:
    """The absolute path of a folder that exists, or a URL."""
    if storage.is_url(path := _absolute(path, name)):
        if "*" in path:
            raise MissingDataError(f"{path} is a pattern. Pass the folder, or a list of files.")
        return path.rstrip("/")
    if not os.path.exists(path) and re.search(r"[*?]", path):
        raise MissingDataError(
            f"{path} is a pattern, not a folder. Pass the folder, or "
            f"sorted(glob.glob({path!r}, recursive=True))."
        )
    if os.path.isfile(path):
        raise DataError(f"{path} is not a folder. Pass the folder, or a list of files.")
    return existing(path, "folder")


def listed(files: Any, name: str, options: tuple[Any, ...] = ()) -> list[str]:
    """The absolute paths of a list or array of files, with the `options` of `storage.located`."""
    if isinstance(files, (set, frozenset)):
        files = sorted(files, key=str)
    if not isinstance(files, Iterable) or isinstance(files, Mapping) or hasattr(files, "columns"):
        raise ValueError(
            f"{name} must be a path or a list of files, not a {type(files).__name__}. From a table "
            "or a dict, pass the paths alone, and their labels as `labels`."
        )
    items = files.tolist() if isinstance(files, np.ndarray) else list(files)
    for at, item in enumerate(items):
        if not isinstance(item, (str, bytes, os.PathLike)) or (
            isinstance(item, bytes) and b"\0" in item
        ):
            raise ValueError(
                f"Item {at} of {name} is {item!r:.60}, not a path. Pass labels as `labels`, and "
                "files that are already in memory to from_arrays or from_dataset."
            )
    paths = [_absolute(item, name) for item in storage.located(items, *options)]
    if not paths:
        raise ValueError(f"{name} is an empty list. If it came from a glob, that matched nothing.")
    known: set[str] = set(remote := [path for path in paths if not path.startswith("/")])
    if remote:  # Any other that is missing is named when it is read.
        File.at(remote[0])
    for folder, count in collections.Counter(path.rpartition("/")[0] for path in paths).items():
        if count >= _WORTH_LISTING and os.access(folder + "/", os.R_OK):
            with os.scandir(folder + "/") as listing:
                known.update(e.path for e in listing if e.is_file(follow_symlinks=False))
    if missing := [path for path in paths if path not in known and not os.path.isfile(path)]:
        if os.path.isdir(missing[0]):
            raise DataError(f"{missing[0]} is a folder. Pass one folder, or a list of files.")
        more = f", like {len(missing) - 1} more of the {len(paths)} files" * (len(missing) > 1)
        raise MissingDataError(
            f"{missing[0]} does not exist{more}. Relative paths count from the current folder: "
            "join the files' folder to them."
        )
    return paths


def relative(paths: list[str], folder: str | None = None) -> list[str]:
    """The paths below `folder`; by default, below the deepest folder that holds them all."""
    # Not commonpath, which would drop a slash of "://".
    folder = folder or os.path.commonprefix([min(paths), max(paths)]).rpartition("/")[0]  # noqa: RUF071
    start = len(folder.rstrip("/"))
    return [nfc(_spelled(path, str(path)[start + 1 :])) for path in paths]


def paired(images: list[str], folder: str | None, masks: str, known: KnownFiles) -> list[str]:
    """Each image's mask: the file with its path but for the type, or else with just its name."""
    found = FolderWalk(known=known).below(masks, (os.path.realpath(masks),))
    by_path, by_name = collections.defaultdict(list), collections.defaultdict(list)
    for path, name in zip(found, relative(found, masks), strict=True):
        stem = os.path.splitext(name)[0]
        by_path[stem].append(path)
        by_name[os.path.basename(stem)].append(path)
    chosen, owners = [], dict[str, str]()
    for image, name in zip(images, relative(images, folder), strict=True):
        stem = os.path.splitext(name)[0]
        matches = by_path.get(stem) or by_name.get(os.path.basename(stem))
        if not matches:
            raise MissingDataError(
                f"{image} has no mask: {masks} holds no {os.path.basename(stem)}.png or the like. "
                "Add it, or pass a list of just the images that have one. If masks are named "
                "otherwise, pass `masks` as a list too."
            )
        if len(matches) > 1:
            raise DataError(
                f"The mask of {image} could be {matches[0]} or {matches[1]}. Remove one, or pass "
                "the images and `masks` as lists."
            )
        if (owner := owners.setdefault(matches[0], image)) != image:
            raise DataError(
                f"{matches[0]} could be the mask of {owner} or of {image}. Give the masks the same "
                "sub-folders and names as the images, or pass both as lists."
            )
        chosen.append(matches[0])
    return chosen


def check_masks(images: list[str], masks: list[str]) -> None:
    if len(masks) != len(images):
        raise ValueError(f"There are {len(images)} images but {len(masks)} masks.")
    if own := next((mask for image, mask in zip(images, masks, strict=True) if mask == image), ""):
        raise DataError(f"{own} would be its own mask. Pass the masks' folder or files as `masks`.")
    if lossy := next((mask for mask in masks if mask[-5:].lower().endswith(JPEG_SUFFIXES)), ""):
        warn(
            f"The mask {lossy} is a JPEG, whose losses make false class numbers along every edge. "
            "Save masks as PNG, or round their levels yourself."
        )
