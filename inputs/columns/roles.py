"""Which column is the image, a mask or the label, and where an image's channels are."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from towerfeed.inputs.columns.schema import Column, Role, Schema, describe
from towerfeed.inputs.files.signatures import kind_of_bytes

OBJECT_ROLES = Role.BOXES, Role.KEYPOINTS, Role.INSTANCE_MASKS, Role.OBJECTS
# A role that no column declares goes to the first of these names that is there.
_RELEASED_NAMES = {
    Role.IMAGE: ("image", "images"),
    Role.MASK: ("segmentation",),
    Role.LABEL: ("label", "labels", "cls", "image/class/label"),
    Role.SPARE_IMAGE: ("spare_image",),
    Role.SPARE_LABEL: ("spare_label",),
}
# Sounds that `kind_of_bytes` does not know: CAF, AU, SPHERE, and MP3 without a tag.
_MAY_BE_SOUND = re.compile(rb"caff\0|\.snd\0|NIST_1A\n|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_PADDED_WITH_MINUS_ONE = ("index", "label", "spare_label", "part")  # if one signed integer a row


class Categories(list[str]):
    """A source's `classes`, with the id that COCO's file gives each. They are passed on as one."""

    def __init__(self, names: Iterable[str], ids: Iterable[int | str]) -> None:
        super().__init__(names)
        self.ids = list(ids)


def with_released_roles(schema: Schema) -> Schema:
    """`schema` with the roles and padding values that releases gave to columns by their names.

    Sources and steps do not keep the result: a column that is renamed would take these along.
    """
    schema, declared = dict(schema), {column.role for column in schema.values()}
    for role, names in _RELEASED_NAMES.items():
        free = [name for name in names if name in schema and schema[name].role is None]
        if free and role not in declared:
            schema[free[0]] = dataclasses.replace(schema[free[0]], role=role)
    for name in schema.keys() & _PADDED_WITH_MINUS_ONE:
        if not schema[name].shape and schema[name].dtype.kind == "i":
            schema[name] = dataclasses.replace(schema[name], padding=-1)
    return schema


def in_place_of(old: Column | None, new: Column) -> Column:
    """A column that replaces one of objects is one too, or steps would leave it behind."""
    if old is None or old.role not in OBJECT_ROLES or new.role or not new.ragged:
        return new
    if (old.shape, old.is_text) == (new.shape, new.is_text):
        return dataclasses.replace(old, dtype=new.dtype, lengths=new.lengths)
    return dataclasses.replace(new, role=old.role) if old.role is Role.OBJECTS else new


def shape_wanted(column: Column) -> str | None:
    """What the rows of a column with its role must be, if they are not."""
    shape, numbers = column.shape, column.dtype.kind in "biuf"
    fits, wanted = {
        Role.BOXES: (numbers and len(shape) < 3 and shape[-1:] == (4,), "[objects, 4] or [4]"),
        Role.KEYPOINTS: (numbers and shape[-1:] in ((2,), (3,)), "[..., 2] or [..., 3]"),
        Role.INSTANCE_MASKS: (
            len(shape) == (3 if numbers else 1) and column.layout != "HWC",
            "[objects, height, width], or COCO's JSON for each object",
        ),
    }.get(column.role or Role.OBJECTS, (shape, "one entry for each box"))
    return None if fits and not column.sparse else wanted


def column_with(schema: Schema, role: Role) -> str | None:
    """The name of the first column with this role."""
    return next((n for n, c in with_released_roles(schema).items() if c.role is role), None)


def named_as_mask(name: str) -> bool:
    """A guess, from a name such as "left_segmentation", "image/seg/encoded" or "mask.png"."""
    return bool(re.search(r"(?i)(?<![a-z])(seg(mentation)?|masks?)(?![a-z])", name))


def media_role(values: Any) -> Role | None:
    """AUDIO or VIDEO, if that is what the first rows of a column of bytes begin as."""
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in "SO":
        return None
    heads = [data[:512] for data in values[:8].tolist()]
    kinds = {"sound" if _MAY_BE_SOUND.match(head) else kind_of_bytes(head) for head in heads}
    return Role.AUDIO if "sound" in kinds else Role.VIDEO if "video" in kinds else None


def image_columns(schema: Schema) -> set[str]:
    """The columns of pictures, without masks of classes.

    One that has no role counts if it has a layout, or is uint8 and either has channels or is the
    column that a recipe would take.
    """
    schema = with_released_roles(schema)
    pictures = Role.IMAGE, Role.SPARE_IMAGE, Role.RECONSTRUCTION, Role.VIDEO
    found = {name for name, column in schema.items() if column.role in pictures}
    planes = [name for name, column in schema.items() if len(column.shape) in (2, 3)]
    for name in planes:
        column = schema[name]
        alone = len(planes) == 1 and not found and column.even
        channels = len(column.shape) == 3 and column.even and min(column.shape[::2]) <= 4
        alike = column.layout or (column.dtype == "uint8" and (channels or alone))
        if alike and column.role is None and not named_as_mask(name):
            found.add(name)
    return found


def image_key(schema: Schema) -> str:
    """The column that a recipe applies to: the image, or else the only one that could be."""
    if name := column_with(schema, Role.IMAGE):
        return name
    found = [name for name, column in schema.items() if len(column.shape) in (2, 3)]
    if len(found) != 1:
        raise ValueError(
            f"A recipe needs one image column, and the source has {describe(schema)}. "
            "Name the column 'image'."
        )
    return found[0]


def stored_layout(column: Column) -> str | None:
    """The declared layout, else the only one that gives at most four channels, or just one."""
    if len(column.shape) != 3:
        return "HWC" if len(column.shape) == 2 else None
    if None in column.shape[::2]:  # such as each object's points
        return column.layout
    first, last = column.shape[0] <= 4, column.shape[2] <= 4
    if first and last:
        first, last = column.shape[0] == 1, column.shape[2] == 1
    return column.layout or (None if first == last else "CHW" if first else "HWC")
