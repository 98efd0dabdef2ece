"""Draws a picture's boxes, points and instance masks over it."""

import contextlib
from typing import Any

import numpy as np

from towerfeed.inputs.columns.roles import stored_layout
from towerfeed.inputs.columns.schema import Batch, Column, Role
from towerfeed.inputs.inspect.captions import printable
from towerfeed.inputs.inspect.panels import class_colours, thinned
from towerfeed.inputs.pictures import coco_masks, picture
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.transforms.images.clips import is_clip
from towerfeed.inputs.transforms.images.followers import declared_objects
from towerfeed.inputs.transforms.images.objects import as_corners

_MOST_OBJECTS, _MOST_NAMED = 300, 8


def draw_objects(axes: Any, batch: Batch, schedule: Schedule, image: str, row: int) -> None:
    """`axes` shows that row of the column `image`. Each object has one colour throughout."""
    schema = {name: column for name, column in schedule.schema.items() if name in batch}
    if (
        image not in schema
        or is_clip(schema[image])
        or not (columns := declared_objects(schema, image))
    ):
        return
    size = _size(batch[image][row], schema[image])
    extent, names = (0, size[1], size[0], 0), []
    axes.images[0].set_extent(extent)
    for name, column in columns.items():
        values = np.asarray(batch[name][row])
        if column.role is Role.OBJECTS and name.endswith("labels") and schedule.source.classes:
            known = dict(enumerate(schedule.source.classes))
            names = [known.get(label, "") for label in values[:_MOST_NAMED].tolist()]
        elif column.role is Role.INSTANCE_MASKS:
            axes.imshow(_painted(values[:_MOST_OBJECTS], size), extent=extent)
        elif column.role is Role.KEYPOINTS:
            _points(axes, values)
    for name, column in columns.items():
        if column.role is Role.BOXES:
            boxes = np.array(batch[name][row], np.float64).reshape(-1, 4)[:_MOST_OBJECTS]
            _boxes(axes, as_corners(boxes, column.box_format), names)
    axes.set(xlim=extent[:2], ylim=extent[2:])


def _size(image: Any, column: Column) -> tuple[int, int]:
    if isinstance(image, bytes):
        return picture.size(image)
    return image.shape[1:] if stored_layout(column) == "CHW" else image.shape[:2]


def _colour(number: Any) -> np.ndarray:
    return class_colours(np.asarray(number)[..., None] + 1)


def _painted(masks: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Colours and their opacity."""
    numbers = thinned(np.full(size, -1, np.int16))
    for number, mask in enumerate(masks):
        with contextlib.suppress(ValueError):  # The step that decodes it says what is wrong.
            mask = coco_masks.decode(mask, size) if isinstance(mask, bytes) else mask
            if mask.shape == size:
                numbers[thinned(mask) != 0] = number
    return np.dstack([_colour(numbers), 0.5 * (numbers >= 0)])


def _points(axes: Any, values: np.ndarray) -> None:
    each = values.reshape(-1, *values.shape[-2:]) if values.ndim > 1 else values[None, None]
    seen = each[..., 2] > 0 if each.shape[-1] == 3 else np.ones(each.shape[:2], bool)
    colours = _colour(np.nonzero(seen)[0])
    axes.scatter(*each[seen].T[:2], s=4, c=colours, edgecolors="white", linewidths=0.2)


def _boxes(axes: Any, boxes: np.ndarray, names: list[str]) -> None:
    for number, (left, top, right, bottom) in enumerate(boxes.tolist()):
        if right > left and bottom > top:
            corners = [left, right, right, left, left], [top, top, bottom, bottom, top]
            axes.plot(*corners, color=(colour := _colour(number)), linewidth=0.7)
            for name in names[number : number + 1]:
                behind = {"color": colour / 2 + 0.5, "pad": 0.3, "linewidth": 0}
                style = {"size": 4, "va": "top", "bbox": behind, "clip_on": True}
                axes.text(left, top, printable(name, 20), parse_math=False, usetex=False, **style)
