"""COCO's JSON as tables. Polygons are passed over, and never become Python's numbers."""

import codecs
import contextlib
import itertools
import json
import re
from typing import Annotated, Any

import msgspec
import numpy as np

from towerfeed.datasets.detection import annotated
from towerfeed.datasets.detection.folders import Folders
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.signatures import refuse_pointer

Id = int | float | str
Side = Annotated[float, msgspec.Meta(ge=-1, le=2**31)] | None  # Tools write 0 or -1 for unknown.
MAX_POINTS = 2**10
_LARGEST = 2**31  # coordinate
_NONE = msgspec.Raw(b"[]")
_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE_PATTERNS = ("left|right", "(?<![a-z])[lr](?![a-z])", "^[lr]", "[lr]$")


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has no other name.
    height: Side = None
    width: Side = None


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    id: Any = None
    iscrowd: bool | float | None = None
    segmentation: msgspec.Raw = _NONE
    keypoints: msgspec.Raw = _NONE


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    keypoints: list[str | int] | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Object] | None = None
    categories: list[_Category] | None = None


def _document(file: File) -> _Document:
    refuse_pointer(file)
    content, decoder = file.read(), msgspec.json.Decoder(_Document, strict=False)
    try:
        try:
            return decoder.decode(content.removeprefix(codecs.BOM_UTF8))
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python writes NaN, which is no JSON. It becomes null.
            return decoder.decode(msgspec.json.encode(json.loads(content)))
    except msgspec.ValidationError as error:
        raise DataError(
            f"{file.path} does not hold COCO's objects: {error}. It needs `images`, and in each of "
            "`annotations` an `image_id`, a `category_id` and a `bbox` of four finite numbers. "
            "Read captions and other JSON with from_json."
        ) from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.path} is not JSON ({error}). Export it again.") from error


def _plain(given: Id) -> int | str:
    """Tables that went through pandas have 1.0 for 1."""
    if not isinstance(given, str) and given % 1 == 0 and abs(given) < 2**63:
        return int(given)
    return str(given)


def _category_order(category: _Category) -> tuple[int, Id]:
    with contextlib.suppress(ValueError):
        return 0, int(_plain(category.id))
    return 1, str(category.id)


class _Parser:
    def __init__(self, file: File) -> None:
        document, self.path = _document(file), file.path
        self.images, self.objects = document.images, document.annotations or []
        self.categories = sorted(document.categories or [], key=_category_order)
        self.warnings: list[str] = []

    def error(self, at: int, cause: str, remedy: str = "Correct it, or remove it.") -> DataError:
        own = "" if self.objects[at].id is None else f" (id {self.objects[at].id!r})"
        return DataError(f"{self.path}, annotations[{at}]{own}: {cause}. {remedy}")

    def places(self, field: str, among: str, ids: list[int | str]) -> np.ndarray:
        """For each object, the place of its `field` in `ids`. 7 and "7" are one id."""
        places: dict[Id, int] = {}
        for place, own in enumerate(ids):
            if places.setdefault(str(own), place) != place:
                raise DataError(f"{self.path} has the id {own!r} twice in `{among}`. Renumber one.")
            places[own] = place
        wanted = [getattr(each, field) for each in self.objects]
        found = np.fromiter(map(places.get, wanted, itertools.repeat(-1)), np.int64, len(wanted))
        for at in np.flatnonzero(found < 0).tolist():
            found[at] = places.get(str(_plain(wanted[at])), -1)
            if found[at] < 0:
                cause = f"its {field} {wanted[at]!r} is not in `{among}`"
                raise self.error(at, cause, "Add that there, or remove the annotation.")
        return found

    def names(self) -> list[str]:
        names = [image.file_name or image.coco_url or "" for image in self.images]
        if not names:
            raise DataError(f"{self.path} has no `images`. Export it again, with some.")
        if "" in names:
            raise DataError(f"{self.path}, images[{names.index('')}]: it needs a `file_name`.")
        return names

    def boxes(self) -> np.ndarray:
        numbers = itertools.chain.from_iterable([each.bbox for each in self.objects])
        boxes = np.fromiter(numbers, np.float64, 4 * len(self.objects)).reshape(-1, 4)
        for bad, cause in (
            (~(np.abs(boxes) < _LARGEST), "is not finite, or far too large"),
            (boxes[:, 2:] < 0, "has a negative width or height"),
        ):
            for at in np.flatnonzero(bad.any(1)).tolist():
                raise self.error(at, f"its bbox {list(self.objects[at].bbox)} {cause}")
        boxes[:, 2:] += boxes[:, :2]
        return boxes.astype(np.float32)

    def masks(self, order: np.ndarray) -> dict[str, np.ndarray]:
        found = [each.segmentation for each in self.objects]
        lacking = [at for at, text in enumerate(found) if len(text) < len("[[1,1,1,1]]")]
        for at in lacking:
            found[at] = _NONE
        if lacking and len(lacking) == len(found):
            raise self.error(0, "it has no `segmentation`, nor has any other", "Drop masks=True.")
        if lacking:
            cause = f"it has no `segmentation`, like {len(lacking) - 1} more"
            self.warnings.append(str(self.error(lacking[0], cause, "Their masks are empty.")))
        return annotated.texts("masks", [found[at] for at in order.tolist()])

    def point_names(self) -> list[str]:
        named = [category for category in self.categories if category.keypoints]
        for other in named:
            if other.keypoints != named[0].keypoints:
                raise DataError(
                    f"{self.path} gives the categories {named[0].name!r} and {other.name!r} "
                    "different `keypoints`. Give all one list of points, or each a file."
                )
        return [str(name).lower() for category in named[:1] for name in category.keypoints or ()]

    def keypoints(self, count: int) -> np.ndarray:
        """`count` points of each object, or with 0 as many as the first has. None are zeros."""
        decoder, points = msgspec.json.Decoder(list[float] | None, strict=False), None
        for at, each in enumerate(self.objects):
            try:
                numbers = decoder.decode(each.keypoints)
            except msgspec.ValidationError as error:
                raise self.error(at, f"its `keypoints` are not finite numbers ({error})") from error
            if not numbers:
                continue
            count = count or -(-len(numbers) // 3)
            if count > MAX_POINTS:
                raise self.error(at, f"its {count} points pass the limit of {MAX_POINTS}")
            if len(numbers) != 3 * count:
                cause = f"it has {len(numbers)} numbers for {count} points of x, y and visibility"
                raise self.error(at, cause)
            points = np.zeros((len(self.objects), 3 * count)) if points is None else points
            points[at] = numbers
        if points is None and (self.objects or not count):
            raise DataError(
                f"{self.path} has no `keypoints`. Drop keypoints=True, or pass a file that has "
                "them, such as COCO's person_keypoints_train2017.json."
            )
        points = np.zeros((0, 3 * count)) if points is None else points
        for at in np.flatnonzero(~(np.abs(points) < _LARGEST).all(1)).tolist():
            raise self.error(at, "its `keypoints` are not finite numbers")
        return points.astype(np.float32).reshape(-1, count, 3)


def _mirror(names: list[str]) -> list[int] | None:
    """For each point, the place of the one on the other side, or its own. None if none has one."""
    places = {name: place for place, name in enumerate(names)}
    order = list(range(len(names)))
    for pattern in _SIDE_PATTERNS:
        others = [re.sub(pattern, lambda side: _SIDES[side[0]], name) for name in names]
        for place, other in enumerate(others):
            order[place] = places.get(other, place) if order[place] == place else order[place]
    return order if len(places) == len(names) and order != sorted(order) else None


def parse(file: File, folder: str, masks: bool, keypoints: bool) -> Index:
    parser = _Parser(file)
    ids = [_plain(image.id) for image in parser.images]
    category_ids = [_plain(category.id) for category in parser.categories]
    names, rows = parser.names(), parser.places("image_id", "images", ids)
    order = np.argsort(rows, kind="stable")
    sizes = np.array([(image.height or 0, image.width or 0) for image in parser.images])
    arrays = {
        "sizes": sizes.round().clip(0).astype(np.int64),
        "boxes": parser.boxes()[order],
        "labels": parser.places("category_id", "categories", category_ids)[order],
        "crowd": np.array([bool(each.iscrowd) for each in parser.objects], bool)[order],
    }
    if any(isinstance(own, str) for own in ids):
        arrays |= annotated.texts("ids", [str(own).encode() for own in ids])
    else:
        arrays["ids"] = np.array(ids, np.int64)
    about = {
        "classes": [str(category.name) for category in parser.categories],
        "category_ids": category_ids,
        "entry": "images[{row}]",
        "warnings": parser.warnings,
    }
    if masks:
        arrays |= parser.masks(order)
    if keypoints:
        points = parser.point_names()
        arrays["keypoints"] = parser.keypoints(len(points))[order]
        about |= {"points": arrays["keypoints"].shape[1], "mirror": _mirror(points)}
        if not points:
            parser.warnings.append(
                f"The `categories` of {file.path} do not name their `keypoints`, so a flip cannot "
                "swap left and right points. List them there, as in 'left_eye' and 'right_eye'."
            )
    paths = Folders(folder).photos(folder, names, file.path)
    return annotated.tables(paths, rows, about, **arrays)
