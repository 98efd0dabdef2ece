"""Steps that take whole rows, inside those that otherwise hold image steps."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column, Lengths, Role, Schema, describe
from towerfeed.inputs.rows.comparing import differing
from towerfeed.inputs.transforms.chain import Chain, bind_within
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Step, Target, Transform


class Branching(Transform):
    """Takes each row through the branch whose number `choose(rows)` gives."""

    def __init__(
        self,
        name: str,
        branches: Sequence[Sequence[Step]],
        choose: Callable[[Rows], np.ndarray],
        context: BindContext,
    ) -> None:
        self._choose, self._chains = choose, [bind_within(steps, context) for steps in branches]
        self.needs = functools.reduce(operator.or_, [chain.needs for chain in self._chains])
        schemas = [chain.schema for chain in self._chains]
        self.schema = dict(schemas[0])
        for schema in schemas[1:]:
            both = {n: _either(c, schema[n]) for n, c in self.schema.items() if n in schema}
            if len(both) < max(len(schema), len(self.schema)) or None in both.values():
                raise ValueError(
                    f"Rows must leave {name} with the same columns whichever way they go, but one "
                    f"way gives {describe(self.schema)}, and another {describe(schema)}. Decode, "
                    f"convert or add columns in a step before {name} or after it."
                )
            self.schema = {name: column for name, column in both.items() if column}

    def for_sample(self) -> Transform:
        local = copy.copy(self)
        local._chains = [chain.for_sample() for chain in self._chains]
        return local

    def __call__(self, rows: Rows) -> Rows:
        choices, parts = self._choose(rows), list[Rows]()
        for number, chain in enumerate(self._chains):
            if len(chosen := np.flatnonzero(choices == number)):
                parts.append(chain(rows.select(chosen)))
        if not (parts := [part for part in parts if len(part)]):
            return rows.select(np.arange(0))
        batches = [{n: _as(c, part[n]) for n, c in self.schema.items()} for part in parts]
        return dataclasses.replace(
            rows,
            columns=join(batches, rows.work.empty),
            positions=np.concatenate([part.positions for part in parts]),
            stored=np.concatenate([part.stored for part in parts]),
            lengths={n: np.concatenate([part.lengths[n] for part in parts]) for n in rows.lengths},
        )


def _either(one: Column, other: Column) -> Column | None:
    """The column that holds the rows of both, if there is one."""
    kinds = {c.dtype.kind.replace("u", "i").replace("S", "O") for c in (one, other)}
    layouts = {one.layout, other.layout} - {None}
    if len(kinds) > 1 or len(layouts) > 1 or len(one.shape) != len(other.shape):
        return None
    dtype = np.dtype(object) if one.is_text else np.result_type(one.dtype, other.dtype)
    shape = tuple(a if a == b else None for a, b in zip(one.shape, other.shape, strict=True))
    layout = next(iter(layouts), None)
    if (one.sparse, one.padded, one.width) != (other.sparse, other.padded, other.width):
        return None
    if len(shape) > 1 and one.dtype != other.dtype and not one.is_text:
        return None
    if None in shape[1:] and one.role is Role.INSTANCE_MASKS:
        shape = (None, None, None)
    elif None in shape[1:]:  # pictures, whose channels must agree
        frames = int(one.role is Role.VIDEO)  # as must a clip's length
        kept = [*range(frames), frames + (0 if layout == "CHW" else 2)]
        if len(shape) > 3 + frames or any(None in shape[axis : axis + 1] for axis in kept):
            return None
        shape = tuple(side if axis in kept else None for axis, side in enumerate(shape))
    lengths = one.lengths if one.lengths is other.lengths else Lengths.COMPUTED
    return dataclasses.replace(one, shape=shape, dtype=dtype, layout=layout, lengths=lengths)


def _as(column: Column, values: Any) -> Any:
    """One branch's values, held as `column` is."""
    if column.any_size:
        return np.fromiter(values, object, len(values))
    if column.ragged:
        values = values if isinstance(values, Ragged) else Ragged.from_rows(list(values))
        return Ragged(values.values.astype(column.dtype, copy=False), values.offsets)
    return values if column.sparse else values.astype(column.dtype, copy=False)


@dataclasses.dataclass(frozen=True)
class InView(Step):
    """Shows `step` one view's columns under the names that they had before Views.

    Attributes:
        names: {the view's column: its name before}.
        hidden: The other views' columns.
        target: That of Views itself.
    """

    step: Step
    view: str
    names: Mapping[str, str]
    hidden: Sequence[str]
    target: Target

    takes_any_size = True  # `bind_within` sees to it.
    takes_whole_rows = True

    def bind(self, context: BindContext) -> Transform | None:
        pictures = {name: column.picture for name, column in context.schema.items()}
        own = {n: n.removeprefix(f"{self.view}_") for n in pictures if pictures[n] == self.view}
        hidden = [*self.hidden, *(n for n in pictures if pictures[n] in self.hidden)]
        return dataclasses.replace(self, names=own | dict(self.names), hidden=hidden)._bind(context)

    def _bind(self, context: BindContext) -> Transform | None:
        showing = _Showing(self, context.schema)
        inner = dataclasses.replace(
            context,
            schema=showing.schema,
            sample=functools.partial(context.sample, showing),
            target=self.target,
            resized=lambda schema: self._resized(context, schema),
        )
        chain = bind_within([self.step], inner)
        return _Viewing(self, showing, chain, context) if chain.transforms else None

    def _resized(self, context: BindContext, schema: Schema) -> Schema:
        own = {name: schema[old] for name, old in self.names.items() if old in schema}
        found = context.resized(context.schema | own)
        return {old: found[name] for name, old in self.names.items() if name in found}


class _Showing(Transform):
    def __init__(self, step: InView, schema: Schema) -> None:
        shown = [n for n in schema if n not in (*step.hidden, *step.names, *step.names.values())]
        self.shared, self._names = shown, dict(step.names)
        self.schema = {n: schema[n] for n in shown} | {o: schema[n] for n, o in step.names.items()}

    def __call__(self, rows: Rows) -> Rows:
        """With copies of the columns that all views share, since functions may change theirs."""
        shared = {name: copy.deepcopy(rows[name]) for name in self.shared}
        own = {old: rows[name] for name, old in self._names.items()}
        return dataclasses.replace(rows, columns=shared | own)


class _Viewing(Transform):
    def __init__(self, step: InView, showing: _Showing, chain: Chain, context: BindContext) -> None:
        self._showing, self._chain, self.needs = showing, chain, chain.needs
        new = {f"{step.view}_{name}": name for name in chain.schema if name not in showing.schema}
        self._view, self._names = step.view, dict(step.names) | new
        if lacking := [old for old in step.names.values() if old not in chain.schema]:
            raise ValueError(f"A function in the view {step.view!r} must return {lacking[0]!r}.")
        if taken := sorted(new.keys() & context.schema.keys()):
            raise ValueError(f"There is already a column {taken[0]!r}. Give the view another name.")
        self._check_shared(step, context)
        self.schema = dict(context.schema)
        for name, old in self._names.items():
            picture = chain.schema[old].picture and step.view
            self.schema[name] = dataclasses.replace(chain.schema[old], picture=picture)

    def _check_shared(self, step: InView, context: BindContext) -> None:
        before = context.sample()
        after = context.sample(self._showing, *self._chain.transforms)
        shared = [name for name in self._showing.shared if name in self._chain.schema]
        if len(after):
            before = before.select(_places(before, after))
            old, new = ({name: rows[name] for name in shared} for rows in (before, after))
            if changed := differing(old, new):
                raise ValueError(
                    f"A view changes only its own image, but a function in {step.view!r} changes "
                    f"{changed[0]!r}. Return that under a new key, or do it before or after Views."
                )

    def for_sample(self) -> Transform:
        local = copy.copy(self)
        local._chain = self._chain.for_sample()
        return local

    def __call__(self, rows: Rows) -> Rows:
        notes: dict[int, dict[str, Any]] | None = None if rows.notes is None else {}
        made = self._chain(dataclasses.replace(self._showing(rows), notes=notes))
        if notes:  # As those of image steps, they bear the view's name.
            drawn = [notes.get(position, {}) for position in rows.positions.tolist()]
            for name in dict.fromkeys(name for draws in drawn for name in draws):
                rows.note(f"{self._view}_{name}", [draws.get(name) for draws in drawn])
        if not np.array_equal(made.positions, rows.positions):
            rows = rows.replace({}, list(self._names)).select(_places(rows, made))
        return rows.replace({n: made[old] for n, old in self._names.items()}) if len(made) else rows


def _places(rows: Rows, some: Rows) -> np.ndarray:
    """Where each of `some` is among `rows`."""
    order = rows.positions.argsort()
    return order[rows.positions.searchsorted(some.positions, sorter=order)]
