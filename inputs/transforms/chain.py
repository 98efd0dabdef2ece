"""A whole recipe, bound to a source's columns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.columns.roles import with_released_roles
from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.sizes import check_may_follow, stacking
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Target, Transform

Steps = Step | Sequence[Step]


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

    def for_sample(self) -> Chain:
        quick = tuple(transform.for_sample() for transform in self.transforms)
        return dataclasses.replace(self, transforms=quick)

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
        if (library := type(step).__module__.partition(".")[0]) in ("torchvision", "timm"):
            raise ValueError(
                f"This {type(step).__name__} is {library}'s. Take the step of that name from "
                "towerfeed.transforms, whose Normalize includes ToTensor, or call it in "
                "MapRows(fn, processes=2), whose processes make its draws repeat."
            )
        if not isinstance(step, Step):
            raise ValueError(
                "recipe must be a towerfeed.Recipe, a step from towerfeed.transforms or a list of "
                f"them, not {step!r}. For a function of your own, use transforms.MapRows "
                "or MapBatch."
            )
    return tuple(steps)


def bind(
    steps: Sequence[Step],
    schema: Schema,
    evaluate: bool,
    sample: Callable[[Chain], Rows],
    batch_size: int,
    group_by: str | None,
) -> Chain:
    """`sample(chain)` runs a chain on a few of the source's rows."""
    unpacked = [pair for step in steps for pair in step.unpacked(Target())]
    schema = schema | {"index": Column((), np.int64)}

    def run(*transforms: Transform) -> Rows:
        return sample(functools.reduce(Chain.then, transforms, Chain(schema)).for_sample())

    keys = frozenset(target.key or "image" for _, target in unpacked)
    context = BindContext(schema, evaluate, 0, run, keys=keys, stored=schema, group_by=group_by)
    context = dataclasses.replace(context, sizes_may_differ=batch_size == 1)
    chain = _of_one_size(_bound(unpacked, context), context, batch_size)
    chain = dataclasses.replace(chain, schema=with_released_roles(chain.schema))
    if not chain.transforms:
        return chain
    alone = len(unpacked) == 1 and unpacked[0][1] == Target()
    named = chain.transforms[0].identity() if alone else None
    return dataclasses.replace(
        chain, identity={"recipe": _described(steps)} if named is None else named
    )


def bind_within(steps: Sequence[Step], context: BindContext) -> Chain:
    """Steps that another holds, on its input and its target."""
    return _bound([(step, context.target) for step in steps], context)


def _bound(unpacked: Sequence[tuple[Step, Target]], outer: BindContext) -> Chain:
    groups: list[tuple[int, Step, Target]] = []
    for place, (step, target) in enumerate(unpacked, outer.place):
        if groups and groups[-1][2] == target and (both := groups[-1][1].joined(step)):
            groups[-1] = groups[-1][0], both, target
        else:
            groups.append((place, step, target))
    chain = Chain(outer.schema)
    for number, (place, step, target) in enumerate(groups):
        check_may_follow(step, chain.schema)
        pads = any(later.pads_images for _, later, _ in groups[number + 1 :])
        chain = chain if step.takes_any_size else _of_one_size(chain, outer)
        context = dataclasses.replace(
            outer,
            schema=chain.schema,
            place=place,
            sample=functools.partial(outer.sample, *chain.transforms),
            target=target,
            resized=functools.partial(_resized, groups[number + 1 :], outer),
            before=(*outer.before, *chain.transforms),
            sizes_may_differ=outer.sizes_may_differ or pads,
        )
        chain = chain.then(step.bind(context))
    return chain


def _resized(
    following: Sequence[tuple[int, Step, Target]], outer: BindContext, schema: Schema
) -> Schema:
    """`BindContext.resized`, for a step with these others after it."""
    found = Schema()
    for _, step, target in following:
        if step.takes_whole_rows and step.takes_any_size:  # It may keep a sequence as one.
            schema = {name: column for name, column in schema.items() if not column.ragged}
        elif own := step.resized(dataclasses.replace(outer, schema=schema, target=target)):
            found = own | found
        else:
            return found
    return outer.resized(schema) | found


def _of_one_size(chain: Chain, outer: BindContext, batch_size: int | None = None) -> Chain:
    """For a step that needs it, or with `batch_size`, for the batch."""
    if not any(column.any_size for column in chain.schema.values()):
        return chain
    sample = outer.sample(*chain.transforms)
    return chain.then(stacking(chain.schema, chain.needs, sample, batch_size))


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
