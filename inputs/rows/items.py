"""From what a PyTorch or Hugging Face dataset gives for `[i]`, to rows of arrays."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.columns.values import as_array
from towerfeed.inputs.rows.schemas import guess_column

Names = Sequence[str | None] | Mapping[str, str] | None


def named(item: Any, keys: Names) -> dict[str, Any]:
    """An item's values by column name. Raises ValueError, in words that follow "the item"."""
    if hasattr(item, "_asdict") and (keys is None or set(keys) <= set(item._fields)):
        item = item._asdict()
    if isinstance(item, Mapping):
        flat = flattened(item)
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
    return flattened({key: value for key, value in zip(keys, values, strict=True) if key})


def flattened(item: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Values in nested dicts get names such as "target/boxes"."""
    flat = {}
    for key, value in item.items():
        if not isinstance(value, Mapping):
            flat[f"{prefix}{key}"] = value
        elif value.keys() == {"bytes", "path"} and value["bytes"] is not None:
            flat[f"{prefix}{key}"] = value["bytes"]  # a Hugging Face file, left encoded
        else:
            flat |= flattened(value, f"{prefix}{key}/")
    return flat


def _encoded(image: Image.Image) -> bytes:
    """Without loss or compression, and without the EXIF turn that the dataset chose not to make."""
    stream = io.BytesIO()
    if image.mode in ("RGB", "L"):
        image.save(stream, "PPM")
    elif (
        image.mode in ("I", "F", "I;16B", "I;16L")
        and not np.isin(np.asarray(image), range(256)).all()
    ):
        image.save(stream, "TIFF")  # Converting would clip them.
    else:
        kept = image if image.mode in ("1", "P", "LA", "RGBA", "I;16") else image.convert("RGB")
        kept.save(stream, "PNG", compress_level=0)
    return stream.getvalue()


def array_of(name: str, value: Any, column: Column | None = None) -> np.ndarray:
    """Raises ValueError. A picture becomes an encoded file if its column holds bytes."""
    if hasattr(value, "detach"):
        try:
            value = value.numpy()  # Most need none of what follows.
        except (RuntimeError, TypeError):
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
            raise ValueError(f"{name!r} is None. Give it a value, or leave that column out.")
        value = np.full(column.shape, np.nan)
    return as_array(name, value)


def _is_picture(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (1, 3, 4)


def column_of_items(name: str, values: list[Any]) -> Column:
    """`guess_column`, but None may be NaN, and pictures that differ in size are encoded files."""
    arrays = [array_of(name, value) for value in values if value is not None]
    arrays, is_image = arrays or [array_of(name, None)], isinstance(values[0], Image.Image)
    sizes = {a.shape if is_image else a.shape[1:] for a in arrays if is_image or a.size}
    if len(sizes) > 1 and (is_image or all(map(_is_picture, arrays))):
        return Column((), object)
    column = guess_column(name, arrays)
    return dataclasses.replace(column, layout="HWC" if is_image and arrays[0].ndim == 3 else None)
