"""Which columns `max_side` and `quality` change, and the change itself."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import column_with, with_released_roles
from towerfeed.inputs.columns.schema import Batch, Role, describe
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.pictures import coco_masks, encode, picture
from towerfeed.inputs.pictures.batch import sizes as sizes_of
from towerfeed.inputs.pictures.picture import SAMPLED_ROWS, holds_pictures
from towerfeed.inputs.sources.source import Source

_FOLLOWING = (Role.BOXES, Role.KEYPOINTS, Role.INSTANCE_MASKS)
_OF_OBJECTS = re.compile(r"(?i)box|keypoint|landmark")


@dataclasses.dataclass(frozen=True)
class Shrinking:
    source: Source
    key: str
    masks: Sequence[str]
    max_side: int | None
    quality: int
    objects: Sequence[str] = ()

    def __call__(self, batch: Batch, rows: np.ndarray) -> Batch:
        """The source's `rows`, with new photos and what follows them. Raises DataError."""
        changed = {}
        for name in (self.key, *self.masks):
            pairs = zip(batch[name].tolist(), rows.tolist(), strict=True)
            changed[name] = objects([self._one(name, data, row) for data, row in pairs])
        if self.objects:
            old, new = (sizes_of(each[self.key].tolist())[0] for each in (batch, changed))
            changed |= {n: self._scaled(n, batch[n], old, new, rows) for n in self.objects}
        return batch | changed

    def _where(self, row: int) -> str:
        return f"{self.source.origin(row) or self.source.name} (row {row})"

    def _scaled(
        self, name: str, given: Any, old: np.ndarray, new: np.ndarray, rows: np.ndarray
    ) -> Any:
        """A column of boxes, points or COCO's masks, for photos that had the sizes `old`."""
        column, count = self.source.schema[name], len(rows)
        values = np.array(given.values if column.ragged else given)
        places = np.arange(count).repeat(given.lengths if column.ragged else 1)
        if column.role is Role.INSTANCE_MASKS:
            for at in np.ndindex(values.shape):
                place = places[at[0]]
                try:
                    values[at] = _scaled_mask(values.item(at), old[place], new[place])
                except (ValueError, TypeError) as error:
                    where = self._where(int(rows[place]))
                    raise DataError(f"A mask of {where} is not COCO's: {error}.") from error
        else:
            scale = (new / old)[places, ::-1].reshape(-1, *[1] * (values.ndim - 2), 2)
            scale = np.tile(scale, 2) if column.role is Role.BOXES else scale
            scaled = values[..., : scale.shape[-1]] * scale
            values[..., : scale.shape[-1]] = scaled if column.dtype.kind == "f" else scaled.round()
        return Ragged(values, given.offsets) if column.ragged else values

    def _one(self, name: str, data: bytes, row: int) -> bytes:
        def check(data: bytes) -> None:
            if cause := picture.hidden_damage(data):
                warn(
                    f"{self._where(row)} is damaged ({cause}), which its new copy no longer shows "
                    "to `verify`. Replace it, or remove it, and convert again."
                )

        check_cancelled()
        try:
            if name != self.key:
                return encode.shrink_mask(data, max_side=self.max_side)
            return encode.reencode(data, max_side=self.max_side, quality=self.quality, check=check)
        except picture.Unreadable as error:
            start = "" if name == self.key else f"The mask {name!r} of "
            raise picture.Unreadable(start + self._where(row), error.cause) from error


def _scaled_mask(text: bytes, old: np.ndarray, new: np.ndarray) -> bytes:
    """Polygons are scaled, and run lengths become those of the nearest pixels."""
    if (old == new).all():
        return text
    if isinstance(mask := json.loads(text), dict):
        pixels = Image.fromarray(coco_masks.decode(text, (int(old[0]), int(old[1]))))
        flat = np.asarray(pixels.resize(new[::-1].tolist(), Image.Resampling.NEAREST)).ravel("F")
        ends = np.flatnonzero(np.diff(flat, prepend=0, append=2))
        mask = {"size": new.tolist(), "counts": np.diff(ends, prepend=0).tolist()}
    else:
        scale = (new / old)[::-1]
        mask = [(each * np.resize(scale, len(each))).round(3).tolist() for each in mask]
    return json.dumps(mask, separators=(",", ":")).encode()


def shrinking(
    source: Source,
    key: str | None,
    masks: str | Sequence[str] | None,
    max_side: int | None,
    quality: int | None,
) -> Shrinking | None:
    """Checks `write_records`' arguments of the same names. None if bytes stay as they are."""
    if max_side is None and quality is None:
        return None
    max_side = None if max_side is None else integer("max_side", max_side, 1)
    quality = encode.DEFAULT_QUALITY if quality is None else integer("quality", quality, 1, 100)
    encoded = [name for name, c in source.schema.items() if c.is_text and not c.shape]
    with source.open(encoded) as read:
        first = read(np.arange(min(len(source), SAMPLED_ROWS))) if encoded else {}
    pictures = [name for name in encoded if holds_pictures(first[name])]
    if masks is None:
        roles = with_released_roles(source.schema)
        masks = [name for name in pictures if roles[name].role is Role.MASK]
    masks = [masks] if isinstance(masks, str) else list(masks)
    if key is None:
        found, image = (
            [n for n in pictures if n not in masks],
            column_with(source.schema, Role.IMAGE),
        )
        found = [image] if image in (found or encoded) else found
        key = found[0] if len(found) == 1 else None
    if key is None or key in masks or not {key, *masks} <= set(encoded):
        raise ValueError(
            f"max_side and quality need one column of encoded photos, and {source.name} has "
            f"{describe(source.schema)}. Name it with key=, and any columns of encoded masks with "
            "masks=. from_images gives encoded photos when it has no size."
        )
    if max_side and (others := [name for name in pictures if name not in (key, *masks)]):
        warn(
            f"max_side shrinks {key!r}, but the pictures in {others[0]!r} keep their size. If they "
            f"are masks, pass masks={[*masks, *others]!r}."
        )
    if not max_side:
        return Shrinking(source, key, [], None, quality)
    declared = {name: column.role for name, column in source.schema.items()}
    followed = declared[key] is Role.IMAGE or Role.IMAGE not in declared.values()
    moving = [name for name, role in declared.items() if followed and role in _FOLLOWING]
    _warn_of_arrays(source, key, first[key], max_side)
    return Shrinking(source, key, masks, max_side, quality, moving)


def _warn_of_arrays(source: Source, key: str, files: np.ndarray, max_side: int) -> None:
    sizes = {(height, width) for height, width in sizes_of(files.tolist())[0].tolist()}
    sizes = {size for size in sizes if max(size) > max_side}
    for name, column in source.schema.items():
        if len(column.shape) in (2, 3) and sizes & {column.shape[:2], column.shape[-2:]}:
            warn(
                f"max_side shrinks {key!r}, but the arrays in {name!r} keep their size, so the two "
                "will not line up. Leave out max_side, or store them as PNG files and pass masks=."
            )
        elif column.shape and not (column.role or column.is_text) and _OF_OBJECTS.search(name):
            warn(
                f"max_side shrinks {key!r}, but not {name!r}. If that is in pixels, leave out "
                "max_side. Only the objects of from_coco, from_yolo and from_voc are scaled."
            )
