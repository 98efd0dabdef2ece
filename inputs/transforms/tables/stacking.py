"""Steps that turn many narrow columns into one: `Stack` for numbers, and `Hash` for categories."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.patterns import matching
from towerfeed.inputs.columns.schema import RESERVED, Column, Schema, describe
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.tables.hashing import write_buckets
from towerfeed.inputs.transforms.transform import BindContext, Step, Transform


@dataclasses.dataclass(frozen=True)
class Stack(Step):
    """Replaces columns of numbers by one, float32 [rows, n].

    Attributes:
        keys: Names and patterns, or one of them. Those of a pattern, such as "I*", come in natural
            order: I2 before I10. A column with several values a row gives them all.
        into: The new column's name.
    """

    keys: str | Sequence[str]
    into: str

    def __post_init__(self) -> None:
        _check_names(self)

    def bind(self, context: BindContext) -> Transform:
        chosen = _chosen(self, context.schema, "biuf", "numbers. Text goes to Hash")
        return _Stacking(context.schema, chosen, self.into, np.float32)


@dataclasses.dataclass(frozen=True)
class Hash(Step):
    """Replaces columns of text, bytes or integers by one of their buckets, int64 [rows, n].

    A value's bucket, below `buckets`, depends on nothing else, and is the same in every release.
    docs/reference/tables.md defines it. `keys` and `into` are as in `Stack`.
    """

    keys: str | Sequence[str]
    buckets: int
    into: str

    def __post_init__(self) -> None:
        _check_names(self)
        object.__setattr__(self, "buckets", integer("buckets", self.buckets, 1, 2**63 - 1))

    def bind(self, context: BindContext) -> Transform:
        takes = "text and integers. Read whole numbers as 'int64', with the reader's schema="
        transform = _Hashing(
            context.schema, _chosen(self, context.schema, "iuSO", takes), self.into, np.int64
        )
        transform.buckets = self.buckets
        return transform


def _check_names(step: Stack | Hash) -> None:
    keys = tuple(step.keys) if isinstance(step.keys, (list, tuple)) else (step.keys,)
    if not keys or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"keys must be a pattern, such as 'I*', or a list, not {step.keys!r}.")
    if not isinstance(step.into, str) or step.into in ("", *RESERVED):
        raise ValueError(f"into must be a name for the new column, and {step.into!r} cannot be.")
    object.__setattr__(step, "keys", keys)


def _chosen(step: Stack | Hash, schema: Schema, kinds: str, takes: str) -> Schema:
    """The step's columns, in their order."""
    kind, chosen = type(step).__name__, Schema()
    columns = {name: column for name, column in schema.items() if name not in RESERVED}
    for key in step.keys:
        if not (names := matching(key, columns)):
            raise ValueError(f"{kind} finds no column {key!r} among {describe(columns):.600}.")
        chosen |= {name: columns[name] for name in names}
    for name, column in chosen.items():
        if not column.even:
            remedy = "" if column.sparse else ", or put PadSequences(length=...) first"
            raise ValueError(
                f"{kind} takes rows of one size, and {name!r} is {column}. Leave it out of "
                f"keys{remedy}."
            )
        if column.dtype.kind not in kinds:
            raise ValueError(f"{name!r} is {column}, and {kind} takes only {takes}.")
    if step.into in schema and step.into not in chosen:
        raise ValueError(f"{kind} would overwrite {step.into!r}. Give into another name.")
    return chosen


class _Stacking(Transform):
    def __init__(self, schema: Schema, chosen: Schema, into: str, dtype: type) -> None:
        self._widths = {name: math.prod(column.shape) for name, column in chosen.items()}
        self._into, self._column = into, Column((sum(self._widths.values()),), dtype)
        kept = {name: column for name, column in schema.items() if name not in chosen}
        self.schema = kept | {into: self._column}

    def _write(self, out: np.ndarray, rows: Rows, name: str) -> None:
        out[...] = rows[name].reshape(out.shape)

    def __call__(self, rows: Rows) -> Rows:
        out, at = rows.work.empty((len(rows), *self._column.shape), self._column.dtype), 0
        for name, width in self._widths.items():
            self._write(out[:, at : (at := at + width)], rows, name)
        return rows.replace({self._into: out}, without=list(self._widths))


class _Hashing(_Stacking):
    buckets: int

    def _write(self, out: np.ndarray, rows: Rows, name: str) -> None:
        for take, slots in rows.parts(name):
            write_buckets(out, slots, take, self.buckets)
