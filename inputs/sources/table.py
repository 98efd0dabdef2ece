"""A source whose columns are whole arrays."""

import contextlib

import numpy as np

from towerfeed.inputs.columns.batches import count_rows, mean_row_bytes
from towerfeed.inputs.columns.bundles import takes_of
from towerfeed.inputs.columns.schema import Batch, Schema, Take
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.source import Keys, Reader, Source


class Table(Source):
    """With `how` BLOCKS the arrays count as files: a feed loads them, or windows of them."""

    def __init__(
        self, columns: Batch, schema: Schema, name: str = "arrays", how: How = How.MEMORY
    ) -> None:
        access = Access(how, mean_row_bytes(columns, schema))
        super().__init__(name, schema, count_rows(columns), access)
        self.columns = columns

    def reader(self, keys: Keys) -> Reader:
        names = self.columns if keys is None else keys
        return contextlib.nullcontext(
            lambda rows: {n: _native(self.columns[n][rows]) for n in names}
        )

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        return takes_of(self.columns, rows)


def _native(values: np.ndarray) -> np.ndarray:
    swapped = isinstance(values, np.ndarray) and not values.dtype.isnative
    return values.astype(values.dtype.newbyteorder("=")) if swapped else values
