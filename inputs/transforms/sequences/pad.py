"""Pads ragged columns to one length."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.limits import MAX_BATCH_BYTES
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.gather import copy_runs
from towerfeed.inputs.columns.ragged import spans
from towerfeed.inputs.columns.schema import Column, Lengths, Role, Schema, describe
from towerfeed.inputs.columns.widths import Width
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

MAX_LENGTH = 2**24
Filler = float | str | bytes
Side = Literal["right", "left"]


class _NotGiven(int):
    """A default that is 0 in signatures and saved states, yet can be told from a given 0."""


_NOT_GIVEN = _NotGiven()


@dataclasses.dataclass(frozen=True)
class PadSequences(Step):
    """Makes each ragged column dense, and adds `<key>_mask`: bool, true on its real places.

    Attributes:
        length: The length of every step, or {key: length}. A column without one is as long as the
            step's longest row, rounded up to a `multiple`: on any rank if the column is stored,
            and in this process if a function computes it.
        value: What fills the other places, and padding rows, or {key: value}. A column without one
            gets the value that it declares, or 0. Text is filled with b"" unless its value is text.
        keys: The columns to pad. Others stay as they are.
        truncate: The end that a row longer than `length` loses. With None, such a row is an error.
        side: Where the padding goes.
        together: Gives all the columns the length of the longest.
    """

    length: int | Mapping[str, int] | None = None
    multiple: int = 8
    value: Filler | Mapping[str, Filler] = _NOT_GIVEN
    keys: str | Sequence[str] | None = None
    truncate: Side | None = None
    side: Side = "right"
    together: bool = False

    takes_any_size = True
    takes_padded_images = True

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"multiple": integer("multiple", self.multiple, 1, MAX_LENGTH)}
        if isinstance(self.length, Mapping):
            given = self.length.items()
            checked["length"] = {k: integer(f"length[{k!r}]", n, 1, MAX_LENGTH) for k, n in given}
        elif self.length is not None:
            checked["length"] = integer("length", self.length, 1, MAX_LENGTH)
        if self.keys is not None:
            keys = list(self.keys) if isinstance(self.keys, (list, tuple, set)) else [self.keys]
            if not keys or not all(isinstance(key, str) for key in keys):
                raise ValueError(f"keys must be a list of names of columns, not {self.keys!r}.")
            checked["keys"] = tuple(sorted(map(str, set(keys))))
        if self.side not in ("right", "left"):
            raise ValueError(f"side must be 'right' or 'left', not {self.side!r}.")
        if self.truncate not in (None, "right", "left"):
            raise ValueError(
                f"truncate must be 'right' or 'left', the end that is lost, not {self.truncate!r}."
            )
        if self.truncate and not self.length:
            raise ValueError("truncate cuts rows to `length`. Give a length too.")
        if self.together not in (True, False):
            raise ValueError(f"together must be True or False, not {self.together!r}.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def bind(self, context: BindContext) -> Transform:
        padded, key = self._columns(context.schema), context.target.key
        if isinstance(self.value, Mapping) and (unknown := set(self.value) - set(padded)):
            raise ValueError(f"value names {unknown.pop()!r}. The sequences are {list(padded)}.")
        if self.keys is None and key in context.schema and _is_sequence(context.schema[key]):
            warn(
                f"Compose(key={key!r}) does not limit PadSequences, which pads {list(padded)}. "
                f"To pad only that column, write PadSequences(keys=[{key!r}])."
            )
        values = {name: self._value(name, column) for name, column in padded.items()}
        return _Padding(self, context.schema, values)

    def _columns(self, schema: Schema) -> Schema:
        """Those that it pads."""
        sized = list(self.length) if isinstance(self.length, Mapping) else []
        pictures = [name for name, column in schema.items() if _is_picture(column)]
        able = [name for name, c in schema.items() if c.shape and not c.sparse and not c.padded]
        able = [name for name in able if name not in pictures]
        for option, names in (("keys", self.keys or ()), ("length", sized)):
            if unknown := [name for name in names if name not in able]:
                raise ValueError(f"{option} names {unknown[0]!r}. The sequences are {able}.")
        if self.keys is not None:
            if unknown := [name for name in sized if name not in self.keys]:
                raise ValueError(f"length names {unknown[0]!r}. Add it to `keys`, or take it out.")
            return {name: column for name, column in schema.items() if name in self.keys}
        # Rows that all happen to have one length are not ragged, and get their masks too.
        found = [name for name in able if schema[name].ragged]
        found = found or [name for name, column in schema.items() if _is_sequence(column)]
        if not found and not sized:
            raise ValueError(
                f"PadSequences needs a column of sequences, and there are only "
                f"{describe(schema)}. Leave it out."
            )
        return {name: column for name, column in schema.items() if name in found + sized}

    def _value(self, name: str, column: Column) -> Any:
        given = self.value.get(name, _NOT_GIVEN) if isinstance(self.value, Mapping) else self.value
        if not isinstance(given, _NotGiven):
            return given
        if column.ragged or self.keys or isinstance(self.length, Mapping) or not column.padding:
            return column.padding
        warn(  # This is a released call, as on the `targets` of pack, so its result stays.
            f"PadSequences fills {name!r} with 0, though its own padding is {column.padding}. "
            f"Pass value={{{name!r}: {column.padding}}}."
        )
        return 0


def _is_picture(column: Column) -> bool:
    """Whether its first axis is a height or channels, and its size varies."""
    return None in column.shape[1:] and column.role is not Role.INSTANCE_MASKS


def _is_sequence(column: Column) -> bool:
    listed = column.ragged and not _is_picture(column)
    return listed or (len(column.shape) == 1 and not column.sparse)


def _filler(value: Any, name: str, column: Column) -> np.ndarray:
    """The padding value, in the column's type or, if that cannot hold it, a wider one."""
    if column.is_text:
        own = value.encode() if isinstance(value, str) else value
        return np.array(own if isinstance(own, bytes) else b"", object)
    given = np.asarray(value)
    if not given.ndim and given.dtype.kind in "biuf":
        if column.dtype.kind in "fc" or column.dtype.name == "bfloat16":
            return given.astype(column.dtype)
        if float(given).is_integer() and abs(float(given)) < 2**63:
            wider = np.promote_types(column.dtype, np.min_scalar_type(number := int(given)))
            for dtype in (column.dtype, wider) if wider.kind in "iu" else (column.dtype,):
                if (filler := np.array(number).astype(dtype)).item() == number:
                    return filler
    raise ValueError(f"value={value!r} cannot pad {name!r}, which is {column}. Change it.")


class _Padding(Transform):
    """A computed width holds all its rows. The runtime cuts it to those that a step keeps."""

    def __init__(self, step: PadSequences, schema: Schema, values: dict[str, Any]) -> None:
        self._step, self._columns = step, {name: schema[name] for name in values}
        self._fillers = {name: _filler(v, name, schema[name]) for name, v in values.items()}
        self._limits = {
            name: step.length.get(name) if isinstance(step.length, Mapping) else step.length
            for name in values
        }
        groups = [tuple(values)] if step.together else [(name,) for name in values]
        self._widths = {names: self._width(names) for names in groups}
        self.needs = Needs(longest=frozenset(n for w in self._widths.values() for n in w.stored))
        self.schema = dict(schema)
        for names, width in self._widths.items():
            size = width.least if all(self._limits[name] for name in names) else None
            mask = Column((size,), bool, lengths=Lengths.PADDED, width=None if size else width)
            for name in names:
                if (key := f"{name}_mask") in schema:
                    raise ValueError(f"PadSequences adds {key!r} itself. Rename the column.")
                column, filler = schema[name], self._fillers[name]
                # Padding rows hold the value too, so a loss that ignores it counts none of them.
                self.schema[name] = dataclasses.replace(
                    mask,
                    shape=(size, *column.shape[1:]),
                    dtype=filler.dtype,
                    role=column.role,
                    padding=filler[()],
                    sides=column.sides,
                )
                self.schema[key] = mask

    def _width(self, names: Sequence[str]) -> Width:
        least, multiple, stored, computed = 0, self._step.multiple, [], []
        for name in names:
            column, limit = self._columns[name], self._limits[name]
            if limit or not column.ragged:
                least = max(least, limit or -(-column.shape[0] // multiple) * multiple)
            elif column.lengths is Lengths.COMPUTED:
                computed.append(name)
            else:
                stored.append(name)
        return Width(least, multiple, tuple(stored), tuple(computed), self._step.side == "left")

    def __call__(self, rows: Rows) -> Rows:
        columns: dict[str, np.ndarray] = {}
        lengths = {name: self._lengths(rows, name) for name in self._columns}
        for names, rule in self._widths.items():
            width = rule.of(rows.longest, [int(lengths[name].max()) for name in rule.computed])
            for name in names:
                self._check(rows, name, lengths[name], width)
                columns[name], columns[f"{name}_mask"] = self._pad(rows, name, lengths[name], width)
        return dataclasses.replace(rows.replace(columns), lengths={**rows.lengths, **lengths})

    def _lengths(self, rows: Rows, name: str) -> np.ndarray:
        column = self._columns[name]
        if column.any_size:
            return np.array([len(masks) for masks in rows[name]])
        lengths = np.full(len(rows), column.shape[0] or 0)
        for take, slots in rows.parts(name) if column.ragged else ():
            lengths[slots] = spans(take)[1]
        return lengths

    def _item(self, rows: Rows, name: str) -> tuple[int, ...]:
        """The shape of one entry. Of masks that differ in size, that of the first row's."""
        shape = self._columns[name].shape[1:]
        return rows[name][0].shape[1:] if None in shape else shape

    def _check(self, rows: Rows, name: str, lengths: np.ndarray, width: int) -> None:
        limit, filler = self._limits[name], self._fillers[name]
        item = math.prod(self._item(rows, name)) * filler.itemsize
        if limit and not self._step.truncate and lengths.max() > limit:
            cause = f"length={limit}. Raise `length`"
        elif len(rows) * width * item > MAX_BATCH_BYTES:
            cause = f"{MAX_BATCH_BYTES >> 30} GiB a step. Lower batch_size"
        else:
            return
        raise DataError(
            f"{rows.describe(lengths.argmax())} has {lengths.max()} {name!r}, too many for "
            f"{cause}, cut such rows with PadSequences(length=..., truncate='right') or with "
            "MapRows before it, or use towerfeed.pack."
        )

    def _pad(
        self, rows: Rows, name: str, lengths: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """A column and its mask."""
        column, filler, step = self._columns[name], self._fillers[name], self._step
        # Without `truncate` this cuts only partners from other steps, which this step drops.
        kept = np.minimum(lengths, self._limits[name] or width)
        left, ends = step.side == "left", step.truncate == "left"
        if column.any_size:
            out = np.empty(len(rows), object)
        else:
            out = rows.work.empty((len(rows), width, *self._item(rows, name)), filler.dtype)
            out[...] = filler
        if column.any_size:
            for row, (masks, count) in enumerate(zip(rows[name], kept.tolist(), strict=True)):
                out[row] = np.full((width, *masks.shape[1:]), filler)
                target, first = (width - count) * left, (len(masks) - count) * ends
                out[row][target : target + count] = masks[first : first + count]
        elif column.ragged:
            flat = out.reshape(-1, *out.shape[2:])
            for take, slots in rows.parts(name):
                (firsts, own), count = spans(take), kept[slots]
                targets = (slots + 1) * width - count if left else slots * width
                firsts = firsts + own - count if ends else firsts
                copy_runs(flat, targets, take.table.values, firsts, count)
        else:
            head, tail = np.s_[:, : kept[0]], np.s_[:, -kept[0] :]
            out[tail if left else head] = rows[name][tail if ends else head]
        mask, places = rows.work.empty((len(rows), width), bool), np.arange(width, dtype=np.int32)
        np.less(width - 1 - places if left else places, kept.astype(np.int32)[:, None], out=mask)
        return out, mask
