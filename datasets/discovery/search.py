"""Finds a data set's files under a folder, however they were saved or unpacked."""

import functools
import hashlib
import json
import os
import re
import shlex
import tarfile
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import numpy as np

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.catalog.registry import SplitNotFoundError
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.raw_files import RawFile, drain
from towerfeed.inputs.sources.derived import Mapped
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.subset import Subset

MAX_DEPTH = 5
MAX_FILES = 200_000
MAX_TAR_BYTES = 2**31

T = TypeVar("T")


def canonical(path: str) -> str:
    """A path without what browsers and unpackers vary: case, punctuation, "(1)", compression."""
    path = re.sub(r" ?\(\d+\)", "", path.lower().replace("\\", "/"))
    return re.sub(r"[._ -]+", "-", re.sub(r"\.(gz|bz2|xz)(?=/|$)", "", path))


def _ignored(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class Search:
    """The files under `data_dir`, which may also be one file, for the data set `dataset`.

    `archives` matches the canonical names of this split's own archives. A broken one is an
    error, while a broken archive of another name is none of our business.
    """

    def __init__(self, data_dir: storage.PathLike, dataset: str, archives: str = "$^") -> None:
        self.root, self._archives = storage.normalise(data_dir), archives
        folder = os.path.dirname(self.root) if os.path.isfile(self.root) else self.root
        self._command = (
            f"python -m towerfeed.datasets.{dataset} --download --data_dir={shlex.quote(folder)}"
        )
        # Other data sets, such as Fashion-MNIST, have the same file names.
        self.remedy = (
            f"Restore it or, if it is the official one, delete it and run: {self._command}"
        )

    @functools.cached_property
    def paths(self) -> list[str]:
        if storage.is_url(self.root):
            return [os.path.join(self.root, name) for name in storage.names(self.root)]
        if not os.path.exists(self.root):
            raise MissingDataError(
                f"data_dir {self.root} does not exist. Check the path, or run: {self._command}"
            )
        paths, seen = [self.root] if os.path.isfile(self.root) else [], 0
        for folder, folders, files in os.walk(self.root, followlinks=True):
            deep = folder[len(self.root) :].count(os.sep) >= MAX_DEPTH
            folders[:] = [] if deep else sorted(name for name in folders if not _ignored(name))
            paths += [os.path.join(folder, name) for name in sorted(files) if not _ignored(name)]
            if (seen := seen + len(files) + 1) > MAX_FILES:
                raise DataError(
                    f"{self.root} holds over {MAX_FILES} files. Set data_dir closer to the data."
                )
        return paths

    def file(self, path: str, member: str | None = None, content: bytes | None = None) -> RawFile:
        return RawFile(path, member, self.remedy, content)

    def loose(self, pattern: str) -> list[RawFile]:
        """Files whose canonical path ends with a match of `pattern`."""
        return [self.file(path) for path in self.paths if _matches(pattern, path)]

    def find(self, pattern: str) -> list[RawFile]:
        """As `loose`, with the members of zip archives that have not been unpacked."""
        found = self.loose(pattern)
        unpacked = {canonical(file.path) for file in found}
        for archive in self.loose(r".*-zip"):
            for name in self.members(archive):
                file, stem = self.file(archive.path, name), os.path.splitext(archive.path)[0]
                places = [file.unpacked_path, os.path.join(stem, name)]
                if any(_matches(pattern, p) for p in places) and not unpacked & set(
                    map(canonical, places)
                ):
                    found.append(file)
        return found

    def find_in_tars(self, pattern: str) -> list[RawFile]:
        """Members of this data set's tar archives. Reading those is slow, so it comes last."""
        found, room = [], MAX_TAR_BYTES
        for archive in filter(self.is_own, self.loose(r".*-(tar|tgz)")):
            try:
                with archive.open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
                    for member in tar:
                        if member.isfile() and _matches(pattern, member.name):
                            if (room := room - member.size) < 0:
                                raise DataError(f"{archive.name} holds over 2 GiB. Unpack it.")
                            content = tar.extractfile(member).read()  # type: ignore[union-attr]
                            found.append(self.file(archive.path, member.name, content))
                    drain(stream)
            except tarfile.TarError as error:
                raise DataError(
                    f"{archive.name} is damaged or cut short ({error}). {self.remedy}"
                ) from error
        return found

    def is_own(self, archive: RawFile) -> bool:
        return archive.path == self.root or _matches(
            f".*({self._archives}).*", os.path.basename(archive.path)
        )

    def members(self, archive: RawFile) -> list[str]:
        try:
            return archive.members()
        except DataError:
            if self.is_own(archive):
                raise
            return []

    def not_found(self, split: str, expected: str) -> SplitNotFoundError:
        names = [os.path.relpath(path, self.root) for path in self.paths]
        held = ", ".join(names[:8]) + ", ..." * (len(names) > 8) or "no files"
        if any(".tfrecord-" in name for name in names):
            held += " (records count only in data_dir itself, with their manifest)"
        return SplitNotFoundError(
            f"{self.root} has no {split} data: expected converted records, or {expected}. "
            f"It holds {held}. Check data_dir and the file names, or run: {self._command}"
        )

    def complete(self, roles: dict[str, list[RawFile]]) -> bool:
        """Whether each of the files that go together is there; an error if only some are."""
        missing = [role for role, files in roles.items() if not files]
        if missing and len(missing) < len(roles):
            present = next(files[0] for files in roles.values() if files)
            raise MissingDataError(
                f"{present.name} is there, but is no use without {', '.join(missing)}. "
                f"Put the missing files beside it, or run: {self._command}"
            )
        return not missing


def _matches(pattern: str, path: str) -> bool:
    hidden = _ignored(os.path.basename(path))
    return not hidden and re.search(f"(^|/)({pattern})$", canonical(path)) is not None


def the_same(
    candidates: Sequence[T], name: Callable[[T], str], content: Callable[[T], object]
) -> T:
    """The first candidate, if all are copies of the same data."""
    for other in candidates[1:]:
        if content(other) != content(candidates[0]):
            raise DataError(
                f"{name(candidates[0])} and {name(other)} hold different data, and either could "
                "be meant. Set data_dir to the folder or file of the one that you want."
            )
    return candidates[0]


def the_one(sources: Sequence[Source]) -> Source:
    return the_same(sources, lambda source: source.name, lambda source: source.fingerprint)


def find_prepared(
    search: Search,
    names: Collection[str],
    split: str,
    schema: Schema,
    convert: Callable[[Batch], Batch],
) -> list[Source]:
    """`split` of each data set with one of `names` that TFDS prepared, in the raw files' order."""
    sources: list[Source] = []
    for file in search.loose("dataset-info-json"):
        try:
            info = json.loads(file.read(2**30))
            wanted = info["name"] in names and split in [part["name"] for part in info["splits"]]
        except (ValueError, LookupError, TypeError):
            continue
        if wanted:
            from towerfeed.datasets.shards.tfds import from_tfds

            stored = from_tfds(os.path.dirname(file.path), split)
            if not stored.access.fits:
                raise DataError(f"{stored.name} is too large for {info['name']}. Use from_tfds.")
            if not info.get("disableShuffling"):
                stored.in_memory()
                stored = Subset(stored, _places(split, len(stored)), keep_index=False)
            sources.append(Mapped(stored.name, schema, convert, stored))
    return sources


def _places(split: str, count: int) -> np.ndarray:
    """Where each raw row went. TFDS sorts rows by the MD5 of the split's name and row number."""
    keys = [
        hashlib.md5(f"{split}{row}".encode(), usedforsecurity=False).digest()
        for row in range(count)
    ]
    return np.argsort(sorted(range(count), key=keys.__getitem__))
