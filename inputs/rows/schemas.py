"""Where the columns of Python rows come from: the `schema=` argument, and a sample of the rows."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows


class Spec(Protocol):
    """A Column, a tf.TensorSpec or the like."""

    @property
    def shape(self) -> object: ...
    @property
    def dtype(self) -> object: ...


Declared = Mapping[str, npt.DTypeLike | tuple[Sequence[int | None], npt.DTypeLike] | Spec]
Guess = Callable[[str, list[Any]], Column]


def parse_schema(schema: Declared | None) -> dict[str, Column | np.dtype | None]:
    """Any call's `schema=`. A name has a dtype, a Column if its shape is given too, or None."""
    try:
        parsed: dict[str, Any] = dict(schema or {})
    except (TypeError, ValueError):
        raise ValueError(f"schema must be a dict by column name, not {schema!r}.") from None
    for name, given in parsed.items():
        try:
            if isinstance(given, (tuple, list)):
                parsed[name] = Column(*given)
            elif isinstance(given, (type, np.dtype)) or not hasattr(given, "shape"):
                parsed[name] = None if given is None else Column((), given).dtype
            elif not isinstance(given, Column):
                parsed[name] = Column(given.shape, given.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"schema gives {given!r} for {name!r}. Give a dtype or a (shape, dtype) pair."
            ) from error
    return parsed


def guess_column(name: str, arrays: list[np.ndarray]) -> Column:
    """The column that holds all of `arrays`, ragged if their lengths differ. Raises ValueError."""
    filled = [array for array in arrays if array.size] or arrays  # [] has no type or inner shape.
    shapes, inner = {array.shape for array in arrays}, {array.shape[1:] for array in filled}
    texts = {array.dtype.kind in "SO" for array in filled}
    if len(texts) > 1 or len(inner) > 1 or (() in shapes and len(shapes) > 1):
        found = " and ".join(sorted({f"{a.dtype} {list(a.shape)}" for a in filled})[:3])
        raise ValueError(f"{name!r} is {found}, but only the first axis may vary. Make them alike.")
    shape = filled[0].shape
    return Column(
        (None, *shape[1:]) if len(shapes) > 1 or not math.prod(shape) else shape,
        object if True in texts else np.result_type(*{array.dtype for array in filled}),
    )


def sparse_column(name: str, rows: SparseRows, old: Column | None, remedy: str = "") -> Column:
    """The column of sparse results, which are as wide as the `old` one. Raises ValueError."""
    if old is None or not old.sparse:
        own = f"Pass schema={{{name!r}: towerfeed.Column((width,), dtype, sparse=True)}}."
        raise ValueError(f"The width of the sparse {name!r} cannot be known. {remedy or own}")
    return dataclasses.replace(old, dtype=rows.values.dtype)


def guess_schema(
    sample: Sequence[Mapping[str, Any]], schema: Declared | None, where: str, guess: Guess
) -> Schema:
    """The first row's columns: as `schema` declares them, else `guess(name, sampled values)`.

    `guess` is `guess_column` with a caller's own rules around it. Its results are stream data.
    """
    given = parse_schema(schema)
    if unknown := [name for name in given if name not in sample[0]]:
        raise ValueError(f"schema names {unknown[0]!r}. The columns are {list(sample[0])}.")
    columns = {}
    for name in sample[0]:
        if isinstance(choice := given.get(name), Column):
            columns[name] = choice
            continue
        try:
            found = guess(name, [row[name] for row in sample if name in row])
        except ValueError as error:
            raise DataError(f"In {where}: {error}") from None
        columns[name] = found if choice is None else dataclasses.replace(found, dtype=choice)
        if columns[name].is_text and not found.is_text:  # A picture is then one encoded file.
            columns[name] = Column((), object)
    return columns
