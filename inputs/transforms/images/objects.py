"""Boxes and points, which follow the matrix of each step."""

from __future__ import annotations

from typing import Any

import numpy as np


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
