"""The plan for one image column of some rows: every draw, and all that follows from them."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from towerfeed.inputs.transforms.draws import Draws
from towerfeed.inputs.transforms.images.objects import Objects
from towerfeed.inputs.transforms.images.spec import ImageSpec
from towerfeed.inputs.transforms.images.stages import Stage, Stages
from towerfeed.inputs.transforms.rows import Rows


class Job(Draws, Stages):
    """Steps move pixels only by its methods. Each gives one matrix a row, which objects follow.

    Attributes:
        objects: The rows' boxes and points after the steps so far, if they have any.
        added: The values of the columns that a step `adds`.
        warps: For the stage that is added next, each warp's (interpolation, where, matrix, fill).
            `where` is [rows] or [rows, turns]. A matrix takes an output's (x, y, 1) to the input.
        moves: The name and arguments of each move so far, for further pictures to repeat.
    """

    def __init__(
        self,
        rows: Rows,
        seen: collections.Counter[str],
        prefix: str,
        sizes: np.ndarray,
        spec: ImageSpec,
        objects: Objects | None = None,
    ) -> None:
        Draws.__init__(self, rows, seen, prefix, rows.positions)
        Stages.__init__(self, sizes, spec, rows.work.empty)
        self.objects, self.added = objects, dict[str, np.ndarray]()
        self.warps: list[tuple[str, np.ndarray, np.ndarray, Any]] = []
        self.moves: list[tuple[Any, ...]] = []

    def crop(self, on: np.ndarray, corners: np.ndarray, sizes: Any) -> None:
        super().crop(on, corners, sizes)
        self.moves.append(("crop", on, corners, sizes))
        if self.objects:
            self.objects.scale(on, 1, -corners, self.sizes)

    def pad(self, borders: np.ndarray, fill: Any = (0,), mode: str = "constant") -> None:
        super().pad(borders, fill, mode)
        self.moves.append(("pad", borders, fill, mode))
        if self.objects:
            self.objects.scale(borders.sum((1, 2)) > 0, 1, borders[:, :, 0], self.sizes)

    def resize(self, on: np.ndarray, sizes: Any, interpolation: str) -> None:
        before = self.sizes
        super().resize(on, sizes, interpolation)
        self.moves.append(("resize", on, sizes, interpolation))
        if self.objects:
            self.objects.scale(on, self.sizes / before, 0, self.sizes)

    def flip(self, on: np.ndarray, vertical: bool = False) -> None:
        super().flip(on, vertical)
        self.moves.append(("flip", on, vertical))
        if self.objects:
            axis = np.array([vertical, not vertical])
            self.objects.scale(on, 1 - 2 * axis, self.sizes * axis, self.sizes)

    def add(self, stage: Stage) -> None:
        super().add(stage)
        count, turns = len(self.sizes), []
        for interpolation, where, matrix, fill in self.warps:
            where, matrix = where.reshape(count, -1), matrix.reshape(count, -1, 2, 3)
            for turn in np.flatnonzero(where.any(0)).tolist():
                turns.append((turn, interpolation, where[:, turn], matrix[:, turn], fill))
        self.warps.clear()
        for _, interpolation, on, matrix, fill in sorted(turns, key=lambda warp: warp[0]):
            self.moves.append(("warp", interpolation, on, matrix, fill))
            if self.objects:
                self.objects.warp(on, matrix, self.sizes)
