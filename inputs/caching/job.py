"""What one cache is to hold, and how each of its pieces is made."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.caching.layout import FORMAT_VERSION, Layout
from towerfeed.inputs.caching.piece_file import Converted, Format, write_piece
from towerfeed.inputs.caching.pieces import piece_starts
from towerfeed.inputs.columns.schema import Batch, Lengths, Schema
from towerfeed.inputs.rows.failures import naming
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.source import Read, Source

_BATCH_BYTES, _BATCH_ROWS = 2**22, 1024


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A last step for a cache, such as tokenising, which unlike a map may drop and count rows.

    Attributes:
        convert: Takes the columns `keys` of some rows of one piece, which it must not change, and
            gives columns of `schema`. It must pickle, by name or by value, and threads share it.
            A Misfit or CallError is named with its row and file. Any error ends the call.
        key: Changes whenever the results may.
        identity: What saved states hold of it. Two ways to get one result may share this.
        threads: The most workers in the caller's process. More than 1 pay if it frees the GIL.
        processes: The most further ones, without an executor.
    """

    keys: Sequence[str]
    schema: Schema
    convert: Callable[[Batch], Converted] = Converted
    key: str = ""
    identity: str = ""
    threads: int = 1
    processes: int = sys.maxsize


class Job:
    """It pickles. Raises UnknownContent.

    Attributes:
        starts: The first row of each piece, then the source's length.
    """

    def __init__(self, source: Source, folder: str, conversion: Conversion | None = None) -> None:
        self.source, self.starts = source, piece_starts(source)
        self.conversion = conversion or Conversion(list(source.schema), source.schema)
        columns = self.conversion.schema.items()
        self.form = Format({n: dataclasses.replace(c, lengths=Lengths.STORED) for n, c in columns})
        self.count, self.layout = len(self.starts) - 1, Layout(os.path.join(folder, self.key()))

    def key(self) -> str:
        """The name of the entry, from the source and its functions as they are now."""
        made = self.conversion.key, list(self.form.schema), schema_parts(self.form.schema)
        return fingerprint_of(FORMAT_VERSION, self.source.content_key(), *made, self.starts)

    def missing(self) -> set[int]:
        return set(range(self.count)) - self.layout.pieces()

    def describe(self, piece: int) -> str:
        """What messages call a piece's rows."""
        ends = self.starts[piece : piece + 2] - [0, 1]
        first, last = (self.source.describe_at(ends, at) for at in range(2))
        return first if ends[0] == ends[1] else f"a row between {first} and {last}"

    def batches(self, piece: int) -> Iterator[np.ndarray]:
        """A piece's rows, in the runs that are read and converted at a time."""
        first, stop = self.starts[piece : piece + 2].tolist()
        step = min(max(1, _BATCH_BYTES // self.source.taken_bytes), _BATCH_ROWS)
        for at in range(first, stop, step):
            check_cancelled()
            yield np.arange(at, min(at + step, stop))

    def compute(self, piece: int, read: Read) -> None:
        """Publishes a piece. `read` gives the source's rows."""

        def converted(rows: np.ndarray) -> Converted:
            batch = read(rows)
            with naming(lambda at: f"On {self.source.describe_at(rows, at)}, the conversion"):
                return self.conversion.convert({key: batch[key] for key in self.conversion.keys})

        with self.layout.publish(self.layout.piece(piece)) as write:
            write_piece(write, self.form, map(converted, self.batches(piece)))
