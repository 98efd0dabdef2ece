"""From what a PyTorch or Hugging Face dataset gives for `[i]`, to rows of arrays."""

import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Batch, Column, Schema, check_schema
from towerfeed.inputs.columns.values import as_array

Names = Sequence[str | None] | Mapping[str, str] | None


def named(item: Any, keys: Names) -> dict[str, Any]:
    """An item's values by column name. Raises ValueError, in words that follow "the item"."""
    if hasattr(item, "_asdict") and (keys is None or set(keys) <= set(item._fields)):
        item = item._asdict()
    if isinstance(item, Mapping):
        flat = _flat(item)
        if keys is None:
            return flat
        pairs = keys.items() if isinstance(keys, Mapping) else [(k, k) for k in keys if k]
        if lacking := [old for _, old in pairs if old not in flat]:
            raise ValueError(f"has no {lacking[0]!r}. Choose keys from {list(flat)}")
        return {new: flat[old] for new, old in pairs}
    if keys is None or isinstance(keys, Mapping):
        raise ValueError(
            f"is a {type(item).__name__}, not a dict. Name its values in a list, such as "
            "keys=['image', 'label']"
        )
    values = item if isinstance(item, tuple) or (isinstance(item, list) and keys[1:]) else [item]
    if len(values) != len(keys):
        raise ValueError(
            f"has {len(values)} values, and keys names {len(keys)}. Name each, with None for those "
            "to leave out"
        )
    return _flat({key: value for key, value in zip(keys, values, strict=True) if key})


def _flat(item: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in item.items():
        if not isinstance(value, Mapping):
            flat[f"{prefix}{key}"] = value
        elif value.keys() == {"bytes", "path"} and value["bytes"] is not None:
            flat[f"{prefix}{key}"] = value["bytes"]  # a Hugging Face file, left encoded
        else:
            flat |= _flat(value, f"{prefix}{key}/")
    return flat


def _encoded(image: Image.Image) -> bytes:
    """Without loss or compression, and without the EXIF turn that the dataset chose not to make."""
    stream = io.BytesIO()
    if image.mode in ("RGB", "L"):
        image.save(stream, "PPM")
    else:
        kept = image if image.mode in ("1", "P", "LA", "RGBA", "I;16") else image.convert("RGB")
        kept.save(stream, "PNG", compress_level=0)
    return stream.getvalue()


def array_of(name: str, value: Any, column: Column | None = None) -> np.ndarray:
    """Raises ValueError. A picture becomes an encoded file if its column holds bytes."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if column is not None and column.is_text and not column.shape:
        if isinstance(value, np.ndarray) and _is_picture(value):
            value = Image.fromarray(value[..., 0] if value.shape[2] == 1 else value)
        if isinstance(value, Image.Image):
            value = _encoded(value)
    if isinstance(value, Image.Image):
        odd = value.mode in ("CMYK", "YCbCr", "HSV", "LAB")
        value = np.asarray(value.convert("RGB") if odd else value)
    if value is None:
        if column is None or column.dtype.kind != "f" or column.ragged:
            raise ValueError(f"{name!r} is None. Give it a value, or leave it out of keys.")
        value = np.full(column.shape, np.nan)
    return as_array(name, value)


def _is_picture(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (1, 3, 4)


def _column(name: str, values: list[Any]) -> Column:
    arrays = [array_of(name, value) for value in values if value is not None]
    arrays = arrays or [array_of(name, None)]
    filled = [array for array in arrays if array.size] or arrays
    shapes, is_image = {array.shape for array in arrays}, isinstance(values[0], Image.Image)
    inner = {array.shape[1:] for array in filled}
    if len(shapes) > 1 and (is_image or (len(inner) > 1 and all(map(_is_picture, arrays)))):
        return Column((), object)
    texts = {array.dtype.kind in "SO" for array in filled}
    if len(texts) > 1 or len(inner) > 1 or (() in shapes and len(shapes) > 1):
        found = " and ".join(sorted({f"{a.dtype} {list(a.shape)}" for a in filled})[:3])
        raise ValueError(f"{name!r} is {found}, but only the first axis may vary. Make them alike.")
    dtype = np.dtype(object) if True in texts else np.result_type(*{a.dtype for a in filled})
    shape = filled[0].shape
    if len(shapes) > 1 or not math.prod(shape):
        shape = (None, *shape[1:])
    return Column(shape, dtype, "HWC" if is_image and len(shape) == 3 else None)


def schema_of(sample: Sequence[Mapping[str, Any]], given: Mapping[str, Any], where: str) -> Schema:
    """What the rows of `sample` show, but for the dtypes or (shape, dtype) pairs in `given`."""
    if unknown := [name for name in given if name not in sample[0]]:
        raise ValueError(f"schema names {unknown[0]!r}. The columns are {list(sample[0])}.")
    schema = {}
    for name in sample[0]:
        choice = given.get(name)
        if choice is not None and not isinstance(choice, (str, type, np.dtype)):
            schema[name] = choice
            continue
        values = [row[name] for row in sample if name in row]
        try:
            found = _column(name, values)
        except ValueError as error:
            raise DataError(f"In {where}: {error}") from None
        schema[name] = found if choice is None else dataclasses.replace(found, dtype=choice)
        if schema[name].is_text and not found.is_text:
            schema[name] = Column((), object)
    return check_schema(schema)


def arrays_of(row: Mapping[str, Any], schema: Schema) -> Batch:
    return {name: array_of(name, value, schema.get(name)) for name, value in row.items()}
