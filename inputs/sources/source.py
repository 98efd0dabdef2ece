"""Sources: numbered rows, with no notion of seeds, order or devices."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.columns.batches import blank, declared
from towerfeed.inputs.columns.schema import Batch, Schema, Take, check_schema, describe
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.fingerprint import Digest

Read = Callable[[np.ndarray], Batch]
Reader = contextlib.AbstractContextManager[Read]
Keys = Collection[str] | None


class Source:
    """`len()` rows with the columns in `schema`. A subclass defines `reader`, and must pickle.

    Attributes:
        name: What messages call this source.
        access: How it is best read.
        classes: The names that `label` indexes, or None.
    """

    classes: Any = None

    def __init__(
        self, name: str, schema: Schema, length: int, access: Access | None = None
    ) -> None:
        self.name, self.schema, self._length = name, check_schema(schema), int(length)
        access, fixed = access or Access(), sum(c.nbytes for c in self.schema.values())
        self.access = dataclasses.replace(access, row_bytes=access.row_bytes or max(1, fixed))
        self._held: Source | None = None  # These two are memory.py's.
        self._holding = Lock()

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self)} rows of {describe(self.schema)}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def reader(self, keys: Keys) -> Reader:
        """Gives a function that reads valid int64 rows, for one thread. Ascending is fastest.

        It gives the columns in `keys` (None is all), and may give others. What it has given must
        not change afterwards. Slow ones call `threads.check_cancelled` as they go.
        """
        raise NotImplementedError

    def open(self, keys: Keys = None) -> Reader:
        """`reader`, from memory if the rows have been loaded."""
        return (self if self._held is None else self._held).reader(keys)

    def read(self, rows: Sequence[int] | np.ndarray) -> Batch:
        """{name: array} for the given rows, in the given order."""
        wanted = np.asarray(rows)
        if not wanted.size:
            return declared(blank(self.schema, 0), self.schema)
        if wanted.ndim != 1 or wanted.dtype.kind not in "iu":
            raise ValueError("rows must be a list of row numbers.")
        if wanted.min() < 0 or wanted.max() >= len(self):
            raise IndexError(f"{self.name} has rows 0 to {len(self) - 1}; ask only for those.")
        with self.open() as read:
            return declared(read(wanted.astype(np.int64)), self.schema)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        """A resident source's rows. It may point at its tables instead of copying from them."""
        with self.reader(None) as read:
            return {name: Take(part, np.arange(len(rows))) for name, part in read(rows).items()}

    def index(self, rows: np.ndarray) -> np.ndarray:
        """The `index` key of the given rows."""
        return rows

    def origin(self, row: int) -> str | None:
        """The file that a row comes from, where it has one."""
        return None

    @property
    def row_bytes(self) -> int:
        return self.access.row_bytes

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the schema and rows, whatever files they came from.

        This reads up to 2 GiB, so a source that is never read whole gives a cheaper one.
        """
        digest = Digest(self.schema, len(self), self.row_bytes)
        with self.open() as read:
            for block in digest.blocks:
                digest.add(read(digest.rows(block)))
        return digest.result()

    @property
    def stream_fingerprint(self) -> str:
        """What a saved state holds: `fingerprint`, unless more than the rows decides the stream."""
        return self.fingerprint
