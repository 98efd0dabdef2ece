"""The column of a function's results on a few rows. Its rules are stream data."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.columns.roles import OBJECT_ROLES
from towerfeed.inputs.columns.schema import Column, Role
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.rows.schemas import guess_column, sparse_column


def result_column(
    name: str, values: list[Any], old: Column | None, shapes: list[Any] | None
) -> Column:
    """The column of some results. The rows that they were made of had `old`, with `shapes`."""
    first = values[0]
    if isinstance(first, SparseRows):
        return sparse_column(name, first, old)
    if old and old.ragged and old.role in OBJECT_ROLES and (objects := _objects(values, old)):
        return objects
    if images := _images(name, values, old):
        return images
    if first.dtype.name == "bfloat16":
        same = old and old.shape == first.shape
        return Column(first.shape, first.dtype, old.layout if old and same else None)
    if old and not old.sparse and [value.shape for value in values] == shapes:
        # Rows that keep their shapes keep their column: its layout, and a length that varies.
        dtype = np.result_type(*(value for value in values if value.size), first)
        return dataclasses.replace(old, dtype=object if dtype.kind in "SO" else dtype)
    return guess_column(name, values)


def _objects(values: list[np.ndarray], old: Column) -> Column | None:
    """A list of objects stays one, though the first rows may have none, or equally many."""
    filled = [value for value in values if value.size]
    entries = {value.shape[1:] if value.ndim else None for value in filled}
    dtype = np.result_type(*filled) if filled else old.dtype
    dtype = np.dtype(object) if dtype.kind in "SO" else dtype
    if old.role is Role.INSTANCE_MASKS and {value.ndim for value in filled} == {3}:
        free = old.any_size or old.is_text or len(entries) > 1
        entries = {(None, None)} if free else entries
    if len(entries) > 1 or None in entries:
        return None
    entry: Any = entries.pop() if entries else old.shape[1:]
    return dataclasses.replace(old, shape=(None, *entry), dtype=dtype)


def _images(name: str, values: list[np.ndarray], old: Column | None) -> Column | None:
    """The column of images that may differ in size, if these are such."""
    first, were = values[0], old is not None and old.any_size
    axes = {value.ndim for value in values}
    if axes == {2, 3} and all(value.size for value in values):
        flat, deep = (next(v.shape for v in values if v.ndim == ndim) for ndim in (2, 3))
        raise ValueError(
            f"it returned a {name!r} of shape {deep}, and one of {flat}. Give every row the "
            "same axes: for a PIL image, call convert('RGB')."
        )
    if axes == {4} and old and old.role is Role.VIDEO and len({len(v) for v in values}) == 1:
        frame = _images(name, [clip[0] for clip in values], old)
        return frame and dataclasses.replace(frame, shape=(len(first), *frame.shape))
    if axes not in ({2}, {3}) or first.dtype.kind in "SO":
        return None
    if not were and len({value.shape[1:] for value in values}) == 1:
        return None
    if first.ndim == 2:
        return Column((None, None), first.dtype)
    lasts = sorted({value.shape[2] for value in values})
    if len(lasts) > 1 and (lasts[-1] <= 4 or len({value.shape[0] for value in values}) > 1):
        raise ValueError(
            f"it returned a {name!r} whose last axis has {lasts[0]} values, and one with "
            f"{lasts[-1]}. Give every row the same channels: for a PIL image, call convert('RGB')."
        )
    widths_differ = len(lasts) > 1
    if widths_differ or first.shape[0] <= 4 < first.shape[2]:
        return Column((first.shape[0], None, None), first.dtype, "CHW")
    return Column((None, None, first.shape[2]), first.dtype, "HWC")
