"""The function of `map` or `filter`: from columns, through the user's Python, to columns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import DataError, GeneratorError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import count_rows, kind_of
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import in_place_of
from towerfeed.inputs.columns.schema import Batch, Column, Lengths, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.rows import items
from towerfeed.inputs.rows.collecting import collect, converted, rows_of
from towerfeed.inputs.rows.comparing import close, differing
from towerfeed.inputs.rows.failures import CallError, Misfit, call, function_name, named
from towerfeed.inputs.rows.identity import function_key
from towerfeed.inputs.rows.pickling import Portable, pickled
from towerfeed.inputs.rows.processes import CALLS_EACH, MAX_WORKERS, ProcessPool
from towerfeed.inputs.rows.schemas import Declared, guess_schema, sparse_column

Row = dict[str, Any]
Inputs = Callable[[np.ndarray], Batch]  # the given rows, as a copy that the function may change
Errors = dict[int, Exception]

KEEP = "keep"  # the one column of a predicate's results
_CHECKED_ALONE = 6  # rows
_AMONG_OTHERS = (
    "alone than among other rows. With batched=True it gets any rows together, so it must treat "
    "each by itself, with no randomness. Pad with transforms.PadSequences, and compute statistics "
    "beforehand."
)
_SECOND_TIME = {
    "map": "the second time, so ranks and resumed runs would differ. Draw random numbers in "
    "transforms.MapRows. To number the rows, use with_columns({'row': np.arange(len(source))}).",
    "filter": "the second time, so ranks and resumed runs would differ. To choose rows at random, "
    "use towerfeed.split. To drop repeats, find the rows first and pass them to towerfeed.subset.",
}


class Function:
    """A user's `fn`, given to the method `method`. It pickles, even if `fn` is a lambda."""

    def __init__(self, method: str, fn: Callable[..., object], batched: bool, version: Any) -> None:
        if not callable(fn):
            raise ValueError(f"{method} takes a function of one row, not {fn!r:.80}.")
        if not isinstance(version, str | int | float | None):
            raise ValueError(f"version must be a string or a number, not {version!r:.80}.")
        self._name = f"the function {function_name(fn)} of {method}"
        self.method, self.batched, self.version = method, bool(batched), version
        self.fn = Portable(fn, self._name)

    def __str__(self) -> str:
        return self._name

    def key(self) -> str:
        """What its results are stored under. Raises UnknownContent."""
        return f"{function_key(self.fn.fn, self.version)} {self.batched}"

    def rows(self, batch: Batch) -> Iterator[Row]:
        """The results, one by one. Raises CallError or Misfit."""
        if self.batched:
            yield from rows_of(self.whole(batch), count_rows(batch))
            return
        for at, row in enumerate(rows_of(batch, count_rows(batch))):
            check_cancelled()
            yield self._named(at, call(at, self._result, row))

    def columns(self, schema: Schema, batch: Batch) -> Batch:
        """The results, as new values of `schema`. Raises CallError or Misfit."""
        count = count_rows(batch)
        if not self.batched:
            return collect(self.rows(batch), count, schema, _array, _any_size)
        ours = {id(values): values for values in batch.values()}
        result, ready = self.whole(batch), Batch()
        for name in result.keys() & schema.keys():
            values = _ready(result[name], schema[name], ours.pop(id(result[name]), None))
            ready |= {} if values is None else {name: values}
        if ready.keys() == result.keys() == schema.keys():
            return ready
        if result.keys() != schema.keys():
            ready = {}
        rest = {name: values for name, values in result.items() if name not in ready}
        left = {name: column for name, column in schema.items() if name not in ready}
        return ready | collect(rows_of(rest, count), count, left, _array, _any_size)

    def whole(self, batch: Batch) -> Batch:
        count, result = count_rows(batch), self._named(0, call(0, self._result, dict(batch)))
        for name, values in result.items():
            if isinstance(values, np.ndarray):
                if values.shape[:1] == (count,):
                    continue
            elif hasattr(values, "__array__") and _has_rows(values):  # a tensor, say
                result[name] = converted(0, _rows_array, name, values)
            found = len(values) if _has_rows(values) else None
            if found != count:
                what = f"a single {type(values).__name__}" if found is None else f"{found} rows"
                what += "" if self.method == "filter" else f" as {name!r}"
                raise Misfit(
                    0,
                    f"was given {count} row(s) and returned {what}. With batched=True, return one "
                    "value for each row: `filter` drops rows, and towerfeed.pack joins them.",
                )
        return result

    def _result(self, row: Row) -> Any:
        """Pillow decodes only when it must, and a damaged file should count as the call's error."""
        result = self.fn(row)
        for value in result.values() if isinstance(result, dict) else ():
            pictures = value if isinstance(value, list) and self.batched else [value]
            for picture in pictures if pictures and isinstance(pictures[0], Image.Image) else ():
                picture.load()
        return result

    def _named(self, at: int, result: Any) -> Row:
        if self.method == "filter":
            return {KEEP: result if self.batched else _verdict(at, result)}
        if not isinstance(result, Mapping):
            way_out = "To drop rows, use `filter`." * (result is None)
            raise Misfit(
                at,
                f"returned {type(result).__name__}. Return a dict of columns, such as "
                f"{{'x': value}}. {way_out}".strip(),
            )
        return items.named(result, None)


def _verdict(at: int, value: Any) -> Any:
    """A number or a string is refused: it is likelier a missing comparison than a verdict."""
    if isinstance(value, (bool, np.bool_)):
        return value
    if "bool" in str(getattr(value, "dtype", "")) and not len(value.shape):
        return bool(value)
    raise Misfit(
        at,
        f"returned {value!r:.60}, not True or False. Compare it with something, or call bool() "
        "on it.",
    )


def verdicts(function: Function, batch: Batch) -> Batch:
    """`Function.columns` for a predicate."""
    if function.batched:
        values = function.whole(batch)[KEEP]
        if isinstance(values, np.ndarray) and values.dtype == bool and values.ndim == 1:
            return {KEEP: values.copy()}
        return {KEEP: np.array([_verdict(at, value) for at, value in enumerate(values)], bool)}
    return {KEEP: np.array([row[KEEP] for row in function.rows(batch)], bool)}


def _has_rows(values: Any) -> bool:
    sized = hasattr(values, "__len__") and not isinstance(values, (str, bytes))
    return sized and len(getattr(values, "shape", [0])) > 0


def _rows_array(name: str, values: Any) -> np.ndarray:
    """A Series or an Arrow array may hold lists or None, which are converted row by row."""
    return items.array_of(name, values) if hasattr(values, "detach") else np.asarray(values)


def _array(name: str, value: Any, column: Column | None = None) -> Any:
    return value if isinstance(value, SparseRows) else items.array_of(name, value, column)


def _any_size(name: str, column: Column, shape: tuple[int, ...]) -> str:
    """The remedy for a row whose shape differs past its first axis."""
    channels = shape[2:] == column.shape[2:] and shape[2:] in ((1,), (3,), (4,))
    if column.dtype == np.uint8 and (channels or len(shape) == 2):
        grey = "" if channels else " Return PIL images, or arrays with a last axis of 1."
        return f"To take pictures of any size, pass schema={{{name!r}: 'bytes'}}.{grey}"
    return "Only the first axis may vary: put the one that varies first, or make the rows alike."


def _ready(values: Any, column: Column, ours: Any) -> Any:
    """Whole `values` that need no look at each row, or None. Only `ours` need no copy."""
    if column.is_text or not isinstance(values, (np.ndarray, Ragged, SparseRows)):
        return None
    if isinstance(values, np.ndarray):
        if values.shape[1:] != column.shape or column.sparse:
            return None
        if values is ours and values.dtype == column.dtype:
            return values
        safe = values.dtype.kind == column.dtype.kind == "f" or (
            values.dtype.kind in "biuf" and np.can_cast(values.dtype, column.dtype)
        )
        return np.array(values, column.dtype, order="C") if safe else None
    alike = column.sparse if isinstance(values, SparseRows) else column.ragged
    return kind_of(column).conform(values, column) if alike else None


@dataclasses.dataclass
class _Search:
    """After an error the other rows are computed again, from inputs that are new."""

    function: Function
    compute: Callable[[Batch], Any]
    inputs: Inputs
    describe: Callable[[int], str]
    masks: bool
    done: list[tuple[np.ndarray, Any]] = dataclasses.field(default_factory=list)
    errors: Errors = dataclasses.field(default_factory=dict)

    def settle(self, rows: np.ndarray) -> None:
        while len(rows):
            try:
                self.done.append((rows, self.compute(self.inputs(rows))))
                return
            except (CallError, Misfit) as failure:
                at, raised = failure.row, isinstance(failure, CallError)
                error = named(failure, functools.partial(self._name, rows), failure.__cause__)
            if raised and self.function.batched and len(rows) > 1:
                self._halve(rows, error)
                return
            if not (raised and self.masks):
                raise error
            self.errors[int(rows[at])] = error
            self.settle(rows[:at])
            rows = rows[at + 1 :]

    def _halve(self, rows: np.ndarray, error: Exception) -> None:
        before = len(self.errors)
        for half in np.array_split(rows, 2):
            self.settle(half)
        if len(self.errors) == before:
            raise GeneratorError(
                f"{error}, when given this row among {len(rows)}, but on none of them alone. With "
                "batched=True, it must take any number of rows."
            ) from error.__cause__

    def _name(self, rows: np.ndarray, at: int) -> str:
        return f"On {self.describe(rows[at])}, {self.function}"


class Calls:
    """Calls `compute(batch)`, which runs `function`, and finds the rows on which that raises."""

    def __init__(self, function: Function, compute: Callable[[Batch], Any], processes: int) -> None:
        self.function, self._compute = function, compute
        self.processes = integer("processes", processes, 0, MAX_WORKERS)
        if self.processes:
            pickled(function.fn.fn, str(function))
        self.pool = ProcessPool(compute, processes, str(function)) if processes else None

    def __call__(
        self, inputs: Inputs, rows: np.ndarray, describe: Callable[[int], str], masks: bool = False
    ) -> tuple[list[tuple[np.ndarray, Any]], Errors]:
        """Runs of `rows` with their results, and with `masks` the errors of the other rows."""
        search = _Search(self.function, self.pool or self._compute, inputs, describe, masks)
        search.settle(rows)
        return search.done, search.errors

    @property
    def threads(self) -> int:
        """How many threads should call it."""
        return CALLS_EACH * self.processes or cores()


def sample_results(
    function: Function, inputs: Inputs, rows: np.ndarray, describe: Callable[[int], str]
) -> tuple[dict[int, Row], Errors]:
    """{row: its result}, and the errors of the other rows. A few are computed again alone."""
    calls = Calls(function, lambda batch: list(map(_copied, function.rows(batch))), 0)
    done, errors = calls(inputs, rows, describe, masks=True)
    results = {int(at): row for run, found in done for at, row in zip(run, found, strict=True)}
    check_again(function, lambda at: calls(inputs, at, describe)[0][0][1][0], results, describe)
    return results, errors


def check_again(
    function: Function,
    alone: Callable[[np.ndarray], Row],
    results: Mapping[int, Row],
    describe: Callable[[int], str],
) -> None:
    """Raises or warns unless a few rows get their `results` again from `alone([row])`."""
    for at in list(results)[:: -(-len(results) // _CHECKED_ALONE) or 1]:
        if name := _difference(alone(np.array([at])), results[at]):
            what = "" if function.method == "filter" else f" {name!r}"
            cause = _AMONG_OTHERS if function.batched else _SECOND_TIME[function.method]
            message = f"On {describe(at)}, {function} gave another{what} result {cause}"
            if function.batched or function.method == "filter":
                raise DataError(message)
            warn(message)  # Its one result may be about to be cached.
            return


def collected(results: Sequence[Row], schema: Schema) -> Batch:
    """Rows of results as columns. Raises Misfit."""
    return collect(results, len(results), schema, _array, _any_size)


def _copied(row: Row) -> Row:
    """A function may give the same buffer every time."""
    return {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in row.items()}


def _difference(one: Row, other: Row) -> str | None:
    """The first column in which two results differ by more than rounding."""
    try:
        first, second = ({n: _array(n, value) for n, value in row.items()} for row in (one, other))
    except ValueError:  # `guess_columns` says what is wrong with them.
        return None
    # An empty row has whatever type the rows beside it have.
    first, second = (
        {n: () if getattr(value, "shape", None) == (0,) else value for n, value in row.items()}
        for row in (first, second)
    )
    return next(iter(differing(first, second, close)), None)


def guess_columns(
    function: Function, given: Schema, pairs: Sequence[tuple[Row, Row]], schema: Declared | None
) -> Schema:
    """The columns of some results, each of which comes after the row that it was made from."""

    def guess(name: str, values: list[Any]) -> Column:
        old = given.get(name)
        if isinstance(values[0], SparseRows):
            return sparse_column(name, values[0], old)
        if all(isinstance(value, (list, tuple)) and not value for value in values):
            if old is None or not old.ragged:
                raise ValueError(
                    f"{name!r} is an empty list in every sampled row, so its type cannot be known. "
                    f"Pass it, as in schema={{{name!r}: ((None,), 'int64')}}."
                )
            return old
        found = items.column_of_items(name, values)
        if old is None or old.sparse or old.is_text != found.is_text:
            return found
        # Rows that keep their shapes keep their column: its layout, and a length that varies.
        kept = all(np.shape(row[name]) == np.shape(made.get(name, 0)) for row, made in pairs)
        kept = kept or (found.ragged and found.shape == old.shape)
        return dataclasses.replace(old, dtype=found.dtype) if kept else found

    made = guess_schema([result for _, result in pairs], schema, str(function), guess)
    made = {name: in_place_of(given.get(name), column) for name, column in made.items()}
    return {n: dataclasses.replace(c, lengths=Lengths.COMPUTED) for n, c in made.items()}
