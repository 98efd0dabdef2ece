"""Image files, in folders or in a list."""

import contextlib
import functools
import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from towerfeed.datasets.images import image_files, image_labels
from towerfeed.datasets.images.image_files import Files
from towerfeed.datasets.images.image_labels import ImageList
from towerfeed.inputs.base.checks import integer, sides
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files import storage, whole
from towerfeed.inputs.files.known_files import KnownFiles
from towerfeed.inputs.files.whole import read_files
from towerfeed.inputs.pictures import picture
from towerfeed.inputs.pictures.picture import Colour
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import paths_key, source_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source

_SAMPLED_BYTES = 2**21  # of files that are decoded to look at their alpha


class Images(Source):
    """`paths[row]` is a row's file, `mask_paths[row]` its mask's, and `classes[label]` a name."""

    def __init__(
        self,
        files: ImageList,
        background: Colour | None,
        image: Column,
        access: Access | None = None,
    ) -> None:
        self.paths, self._labels, self.classes, self.mask_paths, self._folder, known = files
        self._known = known or KnownFiles()
        if not self._folder and whole.is_remote(whole.spread(self.paths)):
            self._known.expect([*self.paths, *(self.mask_paths or ())])
        self._background, schema = background, {"image": image}
        if self._labels is not None:
            schema["label"] = Column(self._labels.shape[1:], self._labels.dtype)
        if self.mask_paths is not None:
            schema["segmentation"] = Column(image.shape[:2], image.dtype)
        name = self._folder or f"the list of {len(self.paths)} images from {self.paths[0]}"
        super().__init__(name, schema, len(self.paths), access)
        self._minds_alpha = background is None
        if self._minds_alpha:
            self._sample_alpha()

    def content_key(self) -> str:
        files = paths_key(self.paths, self._known), paths_key(self.mask_paths or [], self._known)
        return source_key(self, files, self._labels, self._background)

    def origin(self, row: int) -> str:
        return self.paths[row]

    def reader(self, keys: Keys) -> Reader:
        return contextlib.nullcontext(functools.partial(self._read, keys or self.schema))

    def _read(self, keys: Any, rows: np.ndarray) -> Batch:
        batch, numbers = {}, rows.tolist()
        if "image" in keys:
            batch["image"] = self._images([self.paths[row] for row in numbers])
        if self._labels is not None:
            batch["label"] = self._labels[rows]
        if self.mask_paths and "segmentation" in keys:
            batch["segmentation"] = self._masks([self.mask_paths[row] for row in numbers])
        return batch

    def _images(self, paths: list[str]) -> np.ndarray:
        raise NotImplementedError

    def _masks(self, paths: list[str]) -> np.ndarray:
        raise NotImplementedError

    def _sample_alpha(self) -> None:
        room = _SAMPLED_BYTES
        others = [p for p in self.paths if not p[-5:].lower().endswith(image_files.JPEG_SUFFIXES)]
        for path, size in zip(
            others := whole.spread(others), whole.sizes(others, self._known), strict=True
        ):
            if size <= room:
                room -= size
                with contextlib.suppress(DataError, OSError):
                    self._check_alpha(next(read_files([path], self._known)), path)

    def _check_alpha(self, data: bytes, path: str) -> None:
        if self._minds_alpha and picture.blank_without_alpha(data, path):
            self._minds_alpha = False
            warn(
                f"{path} is blank without its transparency, which is dropped. Pass a colour to lay "
                "such images over, such as background=(255, 255, 255)."
            )


class EncodedImages(Images):
    """Each file's bytes, for a recipe to decode."""

    def __init__(self, files: ImageList, background: Colour | None) -> None:
        sample = whole.spread(files.paths) + whole.spread(files.masks or [])
        self._sizes = whole.sizes(sample, files.known or KnownFiles())
        access = Access(How.ROWS, sum(self._sizes) // len(whole.spread(files.paths)))
        if whole.is_remote(sample):
            access = Access(How.ROWS, access.row_bytes, **whole.REMOTE_ACCESS)
        super().__init__(files, background, Column((), object), access)

    @functools.cached_property
    def fingerprint(self) -> str:
        """From the names below the folder, the labels, and the sizes of a few files."""
        names = "\0".join(image_files.relative(self.paths, self._folder))
        return fingerprint_of(list(self.schema), names, self._labels, self._sizes, self._background)

    def _images(self, paths: list[str]) -> np.ndarray:
        files = list(read_files(paths, self._known))
        if self._background is None:
            return objects(files)
        return objects([_flattened(data, self._background) for data in files])

    def _masks(self, paths: list[str]) -> np.ndarray:
        return objects(list(read_files(paths, self._known)))


def _flattened(data: bytes, background: Colour) -> bytes:
    """A file with alpha as a PNG without. Any other, even a damaged one, stays as it is."""
    if not data.startswith(picture.JPEG_START):
        with contextlib.suppress(picture.Unreadable), picture.opened(data) as stored:
            if stored.has_transparency_data:
                image, flat = picture.eight_bit(data, stored, background, 3), io.BytesIO()
                image.info.clear()  # It is upright now, whatever its tags said.
                image.save(flat, "PNG", compress_level=1)
                return flat.getvalue()
    return data


class SizedImages(Images):
    """Pixels, stretched to one size."""

    def _images(self, paths: list[str]) -> np.ndarray:
        height, width, channels = self.schema["image"].shape
        images = np.empty((len(paths), height, width, channels), np.uint8)
        files = read_files(paths, self._known, any_size=True)  # Only its pixels become a row.
        for image, path, data in zip(images, paths, files, strict=True):
            check_cancelled()
            image[:] = picture.decode(data, path, (height, width), channels, self._background)
            if not data.startswith(picture.JPEG_START) and (image == image[0, 0]).all():
                with contextlib.suppress(picture.Unreadable):  # It is past our limit of pixels.
                    self._check_alpha(data, path)
        return images

    def _masks(self, paths: list[str]) -> np.ndarray:
        height, width = self.schema["segmentation"].shape
        masks = np.empty((len(paths), height, width), np.uint8)
        for mask, path, data in zip(masks, paths, read_files(paths, self._known), strict=True):
            check_cancelled()
            classes = picture.decode_mask(data, path)
            if not 0 <= classes.min() <= classes.max() <= 255:
                raise DataError(
                    f"{path} has classes past 255. Leave out `size`, and resize in the recipe: "
                    "transforms.Compose(transforms.Resize(size), masks='segmentation')."
                )
            mask[:] = Image.fromarray(classes).resize((width, height), Image.Resampling.NEAREST)
        return masks


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _colour(background: Any) -> Colour:
    if not isinstance(background, (tuple, list, np.ndarray)) or len(background) != 3:
        raise ValueError(f"background must be (red, green, blue), not {background!r}.")
    red, green, blue = (integer("background", level, 0, 255) for level in background)
    return red, green, blue


def from_images(
    folder: Files,
    size: int | tuple[int, int] | None = None,
    *,
    channels: int = 3,
    classes: Sequence[str] | None = None,
    labels: npt.ArrayLike | Iterable[str] | None = None,
    masks: Files | None = None,
    background: tuple[int, int, int] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Images:
    """`image` and `label` from one sub-folder a class, or from a flat folder or a list of files.

    The source has `.paths`, and `.classes` where labels have names. A flat folder has no `label`.

    Args:
        size: Without it, `image` is each file's bytes, which a recipe decodes. With it, `image` is
            uint8 HWC, stretched to that side or (height, width).
        channels: With `size`, 3 for RGB or 1 for grey.
        classes: The names that labels number; by default, those found, sorted. Pass the training
            set's `classes` to a test set that may lack one.
        labels: For a list of files, a name or number for each.
        masks: Adds `segmentation`, from a folder of files named as the images, or from a list.
        background: The colour to lay transparent images over. Without it, alpha is dropped.
    """
    if channels not in (1, 3):
        raise ValueError(f"channels must be 1 or 3, not {channels!r}.")
    if channels == 1 and size is None:
        raise ValueError("channels=1 needs `size`: without it, a recipe decodes images as RGB.")
    shape = None if size is None else sides("size", size)
    colour = None if background is None else _colour(background)
    if size is not None and isinstance(classes, str):  # One letter a class, as in "0123456789".
        classes = list(classes)
    classes, root, mask_root = image_labels.class_names(classes), None, None
    options, known = (storage_options, download_dir, download_limit), KnownFiles()
    if _is_path(masks):
        mask_root = image_files.folder_at(storage.located(masks, *options), "masks")
    if _is_path(folder):
        if labels is not None or (masks is not None and mask_root is None):
            raise ValueError(
                "`labels` and a list of `masks` go with a list of files, not a folder."
            )
        root = image_files.folder_at(storage.located(folder, *options), "folder")
        skipped = mask_root and os.path.realpath(mask_root)
        walk = image_files.FolderWalk(size is not None, skipped, known=known)
        files = image_labels.by_folder(root, classes, walk)
    else:
        given = [
            value for value in (folder, labels, masks) if not (value is None or _is_path(value))
        ]
        if len(given) > 1 and any(isinstance(value, (set, frozenset)) for value in given):
            raise ValueError(
                "A set has no order, so files cannot be matched with `labels` or `masks`. "
                "Pass lists, in one order."
            )
        files = image_labels.by_list(image_files.listed(folder, "folder", options), labels, classes)
    paired: list[str] | None
    if mask_root is not None:
        paired = image_files.paired(files.paths, root, mask_root, known)
    else:
        paired = None if masks is None else image_files.listed(masks, "masks", options)
    if paired:
        image_files.check_masks(files.paths, paired)
    files = files._replace(masks=paired, folder=root, known=known)
    if shape is None:
        return EncodedImages(files, colour)
    return SizedImages(files, colour, Column((*shape, channels), np.uint8, "HWC"))
