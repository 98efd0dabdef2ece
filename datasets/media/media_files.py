"""Sound and video files, in folders or in a list."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from towerfeed.datasets.images import image_files, image_labels
from towerfeed.datasets.images.image_files import FileKind, Files
from towerfeed.datasets.images.image_labels import ImageList
from towerfeed.inputs.columns.local_files import LocalFiles
from towerfeed.inputs.columns.schema import Batch, Column, Role, Take
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files import storage, whole
from towerfeed.inputs.files.known_files import KnownFiles
from towerfeed.inputs.files.stores import base_name
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import paths_key, source_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source
from towerfeed.inputs.sources.taking import Asked, Runs, Stored, Taker, Takes

_EITHER = (".mp4", ".webm", ".mkv", ".3gp")
SOUNDS = FileKind(
    "sound",
    "from_audio",
    (
        *(
            ".wav",
            ".flac",
            ".mp3",
            ".ogg",
            ".opus",
            ".m4a",
            ".aac",
            ".aif",
            ".aiff",
            ".aifc",
            ".oga",
        ),
        *(".au", ".snd", ".caf", ".sph", ".w64", ".rf64", ".wma", ".amr", ".ac3", ".wv", ".ape"),
        *(".mka", ".m4b", ".mp2", ".weba", *_EITHER),
    ),
)
VIDEOS = FileKind(
    "video",
    "from_videos",
    (
        *_EITHER,
        *(".avi", ".mov", ".m4v", ".mpg", ".mpeg", ".flv", ".wmv", ".ogv", ".ts", ".mts", ".m2ts"),
        *(".gif", ".y4m", ".mxf", ".ivf"),
    ),
)
_MOST_ROW_BYTES = 2**24  # that a file counts as. Of a longer one, only a clip is read.


class MediaFiles(Source):
    """`paths[row]` is a row's file. A local one reaches a step unread, so it can seek in it."""

    def __init__(self, files: ImageList, key: str, role: Role) -> None:
        self.paths, self._labels, self.classes, _, self._folder, known = files
        self._key, self._known, sample = key, known or KnownFiles(), whole.spread(files.paths)
        self.lazy = not whole.is_remote(self.paths)
        if not self._folder and not self.lazy:
            self._known.expect(self.paths)
        self._sizes = whole.sizes(sample, self._known)
        schema = {key: Column((), object, role=role)}
        if self._labels is not None:
            if self._labels.dtype.kind in "iu":
                self._labels = self._labels.astype(np.int64)
            schema["label"] = Column(self._labels.shape[1:], self._labels.dtype)
        size = sum(min(size, _MOST_ROW_BYTES) for size in self._sizes) // len(sample)
        access = Access(How.ROWS, size, **{} if self.lazy else whole.REMOTE_ACCESS)
        name = self._folder or f"the list of {len(self.paths)} files from {self.paths[0]}"
        super().__init__(name, schema, len(self.paths), access)

    @functools.cached_property
    def fingerprint(self) -> str:
        """From the names below the folder, the labels, and the sizes of a few files."""
        names = "\0".join(image_files.relative(self.paths, self._folder))
        return fingerprint_of(list(self.schema), names, self._labels, self._sizes)

    def content_key(self) -> str:
        return source_key(self, paths_key(self.paths, self._known), self._labels)

    def origin(self, row: int) -> str:
        return self.paths[row]

    def reader(self, keys: Keys) -> Reader:
        def read(rows: np.ndarray) -> Batch:
            batch = {} if self._labels is None else {"label": self._labels[rows]}
            if self._key in self.names(keys):
                paths = [self.paths[row] for row in rows.tolist()]
                batch[self._key] = objects(list(whole.read_files(paths, self._known)))
            return batch

        return contextlib.nullcontext(read)

    def _taker(self, keys: Sequence[str], runs: Runs | None, stored: Stored) -> Taker:
        def take(asked: Asked) -> Takes:
            return {name: Take(tables[name], asked.rows) for name in asked.keys}

        tables = {self._key: LocalFiles(self.paths), "label": self._labels}
        return take


def _listed(path: Any, labels: Any, classes: Any, kind: FileKind, *options: Any) -> ImageList:
    classes, known = image_labels.class_names(classes), KnownFiles()
    if isinstance(path, (set, frozenset)) and labels is not None:
        raise ValueError(
            "A set has no order, so files cannot be matched with `labels`. Pass a list."
        )
    if isinstance(path, (str, bytes, os.PathLike)):
        named = base_name(text := os.fsdecode(path)).lower().endswith(kind.suffixes)
        if os.path.isdir(text) or not (os.path.isfile(text) or (named and "*" not in text)):
            if labels is not None:
                raise ValueError("`labels` go with a list of files, not a folder.")
            root = image_files.folder_at(storage.located(path, *options), "path")
            walk = image_files.FolderWalk(known=known, kind=kind)
            return image_labels.by_folder(root, classes, walk)._replace(folder=root, known=known)
        path = [path]
    paths = image_files.listed(path, "path", options)
    return image_labels.by_list(paths, labels, classes)._replace(known=known)


def from_audio(
    path: Files,
    labels: npt.ArrayLike | Iterable[str] | None = None,
    *,
    classes: Sequence[str] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> MediaFiles:
    """`audio`, each file's bytes for DecodeAudio, and an int64 `label`, as from_images gives them.

    Args:
        path: A folder with one sub-folder a class; or a flat folder, a file or a list of files.
        labels: For a list of files, a name or number for each.
        classes: The names that labels number; by default, those found, sorted.
    """
    files = _listed(path, labels, classes, SOUNDS, storage_options, download_dir, download_limit)
    return MediaFiles(files, "audio", Role.AUDIO)


def from_videos(
    path: Files,
    labels: npt.ArrayLike | Iterable[str] | None = None,
    *,
    classes: Sequence[str] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> MediaFiles:
    """`video`, each file's bytes for DecodeVideo, and an int64 `label`. See from_audio."""
    files = _listed(path, labels, classes, VIDEOS, storage_options, download_dir, download_limit)
    return MediaFiles(files, "video", Role.VIDEO)
