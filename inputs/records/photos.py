"""Which columns `max_side` and `quality` change, and the change itself."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Batch, Role, describe
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.pictures import encode, picture
from towerfeed.inputs.pictures.batch import sizes as sizes_of
from towerfeed.inputs.pictures.picture import SAMPLED_ROWS, holds_pictures
from towerfeed.inputs.sources.source import Source


@dataclasses.dataclass(frozen=True)
class Shrinking:
    source: Source
    key: str
    masks: Sequence[str]
    max_side: int | None
    quality: int

    def __call__(self, batch: Batch, rows: np.ndarray) -> Batch:
        """The source's `rows`, with new photos and masks. Raises `picture.Unreadable`."""
        changed = {}
        for name in (self.key, *self.masks):
            pairs = zip(batch[name].tolist(), rows.tolist(), strict=True)
            changed[name] = objects([self._one(name, data, row) for data, row in pairs])
        return batch | changed

    def _one(self, name: str, data: bytes, row: int) -> bytes:
        def where() -> str:
            return f"{self.source.origin(row) or self.source.name} (row {row})"

        def check(data: bytes) -> None:
            if cause := picture.hidden_damage(data):
                warn(
                    f"{where()} is damaged ({cause}), which its new copy no longer shows to "
                    "`verify`. Replace it, or remove it, and convert again."
                )

        check_cancelled()
        try:
            if name != self.key:
                return encode.shrink_mask(data, max_side=self.max_side)
            return encode.reencode(data, max_side=self.max_side, quality=self.quality, check=check)
        except picture.Unreadable as error:
            named = where() if name == self.key else f"The mask {name!r} of {where()}"
            raise picture.Unreadable(named, error.cause) from error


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
        masks = [name for name in pictures if name == column_with(source.schema, Role.MASK)]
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
    if max_side:
        _warn_of_arrays(source, key, first[key], max_side)
    return Shrinking(source, key, masks if max_side else [], max_side, quality)


def _warn_of_arrays(source: Source, key: str, files: np.ndarray, max_side: int) -> None:
    sizes = {(height, width) for height, width in sizes_of(files.tolist())[0].tolist()}
    sizes = {size for size in sizes if max(size) > max_side}
    for name, column in source.schema.items():
        if len(column.shape) in (2, 3) and sizes & {column.shape[:2], column.shape[-2:]}:
            warn(
                f"max_side shrinks {key!r}, but the arrays in {name!r} keep their size, so the two "
                "will not line up. Leave out max_side, or store them as PNG files and pass masks=."
            )
