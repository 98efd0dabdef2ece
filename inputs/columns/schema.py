"""What a source's columns look like."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.limits import MAX_ROW_BYTES
from towerfeed.inputs.columns.widths import Sides, Width

if TYPE_CHECKING:
    import tensorflow as tf

RESERVED = ("index", "mask")


class Role(enum.Enum):
    """What a column means. `roles.py` gives those of the names that releases have used."""

    IMAGE = enum.auto()  # what a recipe works on
    MASK = enum.auto()  # a class for each pixel of the image
    LABEL = enum.auto()
    SPARE_IMAGE = enum.auto()  # the second digit of a pair
    SPARE_LABEL = enum.auto()
    RECONSTRUCTION = enum.auto()  # a target of which the image is made
    BOXES = enum.auto()  # left, top, right and bottom of each object, in the image's pixels
    KEYPOINTS = enum.auto()  # x, y and visibility of each object's points
    INSTANCE_MASKS = enum.auto()  # each object's pixels: COCO's JSON, or once decoded, 0 and 1
    OBJECTS = enum.auto()  # any other entry for each box, such as its class
    AUDIO = enum.auto()  # a sound: its file, or its samples
    SPECTROGRAM = enum.auto()  # [frames, bands] if the frames vary in number, else [bands, frames]
    VIDEO = enum.auto()  # a video: its file, or a clip's frames
    JSON = enum.auto()  # bytes that are JSON text, since the values fit no other column


class Lengths(enum.Enum):
    """What decides the length of a first axis that is given as None."""

    STORED = enum.auto()  # each row's own, which any rank can read from the source
    COMPUTED = enum.auto()  # each row's own, which only the rank that computes it learns
    PADDED = enum.auto()  # the step's: the column is dense


@dataclasses.dataclass(frozen=True, init=False)
class Column:
    """The shape and type of one row of a column.

    `layout` is "HWC" or "CHW" for images. A `sparse` column has shape (width,) and is read as
    SparseRows. A column of varying length has None first in its shape, and is read as a Ragged.
    Bytes and text have the dtype `object` (or `bytes`, or `str`), or a fixed width such as "S8".

    The keyword-only arguments are private: they are for towerfeed's own sources and steps, may
    change, and enter no fingerprint. `padding` is the value of the rows that fill up a step, or
    for a ragged column, of the places that fill up a row. `width` is that of a `padded` column.
    `mirror` is the order of a keypoint column's points in a mirrored picture, where left and right
    change places: `points[:, mirror]`. `sides` is the height and width of images that are dense,
    at a size of their own in each step. `box_format` says what a box's four numbers are.
    `picture` names the image column whose objects it holds, if that is not the main one.
    """

    shape: tuple[Any, ...]
    dtype: Any
    layout: str | None = None
    sparse: bool = False
    role: Role | None = dataclasses.field(default=None, repr=False, compare=False)
    padding: Any = dataclasses.field(default=0, repr=False)
    lengths: Lengths = dataclasses.field(default=Lengths.STORED, repr=False, compare=False)
    width: Width | None = dataclasses.field(default=None, repr=False, compare=False)
    mirror: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)
    sides: Sides | None = dataclasses.field(default=None, repr=False, compare=False)
    box_format: str = dataclasses.field(default="xyxy", repr=False, compare=False)
    picture: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def __init__(
        self,
        shape: Iterable[int | None],
        dtype: npt.DTypeLike | tf.DType,
        layout: str | None = None,
        sparse: bool = False,
        *,
        role: Role | None = None,
        padding: object = 0,
        lengths: Lengths = Lengths.STORED,
        width: Width | None = None,
        mirror: tuple[int, ...] | None = None,
        sides: Sides | None = None,
        box_format: str = "xyxy",
        picture: str | None = None,
    ) -> None:
        given: Any = getattr(dtype, "as_numpy_dtype", dtype)
        own = np.dtype(given)
        if own.kind in "SU" and not own.itemsize:
            own = np.dtype(object)
        own = own if own.isnative else own.newbyteorder("=")
        sizes = tuple(None if size is None else int(size) for size in shape)
        vars(self).update(shape=sizes, dtype=own, layout=layout, sparse=sparse)
        vars(self).update(role=role, padding=padding, lengths=lengths, width=width, mirror=mirror)
        vars(self).update(box_format=box_format, sides=sides, picture=picture)

    @property
    def ragged(self) -> bool:
        return self.shape[:1] == (None,) and self.lengths is not Lengths.PADDED

    @property
    def padded(self) -> bool:
        """Whether it is dense, with a length of its own in each step."""
        return self.shape[:1] == (None,) and self.lengths is Lengths.PADDED

    @property
    def any_size(self) -> bool:
        """Whether it holds images that differ in size, as an object array of arrays.

        Steps may pass these to one another, but no batch can hold them.
        """
        return None in self.shape[1:] and self.sides is None

    @property
    def even(self) -> bool:
        """Whether all rows, of any step, are dense and of one shape."""
        return not self.sparse and None not in self.shape

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "SO"

    @property
    def nbytes(self) -> int:
        """Bytes a row, or 0 if that varies."""
        fixed = self.even and not self.dtype.hasobject
        return math.prod(self.shape) * self.dtype.itemsize if fixed else 0

    def __str__(self) -> str:
        notes = [self.layout, "sparse" if self.sparse else None]
        dtype = "bytes" if self.dtype.hasobject else str(self.dtype)
        return " ".join([dtype, str(list(self.shape)), *filter(None, notes)])


class Deferred:
    """A Take's table whose rows are computed straight into a batch. Its `rows` is None."""

    def __init__(self, column: Column, count: int, write: Callable[..., None]) -> None:
        """`write(out, slots)` fills `out[slots]`, which has the column's dtype."""
        self.column, self.dtype, self.count, self.write = column, column.dtype, count, write


Schema = dict[str, Column]
Batch = dict[str, Any]  # name -> an array, SparseRows or Ragged, with rows along the first axis


class Take(NamedTuple):
    """`table[rows]`, not copied yet. With two-dimensional `rows`, each line is laid end to end.

    With `rows` None it is the whole table, which must be new: it may become part of a batch.
    """

    table: Any
    rows: Any

    def values(self) -> Any:
        if isinstance(self.table, Deferred):
            out = np.empty((self.table.count, *self.table.column.shape), self.table.dtype)
            self.table.write(out, np.arange(len(out)))
            return out
        return self.table if self.rows is None else self.table[self.rows]


Placed = tuple[Take, np.ndarray]  # and the int64 rows of a batch, its slots, that it fills


def check_schema(columns: Mapping[str, Any]) -> Schema:
    """Takes Columns, (shape, dtype) pairs or tf.TensorSpecs, and refuses what cannot be fed."""
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError("A source needs a dict with at least one column, such as {'x': ...}.")
    schema = {}
    for name, column in columns.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"Column names must be strings, not {name!r}.")
        if name in RESERVED:
            raise ValueError(f"Every batch has its own {name!r} key. Rename the column {name!r}.")
        if not isinstance(column, Column):
            pair = (column.shape, column.dtype) if hasattr(column, "shape") else column
            column = Column(*pair)
        wide = column.dtype.type in (np.longdouble, np.clongdouble)
        if column.dtype.kind not in "biufcSO" or wide:
            raise ValueError(
                f"Column {name!r} holds {column.dtype}, which TensorFlow cannot. "
                "Convert it to numbers or to bytes."
            )
        fixed = column.shape[column.ragged and not column.sparse :]
        if None in fixed:
            raise ValueError(
                f"Column {name!r} has rows of {column}, but only the first axis of a dense row "
                "may vary. Pad the others, or store each row as bytes."
            )
        if min(fixed, default=1) < 1 or column.nbytes > MAX_ROW_BYTES:
            raise ValueError(
                f"Column {name!r} has rows of {column}; a row must hold between 1 item and "
                f"{MAX_ROW_BYTES >> 20} MiB. Check that rows lie along the first axis."
            )
        if column.layout not in (None, "HWC", "CHW"):
            raise ValueError(f"layout must be 'HWC' or 'CHW', not {column.layout!r}.")
        schema[name] = column
    return schema


def describe(schema: Schema) -> str:
    return ", ".join(f"{name}: {column}" for name, column in schema.items())
