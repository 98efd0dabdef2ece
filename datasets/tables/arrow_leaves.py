"""Arrow's nested columns, as flat NumPy values and the lengths of the lists around them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.columns.packed_text import PackedText
from towerfeed.inputs.sources.fingerprint import fingerprint_of

pa: Any = optional("pyarrow", "arrow")
pc: Any = optional("pyarrow.compute", "arrow")

OBJECT_BYTES = 48  # What Python adds to each bytes object.
VIEWS = (pa.string_view(), pa.binary_view())
_TEXTS = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary(), *VIEWS)
_VARYING = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


class Leaf(NamedTuple):
    """A column of plain values, which may lie inside structs and lists. It converts to JSON.

    Attributes:
        path: The names of its field and of the struct fields below that.
        kind: The values' type, in words that are equal for types that mean the same.
        dtype: What the values become; "" if they cannot.
        sizes: For each list around the values, outermost first, the length that its type fixes.
        tensor: The shape that the innermost list stands for, if its type has one.
        number: Its place among all leaves, which is Parquet's column number.
        role: "file" or "path" in Hugging Face's {bytes, path} struct; "folder" for one of Hive's.
        classes: A hash of its Hugging Face class names.
    """

    path: list[str]
    kind: str
    dtype: str
    sizes: list[int | None]
    tensor: list[int]
    number: int = 0
    role: str = ""
    classes: str = ""


def leaves_of(schema: Any) -> dict[str, Leaf]:
    """By name. A struct's fields are named "outer/inner"."""
    leaves: dict[str, Leaf] = {}
    classes = class_names(schema)
    found = (leaf for field in schema for leaf in _walk(field.type, [field.name], [], []))
    for number, leaf in enumerate(found):
        name = "/".join(leaf.path[:-1] if leaf.role == "file" else leaf.path)
        if name in leaves:
            leaf = leaf._replace(kind="two columns of that name", dtype="")
        names = fingerprint_of(classes[name]) if name in classes else ""
        leaves[name] = leaf._replace(number=number, classes=names)
    return leaves


def _walk(kind: Any, path: list[str], sizes: list[Any], tensor: list[int]) -> Iterator[Leaf]:
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            yield Leaf(path, "tensors with permuted axes", "", sizes, tensor)
        else:
            yield from _walk(kind.storage_type, path, sizes, list(kind.shape))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _walk(kind.storage_type, path, sizes, tensor)
    elif isinstance(kind, (pa.DictionaryType, pa.RunEndEncodedType)):
        yield from _walk(kind.value_type, path, sizes, tensor)
    elif isinstance(kind, pa.MapType):
        yield from _walk(_as_list(kind), path, sizes, tensor)
    elif isinstance(kind, (*_VARYING, pa.FixedSizeListType)):
        yield from _walk(kind.value_type, path, [*sizes, getattr(kind, "list_size", None)], tensor)
    elif isinstance(kind, pa.StructType):
        is_file = sorted(field.name for field in kind) == ["bytes", "path"]
        for field in kind:
            role = field.name.replace("bytes", "file") if is_file else ""
            for leaf in _walk(field.type, [*path, field.name], sizes, tensor):
                yield leaf._replace(role=role or leaf.role)
    else:
        plain = _plain(kind)
        if plain is None:
            yield Leaf(path, str(kind), "", sizes, tensor)
        elif plain in _TEXTS:
            yield Leaf(path, "bytes", "O", sizes, tensor)
        else:
            dtype = np.dtype(_NUMBERS[plain]).name
            named = pa.types.is_temporal(kind) or pa.types.is_null(kind)
            yield Leaf(path, str(kind) if named else dtype, dtype, sizes, tensor)


_NUMBERS = {
    pa.from_numpy_dtype(np.dtype(code)): code
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
# A type is slow to hash or compare.
_NUMBER_IDS = {kind.id: np.dtype(code) for kind, code in _NUMBERS.items()}
_OFFSET_TYPES = {kind.id: np.dtype(code) for kind, code in zip(_TEXTS, "iiqq", strict=False)}


def _as_list(kind: Any) -> Any:
    return pa.list_(pa.struct([kind.key_field, kind.item_field]))


def _plain(kind: Any) -> Any:
    """The type of number or bytes that values of this type are read as. None if there is none."""
    if kind.id in _NUMBER_IDS:
        return kind
    if kind in _TEXTS or pa.types.is_fixed_size_binary(kind):
        return pa.binary() if kind in _TEXTS[:2] else pa.large_binary()
    if pa.types.is_decimal(kind):
        return pa.float64() if kind.scale > 0 else pa.int64()
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return pa.float64() if pa.types.is_null(kind) else None


def class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each ClassLabel that Hugging Face noted in a schema."""
    names: dict[str, list[str]] = {}

    def visit(feature: Any, path: list[str]) -> None:
        if isinstance(feature, list):
            visit(feature[0], path)
        elif not isinstance(feature.get("_type"), str):
            for name, inner in feature.items():
                visit(inner, [*path, name])
        elif feature["_type"] == "ClassLabel":
            names["/".join(path)] = list(map(str, feature["names"]))
        elif "feature" in feature:
            visit(feature["feature"], path)

    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        visit(json.loads(schema.metadata[b"huggingface"])["info"]["features"], [])
    return names


def unnest(array: Any, path: list[str]) -> tuple[list[Any], Any]:
    """The lengths of each level of lists (null for a null list), and the values of a leaf.

    `array` is the field `path[0]`.
    """
    levels, below = [], iter(path[1:])
    while (kind := array.type).id not in _NUMBER_IDS:
        if isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(kind, pa.DictionaryType):
            array = _take(array.dictionary, array.indices)
        elif isinstance(kind, pa.RunEndEncodedType):
            rows = np.arange(array.offset, array.offset + len(array))
            array = _take(array.values, array.run_ends.to_numpy().searchsorted(rows, "right"))
        elif isinstance(kind, pa.MapType):
            array = array.cast(_as_list(kind))
        elif isinstance(kind, (*_VARYING, pa.FixedSizeListType)):
            levels.append(pc.list_value_length(array))
            array = array.flatten()
        elif isinstance(kind, pa.StructType):
            array = pc.struct_field(array, [kind.get_field_index(next(below))])
        else:  # Arrow can do little with views but cast them.
            return levels, array.cast(pa.large_binary()) if kind in VIEWS else array
    return levels, array


def to_numpy(values: Any) -> np.ndarray:
    """Plain values, none of them null, as an array that shares no memory with them."""
    plain = _plain(values.type)
    if pa.types.is_decimal(values.type) and plain == pa.float64():
        values = values.cast(pa.string())  # Arrow's direct cast may miss the nearest float.
    array = (values if values.type == plain else values.cast(plain)).to_numpy(False)
    return array if array.flags.writeable else array.copy()


def _items_in(values: Any, dtype: np.dtype, count: int) -> np.ndarray:
    return np.frombuffer(values.buffers()[1], dtype, count, values.offset * dtype.itemsize)


def viewed(values: Any, dtype: np.dtype) -> np.ndarray | None:
    """Numbers where they lie, if they are stored as `dtype`. A null may be any number."""
    stored = _NUMBER_IDS.get(values.type.id)
    same = stored is not None and stored == dtype and dtype.kind != "b" and len(values)
    return _items_in(values, dtype, len(values)) if same else None


def packed(values: Any) -> PackedText | None:
    """Text where it lies, if it is plain strings or binary. A null may be any text."""
    if (dtype := _OFFSET_TYPES.get(values.type.id)) is None:
        return None
    return PackedText.of(values.buffers()[2] or b"", _items_in(values, dtype, len(values) + 1))


def null_mask(values: Any) -> np.ndarray:
    nulls = values.is_null()
    bits = np.frombuffer(nulls.buffers()[1], np.uint8)
    return np.unpackbits(bits, bitorder="little")[nulls.offset :][: len(nulls)].view(bool)


def take(batch: Any, rows: np.ndarray) -> Any:
    """Ascending, distinct rows of a record batch."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return batch.slice(rows[0], len(rows))
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:
        return pa.record_batch([_take(column, rows) for column in batch.columns], batch.schema)


def _take(array: Any, rows: Any) -> Any:
    """`array.take(rows)`, which Arrow lacks for views and for any type that holds them."""
    if array.type in VIEWS:  # A view is 16 bytes, which point into the further buffers.
        buffers, build = array.buffers(), pa.Array.from_buffers
        views = build(pa.binary(16), len(array), buffers[:2], array.null_count, array.offset)
        return build(array.type, len(rows), views.take(rows).buffers() + buffers[2:])
    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:
        pa.nulls(len(array)).take(rows)  # It checks their range, which slicing does not.
        null = pa.nulls(1, array.type)
        parts = (null if row is None else array.slice(row, 1) for row in pa.array(rows).to_pylist())
        return pa.concat_arrays([array[:0], *parts])


def has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, pa.DictionaryType) or any(map(has_dictionary, inner))


def first_null(array: Any) -> int:
    return int(null_mask(array).argmax())


@dataclasses.dataclass
class Statistics:
    """What some rows of a leaf hold. It converts to JSON by `vars`.

    Attributes:
        ranges: The least and the greatest length at each level of lists, as far as any were seen.
        null: Where the first null value is, such as "row 3".
        gap: Where the first null list is.
        items, size: How many values there are, and their bytes once decoded.
    """

    ranges: list[list[int]] = dataclasses.field(default_factory=list)
    null: str = ""
    gap: str = ""
    items: int = 0
    size: int = 0

    def widen(self, level: int, low: int, high: int) -> None:
        if level == len(self.ranges):
            self.ranges.append([low, high])
        self.ranges[level] = [min(low, self.ranges[level][0]), max(high, self.ranges[level][1])]

    def add(self, array: Any, leaf: Leaf, first: int, rows: Any = None) -> None:
        """Takes in a field's rows, or the given `rows` of it. They are numbered from `first`."""
        if rows is not None and leaf.sizes:
            distinct = np.unique(rows)
            array, rows = take(pa.RecordBatch.from_arrays([array], [""]), distinct).column(0), None
        levels, values = unnest(array, leaf.path)
        if leaf.dtype == "O":
            values = pc.binary_length(values.cast(_plain(values.type)))
        values = values if rows is None else values.take(rows)  # So no photo is copied.
        for level, lengths in enumerate(levels):
            if lengths.null_count and not self.gap:
                self.gap = f"row {first + first_null(lengths)}" if not level else "a list"
            if lengths.null_count < len(lengths):
                known = (lengths.drop_null() if lengths.null_count else lengths).to_numpy()
                self.widen(level, int(known.min()), int(known.max()))
        if values.null_count and not self.null:
            self.null = "a list" if levels else f"row {first + first_null(values)}"
        self.items += len(values)
        if leaf.dtype == "O":
            self.size += (pc.sum(values).as_py() or 0) + OBJECT_BYTES * len(values)
        else:
            self.size += np.dtype(leaf.dtype).itemsize * len(values)

    def varies(self, level: int) -> bool:
        return level < len(self.ranges) and self.ranges[level][0] != self.ranges[level][1]
