"""Sources whose rows lie in consecutive parts, such as files."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from towerfeed.inputs.columns.batches import join, pick
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.source import Keys, Read, Reader, Source


class PartedSource(Source):
    """A subclass defines `open_part`. A reader keeps its last part open."""

    def __init__(
        self,
        name: str,
        schema: Schema,
        lengths: Sequence[int] | np.ndarray,
        access: Access | None = None,
    ) -> None:
        self.part_starts = offsets_of(lengths)
        super().__init__(name, schema, self.part_starts[-1], access)

    def open_part(self, part: int, keys: Keys) -> Reader:
        """A reader of one part, whose rows count from 0."""
        raise NotImplementedError

    @property
    def shard_starts(self) -> np.ndarray:
        return np.unique(self.part_starts)

    def row_in_origin(self, row: int) -> int | None:
        return int(row - self._file_starts[self._file_starts.searchsorted(row, "right") - 1])

    @functools.cached_property
    def _file_starts(self) -> np.ndarray:
        return self.shard_starts

    def part_of(self, row: int) -> tuple[int, int]:
        """A row's part, and its number there."""
        part = int(self.part_starts.searchsorted(row, "right")) - 1
        return part, int(row - self.part_starts[part])

    def reader(self, keys: Keys) -> Reader:
        return self._reader_by(self.open_part, keys)

    @contextlib.contextmanager
    def _reader_by(self, open_part: Callable[[int, Keys], Reader], keys: Keys) -> Iterator[Read]:
        opened: dict[int, Read] = {}

        def read_part(part: int, rows: np.ndarray) -> Batch:
            if part not in opened:
                opened.clear()
                stack.close()
                opened[part] = stack.enter_context(open_part(part, keys))
            batch = opened[part](rows - self.part_starts[part])
            return batch if keys is None else {name: batch[name] for name in keys}

        with contextlib.ExitStack() as stack:
            yield lambda rows: read_in_groups(self.part_starts, rows, read_part)


def read_in_groups(
    starts: np.ndarray, rows: np.ndarray, read: Callable[[int, np.ndarray], Batch]
) -> Batch:
    """Calls `read(group, its rows)` in ascending order, and returns the rows as they were asked."""
    first, last = np.searchsorted(starts, [rows.min(), rows.max()], "right") - 1
    if first == last:
        return read(int(first), rows)
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    groups, cuts = np.unique(starts.searchsorted(ascending, "right") - 1, return_index=True)
    batch = join(list(map(read, groups.tolist(), np.split(ascending, cuts[1:]))))
    return pick(batch, np.argsort(order))


def part_in_memory(batch: Batch) -> Reader:
    """What `open_part` returns for a part that it has read whole."""
    return contextlib.nullcontext(functools.partial(pick, batch))
