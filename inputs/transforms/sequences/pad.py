"""Pads ragged columns to one length."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES
from towerfeed.inputs.columns.gather import copy_runs
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.columns.schema import Column, Lengths, describe
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

MAX_LENGTH = 2**24
Filler = float | str | bytes


@dataclasses.dataclass(frozen=True)
class PadSequences(Step):
    """Makes each ragged column dense, and adds `<key>_mask`: bool, true on its real places.

    Attributes:
        length: The length of every step. A longer row is an error, never cut. By default a step
            is as long as its longest row on any rank, rounded up to a `multiple`.
        value: What fills the other places, and padding rows, or {key: value}. Text is filled with
            b"" unless its value is text.
    """

    length: int | None = None
    multiple: int = 8
    value: Filler | Mapping[str, Filler] = 0

    def __post_init__(self) -> None:
        if self.length is not None:
            object.__setattr__(self, "length", integer("length", self.length, 1, MAX_LENGTH))
        object.__setattr__(self, "multiple", integer("multiple", self.multiple, 1, MAX_LENGTH))

    def bind(self, context: BindContext) -> Transform:
        ragged = {name: column for name, column in context.schema.items() if column.ragged}
        # Rows that all happen to have one length are not ragged, and get their masks too.
        lists = {n: c for n, c in context.schema.items() if len(c.shape) == 1 and not c.sparse}
        if not ragged and not lists:
            raise ValueError(
                f"PadSequences needs a column of sequences, and there are only "
                f"{describe(context.schema)}. Leave it out."
            )
        padded = ragged or lists
        if self.length is None and any(c.lengths is Lengths.COMPUTED for c in padded.values()):
            raise ValueError(
                "After MapRows, PadSequences needs `length`: a rank cannot know how long the "
                "other ranks' rows have become. Pass PadSequences(length=...)."
            )
        return _Padding(self, context.schema, padded)


def _filler(value: Any, name: str, column: Column) -> np.ndarray:
    """The padding value, in the column's type or, if that cannot hold it, a wider one."""
    own = value.get(name, 0) if isinstance(value, Mapping) else value
    if column.is_text:
        own = own.encode() if isinstance(own, str) else own
        return np.array(own if isinstance(own, bytes) else b"", object)
    given = np.asarray(own)
    if not given.ndim and given.dtype.kind in "biuf":
        if column.dtype.kind in "fc":
            return given.astype(column.dtype)
        if float(given).is_integer() and abs(float(given)) < 2**63:
            wider = np.promote_types(column.dtype, np.min_scalar_type(number := int(given)))
            for dtype in (column.dtype, wider) if wider.kind in "iu" else (column.dtype,):
                if (filler := np.array(number).astype(dtype)).item() == number:
                    return filler
    raise ValueError(f"value={value!r} cannot pad {name!r}, which is {column}. Change it.")


class _Padding(Transform):
    def __init__(
        self, step: PadSequences, schema: dict[str, Column], padded: dict[str, Column]
    ) -> None:
        if isinstance(step.value, Mapping) and (unknown := set(step.value) - set(padded)):
            raise ValueError(f"value names {unknown.pop()!r}. The sequences are {list(padded)}.")
        self._step, self._columns, self.schema = step, padded, dict(schema)
        self._fillers = {name: _filler(step.value, name, c) for name, c in padded.items()}
        if step.length is None:
            self.needs = Needs(longest=frozenset(n for n, c in padded.items() if c.ragged))
        for name, column in padded.items():
            if f"{name}_mask" in schema:
                raise ValueError(f"PadSequences adds {name + '_mask'!r} itself. Rename the column.")
            filler, shape = self._fillers[name], (step.length, *column.shape[1:])
            # Padding rows hold the value too, so a loss that ignores it counts none of them.
            self.schema[name] = Column(
                shape, filler.dtype, role=column.role, padding=filler[()], lengths=Lengths.PADDED
            )
            self.schema[f"{name}_mask"] = Column((step.length,), bool, lengths=Lengths.PADDED)

    def __call__(self, rows: Rows) -> Rows:
        columns: dict[str, np.ndarray] = {}
        for name, column in self._columns.items():
            lengths = np.full(len(rows), column.shape[0] or 0)
            for take, slots in rows.parts(name) if column.ragged else ():
                lengths[slots] = spans(take)[1]
            width, filler = self._width(rows, name, lengths), self._fillers[name]
            out = columns[name] = rows.work.empty(
                (len(rows), width, *column.shape[1:]), filler.dtype
            )
            out[...] = filler
            if not column.ragged:
                out[:, : column.shape[0]] = rows[name]
            for take, slots in rows.parts(name) if column.ragged else ():
                flat = out.reshape(-1, *column.shape[1:])
                copy_runs(flat, slots * width, take.table.values, *spans(take))
            mask = columns[f"{name}_mask"] = rows.work.empty((len(rows), width), bool)
            np.less(np.arange(width), lengths[:, None], out=mask)
        return rows.replace(columns)

    def _width(self, rows: Rows, name: str, lengths: np.ndarray) -> int:
        step, longest, column = self._step, int(lengths.max()), self._columns[name]
        if step.length is None and column.ragged:
            longest = max(1, longest, rows.longest[name])
        width = step.length or -(-longest // step.multiple) * step.multiple
        item = Column(column.shape[1:], self._fillers[name].dtype).nbytes
        if longest > width or len(rows) * width * item > MAX_BATCH_BYTES:
            limit = f"length={width}. Raise `length`"
            if longest <= width:
                limit = f"{MAX_BATCH_BYTES >> 30} GiB a step. Lower batch_size"
            raise DataError(
                f"{rows.describe(lengths.argmax())} has {lengths.max()} "
                f"{name!r}, too many for {limit}, cut such rows with MapRows before "
                "PadSequences(length=...), or use towerfeed.pack."
            )
        return width
