"""Which column is an image, and where its channels are."""

from towerfeed.inputs.columns.schema import Column, Schema, describe


def image_key(schema: Schema) -> str:
    """The column that a recipe applies to."""
    named: list[str] = [name for name in ("image", "images") if name in schema]
    found = named or [name for name, column in schema.items() if len(column.shape) in (2, 3)]
    if not named and len(found) != 1:
        raise ValueError(
            f"A recipe needs one image column, and the source has {describe(schema)}. "
            "Name the column 'image'."
        )
    return found[0]


def stored_layout(column: Column) -> str | None:
    """The declared layout, else the only one that gives at most four channels, or just one."""
    if len(column.shape) != 3:
        return "HWC" if len(column.shape) == 2 else None
    first, last = column.shape[0] <= 4, column.shape[2] <= 4
    if first and last:
        first, last = column.shape[0] == 1, column.shape[2] == 1
    return column.layout or (None if first == last else "CHW" if first else "HWC")
