"""Facts: one number for each row of a source, such as its length. See `Source.fact`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.columns.schema import Schema, Take


@dataclasses.dataclass(frozen=True)
class Fact:
    """What to compute for each row. Files keep it in their index, under `name` and `version`.

    Attributes:
        keys: The columns that it needs.
        compute: Takes the columns of some rows, and a function that names one of these rows.
        dtype: The type to keep it in. If a value does not fit, all get `compute`'s own type.
    """

    name: str
    version: str
    keys: Sequence[str]
    compute: Callable[[dict[str, Take], Callable[[int], str]], np.ndarray]
    dtype: npt.DTypeLike


def lengths(schema: Schema, keys: Sequence[str]) -> Fact:
    """The length that the ragged columns `keys` share, or the bytes in a text column's row."""
    compute = functools.partial(_shared_lengths, {key: schema[key] for key in keys})
    return Fact("lengths", "1", keys, compute, np.uint32)


def _shared_lengths(
    schema: Schema, columns: dict[str, Take], describe: Callable[[int], str]
) -> np.ndarray:
    (name, first), *others = (
        (key, spans(columns[key])[1] if column.ragged else text.lengths(columns[key].values()))
        for key, column in schema.items()
    )
    for key, other in others:
        if len(wrong := np.flatnonzero(other != first)):
            raise DataError(
                f"{describe(wrong[0])} has {first[wrong[0]]} {name!r} but {other[wrong[0]]} "
                f"{key!r}. Ragged columns are packed alike, so they need equal lengths: leave one "
                "of them out."
            )
    return first
