"""Photos with a text file of boxes each, as Ultralytics and Darknet train from."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerfeed.datasets.detection import annotated, folders
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.lines import line_error, quoted
from towerfeed.inputs.sources.source import Source

MAX_CLASSES = 2**20
_SPLITS = ("train", "val", "test")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_ROW = (
    "A line is a class number and then, as fractions of the picture, a box's centre, width and "
    "height, or a polygon's corners. For lines with keypoints, set kpt_shape in data.yaml."
)


def _settings(path: str, content: bytes) -> dict[str, Any]:
    yaml = optional("yaml", "detection")
    try:
        settings = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is not plain YAML ({error}). Correct it.") from error
    if not isinstance(settings, dict):
        raise DataError(f"{path} is no data.yaml, which has `train` and `names`. Pass its folder.")
    return settings


class _DataSet:
    """A folder, and what its data.yaml says if it has one."""

    def __init__(self, path: str) -> None:
        self.store = folders.Folders(path)
        self.root = os.path.dirname(path) if self.store.is_file(path) else path
        self.yaml = self._yaml_in_root() if self.root == path else path
        self.settings = _settings(self.yaml, self.store.read(self.yaml)) if self.yaml else {}

    def _yaml_in_root(self) -> str | None:
        if path := self.store.find(f"{self.root}/data.yaml"):
            return path
        names = sorted(set(self.store.listing(self.root).values()))
        found = [f"{self.root}/{name}" for name in names if name.endswith((".yaml", ".yml"))]
        found = [path for path in found if b"names" in self.store.read(path)]
        if len(found) > 1:
            raise DataError(f"{found[0]} and {found[1]} both describe data. Pass one of them.")
        return found[0] if found else None

    def photos(self, split: str) -> list[str]:
        names = folders.spellings(split)
        if given := next(filter(None, map(self.settings.get, names)), None):
            places = list(map(self._place, given if isinstance(given, list) else [given]))
        else:
            places = [self._usual_place(names)]
        photos = [photo for place in places for photo in self._photos_at(place)]
        if not photos:
            raise MissingDataError(f"{places[0]} has no photos. Check the path and the split.")
        return sorted(photos, key=folders.nfc)

    def _place(self, given: object) -> str:
        """The paths in a data.yaml are often those of another machine, or start with "../"."""
        root = self.settings.get("path") or "."
        if not isinstance(given, str) or not isinstance(root, str):
            raise DataError(f"{self.yaml} needs text as `path` and in each split. Add quotes.")
        meant = folders.join(folders.join(self.root, root), given)
        parts = [part for part in folders.parts(given) if part != ".."]
        # Its last part alone could be "images", with the photos of all splits below it.
        ends = ["/".join(parts[at:]) for at in range(max(1, len(parts) - 1))]
        paths = [meant, *(folders.join(self.root, end) for end in ends)]
        if given.startswith("../") and root == ".":  # Roboflow means the folder of data.yaml.
            paths.insert(0, paths[1])
        for path in paths:
            if self.store.exists(path):
                return path
        raise MissingDataError(
            f"{self.yaml} names {given!r}, but {meant} does not exist. Set its `path` to the "
            "data's folder, and give each split's photos from there."
        )

    def _usual_place(self, names: list[str]) -> str:
        for form in ("images/{}", "{}/images", "{}.txt", "{}"):
            if path := self.store.first(self.root, *map(form.format, names)):
                return path
        folder = self.store.first(self.root, "images") or self.root
        if names == ["train"] and self.store.unsplit(folder):
            return folder
        raise MissingDataError(
            f"{self.yaml or self.root} has no split {names[0]!r}: neither in a data.yaml, nor as "
            f"images/{names[0]}, {names[0]}/images or {names[0]}.txt. Check the path and the split."
        )

    def _photos_at(self, place: str) -> list[str]:
        if not self.store.is_file(place):
            return self.store.below(place)[0]
        names = [line for _, line in folders.lines(place, self.store.read(place))]
        return self.store.photos(os.path.dirname(place), names, place) if names else []

    def label_files(self, photos: list[str]) -> list[str | None]:
        """In `labels`, for the last folder named `images`, or else beside the photo."""
        stems = [os.path.splitext(photo)[0] + ".txt" for photo in photos]
        return [self.store.find("/labels/".join(s.rsplit("/images/", 1)), s) for s in stems]

    def warn_of_strays(self, photos: list[str], labels: list[str]) -> None:
        """Photos without labels, beside labels without photos, suggest names that differ."""
        folder = os.path.dirname(labels[0]) if 0 < len(labels) < len(photos) else ""
        other = "/images".join(folder.rsplit("/labels", 1))
        if other != folder and (listed := self.store.listing(other)):
            stems = {name.rpartition(".")[0] for name in listed}
            names = self.store.listing(folder).keys() - set(_NAME_FILES)
            if strays := sorted(n for n in names if n.endswith(".txt") and n[:-4] not in stems):
                warn(
                    f"{folder}/{strays[0]} is named as no photo is, like {len(strays) - 1} more, "
                    f"and {len(photos) - len(labels)} photos have no labels. Name them alike."
                )

    def classes(self, labels: list[str]) -> list[str] | None:
        """The names in data.yaml, or else in a file of their own."""
        path, names, count = self.yaml, self.settings.get("names"), self.settings.get("nc")
        tops = self.root, *map(os.path.dirname, labels[:1])
        own = self.store.find(*(f"{top}/{name}" for top in tops for name in _NAME_FILES))
        if names is None and own:
            path, names = own, {n - 1: name for n, name in folders.lines(own, self.store.read(own))}
        if isinstance(names, dict):
            names = {str(number): name for number, name in names.items()}
            names = [names.get(str(number)) for number in range(len(names))]
        if names is None:
            return list(map(str, range(min(count, MAX_CLASSES)))) if type(count) is int else None
        if type(names) is not list or not {str, int, float}.issuperset(map(type, names)):
            raise DataError(
                f"{path} must list the classes' names, numbered 0, 1, 2, ... with no gap. In YAML, "
                "put quotes round a name such as yes or no."
            )
        if type(count) is int and count != len(names):
            raise DataError(f"{path} has {len(names)} names, but nc: {count}. Correct one.")
        return list(map(str, names))

    def numbers_of_points(self) -> int:
        """How many numbers follow each box."""
        match self.settings.get("kpt_shape"):
            case None:
                return 0
            case [int(points), int(each)]:
                return points * each
        raise DataError(f"kpt_shape in {self.yaml} must be two numbers, such as [17, 3].")


def _objects(path: str, content: bytes, limit: int, points: int) -> Iterator[list[float]]:
    """Each line's class, then its corners as fractions."""
    for number, line in folders.lines(path, content):
        try:
            label, *values = map(float, line.split())
        except ValueError:
            raise line_error(path, number, f"{quoted(line)} is not numbers", _ROW) from None
        is_box = len(values) in (4, 4 + points)
        if not is_box and (points or len(values) < 6 or len(values) % 2):
            raise line_error(path, number, f"it has {len(values) + 1} numbers", _ROW)
        values = values[:4] if is_box else values
        if not all(-1 <= value <= 2 for value in values):  # Boxes may pass the edge a little.
            cause = f"{quoted(line)} has a value that is not finite, or is no fraction"
            raise line_error(path, number, cause, _ROW)
        if not (0 <= label < limit and label.is_integer()):
            cause = f"the class {line.split()[0]} is not one of 0 to {limit - 1}"
            raise line_error(path, number, cause, "Correct it, or add it to the names of classes.")
        if not is_box:
            xs, ys = values[::2], values[1::2]
            yield [label, min(xs), min(ys), max(xs), max(ys)]
            continue
        x, y, width, height = values
        if width < 0 or height < 0:
            raise line_error(path, number, "the box has a negative width or height", _ROW)
        yield [label, x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _parse(
    store: folders.Folders,
    photos: list[str],
    labels: list[str | None],
    others: list[str],
    classes: list[str] | None,
    points: int,
) -> Index:
    def read(paths: list[str]) -> Iterator[np.ndarray]:
        for path, content in store.contents(paths):
            yield np.array(list(_objects(path, content, limit, points))).reshape(-1, 5)

    limit = MAX_CLASSES if classes is None else len(classes)
    found = list(read(list(filter(None, labels))))
    table = np.concatenate([np.zeros((0, 5)), *found])
    rows = np.flatnonzero(list(map(bool, labels))).repeat(np.array(list(map(len, found)), int))
    if classes is None:
        highest = max(each[:, 0].max(initial=-1) for each in (table, *read(others)))
        classes = list(map(str, range(int(highest) + 1)))
    return annotated.tables(
        photos,
        rows,
        {"classes": classes, "fractions": True},
        sizes=np.zeros((len(photos), 2), np.int64),
        boxes=table[:, 1:].astype(np.float32),
        labels=table[:, 0].astype(np.int64),
    )


def from_yolo(
    path: storage.PathLike,
    split: str = "train",
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """`image`, `image_id`, `original_size`, and each object's `boxes` and `labels`.

    Rows follow the sorted photos. One whose label file is missing or empty has no object.

    Args:
        path: A data.yaml, or the folder that holds it or `images` and `labels`.
        split: A key of data.yaml, or the name of a folder or list of photos.
    """
    path = storage.located(path, storage_options, download_dir, download_limit)
    data = _DataSet(storage.normalise(path, "path").rstrip("/"))
    photos = data.photos(split)
    labels = data.label_files(photos)
    own, others = list(filter(None, labels)), list[str]()
    folders.warn_if_unlabelled(photos, own, split, "labels/train/a.txt for images/train/a.jpg")
    data.warn_of_strays(photos, own)
    if (classes := data.classes(own)) is None:  # All splits must agree on how many there are.
        for other in (name for name in _SPLITS if name not in folders.spellings(split)):
            with contextlib.suppress(MissingDataError):
                others += filter(None, data.label_files(data.photos(other)))
    arguments = photos, labels, others, classes, data.numbers_of_points()
    key = data.store.key(own + others, "yolo", arguments)
    parse = functools.partial(_parse, data.store, *arguments)
    return annotated.Annotated(f"the split {split} of {data.root}", data.root, parse, key)
