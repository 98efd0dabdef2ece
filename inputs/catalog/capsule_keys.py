"""The keys of `get_features` and `load`: images, one-hot labels and reconstruction targets."""

from collections.abc import Iterable

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.order import derive_key
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.runtime.render import Renderer
from towerfeed.inputs.sampling.streams import Piece
from towerfeed.inputs.transforms.paint import paint
from towerfeed.inputs.transforms.recipe import Recipe

_PAIR_KEY = derive_key("pairs", "draws")
KEYS = ("images", "labels", "recons_image", "recons_label", "height", "depth")


class CapsuleRenderer(Renderer):
    """For a source with `image` and `label`, and for pairs `spare_image` and `spare_label`."""

    def __init__(self, source: Schema, recipe: Recipe, evaluate: bool, num_classes: int) -> None:
        self._paired = "spare_image" in source
        # A pair's shifts are part of the data set, so evaluation keeps them.
        super().__init__(source, recipe, evaluate and not self._paired)
        assert self.plan is not None
        self._num_classes = num_classes
        self._labels = ("label", "spare_label") if self._paired else ("label",)
        self._columns |= dict.fromkeys(self._labels, Column((), np.int32))
        self._names = {"image": "images", "label": "recons_label"}
        if self._paired:
            if recipe.normalize != "scale" or recipe.mean or recipe.std:
                raise ValueError(
                    "num_targets=2 adds two images and clips them at 1, so its recipe needs "
                    "normalize='scale' and no mean or std. Rescale afterwards, with feed.map."
                )
            self._painted = ("image", "spare_image")
            self._columns |= dict.fromkeys(("spare_image", "images"), self.plan.output)
            self._names["image"] = "recons_image"
        else:
            self.aliases = {"recons_image": "images"}
        self.schema = {self._names.get(name, name): c for name, c in self._columns.items()}
        self.schema["labels"] = Column((num_classes,), np.float32)
        self.constants = {
            "height": self.plan.out_height,
            "depth": self.plan.channels,
            "num_targets": len(self._labels),
            "num_classes": num_classes,
        }

    def render(
        self,
        pieces: Iterable[Piece],
        positions: np.ndarray,
        padding: np.ndarray,
        key: int,
        pool: Pool,
    ) -> Batch:
        batch = super().render(pieces, positions, padding, key, pool)
        hot = batch["labels"] = pool.empty((len(positions), self._num_classes), np.float32)
        hot.fill(0)
        real = np.flatnonzero(batch["mask"]) if len(padding) else slice(None)
        firsts = np.arange(0, hot.size, self._num_classes)[real]
        for name in self._labels:
            labels = batch[name][real]
            check_labels(labels, batch["index"][real], self._num_classes)
            hot.ravel()[firsts + labels] = 1
        return {self._names.get(name, name): column for name, column in batch.items()}

    def _paint(self, out: Batch, piece: Piece, positions: np.ndarray, key: int) -> None:
        if not self._paired:
            super()._paint(out, piece, positions, key)
            return
        assert self.plan is not None
        layers = [(out[name], piece.takes[name]) for name in self._painted]
        paint(self.plan, layers, piece.slots, piece.stored_rows, _PAIR_KEY, out["images"])


def check_labels(
    labels: np.ndarray, index: np.ndarray, classes: int, name: str = "the data"
) -> None:
    wrong = (labels < 0) | (labels >= classes)
    if wrong.any():
        row = wrong.argmax()
        raise DataError(
            f"Row {index[row]} of {name} has label {labels[row]}, outside 0 to {classes - 1}. "
            "Replace the file if it is damaged; for other classes, use towerfeed.register with "
            "num_classes."
        )
