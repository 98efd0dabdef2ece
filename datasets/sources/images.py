"""Image files in one folder a class."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from towerfeed.inputs.base import storage
from towerfeed.inputs.base.checks import existing, sides
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.pictures import picture
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import blank
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.sources.source import Keys, Reader, Source

_IMAGE_NAME = re.compile(r".*\.(avif|bmp|gif|jfif|jpe?g|p[bgp]m|png|tiff?|webp)", re.IGNORECASE)
_DESKTOP = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r")


def _visible(folder: str) -> list[str]:
    return [n for n in sorted(os.listdir(folder)) if n[0] != "." and n.lower() not in _DESKTOP]


def _files(folder: str) -> Iterator[str]:
    for path in (os.path.join(folder, name) for name in _visible(folder)):
        yield from _files(path) if os.path.isdir(path) else [path]


class ImageFolder(Source):
    """`classes[label]` is a class's folder, and `paths[row]` a row's file."""

    def __init__(self, folder: str, classes: list[str], image: Column) -> None:
        self.classes = classes
        self.paths: list[str] = []
        labels: list[int] = []
        others: list[str] = []
        for label, name in enumerate(classes):
            own = os.path.join(folder, name)
            for path in _files(own) if os.path.isdir(own) else ():
                (self.paths if _IMAGE_NAME.fullmatch(path) else others).append(path)
            labels += [label] * (len(self.paths) - len(labels))
        if not self.paths:
            raise DataError(
                f"{folder} has no images in sub-folders. Put each class's images in a folder of "
                f"its own, such as {os.path.join(folder, 'cat', '1.jpg')}."
            )
        if others:
            log.warning(
                "Ignoring %d files that are not named as images, such as %s.",
                len(others),
                others[0],
            )
        self._labels = np.array(labels, np.int32)
        super().__init__(folder, {"image": image, "label": Column((), np.int32)}, len(labels))

    def reader(self, keys: Keys) -> Reader:
        return contextlib.nullcontext(self._read)

    def _read(self, rows: np.ndarray) -> Batch:
        batch = blank(self.schema, len(rows)) | {"label": self._labels[rows]}
        height, width, channels = self.schema["image"].shape
        for at, path in enumerate(self.paths[row] for row in rows):
            check_cancelled()
            with open(existing(path), "rb") as file:
                batch["image"][at] = picture.decode(file.read(), path, (height, width), channels)
        return batch


def from_images(
    folder: storage.PathLike,
    size: int | tuple[int, int],
    *,
    channels: int = 3,
    classes: Sequence[str] | None = None,
) -> ImageFolder:
    """`image` (uint8 HWC, stretched to `size`) and `label`, from one sub-folder a class.

    Labels number the sorted folder names, or `classes`: pass the training set's `classes` to a
    test set that may lack one. `channels` is 3 for RGB or 1 for grey.
    """
    folder = existing(folder, "folder")
    if channels not in (1, 3):
        raise ValueError(f"channels must be 1 or 3, not {channels!r}.")
    found = [name for name in _visible(folder) if os.path.isdir(os.path.join(folder, name))]
    if classes is not None and (unknown := set(found) - set(classes)):
        raise DataError(f"{folder} has {sorted(unknown)}, which `classes` lacks. Add them to it.")
    image = Column((*sides("size", size), channels), np.uint8, "HWC")
    return ImageFolder(folder, list(found if classes is None else classes), image)
