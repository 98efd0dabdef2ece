"""Passes that compute a fact for every row. Costly ones are stored in pieces that ranks share."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

import numpy as np

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import UnknownContent
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.files import index_cache
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.rows.processes import Hold
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.taking import Asked, in_place

if TYPE_CHECKING:
    from towerfeed.inputs.sources.source import Source

_RUN_BYTES, _RUN_ROWS = 2**26, 2**17  # at a time, since a resident source's `take` may copy
_PIECES = 128  # at most
_LEAST_ROWS = 64


def of_every_row(source: Source, fact: Fact) -> np.ndarray:
    if len(source) and (fact.costly or source.access.singly or source.computes(fact.keys)):
        with Hold(source.pools):
            return _in_pieces(source, fact)
    if not source.loaded:
        return of_runs(source, fact, source.access.runs, source.access.threads)
    runs = np.append(np.arange(0, len(source), _most_rows(source.row_bytes)), len(source))
    table = source.in_memory()
    return of_runs(table, fact, runs, table.access.threads)


def of_runs(source: Source, fact: Fact, runs: np.ndarray, threads: int) -> np.ndarray:
    """The values of the runs of rows that begin at `runs`, whose last is the end."""
    values, count = np.empty(runs[-1] - runs[0], fact.dtype), len(runs) - 1
    too_wide: list[tuple[np.ndarray, np.ndarray]] = []

    def describe(rows: np.ndarray, at: int) -> str:
        return source.describe_at(rows, at) if fact.costly else f"Row {rows[at]} of {source.name}"

    def compute(first: int, stop: int) -> None:
        with source.open(fact.keys) as read:
            for run in range(first, stop):
                check_cancelled()
                rows = np.arange(runs[run], runs[run + 1])
                if source.access.resident:
                    takes = source.take_columns(rows, fact.keys)
                elif source.lazy and source.access.singly and not source.computes(fact.keys):
                    takes = source.taker(fact.keys, None, in_place)(Asked(rows, rows, fact.keys))
                else:
                    takes = {name: Take(column, None) for name, column in read(rows).items()}
                found = fact.compute(takes, functools.partial(describe, rows))
                values[places := rows - runs[0]] = found
                if (values[places] != found).any():
                    too_wide.append((places, found))

    with Threads(threads, "read") as pool:
        pool.spread(compute, count, max(1, -(-count // threads)))
    for places, found in too_wide:
        values = values.astype(found.dtype, copy=False)
        values[places] = found
    return values


def _most_rows(row_bytes: int) -> int:
    return min(max(1, _RUN_BYTES // row_bytes), _RUN_ROWS)


def _key(source: Source, fact: Fact) -> str | None:
    """What the fact is stored under, if it can be."""
    if fact.stored:
        with contextlib.suppress(UnknownContent):
            content = source.key_with(fact.versioned)
            return fingerprint_of(content, fact.name, fact.version, list(fact.keys))
    return None


def _in_pieces(source: Source, fact: Fact) -> np.ndarray:
    access, runs, most = source.access, source.access.runs, _most_rows(source.taken_bytes)
    if access.resident or access.singly:  # Any rows are a run.
        count = min(_PIECES, -(-access.length // _LEAST_ROWS))
        runs = np.arange(count + 1) * access.length // count
    count = min(_PIECES, len(runs) - 1)
    cuts = np.arange(count + 1) * (len(runs) - 1) // count
    threads = -(-max([access.threads, *(p.count for p in source.pools)]) // min(count, cores()))

    def build(piece: int) -> Index:
        own = runs[cuts[piece] : cuts[piece + 1] + 1]
        own = np.union1d(own, np.arange(own[0], own[-1], most))
        return Index({}, {"values": of_runs(source, fact, own, threads)})

    if (key := _key(source, fact)) is None:
        found = concurrently(build, range(count), cores())
    else:
        key, sizes = fingerprint_of(key, runs[cuts]), np.diff(runs[cuts]) * access.row_bytes
        found = index_cache.by_key(key, sizes.tolist(), "fact1", build, quiet=fact.costly)
    return np.concatenate([index.arrays["values"] for index in found])
