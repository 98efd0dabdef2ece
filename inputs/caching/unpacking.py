"""Rows that can only be read from their start, as in gzip, are stored piece by piece for all.

What is stored is the input of the source's functions, which those who take the pieces then run.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.caching.job import Job
from towerfeed.inputs.caching.piece_file import Converted, Format, PieceFile, write_piece
from towerfeed.inputs.caching.pieces import whole_runs
from towerfeed.inputs.columns.schema import Batch, Take
from towerfeed.inputs.files import storage
from towerfeed.inputs.sources.source import Read
from towerfeed.inputs.sources.taking import Asked, Runs, Storing, Taker, gathered, in_place

_REREAD_BYTES = 2**21  # So small a unit is read again for each of its pieces.


def unpacked_runs(job: Job) -> list[range]:
    """The runs of pieces that one process should read for all. Only speed depends on them."""
    source, access = job.source, job.source.access
    if source.loaded or (access.units is None and not access.sequential):
        return []
    edges = np.unique(source.shard_starts) if access.sequential else whole_runs(source)
    firsts, stops = (job.starts.searchsorted(rows) for rows in (edges[:-1], edges[1:]))
    costly = (np.diff(edges) * source.row_bytes > _REREAD_BYTES) | (not access.stable)
    chosen = costly & (stops - firsts > 1)
    return list(map(range, firsts[chosen].tolist(), stops[chosen].tolist()))


def _runs(job: Job, pieces: range) -> Runs:
    return Runs.between(job.starts[[pieces.start, pieces.stop]])


def _format(source: Storing, keys: Sequence[str]) -> Format:
    return Format({name: source.schema[name] for name in keys or list(source.schema)[:1]})


def is_unpacked(job: Job, piece: int) -> bool:
    """Its input goes only once it is finished, so that is looked for first."""
    return storage.exists(job.layout.input(piece)) or storage.exists(job.layout.piece(piece))


def unpack(job: Job, pieces: range) -> Iterator[int]:
    """Stores the input of those of `pieces` that need one, and gives each one's number."""
    behind: list[Any] = []

    def note(source: Storing, keys: Sequence[str], runs: Runs | None) -> Taker:
        assert runs is not None
        behind.extend([source, _format(source, keys), runs.firsts[0] - job.starts[pieces.start]])
        return in_place(source, keys, runs)

    job.source.taker(job.conversion.keys, _runs(job, pieces), note)
    # Nothing is noted if the rows behind it are in memory.
    source, form, shift = behind or (job.source, _format(job.source, ()), None)
    with source.open(list(form.schema)) as read:
        for piece in pieces:
            if not is_unpacked(job, piece):
                with job.layout.publish(job.layout.input(piece)) as write:
                    batches = () if shift is None else job.batches(piece)
                    write_piece(write, form, (Converted(read(rows + shift)) for rows in batches))
                yield piece


def input_reader(job: Job, piece: int) -> Read:
    """Reads the source's rows of a piece that is unpacked. Both calls may raise Damaged."""

    def stored(source: Storing, keys: Sequence[str], runs: Runs | None) -> Taker:
        file = PieceFile(job.layout.input(piece), _format(source, keys))
        return lambda asked: {n: Take(v, None) for n, v in file.rows(asked.places).items()}

    def read(rows: np.ndarray) -> Batch:
        takes = take(Asked(rows, rows - job.starts[piece], keys))
        return {name: gathered(takes[name], job.source.schema[name], len(rows)) for name in keys}

    keys = job.conversion.keys
    take = job.source.taker(keys, _runs(job, range(piece, piece + 1)), stored)
    return read
