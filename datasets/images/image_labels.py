"""Images' class numbers, from the names of their folders or from a list."""

import collections
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.images.image_files import FolderWalk, nfc
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files.known_files import KnownFiles

_SPLIT = re.compile(r"(?i)(\w+_)?(train(ing)?|test(ing)?|val(id(ation)?)?|eval|dev)(\d{4}|_set)?")
_NUMBERED = re.compile(r"(\D*)(\d{1,18})")


class ImageList(NamedTuple):
    """Image files, with what goes with each, and the folder that they were found in."""

    paths: list[str]
    labels: np.ndarray | None = None
    classes: list[str] | None = None
    masks: list[str] | None = None
    folder: str | None = None
    known: KnownFiles | None = None


def class_names(classes: Any) -> list[str] | None:
    """The `classes` argument as a list of strings."""
    if classes is None:
        return None
    items = classes if np.iterable(classes) else [None]
    names = [name.decode() if isinstance(name, bytes) else name for name in items]
    if isinstance(classes, str) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"classes must be a list of names, not {classes!r:.100}.")
    if isinstance(classes, Mapping):
        for label, (name, number) in enumerate(classes.items()):
            if isinstance(number, (int, np.integer)) and number != label:
                warn(
                    f"Only the order of `classes` counts, so {name!r} has the label {label}, not "
                    f"{number}. Pass a list with each name at the place of its number."
                )
                break
    return (sorted if isinstance(classes, (set, frozenset)) else list)(map(str, names))


def _numbers(names: Sequence[str], classes: list[str], holder: str) -> list[int]:
    """Each name's place in `classes`: by its own spelling, or else by any Unicode form."""
    places = collections.defaultdict(list)
    for number, name in enumerate(classes):
        places[nfc(name)].append(number)
    if unknown := [name for name in names if nfc(name) not in places]:
        shown = f"{unknown[:20]}{' and more' * (len(unknown) > 20)}"
        raise DataError(f"{holder} has {shown}, which `classes` lacks. Add them to it.")
    numbers = []
    for name in names:
        alike = places[nfc(name)]
        alike = [number for number in alike if classes[number] == name] or alike
        if len(alike) > 1:
            raise ValueError(f"classes has {name!r} twice, so it has no one label. Rename one.")
        numbers.append(alike[0])
    return numbers


def _warn_of_numbers(classes: list[str]) -> None:
    parts = [match for name in classes if (match := _NUMBERED.fullmatch(name))]
    if len(parts) < len(classes) or len({part[1] for part in parts}) > 1:
        return
    by_number = [part[0] for part in sorted(parts, key=lambda part: int(part[2]))]
    for label, (name, expected) in enumerate(zip(classes, by_number, strict=True)):
        if name != expected:
            warn(
                f"Classes are sorted as text, so the class {name!r} has the label {label}. For "
                f"another order, pass classes=[{', '.join(map(repr, by_number[:3]))}, ...]."
            )
            return


def _warn_of_folders(folder: str, classes: list[str]) -> None:
    splits = [name for name in classes if _SPLIT.fullmatch(name)]
    training = [name for name in splits if "train" in name.lower()]
    if training and (len(splits) > len(training) or splits == classes):
        warn(
            f"The folders {', '.join(splits)} in {folder} have become classes. If they are "
            f"splits, pass one of them, such as {os.path.join(folder, training[0])}."
        )
    if [nfc(name) for name in classes] != sorted(set(map(nfc, classes))):
        warn(
            f"Some class names in {folder} are in the Unicode form that a Mac saves, and sort "
            "otherwise than in a copy made elsewhere, which would get other labels. Pass the same "
            "`classes` everywhere, or leave out `size`."
        )
    _warn_of_numbers(classes)


def by_folder(folder: str, classes: list[str] | None, walk: FolderWalk) -> ImageList:
    """The images in one sub-folder a class. If there are none, those in `folder`, unlabelled."""
    inside, beside, links = walk.top(folder)
    names, members, noun = list(inside), list(inside.values()), walk.kind.noun
    example = "1.jpg" if noun == "image" else f"1{walk.kind.suffixes[0]}"
    if beside and not any(members):
        if classes is not None:
            raise DataError(
                f"{folder} has no {noun}s in sub-folders, so `classes` names nothing. Put each "
                f"class's {noun}s in a folder of its own, or pass a list of files with `labels`."
            )
        walk.report(folder)
        return ImageList(beside)
    for link in links:
        if classes is None or nfc(os.path.basename(link)) in map(nfc, classes):
            raise MissingDataError(
                f"{link} is a link to nothing, so a class would be missing and the labels after "
                "it would shift. Mend the link, or remove it."
            )
    if not any(members):
        if unread := walk.unread_pictures():
            raise DataError(f"{folder} has no images that from_images looks for, but {unread}")
        other = f", only other files such as {walk.others[0]}" if walk.others else ""
        raise DataError(
            f"{folder} has no {noun}s{other}. Put each class's {noun}s in a folder of its own, "
            f"such as {os.path.join(folder, 'cat', example)}."
        )
    if classes is None:
        classes = names if walk.sized else sorted(set(map(nfc, names)))
        _warn_of_folders(folder, classes)
        if empty := [name for name, paths in zip(names, members, strict=True) if not paths]:
            warn(
                f"{os.path.join(folder, empty[0])} has no {noun}s, but counts as a class and "
                "takes a label. If it is none, move it out. If it is one, pass `classes`."
            )
    if beside:
        warn(
            f"{len(beside)} {noun}(s), such as {beside[0]}, lie beside the class folders and are "
            f"left out. To read {noun}s without labels, pass them as a list."
        )
    walk.report(folder)
    groups = sorted(zip(_numbers(names, classes, folder), members, strict=True), key=lambda g: g[0])
    labels = np.repeat([label for label, _ in groups], [len(paths) for _, paths in groups])
    return ImageList([p for _, paths in groups for p in paths], labels.astype(np.int32), classes)


def by_list(paths: list[str], labels: Any, classes: list[str] | None) -> ImageList:
    """Names are numbered in sorted order, or by `classes`. Numbers stay what they are."""
    if labels is None:
        if classes is not None:
            raise ValueError("With a list of files, `classes` needs `labels`, one for each file.")
        return ImageList(paths)
    if isinstance(labels, (str, bytes, dict, set)) or not np.iterable(labels):
        raise ValueError(f"labels must be a list or array, not {labels!r:.100}.")
    labels = np.asarray(labels) if hasattr(labels, "columns") else labels  # A table lists its keys.
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(values) != len(paths):
        raise ValueError(f"There are {len(paths)} files but {len(values)} labels. Give each one.")
    named = any(isinstance(value, (str, bytes)) for value in values)
    for path, value in zip(paths, values, strict=True):
        if named and not (isinstance(value, (str, bytes)) and value):
            raise DataError(f"{path} has the label {value!r}, where others have names. Name it.")
        if value is None or (isinstance(value, float) and value != value):
            raise DataError(f"{path} has the label {value!r}. Give it one, or leave it out.")
    if not named:
        return ImageList(paths, _numeric(values, paths, classes), classes)
    names = list(set(values))
    texts = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    if classes is None:
        classes = sorted(set(map(nfc, texts)))
        _warn_of_numbers(classes)
    number = dict(zip(names, _numbers(texts, classes, "`labels`"), strict=True))
    return ImageList(paths, np.array([number[value] for value in values], np.int32), classes)


def _numeric(values: list[Any], paths: list[str], classes: list[str] | None) -> np.ndarray:
    try:
        labels = np.array(values)
    except ValueError:
        raise ValueError(
            "labels has rows of several lengths. For several classes a file, give each file a row "
            "of 0s and 1s."
        ) from None
    if labels.dtype.kind not in "biuf":
        at = next((i for i, v in enumerate(values) if np.asarray(v).dtype.kind not in "biuf"), 0)
        raise ValueError(
            f"labels must be names or numbers, but {paths[at]} has {values[at]!r:.100}. Give it "
            "one name, or numbers."
        )
    if classes is not None and labels.ndim == 1:
        wrong = np.flatnonzero(~np.isin(labels, np.arange(len(classes))))
        if len(wrong):
            raise DataError(
                f"{paths[wrong[0]]} has the label {labels[wrong[0]]}, but the {len(classes)} "
                "`classes` count from 0. Pass the names themselves as `labels`."
            )
    if labels.dtype.kind == "f":
        narrow = labels.astype(np.float32)
        whole = labels == np.round(labels)
        return narrow if (narrow[whole] == labels[whole]).all() else labels
    return labels.astype(np.int32) if (labels.astype(np.int32) == labels).all() else labels
