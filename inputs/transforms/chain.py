"""A whole recipe, bound to a source's columns."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.sizes import stacking
from towerfeed.inputs.transforms.transform import Setting, Step, Target, Transform, described

_IDS = ("index", "label", "spare_label", "part")


@dataclasses.dataclass(frozen=True)
class Chain:
    """Transforms in turn.

    Attributes:
        schema: The output columns, with `index`.
        identity: What a saved state holds of the recipe.
    """

    schema: Schema
    transforms: tuple[Transform, ...] = ()
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, rows: Rows) -> Rows:
        for transform in self.transforms:
            rows = transform(rows) if len(rows) else rows
        return rows

    def then(self, transform: Transform | None) -> Chain:
        return Chain(transform.schema, (*self.transforms, transform)) if transform else self

    @property
    def heavy(self) -> bool:
        return any(transform.heavy for transform in self.transforms)

    @property
    def mixes(self) -> bool:
        return any(transform.mixes for transform in self.transforms)

    @property
    def ids(self) -> list[str]:
        """The columns that are -1 in padding."""
        names = {*_IDS, *(name for transform in self.transforms for name in transform.ids)}
        columns = self.schema.items()
        return [n for n, c in columns if n in names and not c.shape and c.dtype.kind == "i"]

    @property
    def aliases(self) -> dict[str, str]:
        return {a: name for transform in self.transforms for a, name in transform.aliases.items()}

    @property
    def constants(self) -> dict[str, int]:
        return {n: v for transform in self.transforms for n, v in transform.constants.items()}


def steps_of(recipe: Any) -> tuple[Step, ...]:
    """From None, a step or a list of them."""
    steps = () if recipe is None else recipe if isinstance(recipe, (list, tuple)) else [recipe]
    for step in steps:
        if isinstance(step, type) and issubclass(step, Step):
            raise ValueError(f"A recipe holds steps, not classes. Write {step.__name__}(...).")
        if type(step).__module__.startswith("torchvision."):
            raise ValueError(
                f"This {type(step).__name__} is torchvision's. Take the step of that name from "
                "towerfeed.transforms, whose Normalize includes ToTensor, or call it in MapRows."
            )
        if not isinstance(step, Step):
            raise ValueError(
                "recipe must be a towerfeed.Recipe, a step from towerfeed.transforms or a list of "
                f"them, not {step!r}. For a function of your own, use transforms.MapRows."
            )
    return tuple(steps)


def bind(
    steps: Sequence[Step], schema: Schema, evaluate: bool, sample: Callable[[Chain], Rows]
) -> Chain:
    """`sample(chain)` runs a chain on a few of the source's rows."""
    unpacked = [pair for step in steps for pair in step.unpacked(Target())]
    groups: list[tuple[int, Step, Target]] = []
    for place, (step, target) in enumerate(unpacked):
        if groups and groups[-1][2] == target and (both := groups[-1][1].joined(step)):
            groups[-1] = groups[-1][0], both, target
        else:
            groups.append((place, step, target))

    def sampler(chain: Chain) -> Callable[[], Rows]:
        quick = tuple(transform.for_sample() for transform in chain.transforms)
        return functools.partial(sample, Chain(chain.schema, quick))

    def of_one_size(chain: Chain) -> Chain:
        return chain.then(stacking(chain.schema, sampler(chain)))

    chain = Chain(schema | {"index": Column((), np.int64)})
    keys, seen = frozenset(t.key or "image" for _, t in unpacked), collections.Counter[str]()
    for place, step, target in groups:
        chain = chain if step.takes_any_size else of_one_size(chain)
        rows = sampler(chain)
        setting = Setting(chain.schema, evaluate, place, rows, chain.transforms, target, keys, seen)
        chain = chain.then(step.bind(setting))
    chain = of_one_size(chain)
    if not chain.transforms:
        return chain
    alone = len(unpacked) == 1 and unpacked[0][1] == Target()
    named = chain.transforms[0].identity() if alone else None
    return dataclasses.replace(
        chain, identity={"recipe": described(steps)} if named is None else named
    )
