"""A whole recipe, bound to a source's columns."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.roles import with_released_roles
from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Target, Transform

Steps = Step | Sequence[Step]

_GIVE_ONE_SIZE = (
    "Give the images one size, with RandomResizedCrop(224), Resize((224, 224)), or Resize(256) "
    "and then CenterCrop(224)."
)


@dataclasses.dataclass(frozen=True)
class Chain:
    """Transforms in turn.

    Attributes:
        schema: The output columns, with `index`.
        needs: Those of all its transforms.
        aliases, constants: The last one's.
        identity: What a saved state holds of the recipe.
    """

    schema: Schema
    transforms: tuple[Transform, ...] = ()
    needs: Needs = dataclasses.field(default_factory=Needs)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    constants: dict[str, int] = dataclasses.field(default_factory=dict)
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, rows: Rows) -> Rows:
        for transform in self.transforms:
            rows = transform(rows) if len(rows) else rows
        return rows

    def then(self, last: Transform | None) -> Chain:
        if last is None:
            return self
        transforms, needs = (*self.transforms, last), self.needs | last.needs
        return Chain(last.schema, transforms, needs, last.aliases, dict(last.constants))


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
        return functools.partial(sample, dataclasses.replace(chain, transforms=quick))

    def of_one_size(chain: Chain) -> Chain:
        any_size = any(column.any_size for column in chain.schema.values())
        return chain.then(_Stacking(chain.schema, sampler(chain)())) if any_size else chain

    chain = Chain(schema | {"index": Column((), np.int64)})
    keys, seen = frozenset(t.key or "image" for _, t in unpacked), collections.Counter[str]()
    for place, step, target in groups:
        chain = chain if step.takes_any_size else of_one_size(chain)
        context = BindContext(chain.schema, evaluate, place, sampler(chain), target, keys, seen)
        chain = chain.then(step.bind(context))
    chain = of_one_size(chain)
    chain = dataclasses.replace(chain, schema=with_released_roles(chain.schema))
    if not chain.transforms:
        return chain
    alone = len(unpacked) == 1 and unpacked[0][1] == Target()
    named = chain.transforms[0].identity() if alone else None
    return dataclasses.replace(
        chain, identity={"recipe": _described(steps)} if named is None else named
    )


def _described(value: Any) -> Any:
    """Steps as JSON, the same in every process. Functions are not compared.

    Fields at their defaults are left out, so a later release can add one, as are those marked
    `compare=False`.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [(f, getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare]
        given = {f.name: _described(v) for f, v in fields if _described(v) != _described(f.default)}
        return {type(value).__name__: given}
    if isinstance(value, Mapping):
        return {str(name): _described(item) for name, item in value.items()}
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_described(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype) or value is dataclasses.MISSING:
        return str(value)
    return value if isinstance(value, (str, int, float, type(None))) else "a function"


class _Stacking(Transform):
    """Gives images of any size the one that they have in the sample, if they have only one."""

    def __init__(self, schema: Schema, sample: Rows) -> None:
        self._fixed = {name: column for name, column in schema.items() if column.any_size}
        for name, column in self._fixed.items():
            shapes = sorted({image.shape for image in sample[name]}) if len(sample) else []
            if len(shapes) != 1:
                found = f"include {shapes[0]} and {shapes[-1]}" if shapes else "cannot be read"
                raise ValueError(
                    f"{name!r} has no fixed size, which a batch needs: its first rows {found}. "
                    + _GIVE_ONE_SIZE
                )
            self._fixed[name] = Column(shapes[0], column.dtype, column.layout)
        self.schema = schema | self._fixed

    def __call__(self, rows: Rows) -> Rows:
        stacked = {}
        for name, column in self._fixed.items():
            out = stacked[name] = rows.work.empty((len(rows), *column.shape), column.dtype)
            for row, image in enumerate(rows[name]):
                if image.shape != column.shape:
                    raise DataError(
                        f"{name!r} has no fixed size: {rows.describe(row)} gives "
                        f"{image.shape}, and the first rows gave {column.shape}. {_GIVE_ONE_SIZE}"
                    )
                out[row] = image
        return rows.replace(stacked)
