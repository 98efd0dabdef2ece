"""Boxes and points, which follow the matrix of each step, and the columns that hold them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Lengths, Role, Schema
from towerfeed.inputs.transforms.images.followers import check_sampled_boxes, object_columns
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext


class Objects:
    """The objects of some rows, laid end to end.

    Attributes:
        boxes: float64 [objects, 4]: left, top, right and bottom, within the picture.
        rows: The row of each box.
        kept: Whether each box, and what belongs to it, is to be in the output.
        points: float64 [points, 2], x and y. They too have `point_rows`.
        inside: Whether each point has stayed in the picture.
        mirrored: Whether each row's left and right have changed places.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        boxes: np.ndarray,
        rows: np.ndarray,
        points: np.ndarray,
        point_rows: np.ndarray,
    ) -> None:
        self.boxes, self.rows, self.kept = boxes, rows, np.ones(len(rows), bool)
        self.points, self.point_rows, self.inside = points, point_rows, np.ones(len(points), bool)
        self.mirrored = np.zeros(len(sizes), bool)
        boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:])
        self._clip(sizes)

    def scale(self, on: np.ndarray, factors: Any, shifts: Any, sizes: np.ndarray) -> None:
        """Multiplies and then adds, both by (y, x). `sizes` are the pictures' afterwards."""
        matrix = np.zeros((len(on), 2, 3))
        matrix[:, [1, 0], [1, 0]], matrix[:, ::-1, 2] = factors, shifts
        self._move(np.where(on[:, None, None], matrix, np.eye(2, 3)), sizes)

    def warp(self, on: np.ndarray, inverse: np.ndarray, sizes: np.ndarray) -> None:
        """`inverse` is [rows, 2, 3], from the output to the input."""
        square = np.tile(np.eye(3), (len(on), 1, 1))
        square[on, :2] = inverse[on]
        # A box that a crop has cut down to a line would get an area again by turning.
        lines = on[self.rows] & (self.boxes[:, 2:] <= self.boxes[:, :2]).any(1)
        self.boxes[lines, 2:] = self.boxes[lines, :2]
        self._move(np.linalg.inv(square)[:, :2], sizes)

    def _move(self, matrix: np.ndarray, sizes: np.ndarray) -> None:
        corners = _times(matrix[self.rows, None], self.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]])
        self.boxes = np.hstack([corners.min(1), corners.max(1)])
        self.points = _times(matrix[self.point_rows], self.points)
        self.mirrored ^= matrix[:, 0, 0] * matrix[:, 1, 1] < matrix[:, 0, 1] * matrix[:, 1, 0]
        self._clip(sizes)

    def _clip(self, sizes: np.ndarray) -> None:
        self.boxes = self.boxes.clip(0, sizes[:, [1, 0, 1, 0]][self.rows])
        ends = sizes[self.point_rows, ::-1] + 1e-6  # A point on the edge may be rounded past it.
        self.inside &= ((self.points >= -1e-6) & (self.points <= ends)).all(1)


def _times(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Written out, since the rounding of a matrix product may depend on how many there are."""
    return matrix[..., 0] * points[..., :1] + matrix[..., 1] * points[..., 1:] + matrix[..., 2]


class ObjectColumns:
    """Reads an image's objects from their columns, and writes them as they were held.

    Attributes:
        columns: With their roles. `boxes` and `points` name two of them, or are None.
    """

    def __init__(self, context: BindContext, image: str) -> None:
        self.columns = object_columns(context, image)
        named = {column.role: name for name, column in self.columns.items()}
        self.boxes, self.points = named.get(Role.BOXES), named.get(Role.KEYPOINTS)
        self.instances = [n for n, c in self.columns.items() if c.role is Role.INSTANCE_MASKS]
        if padded := [name for name in self.instances if self.columns[name].padded]:
            raise ValueError(
                f"{padded[0]!r} is padded already. Put PadSequences after image steps."
            )
        if self.boxes and context.schema[self.boxes].role is not Role.BOXES:
            check_sampled_boxes(context, self.boxes, self.columns[self.boxes].box_format)

    def check_dropping(self, context: BindContext, image: str) -> None:
        """For a step that drops boxes. Warns of columns that would keep their entries."""
        boxes = str(self.boxes)
        for name, column in self.columns.items():
            if column.padded or (name == boxes and len(column.shape) == 1):
                raise ValueError(
                    f"SanitizeBoundingBoxes shortens lists of objects, but {name!r} has rows of "
                    f"{column}. Put it before PadSequences, or for one box a row, leave it out."
                )
        first, known = self.columns[boxes].shape[:1], {image, *self.columns}
        others = [n for n, c in context.schema.items() if c.shape[:1] == first and not c.sparse]
        others = [n for n in others if n not in known and context.schema[n].role is None]
        if others and len(rows := context.sample()):
            counts = _counts(rows[boxes])
            left = [n for n in others if np.array_equal(_counts(rows[n]), counts)]
            if left and counts.any():
                warn(
                    f"SanitizeBoundingBoxes drops entries of {boxes!r} but not of "
                    f"{', '.join(map(repr, left))}, so they will not line up. To drop them "
                    f"together, give Compose objects={[*context.target.objects, *left]}."
                )

    def after(self, size: tuple[int, int] | None, moved: bool, drops: bool) -> Schema:
        """The columns, beside images of this size."""
        schema = {}
        for name, column in self.columns.items():
            changes: dict[str, Any] = {}
            if name in self.instances:
                dtype = np.uint8 if column.is_text else column.dtype
                shape = (None, *(size or (None, None)))
                changes = dict(shape=shape, dtype=dtype, layout=None, padding=0)
            elif name in (self.boxes, self.points) and moved and column.dtype != np.float64:
                changes = dict(dtype=np.float32)
            if drops:
                changes = dict(shape=(None, *column.shape[1:]), lengths=Lengths.COMPUTED) | changes
            elif name in self.instances and not column.ragged:
                changes["lengths"] = Lengths.COMPUTED
            schema[name] = dataclasses.replace(column, **changes)
        return schema

    def errors(self, rows: Rows, drops: bool) -> dict[int, Exception]:
        """Of rows whose boxes are not finite, or if any may be dropped, lack their entries."""
        errors: dict[int, Exception] = {}
        if self.boxes is None:
            return errors
        values, owners = _entries(rows[self.boxes])
        for row in owners[np.nonzero(~np.isfinite(values))[0]].tolist():
            errors[row] = DataError(
                f"The {self.boxes!r} of {rows.describe(row)} holds a number that is not finite. "
                "Correct the box, or drop it."
            )
        for name in self.columns if drops else ():
            boxes, entries = _counts(rows[self.boxes]), _counts(rows[name])
            for row in np.flatnonzero(boxes != entries).tolist():
                errors[row] = DataError(
                    f"The {name!r} of {rows.describe(row)} has {entries[row]} entries, and its "
                    f"{self.boxes!r} has {boxes[row]}. Give it one for each box."
                )
        return errors

    def read(self, rows: Rows, sizes: np.ndarray) -> Objects | None:
        """Those whose columns are among `rows`'."""
        if self.boxes not in rows.columns and self.points not in rows.columns:
            return None
        boxes, owners = self._numbers(rows, self.boxes, 4)
        box_format = self.columns[self.boxes].box_format if self.boxes else "xyxy"
        points = self._numbers(rows, self.points, 2)
        return Objects(sizes, as_corners(boxes, box_format), owners, *points)

    def _numbers(self, rows: Rows, name: str | None, count: int) -> tuple[np.ndarray, np.ndarray]:
        if name is None or name not in rows.columns:
            return np.zeros((0, count)), np.zeros(0, np.intp)
        values, owners = _entries(rows[name])
        numbers = values[..., :count].astype(np.float64).reshape(-1, count)
        numbers[np.isinf(numbers)] = np.nan
        return numbers, owners.repeat(math.prod(values.shape[1:-1]))

    def kept(self, rows: Rows, objects: Objects | None, name: str, drops: bool) -> list[np.ndarray]:
        """For each row, the places of its entries in this column that are to be in the output."""
        counts = _counts(rows[name])
        if objects and drops:
            return [np.flatnonzero(own) for own in Ragged.from_lengths(counts, objects.kept)]
        return [np.arange(count) for count in counts.tolist()]

    def write(self, rows: Rows, objects: Objects | None, moved: bool, drops: bool) -> Batch:
        """New values for all the columns but instance masks, as `after` describes them."""
        batch = {}
        for name, column in self.after(None, moved, drops).items():
            if name in self.instances:
                continue
            given = rows[name]
            values = (given.values if isinstance(given, Ragged) else given).astype(
                object if column.is_text else column.dtype, "C"
            )
            if objects and moved and name == self.boxes:
                _write_boxes(values.reshape(-1, 4), objects.boxes, column.box_format)
            elif objects and moved and name == self.points:
                _write_points(values, _entries(given)[1], objects, column)
            if objects and drops:
                values = values if isinstance(given, Ragged) else np.concatenate(values)
                counts = np.bincount(objects.rows[objects.kept], minlength=len(rows))
                batch[name] = Ragged.from_lengths(counts, values[objects.kept])
            else:
                batch[name] = Ragged(values, given.offsets) if isinstance(given, Ragged) else values
        return batch


def as_corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Changes floats [objects, 4] to left, top, right and bottom, in place."""
    if box_format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if box_format != "xyxy":
        boxes[:, 2:] += boxes[:, :2]
    return boxes


def _counts(values: Any) -> np.ndarray:
    """The length of each row."""
    if isinstance(values, Ragged):
        return values.lengths
    return np.fromiter(map(len, values), np.int64, len(values))


def _entries(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column's one array, and the row of each place along its first axis."""
    rows = np.arange(len(values))
    return (
        (values.values, rows.repeat(values.lengths))
        if isinstance(values, Ragged)
        else (values, rows)
    )


def _write_boxes(out: np.ndarray, boxes: np.ndarray, box_format: str) -> None:
    """`out` holds the boxes as they were. Four equal numbers of 0 or less are padding, and stay."""
    boxes = boxes.copy()
    if box_format != "xyxy":
        boxes[:, 2:] -= boxes[:, :2]
    if box_format == "cxcywh":
        boxes[:, :2] += boxes[:, 2:] / 2
    np.copyto(out, boxes, where=((out != out[:, :1]) | (out > 0)).any(1, keepdims=True))


def _write_points(out: np.ndarray, owners: np.ndarray, objects: Objects, column: Column) -> None:
    """As `_write_boxes`. COCO gives (0, 0, 0) for a point that has no label."""
    flat = out.reshape(-1, out.shape[-1])
    labelled = flat.any(1, keepdims=True) | (flat.shape[1] == 2)
    np.copyto(flat[:, :2], objects.points, where=labelled)
    flat[~objects.inside, 2:] = 0
    if column.mirror:
        turned = objects.mirrored[owners]
        out[turned] = out[turned].take(column.mirror, -2)
