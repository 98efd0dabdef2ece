"""Turns pieces of a stream into the arrays of a batch."""

from collections.abc import Iterable

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.columns.gather import gather
from towerfeed.inputs.columns.layouts import image_key
from towerfeed.inputs.columns.schema import Batch, Column, Schema, SparseRows, blank, join
from towerfeed.inputs.sampling.streams import Piece
from towerfeed.inputs.transforms.paint import compile_plan, paint
from towerfeed.inputs.transforms.recipe import Plan, Recipe

_IDS = ("index", "label", "spare_label", "part")  # -1 in padding rows


class Renderer:
    """Gives a source's own keys, with the recipe applied to its image, plus `index` and `mask`.

    Attributes:
        schema: The columns of a rendered batch.
        aliases: Further keys that repeat a column.
        constants: Python values for tower dicts.
    """

    def __init__(self, source: Schema, recipe: Recipe | None, evaluate: bool) -> None:
        self._columns = {**source, "index": Column((), np.int64), "mask": Column((), np.float32)}
        self.plan: Plan | None = None
        self._painted: tuple[str, ...] = ()
        if recipe is not None:
            self._painted = (image_key(source),)
            self.plan = Plan.make(recipe, source[self._painted[0]], evaluate)
            self._columns[self._painted[0]] = self.plan.output
        self.schema: Schema = self._columns
        self.aliases: dict[str, str] = {}
        self.constants: dict[str, int] = {}

    def compile(self) -> None:
        """Compiles the recipe now, so that the threads of the first steps do not each do it."""
        if self.plan is not None:
            compile_plan(self.plan, len(self._painted))

    def render(
        self,
        pieces: Iterable[Piece],
        positions: np.ndarray,
        padding: np.ndarray,
        key: int,
        pool: Pool,
    ) -> Batch:
        """A row for each position. `pieces` fill all but the rows in `padding`."""
        count = len(positions)
        sparse = {name: column for name, column in self._columns.items() if column.sparse}
        out = {
            name: pool.empty((count, *column.shape), column.dtype)
            for name, column in self._columns.items()
            if not column.sparse
        }
        parts, places = [], []
        for piece in pieces:
            out["index"][piece.slots] = piece.stored_rows
            if self.plan is not None:
                self._paint(out, piece, positions[piece.slots], key)
            for name, take in piece.takes.items():
                if name in out and name not in self._painted:
                    gather(out[name], piece.slots, take)
            if sparse:
                parts.append({n: piece.takes[n].table[piece.takes[n].rows] for n in sparse})
                places.append(piece.slots)
        out["mask"].fill(1)
        if len(padding):
            for name, array in out.items():
                is_id = name in _IDS and array.ndim == 1 and array.dtype.kind == "i"
                array[padding] = -1 if is_id else np.zeros((), array.dtype)
            parts.append(blank(sparse, len(padding)))
            places.append(padding)
        return out | _in_place(parts, places) if sparse else out

    def _paint(self, out: Batch, piece: Piece, positions: np.ndarray, key: int) -> None:
        assert self.plan is not None
        layers = [(out[name], piece.takes[name]) for name in self._painted]
        paint(self.plan, layers, piece.slots, positions, key)


def _in_place(parts: list[Batch], places: list[np.ndarray]) -> dict[str, SparseRows]:
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate(places))
    return {name: column[order] for name, column in join(parts).items()}
