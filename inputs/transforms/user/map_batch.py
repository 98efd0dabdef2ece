"""The user's own NumPy on many rows at once."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError, GeneratorError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.batches import cut, join, kind_of
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.columns.values import as_column
from towerfeed.inputs.native.permutation import hashes
from towerfeed.inputs.rows import generators
from towerfeed.inputs.rows.comparing import close, differing
from towerfeed.inputs.rows.failures import function_name
from towerfeed.inputs.rows.items import array_of
from towerfeed.inputs.rows.pickling import HoldsFunction
from towerfeed.inputs.rows.schemas import sparse_column
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Step, Transform
from towerfeed.inputs.transforms.user import columns


@dataclasses.dataclass(frozen=True)
class MapBatch(Step, HoldsFunction):
    """Replaces some rows with `fn(batch, seeds)`. It never sees padding.

    `batch` is a dict of NumPy columns, with `index`, and `fn` may change and return it. It has
    any number of rows, so each row's result must depend on that row and its seed alone. `seeds`
    is uint64, one a row, and depends only on the feed's seed and the rows' positions.

    Attributes:
        training_only: Evaluation skips it.
    """

    fn: Callable[[Batch, np.ndarray], Mapping[str, object]]
    training_only: bool = False

    takes_whole_rows = True

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"MapBatch takes a function of (batch, seeds), not {self.fn!r}.")

    def bind(self, context: BindContext) -> Transform | None:
        context.seen["MapBatch"] += 1
        return None if self.training_only and context.evaluate else _Mapping(self, context)


class _Mapping(Transform):
    def __init__(self, step: MapBatch, context: BindContext) -> None:
        self._step, self._given, self._number = step, context.schema, context.seen["MapBatch"] - 1
        self._name = f"function {function_name(step.fn)} of MapBatch"
        if not len(sample := context.sample()):
            raise DataError(
                f"The columns of the {self._name} come from the source's first rows, and "
                "earlier steps masked all of them. Drop such rows with source.filter."
            )
        with generators.preserved():
            self.schema = columns.learn(self._given, sample, "MapBatch", self._guess)
            self._check_independence(sample)

    def _guess(self, given: Schema, rows: Rows) -> Schema:
        made = self._called(_part(rows, 0, len(rows)))[1]
        try:
            return {n: _column(n, _values(n, v), v, given.get(n)) for n, v in made.items()}
        except ValueError as error:
            raise DataError(f"The {self._name} gave what no batch can hold. {error}") from None

    def _check_independence(self, rows: Rows) -> None:
        def run(start: int, stop: int) -> Batch:
            return self(_part(rows, start, stop)).batch()

        together = run(0, len(rows))
        again, drawn = generators.used_by(lambda: run(0, len(rows)))
        if names := differing(together, again, close):
            raise ValueError(
                f"The {self._name} gave two results for {names[0]!r} of the same rows, so the "
                "stream would not repeat. Draw only from `seeds`. For random, numpy.random or "
                "torch, use MapRows(fn, processes=2)."
            )
        remedy = (
            "Ranks and threads give it different rows together, so the stream would depend on "
            "them. Use no mean, length or partner from other rows, and draw for row i from "
            "seeds[i] alone. MixUp, CutMix and PadSequences do such work on any layout."
        )
        try:
            alone = join([run(at, at + 1) for at in range(len(rows))])
        except (DataError, GeneratorError) as error:
            raise ValueError(
                f"The {self._name} must take any number of rows, and fails on one. {error} {remedy}"
            ) from error.__cause__
        if names := differing(together, alone, close):
            raise ValueError(
                f"The {self._name} gives another {names[0]!r} for a row alone than among others. "
                + remedy
            )
        if drawn:  # Not refused, since another thread of the program may have drawn.
            warn(
                f"The {self._name} uses the generator of {drawn[0]}, which threads and the program "
                "share, so the stream will not repeat. Make one for row i with "
                "np.random.default_rng(seeds[i]), or use MapRows(fn, processes=2)."
            )

    def _call(self, rows: Rows) -> tuple[Batch, object]:
        seeds = hashes(rows.work.key("MapBatch", self._number), rows.positions)
        given = {name: rows[name] for name in self._given} | {"index": rows["index"].copy()}
        return given, self._step.fn(dict(given), seeds)

    def _called(self, rows: Rows) -> tuple[Batch, Batch]:
        """What the function was given, and what it made of that."""
        unread = rows.replace({})  # Its columns are gathered anew, if `fn` has changed them.
        try:
            given, made = self._call(rows)
        except Exception as error:
            where = self._culprit(unread, type(error))
            raise GeneratorError(f"On {where}, the {self._name} raised {error!r}") from error
        if not isinstance(made, Mapping):
            raise DataError(
                f"The {self._name} returned a {type(made).__name__}. Return the batch, as a dict."
            )
        return given, {name: values for name, values in made.items() if name != "index"}

    def _culprit(self, rows: Rows, kind: type[Exception]) -> str:
        """A row on which the function raises such an error by itself, found by halving."""

        def raises(start: int, stop: int) -> bool:
            try:
                self._call(_part(rows, start, stop))
            except Exception as error:
                return type(error) is kind
            return False

        start, stop = 0, len(rows)
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if raises(start, middle) else (middle, stop)
        return rows.describe(start) if len(rows) == 1 or raises(start, stop) else _some(rows)

    def __call__(self, rows: Rows) -> Rows:
        schema, (given, made) = columns.at_width(self.schema, self._given, rows), self._called(rows)
        wanted = [name for name in schema if name != "index"]
        # Later steps work in place, so only what it was given is kept without a copy, and once.
        ours, out = {id(values): name for name, values in given.items()}, {}
        try:
            if made.keys() != set(wanted):
                raise ValueError(f"the keys {list(made)}, not {wanted}. Make them alike.")
            for name in wanted:
                unused = ours.pop(id(made[name]), None) is not None
                out[name] = _fitted(name, made[name], schema[name], rows, unused)
        except ValueError as error:
            raise DataError(f"On {_some(rows)}, the {self._name} gave {error}") from None
        return rows.replace(out, [name for name in self._given if name != "index"])


def _some(rows: Rows) -> str:
    others = f" and {len(rows) - 1} other rows" if len(rows) > 1 else ""
    return rows.describe(0) + others


def _part(rows: Rows, start: int, stop: int) -> Rows:
    """A copy of some rows, which a function may change."""
    return dataclasses.replace(
        rows,
        columns=copy.deepcopy(cut(rows.batch(), start, stop)),
        positions=rows.positions[start:stop],
        stored=rows.stored[start:stop],
    )


def _values(name: str, values: Any) -> Any:
    """An array, a Ragged or SparseRows. Raises ValueError."""
    if isinstance(values, SparseRows):
        return values
    values = array_of(name, values) if hasattr(values, "detach") else as_column(name, values)
    if isinstance(values, np.ndarray) and not values.ndim:
        raise ValueError(f"{name!r} is a single value. Give one for each row.")
    return values


def _column(name: str, values: Any, returned: object, old: Column | None) -> Column:
    """The column of `values`, which were `returned` in another form, in place of `old`."""
    if isinstance(values, SparseRows):
        remedy = "Return it under the name that it came by, or use MapRows, which takes a schema."
        return sparse_column(name, values, old, remedy)
    array = values.values if isinstance(values, Ragged) else values
    shape, dtype = array.shape[1:], object if array.dtype.kind in "SO" else array.dtype
    if isinstance(values, Ragged):
        shape = (None, *shape)
    elif old and old.ragged and isinstance(returned, list) and shape:  # of one length, by chance
        shape = (None, *shape[1:])
    if old and old.shape == shape and not old.sparse:
        return dataclasses.replace(old, dtype=dtype)
    return Column(shape, dtype)


def _fitted(name: str, returned: Any, column: Column, rows: Rows, unused: bool) -> Any:
    """Values of `column` that nothing else refers to. Raises ValueError, in words after "gave"."""
    plain = type(returned) is np.ndarray and column.even and not column.is_text
    if plain and returned.shape == (len(rows), *column.shape) and returned.dtype == column.dtype:
        if unused and returned.flags.c_contiguous and returned.flags.writeable:
            return returned
        out = rows.work.empty(returned.shape, column.dtype)
        out[...] = returned
        return out
    try:
        values = _values(name, returned)
    except ValueError as error:
        raise ValueError(f"what no batch can hold. {error}") from None
    if len(values) != len(rows):
        raise ValueError(
            f"a {name!r} of {len(values)} rows. Give one for each row: to drop some, return None "
            "from MapRows, or use source.filter."
        )
    dense = isinstance(values, np.ndarray)
    fitted = kind_of(column).conform(values, column) if dense or not column.even else None
    if isinstance(fitted, SparseRows):
        inside = ((fitted.columns >= 0) & (fitted.columns < column.shape[0])).all()
        fitted = fitted if inside and fitted.values.dtype == column.dtype else None
    if fitted is None:
        raise ValueError(_misfit(name, values, column))
    return fitted


def _misfit(name: str, values: Any, column: Column) -> str:
    if isinstance(values, SparseRows) or column.sparse:
        return f"a {name!r} that is not rows of {column}. Make the rows alike."
    found, remedy = _column(name, values, None, None), "Make the rows alike."
    if found.is_text == column.is_text and len(found.shape) == len(column.shape):
        if found.shape == column.shape or (column.ragged and found.shape[1:] == column.shape[1:]):
            dtype = np.result_type(found.dtype, column.dtype).name
            remedy = f"Always return it as np.asarray(x, {dtype!r})."
            remedy = f"Always give its values the type {dtype}." if column.ragged else remedy
        elif found.shape[1:] == column.shape[1:]:
            remedy = "To let its length vary, always return it as towerfeed.Ragged.from_rows(x)."
    return f"a {name!r} with rows of {found}, and for the first rows {column}. {remedy}"
