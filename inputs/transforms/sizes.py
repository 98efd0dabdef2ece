"""Images that differ in size, which steps may pass to one another but no batch can hold.

Such a column has None for both sides in its shape, and its values are an object array of arrays.
"""

from collections.abc import Callable

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Column, Schema
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import Transform

GIVE_ONE_SIZE = (
    "Give the images one size, with RandomResizedCrop(224), Resize((224, 224)), or Resize(256) "
    "and then CenterCrop(224)."
)


def any_size(column: Column) -> bool:
    return None in column.shape[1:]


def stacking(schema: Schema, sample: Callable[[], Rows]) -> Transform | None:
    """Gives such columns the size that they have in the sample, if they have only one."""
    names = [name for name, column in schema.items() if any_size(column)]
    if not names:
        return None
    rows, fixed = sample(), {}
    for name in names:
        shapes = sorted({image.shape for image in rows[name]}) if len(rows) else []
        if len(shapes) != 1:
            found = f"include {shapes[0]} and {shapes[-1]}" if shapes else "cannot be read"
            raise ValueError(
                f"{name!r} has no fixed size, which a batch needs: its first rows {found}. "
                + GIVE_ONE_SIZE
            )
        fixed[name] = Column(shapes[0], schema[name].dtype, schema[name].layout)
    return _Stacking(schema, fixed)


class _Stacking(Transform):
    def __init__(self, schema: Schema, fixed: Schema) -> None:
        self.schema, self._fixed = schema | fixed, fixed

    def __call__(self, rows: Rows) -> Rows:
        stacked = {}
        for name, column in self._fixed.items():
            out = stacked[name] = rows.work.empty((len(rows), *column.shape), column.dtype)
            for row, image in enumerate(rows[name]):
                if image.shape != column.shape:
                    raise DataError(
                        f"{name!r} has no fixed size: {rows.work.describe(rows.stored[row])} gives "
                        f"{image.shape}, and the first rows gave {column.shape}. {GIVE_ONE_SIZE}"
                    )
                out[row] = image
        return rows.replace(stacked)
