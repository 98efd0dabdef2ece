"""Facts: one number for each row of a source, such as its length. See `Source.fact`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.columns.schema import Schema, Take
from towerfeed.inputs.sources.fingerprint import fingerprint_of


@dataclasses.dataclass(frozen=True)
class Fact:
    """What to compute for each row. Files keep it in their index, under `name` and `version`.

    Attributes:
        keys: The columns that it needs.
        compute: Takes the columns of some rows, and a function that names one of these rows.
        dtype: The type to keep it in. If a value does not fit, all get `compute`'s own type.
        costly: A user's function computes it. So it is stored for any source of known content,
            and never computed for rows that a subset has left out. It shows its own progress.
        stored: False if nothing tells what `compute` does, so that no result may be kept.
        versioned: The user vouches for it with a `version`, even where content is unknown.
    """

    name: str
    version: str
    keys: Sequence[str]
    compute: Callable[[dict[str, Take], Callable[[int], str]], np.ndarray]
    dtype: npt.DTypeLike
    costly: bool = False
    stored: bool = True
    versioned: bool = False

    def renamed(self, names: Mapping[str, str]) -> Fact:
        """The same fact of a source in which each of `keys` has the name `names[key]`."""
        if all(key == name for key, name in names.items()):
            return self
        return dataclasses.replace(
            self,
            version=fingerprint_of(self.version, list(names.items())),
            keys=list(dict.fromkeys(names.values())),
            compute=lambda takes, describe: self.compute(
                {key: takes[name] for key, name in names.items()}, describe
            ),
        )


def values(schema: Schema, key: str) -> Fact:
    """A column of single numbers."""
    return Fact("values", "1", [key], lambda takes, _: takes[key].values(), schema[key].dtype)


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
