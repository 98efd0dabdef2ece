"""Photo files and their objects as one source, whichever format described them."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towerfeed.datasets.images.image_labels import ImageList
from towerfeed.datasets.images.images import EncodedImages
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.gather import gather_runs
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.roles import Categories
from towerfeed.inputs.columns.schema import Batch, Column, Role, Schema
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.mapped_index import LEAST_ROWS, mapped_index
from towerfeed.inputs.pictures import batch as pictures
from towerfeed.inputs.pictures.picture import Unreadable
from towerfeed.inputs.sources.content import source_key
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.source import Keys, Read, Source

KIND = "objects1"  # It changes whenever a parser would give other tables.
_CHECKED_AT_OPEN = 8  # photos. The others are checked as they are read.


def tables(
    paths: Sequence[str], rows: np.ndarray, about: dict[str, Any], **arrays: np.ndarray
) -> Index:
    """What a parser gives: flat arrays, as they are stored. docs/reference/annotations.md has them.

    Args:
        rows: The image of each object. They ascend, and `arrays` list the objects in their order.
        about: JSON values. They lie among the arrays, since lists of classes can be long.
    """
    arrays["offsets"] = offsets_of(np.bincount(rows, minlength=len(paths)))
    arrays["paths"] = np.frombuffer(os.fsencode("\0".join(paths)), np.uint8)
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    arrays.setdefault("ids", np.arange(len(paths)))
    return Index({}, {name: array.ravel() for name, array in arrays.items()})


def texts(name: str, values: Sequence[Any]) -> dict[str, np.ndarray]:
    """Two arrays that hold bytes of any lengths."""
    ends = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
    return {name: np.frombuffer(b"".join(values), np.uint8), f"{name}/offsets": ends}


class Annotated(Source):
    """Photos with their objects.

    Args:
        root: A path in the photos' store, with its options.
        parse: Gives the `tables`. It must pickle.
        key: If parsing takes long, a hash of all that decides the tables. They are then stored,
            and mapped by all ranks.
    """

    def __init__(self, name: str, root: str, parse: Callable[[], Index], key: str | None) -> None:
        self.name, self._parse, self._key = name, parse, key
        self._about = json.loads(self._arrays["about"].tobytes())
        paths = os.fsdecode(self._arrays["paths"].tobytes()).split("\0")
        self.paths = [storage.like(root, path) for path in paths]
        self._photos = EncodedImages(ImageList(self.paths), None)
        super().__init__(name, self._schema(), len(self.paths), self._photos.access)
        names, ids = self._about["classes"], self._about.get("category_ids")
        self.classes = names if ids is None else Categories(names, ids)
        for message in self._about.get("warnings", ()):
            warn(message)
        if self._sizes.any():
            self.read(np.arange(0, len(self), -(-len(self) // _CHECKED_AT_OPEN)))

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        rows, doing = LEAST_ROWS if self._key else 0, f"reading {self.name}"
        return mapped_index(rows, lambda: str(self._key), KIND, doing, self._parse).arrays

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._key:
            state.pop("_arrays", None)
        return state

    @property
    def _sizes(self) -> np.ndarray:
        """The recorded height and width of each photo, or zeros."""
        return self._arrays["sizes"].reshape(-1, 2)

    def _schema(self) -> Schema:
        mirror = self._about.get("mirror")
        of_objects = {
            "boxes": Column((None, 4), np.float32, role=Role.BOXES),
            "labels": Column((None,), np.int64, role=Role.OBJECTS, padding=-1),
            "crowd": Column((None,), bool, role=Role.OBJECTS),
            "difficult": Column((None,), bool, role=Role.OBJECTS),
            "keypoints": Column(
                (None, self._about.get("points", 0), 3),
                np.float32,
                role=Role.KEYPOINTS,
                mirror=tuple(mirror) if mirror else None,
            ),
            "masks": Column((None,), object, role=Role.INSTANCE_MASKS),
        }
        return {
            "image": Column((), object, role=Role.IMAGE),
            "image_id": Column((), object if "ids/offsets" in self._arrays else np.int64),
            "original_size": Column((2,), np.int64),
        } | {name: column for name, column in of_objects.items() if name in self._arrays}

    def origin(self, row: int) -> str:
        return self.paths[row]

    @functools.cached_property
    def _content(self) -> str:
        """A hash of the annotations, wherever they lie."""
        names = sorted(self._arrays.keys() - {"paths", "about"})
        return fingerprint_of(schema_parts(self.schema), *(self._arrays[name] for name in names))

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self._photos.fingerprint, self._content)

    def content_key(self) -> str:
        return source_key(self, self._photos.content_key(), self._content)

    def fact(self, fact: Fact) -> np.ndarray:
        """Counts of objects, and recorded sizes, need no photo."""
        if fact.name == "lengths" and all(self.schema[key].ragged for key in fact.keys):
            return np.diff(self._arrays["offsets"]).astype(fact.dtype)
        if fact.name == "sizes" and list(fact.keys) == ["image"] and self._sizes.all():
            return self._sizes[:, 0] << 32 | self._sizes[:, 1]
        return super().fact(fact)

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        def read(rows: np.ndarray) -> Batch:
            batch = {"original_size": self._sizes[rows]}
            if "image" in names or (needs_size and not batch["original_size"].all()):
                batch["image"] = photos(rows)["image"]
                batch["original_size"] = self._measured(rows, batch["image"], "image" in names)
            batch |= {name: self._column(name, rows) for name in names if name not in batch}
            if in_fractions:
                scale = np.tile(batch["original_size"][:, ::-1], 2)
                batch["boxes"].values[:] *= scale.repeat(batch["boxes"].lengths, 0)
            return {name: batch[name] for name in names}

        names = self.names(keys)
        in_fractions = "boxes" in names and self._about.get("fractions")
        needs_size = in_fractions or "original_size" in names
        with self._photos.reader(["image"]) as photos:
            yield read

    def _measured(self, rows: np.ndarray, files: np.ndarray, passed_on: bool) -> np.ndarray:
        """Upright sizes. Damage to files that are `passed_on` is left to the step that decodes."""
        (sizes, failures), recorded = pictures.sizes(files.tolist()), self._sizes[rows]
        for at, cause in failures.items():
            if not (passed_on or recorded[at].all()):
                raise Unreadable(self.paths[rows[at]], cause)
            sizes[at] = recorded[at]
        for at in np.flatnonzero(((sizes != recorded) & (recorded > 0)).any(1)).tolist():
            (height, width), (told_height, told_width) = sizes[at], recorded[at]
            cause = "Was the photo resized after it was annotated? Then scale its objects too, and"
            if (height, width) == (told_width, told_height):
                cause = (
                    "If the objects were drawn on the photo as it is stored, remove its EXIF "
                    "orientation. If they fit it upright,"
                )
            path = self.paths[rows[at]]
            entry = self._about["entry"].format(row=rows[at], stem=Path(path).stem)
            raise DataError(
                f"In {self.name}, {entry} has the width {told_width} and the height {told_height}, "
                f"but {path} is {width} wide and {height} high when upright. "
                f"{cause} correct the recorded size."
            )
        return sizes

    def _column(self, name: str, rows: np.ndarray) -> Any:
        if name == "image_id":
            is_text = self.schema[name].is_text
            return self._texts("ids", rows) if is_text else self._arrays["ids"][rows]
        firsts, column = self._arrays["offsets"][rows], self.schema[name]
        counts = self._arrays["offsets"][rows + 1] - firsts
        if column.is_text:
            places = np.arange(counts.sum()) + (firsts - offsets_of(counts)[:-1]).repeat(counts)
            return Ragged.from_lengths(counts, self._texts(name, places))
        values = self._arrays[name].reshape(-1, *column.shape[1:])
        return Ragged.from_lengths(counts, gather_runs(values, firsts, counts))

    def _texts(self, name: str, places: np.ndarray) -> np.ndarray:
        content, offsets = self._arrays[name].data, self._arrays[f"{name}/offsets"]
        spans = zip(offsets[places].tolist(), offsets[places + 1].tolist(), strict=True)
        return objects([bytes(content[start:stop]) for start, stop in spans])
