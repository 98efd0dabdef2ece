"""Reads every row of a source, and decodes every image, to list what is wrong."""

import itertools
from collections.abc import Iterator

import numpy as np
import tqdm

from towerfeed.commands.target import sampled_pictures
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Threads, check_cancelled, cores
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.pictures import batch, picture
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.source import Read, Source


class _Search:
    def __init__(self, source: Source, decoders: Threads, bar: tqdm.tqdm) -> None:
        self._source, self._decoders, self._bar = source, decoders, bar
        self.starts = source.access.runs
        self.found: list[tuple[int, str]] = []
        try:
            self._keys = set(sampled_pictures(source))
        except (DataError, OSError):  # The search will come to it.
            self._keys = set()
        self._keys |= {name for name, c in source.schema.items() if name == "image" and c.is_text}

    def runs(self, first: int, stop: int) -> None:
        step = blocks.rows_per_block(self._source.row_bytes)
        for low, high in itertools.pairwise(self.starts[first : stop + 1].tolist()):
            try:
                with self._source.open() as read:
                    for at in range(low, high, step):
                        for rows, columns in self._read(read, np.arange(at, min(at + step, high))):
                            self._decode(rows, columns)
            except (DataError, OSError) as error:
                self.found.append((low, str(error)))
            self._bar.update(high - low)

    def _read(self, read: Read, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        """Where rows are read singly, a bad one hides no other."""
        check_cancelled()
        try:
            yield rows, read(rows)
        except (DataError, OSError) as error:
            if not self._source.access.singly:
                raise
            if len(rows) == 1:
                self.found.append((int(rows[0]), str(error)))
            for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                yield from self._read(read, half)

    def _decode(self, rows: np.ndarray, columns: Batch) -> None:
        def decode(at: int, _: int) -> None:
            for name in sorted(self._keys):
                for cause in batch.decode([bytes(columns[name][at])])[1].values():
                    row = int(rows[at])
                    where = f"{self._source.origin(row) or self._source.name} (row {row})"
                    where = where if name == "image" else f"{name!r} of {where}"
                    self.found.append((row, str(picture.Unreadable(where, cause))))

        if self._keys:
            self._decoders.spread(decode, len(rows))


def faults(source: Source) -> list[str]:
    """One message for each bad image, and for each unit or row that cannot be read, in order."""
    bar = tqdm.tqdm(total=len(source), unit="row", leave=False, disable=None)
    with (
        bar,
        Threads(cores(), "decode") as decoders,
        Threads(source.access.threads, "read") as pool,
    ):
        search = _Search(source, decoders, bar)
        # Long stretches, since a compressed file's units are quickest in their order.
        count = len(search.starts) - 1
        pool.spread(search.runs, count, max(1, count // (8 * pool.count)))
    return list(dict.fromkeys(message for _, message in sorted(search.found)))
