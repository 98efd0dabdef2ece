"""Photos with an XML file of boxes each, as in PASCAL VOC."""

import collections
import functools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerfeed.datasets.detection import annotated, folders
from towerfeed.datasets.detection.folders import Folders
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.lines import line_error
from towerfeed.inputs.sources.source import Source

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_PHOTOS, _ANNOTATIONS = ("JPEGImages", "images", "Images"), ("Annotations", "annotations")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _trees(store: Folders, paths: list[str]) -> Iterator[tuple[str, Any]]:
    xml = optional("defusedxml.ElementTree", "detection")
    for path, content in store.contents(paths):
        try:
            yield path, xml.fromstring(content)
        except (xml.ParseError, ValueError, LookupError) as error:
            raise DataError(
                f"{path} is not plain XML ({error}). Correct it, declare no entities, and save it "
                "as UTF-8."
            ) from error


def _text(element: Any, name: str) -> str:
    return "" if element is None else folders.nfc(element.findtext(name, "").strip())


def _size(path: str, tree: Any) -> list[int]:
    """Tools write 0, or nothing, for a side that they do not know."""
    sides = [_text(tree.find("size"), side) or "0" for side in ("height", "width")]
    if not all(re.fullmatch(r"\d{1,9}(\.\d*)?", side) for side in sides):
        raise DataError(f"{path} has the height and width {sides}. Correct them, or remove them.")
    return [round(float(side)) for side in sides]


def _objects(path: str, tree: Any) -> Iterator[tuple[str, bool, list[float]]]:
    """An object's own children count, and not those of its parts."""
    if tree.tag != "annotation":
        raise DataError(f"{path} holds <{tree.tag}>, not <annotation>. Export it as PASCAL VOC.")
    for number, each in enumerate(tree.findall("object"), 1):
        name, flag = _text(each, "name"), _text(each, "difficult")
        corners = [_text(each.find("bndbox"), corner) for corner in _CORNERS]
        try:
            left, top, right, bottom = box = list(map(float, corners))
        except ValueError:
            left, top, right, bottom = box = [math.nan] * 4
        if not all(abs(value) < 2**31 for value in box):
            cause = f"<bndbox> needs four finite numbers as {', '.join(_CORNERS)}, not {corners}"
        elif right < left or bottom < top:
            cause = f"<bndbox> {corners} has a negative width or height"
        elif len(each.findall("bndbox")) > 1:
            cause = "it has several <bndbox>, and each needs an <object> of its own"
        elif flag.lower() not in _FLAGS:
            cause = f"<difficult> must be 0 or 1, not {flag!r}"
        elif not name:
            cause = "it has no <name>"
        else:
            yield name, _FLAGS[flag.lower()], [left - 1, top - 1, right, bottom]
            continue
        raise DataError(f"{path}, object {number}: {cause}. Correct it, or remove it.")


def _parse(store: Folders, photos: list[str], files: list[str | None], others: list[str]) -> Index:
    sizes, found = np.zeros((len(photos), 2), np.int64), []
    annotated_rows = [row for row, path in enumerate(files) if path]
    for row, (path, tree) in zip(
        annotated_rows, _trees(store, list(filter(None, files))), strict=True
    ):
        sizes[row] = _size(path, tree)
        found += [(row, *each) for each in _objects(path, tree)]
    rows, names, difficult, boxes = zip(*found, strict=True) if found else [()] * 4
    every = {
        _text(each, "name") for _, tree in _trees(store, others) for each in tree.findall("object")
    }
    every = (every - {""}) | set(names)
    classes = list(CLASSES) if every <= set(CLASSES) else sorted(every)
    places = {name: place for place, name in enumerate(classes)}
    return annotated.tables(
        photos,
        np.array(rows, np.int64),
        {"classes": classes, "entry": "{stem}.xml"},
        sizes=sizes,
        boxes=np.array(boxes, np.float32),
        labels=np.array([places[name] for name in names], np.int64),
        difficult=np.array(difficult, bool),
    )


def _listed(store: Folders, path: str, folder: str) -> list[str]:
    """The photos in a list. A line may end with a class's flag, or with the photo's suffix."""
    photos, by_stem = [], collections.defaultdict(list)
    for photo in store.below(folder)[0]:
        by_stem[folders.nfc(os.path.splitext(photo[len(folder) + 1 :])[0])].append(photo)
    for number, line in folders.lines(path, store.read(path)):
        name = folders.nfc("/".join(folders.parts(line)))
        stems = name, re.sub(r"\s+(-1|0|1)$", "", name), os.path.splitext(name)[0]
        found = next((by_stem[stem] for stem in stems if stem in by_stem), [])
        if len(found) != 1:
            cause = f"{folder} has {len(found) or 'no'} photos named {name!r}"
            raise line_error(path, number, cause, "Give it just one, or remove the line.")
        photos += found
    return photos


def _split(store: Folders, split: str) -> tuple[list[str], str, str | None]:
    """The split's photos, their folder, and their list if they have one."""
    root, names = store.root, folders.spellings(split)
    lists, usual = f"{root}/ImageSets/Main", store.first(root, *_PHOTOS) or root
    if path := store.first(lists, *(f"{name}.txt" for name in names)):
        return _listed(store, path, usual), usual, path
    if folder := store.first(root, *names) or store.first(usual, *names):
        folder = store.first(folder, *_PHOTOS) or folder
        return store.below(folder)[0], folder, None
    known = [name[:-4] for name in store.listing(lists) if name.endswith(".txt")]
    if split in ("train", "trainval") and not known and (photos := store.unsplit(usual)):
        return photos, usual, None
    known = [name for name in known if "_" not in name] or known or list(store.listing(root))
    raise MissingDataError(
        f"{root} has neither ImageSets/Main/{split}.txt nor a folder {split}, but has "
        f"{', '.join(known[:20]) or 'nothing'}. Pass the folder that holds Annotations, such as "
        "VOCdevkit/VOC2012, and one of its splits."
    )


def from_voc(
    root: storage.PathLike,
    split: str = "trainval",
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """`image`, `image_id`, `original_size`, and each object's `boxes`, `labels` and `difficult`.

    Rows follow the split's list. `.classes` are VOC's 20 or, if there are others, the sorted names
    found in all splits.

    Args:
        root: The folder that holds Annotations, JPEGImages and ImageSets.
        split: A list in ImageSets/Main, or a folder of photos with their XML files.
    """
    root = storage.located(root, storage_options, download_dir, download_limit)
    store = Folders(root := storage.normalise(root, "root").rstrip("/"))
    if store.is_file(root):
        raise DataError(f"{root} is a file. Pass the folder that holds Annotations.")
    photos, folder, listed_in = _split(store, split)
    if not photos:
        raise MissingDataError(f"{listed_in or folder} has no photos. Check the split.")
    shared = store.first(root, *_ANNOTATIONS)
    above = root if folder == root else os.path.dirname(folder)
    place = store.first(above, *_ANNOTATIONS) or shared or folder
    stems = [os.path.splitext(photo[len(folder) :])[0] + ".xml" for photo in photos]
    tops = f"{place}/{os.path.basename(folder)}", place, folder
    files = [store.find(*(f"{top}{stem}" for top in tops)) for stem in stems]
    own = list(filter(None, files))
    if listed_in and None in files and not split.startswith("test"):
        raise MissingDataError(
            f"{listed_in} lists {photos[files.index(None)]}, but {place}{stems[files.index(None)]} "
            "does not exist. Add it, with no <object> if the photo has none, or remove the line."
        )
    folders.warn_if_unlabelled(photos, own, split, "Annotations/a.xml for JPEGImages/a.jpg")
    every = (path for path in store.below(shared or root)[1] if path.lower().endswith(".xml"))
    others = sorted(set(every) - set(own))  # All splits must number the classes alike.
    key = store.key(own + others, "voc", photos, files)
    parse = functools.partial(_parse, store, photos, files, others)
    return annotated.Annotated(f"the split {split} of {root}", root, parse, key)
