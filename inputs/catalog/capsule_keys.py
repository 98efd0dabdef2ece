"""The keys of `get_features` and `load`: images, one-hot labels and reconstruction targets."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.columns.schema import Column, Role
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.small.kernel import draws, run_plan
from towerfeed.inputs.transforms.small.recipe import Recipe
from towerfeed.inputs.transforms.transform import BindContext, Step, Transform

_PAIR_KEY = derive_key("pairs", "draws")
KEYS = ("images", "labels", "recons_image", "recons_label", "height", "depth")


@dataclasses.dataclass(frozen=True)
class CapsuleKeys(Step):
    """For a source with `image` and `label`, and for pairs `spare_image` and `spare_label`.

    `about` goes into states. The fingerprint decides; it makes a refusal easy to understand.
    """

    recipe: Recipe
    num_classes: int
    about: Mapping[str, Any]

    def bind(self, context: BindContext) -> Transform:
        if not isinstance(self.recipe, Recipe):
            raise ValueError(
                f"recipe must be a towerfeed.Recipe, not {self.recipe!r}. Steps from "
                "towerfeed.transforms go to towerfeed.Feed."
            )
        return _Keys(self, context)


class _Keys(Transform):
    def __init__(self, step: CapsuleKeys, context: BindContext) -> None:
        self._step, self._paired, recipe = step, "spare_image" in context.schema, step.recipe
        if self._paired and (recipe.normalize != "scale" or recipe.mean or recipe.std):
            raise ValueError(
                "num_targets=2 adds two images and clips them at 1, so its recipe needs "
                "normalize='scale' and no mean or std. Rescale afterwards, with feed.map."
            )
        # A pair's shifts are part of the data set, so evaluation keeps them.
        evaluate = context.evaluate and not self._paired
        self.recipe_transform = recipe.bind(dataclasses.replace(context, evaluate=evaluate))
        plan = self.recipe_transform.plan
        self._labels = {"label": "recons_label"}
        aliases, targets = {"recons_image": "images"}, []
        if self._paired:
            self._labels["spare_label"] = "spare_label"
            aliases, targets = {}, ["recons_image", "spare_image"]
        self.schema = {n: c for n, c in context.schema.items() if n not in ("image", "label")}
        self.schema["images"] = plan.output
        self.schema |= dict.fromkeys(
            targets, dataclasses.replace(plan.output, role=Role.RECONSTRUCTION)
        )
        for name, role in zip(self._labels.values(), (Role.LABEL, Role.SPARE_LABEL), strict=False):
            self.schema[name] = Column((), np.int32, role=role, padding=-1)
        self.schema["labels"] = Column((step.num_classes,), np.float32)
        constants = {
            "height": plan.out_height,
            "depth": plan.channels,
            "num_targets": len(self._labels),
            "num_classes": step.num_classes,
        }
        self.aliases, self.constants = aliases, constants

    def identity(self) -> dict[str, Any]:
        about = {name: value for name, value in self._step.about.items() if value}
        return about | self.recipe_transform.identity()

    def __call__(self, rows: Rows) -> Rows:
        out = (
            self._pairs(rows) if self._paired else {"images": self.recipe_transform(rows)["image"]}
        )
        classes = self._step.num_classes
        hot = out["labels"] = rows.work.empty((len(rows), classes), np.float32)
        hot.fill(0)
        firsts = np.arange(0, hot.size, classes)
        for stored, name in self._labels.items():
            check_labels(rows[stored], rows["index"], classes)
            out[name] = rows[stored].astype(np.int32, copy=False)
            hot.ravel()[firsts + out[name]] = 1
        return rows.replace(out, without=("image", "label"))

    def _pairs(self, rows: Rows) -> dict[str, np.ndarray]:
        plan, index = self.recipe_transform.plan, rows["index"]
        one, two, both = (
            rows.work.empty((len(rows), *plan.output.shape), np.float32) for _ in "123"
        )
        parts = zip(rows.parts("image"), rows.parts("spare_image"), strict=True)
        for (first, slots), (second, _) in parts:
            run_plan(plan, [(one, first), (two, second)], slots, index[slots], _PAIR_KEY, both)
        for layer, prefix in enumerate(("", "spare_")) if rows.notes is not None else ():
            for name, values in draws(plan, index, _PAIR_KEY, layer).items():
                rows.note(prefix + name, values)
        return {"images": both, "recons_image": one, "spare_image": two}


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
