"""The data sets that `load`, `get_features` and the flags know by name."""

import dataclasses
import importlib
from collections.abc import Callable, Collection
from typing import Any

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import MissingDataError
from towerfeed.inputs.catalog.options import Options
from towerfeed.inputs.records.manifest import TABLE_NAME
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.user_source import SourceLike
from towerfeed.inputs.transforms.small.recipe import Recipe

MAX_CLASSES = 2**20
OPTIONAL = ("shift", "pad", "shuffled", "num_targets")


class SplitNotFoundError(MissingDataError):
    """The folder has nothing at all of this split, so it may be sought in another form."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    """How to find and feed one data set.

    Attributes:
        open_split: (data_dir, stored split) to a source with `image` and `label`.
        takes: Those of OPTIONAL that apply.
        splits: The stored splits. With "validation" among them, `validate` uses it, and a
            "train_and_validation" stands in for a missing "train" when not validating.
        prepare: A last step between the stored rows and the recipe.
        open_ready_made: Finds records that already hold their shifts, padding and pairs.
        shard_rows: The rows in an `eval_shard` that is a bare number.
    """

    name: str
    open_split: Callable[[Any, str], Any]
    recipe: Recipe
    num_classes: int | None = None
    takes: Collection[str] = ()
    splits: tuple[str, ...] = ("train", "test")
    prepare: Callable[[Source], Source] | None = None
    open_ready_made: Callable[[Options], Source | None] | None = None
    shard_rows: int | None = None


_datasets: dict[str, Dataset | str] = {}


def register_module(name: str, module: str) -> None:
    """Registers `module.DATASET`, to be imported when first used."""
    _datasets[name] = module


def register(
    name: str,
    open_split: Callable[[str, str], SourceLike],
    recipe: Recipe | None = None,
    *,
    num_classes: int | None = None,
    takes: Collection[str] = (),
) -> None:
    """Adds a data set to `load`, `get_features` and the flags, or replaces one added before.

    Args:
        open_split: `open_split(data_dir, "train" or "test")` gives a source with an image column
            and an integer `label`. Further columns become keys too.
        recipe: The training recipe. The default only divides by 255.
        num_classes: By default, one more than the highest label in either split.
        takes: Which of "shift", "pad", "shuffled" and "num_targets" apply. The first two then
            replace the recipe's own.
    """
    if not isinstance(name, str) or not TABLE_NAME.fullmatch(name):
        raise ValueError(f"name must be letters, digits, '.', '_' or '-', not {name!r}.")
    if isinstance(_datasets.get(name), str):
        raise ValueError(f"{name!r} is a built-in data set. Choose another name.")
    if not callable(open_split) or not isinstance(recipe, (Recipe, type(None))):
        raise ValueError("register takes a name, a function of (data_dir, split) and a Recipe.")
    if not set(takes) <= set(OPTIONAL):
        raise ValueError(f"takes must be a list of some of {OPTIONAL}, not {takes!r}.")
    if num_classes is not None:
        num_classes = integer("num_classes", num_classes, 1, MAX_CLASSES)
    _datasets[name] = Dataset(name, open_split, recipe or Recipe(), num_classes, tuple(takes))


def names() -> list[str]:
    return list(_datasets)


def get(name: str) -> Dataset:
    if not isinstance(name, str) or name not in _datasets:
        *others, last = _datasets
        raise ValueError(f"Unexpected dataset {name!r}, must be {', '.join(others)}, or {last}.")
    dataset = _datasets[name]
    return importlib.import_module(dataset).DATASET if isinstance(dataset, str) else dataset
