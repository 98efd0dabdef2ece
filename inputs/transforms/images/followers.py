"""Which columns follow an image: those that Compose names, and those whose roles say so."""

from __future__ import annotations

import dataclasses
import re

import numpy as np

from towerfeed.inputs.base.limits import MAX_CHANNELS
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import OBJECT_ROLES, column_with, shape_wanted
from towerfeed.inputs.columns.schema import Column, Role, Schema
from towerfeed.inputs.transforms.transform import BindContext, Target

_COCO_PAIRS = [(left, left + 1) for left in range(1, 17, 2)]
_BOX_NAME = re.compile(r"(?i)(?<![a-z])(b|bnd|bounding)?box(es)?(?![a-z])")
_POINT_NAME = re.compile(r"(?i)(?<![a-z])((key)?point|landmark|joint|kpt)s?(?![a-z])")


def declared_objects(schema: Schema, image: str) -> Schema:
    """The columns whose roles tie them to this image."""
    main = column_with(schema, Role.IMAGE) or image
    return {
        name: column
        for name, column in schema.items()
        if column.role in OBJECT_ROLES
        and image == (column.picture if column.picture in schema else main)
    }


def object_columns(context: BindContext, image: str) -> Schema:
    """All the columns of an image's objects, each with its role."""
    schema, target = context.schema, context.target
    roles = dict.fromkeys(target.objects, Role.OBJECTS)
    roles |= {n: Role.INSTANCE_MASKS for n in target.masks if _instances(context, image, n)}
    roles |= {target.boxes: Role.BOXES} if target.boxes else {}
    roles |= {target.keypoints: Role.KEYPOINTS} if target.keypoints else {}
    found = declared_objects(schema, image)
    for name, role in roles.items():
        if role is not Role.OBJECTS or name not in found:
            found[name] = dataclasses.replace(schema[name], role=role)
    for name, column in found.items():
        if wanted := shape_wanted(column):
            raise ValueError(
                f"{name!r} has rows of {column}, but to follow an image they must be {wanted}. "
                "Reshape it in MapRows first."
            )
        if name == target.boxes:
            column = dataclasses.replace(column, box_format=target.box_format)
        elif column.role is Role.KEYPOINTS:
            column = dataclasses.replace(column, mirror=_mirror(name, schema[name], target))
        found[name] = dataclasses.replace(column, picture=image)
    for role in Role.BOXES, Role.KEYPOINTS:
        if len(both := [name for name, column in found.items() if column.role is role]) > 1:
            raise ValueError(
                f"{both[0]!r} and {both[1]!r} are both the {role.name.lower()} of {image!r}, and "
                "steps move only one such column. Drop the other, with source.select or in MapRows."
            )
    return found


def _instances(context: BindContext, image: str, name: str) -> bool:
    """Whether one of `masks` has a mask for each object, and not a class for each pixel."""
    column = context.schema[name]
    if column.role is Role.INSTANCE_MASKS or name in context.target.objects:
        return True
    if column.is_text or len(column.shape) != 3:
        return column.is_text and len(column.shape) == 1
    count, height, width = column.shape
    sides = height and width and (width > MAX_CHANNELS or context.schema[image].even)
    return count is None and bool(sides or width is None)


def _mirror(name: str, column: Column, target: Target) -> tuple[int, ...] | None:
    pairs = target.keypoint_pairs
    if pairs is None and column.role is Role.KEYPOINTS:
        return column.mirror
    count = column.shape[-2] if len(column.shape) > 1 else None
    order = list(range(count or 0))
    for left, right in _COCO_PAIRS if pairs is None and count == 17 else pairs or ():
        if max(left, right) >= len(order):
            raise ValueError(
                f"keypoint_pairs has {left, right}, but {name!r} has rows of {column}. "
                "Number each object's points from 0."
            )
        order[left], order[right] = right, left
    return tuple(order) or None


def refuse_followers(context: BindContext, image: str, step: str, remedy: str) -> None:
    """For a step that moves only pixels and masks of classes."""
    columns = object_columns(context, image)
    moving = [name for name, column in columns.items() if column.role is not Role.OBJECTS]
    if moving := [*moving, *context.target.images]:
        raise ValueError(f"{step} cannot take {moving[0]!r} along with {image!r}. {remedy}")


def warn_of_unnamed_objects(context: BindContext, image: str) -> set[str]:
    """Warns of columns that look like boxes or points and do not follow. Gives their names."""
    left = set()
    for name, column in context.schema.items():
        shape = column.shape
        known = column.role or name in (*context.target.followers, *context.keys, image)
        if known or column.dtype.kind not in "iuf" or column.sparse or not shape:
            continue
        floats = column.ragged and column.dtype.kind == "f" and not column.any_size
        points = len(shape) == 3 and shape[-1] in (2, 3)
        if _BOX_NAME.search(name) or (floats and shape[1:] == (4,)):
            argument = f"boxes={name!r}, box_format=..."
        elif _POINT_NAME.search(name) or (floats and points and shape[1] <= 256):
            argument = f"keypoints={name!r}"
        else:
            continue
        left.add(name)
        key = f"key={context.target.key!r}, " if context.target.key else ""
        warn(
            f"The recipe moves the pixels of {image!r} but not {name!r}, so they will not line up. "
            f"To move them together, give Feed recipe=transforms.Compose(steps, {key}{argument})."
        )
    return left


def check_sampled_boxes(context: BindContext, name: str, box_format: str) -> None:
    """Warns if the first boxes of a column that Compose names cannot be of this format."""
    values = rows[name] if len(rows := context.sample()) else np.zeros(0)
    boxes = (values.values if isinstance(values, Ragged) else values).reshape(-1, 4)
    if 0 < boxes.max(initial=0) <= 1 and (boxes % 1).any():
        warn(
            f"The first boxes of {name!r} lie between 0 and 1, but steps take pixels. Multiply "
            "them by the image's width and height, in MapRows after Decode()."
        )
    elif box_format == "xyxy" and (boxes[:, 2:] < boxes[:, :2]).any():
        warn(
            f"Some boxes of {name!r} end before they begin. If they are a corner and a size, as "
            "COCO's are, give Compose box_format='xywh'."
        )
