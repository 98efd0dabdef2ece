"""A column of bytes that still lies in local files, one a row."""

from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.columns.schema import Placed
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.files.whole import read_files


class LocalFiles:
    """A Take's table. Taking its rows reads them, so only `unread` ever gives a path."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return objects(list(read_files([self.paths[row] for row in rows.tolist()])))

    @classmethod
    def assembled(cls, parts: Sequence[Placed]) -> "LocalFiles":
        """The rows of several such tables."""
        return cls([str(path) for path in unread(parts)])


def unread(parts: Sequence[Placed]) -> list[bytes | str]:
    """Each row's path, for a decoder that needs only part of a file; or else its bytes."""
    found: list[bytes | str] = [b""] * sum(len(slots) for _, slots in parts)
    for take, slots in parts:
        lies = isinstance(take.table, LocalFiles)
        own = [take.table.paths[r] for r in take.rows.tolist()] if lies else take.values().tolist()
        for slot, file in zip(slots.tolist(), own, strict=True):
            found[slot] = file
    return found
