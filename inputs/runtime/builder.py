"""Computes the rows at given positions: fetches them, transforms them and pads them."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.seeds import derive_key
from towerfeed.inputs.base.threads import Threads
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.kind import DENSE, in_order
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.rows.processes import Hold
from towerfeed.inputs.runtime.fetching import Fetched, Fetcher, failures
from towerfeed.inputs.runtime.longest import longest
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.padding import padded
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.opening import open_stream
from towerfeed.inputs.sampling.stream import Piece
from towerfeed.inputs.transforms.rows import Rows, Unread, partner_positions

T = TypeVar("T")
Notes = dict[int, dict[str, Any]]

_SAMPLED_ROWS = 8


class BatchBuilder:
    """Also the `Work` that transforms are lent. Threads share it. It is a context manager."""

    def __init__(self, schedule: Schedule, meter: Meter | None = None, spare: int = 16) -> None:
        self.schedule, self.stream = schedule, open_stream(schedule.source, schedule.order)
        self.lanes, self.threads = (schedule.order.lanes or 1) * schedule.order.repeats, cores()
        self._pool = Pool(spare)
        self._fetcher = Fetcher(self.stream.windows_kept, self._pool.empty, schedule.mask_errors)
        self._compute, self._busy = Threads(self.threads, "compute"), (meter or Meter()).busy
        self._keeping, self._stack = threading.Lock(), contextlib.ExitStack()
        self._kept: dict[object, Any] = {}
        self._rejected: set[str] = set()
        self._processes = schedule.source.pools | schedule.chain.needs.pools
        self.empty, self.spread = self._pool.empty, self._compute.spread

    def __enter__(self) -> "BatchBuilder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._compute.close()
        self._fetcher.close()
        self._pool.clear()
        self._stack.close()

    def key(self, *purpose: object) -> int:
        return derive_key(self.schedule.order.seed, *purpose)

    def keep(self, owner: object, open_it: Callable[[], contextlib.AbstractContextManager[T]]) -> T:
        with self._keeping:
            if id(owner) not in self._kept:
                self._kept[id(owner)] = self._stack.enter_context(open_it())
        if self._compute.closed:
            self._stack.close()
        return self._kept[id(owner)]

    def describe(self, stored: int) -> str:
        return self.schedule.source.describe_at(np.array([stored]), 0)

    def reject(self, error: Exception) -> None:
        if not self.schedule.mask_errors:
            raise error
        if str(error) not in self._rejected:
            self._rejected.add(str(error))
            warn(f"{error} With on_error='mask', its row has mask 0.")

    def real(self, positions: np.ndarray) -> np.ndarray:
        """`positions` without those of padding."""
        span = self.schedule.order.span
        return positions if span is None else positions[positions < span.rows]

    def compute(
        self, positions: np.ndarray, ahead: bool = False, notes: Notes | None = None
    ) -> Batch:
        """A row for each position, with `mask`. With `ahead`, the next windows start to load."""
        if self._processes:  # Only here, so that a sample starts none.
            self.keep(self, lambda: Hold(self._processes))
        chain, real = self.schedule.chain, self.real(positions)
        if chain.needs.partners:
            real = np.union1d(real, self.real(partner_positions(real, self.lanes)))
        start = time.perf_counter()
        pieces = self.stream.pieces(real, np.arange(len(real))) if len(real) else ()
        fetched = self._fetcher.fetch(pieces, ahead)
        whole = len(positions) == self.schedule.batch_size and not chain.needs.partners
        step = fetched if whole and np.ptp(positions) < len(positions) else None
        given = self._rows(fetched, real, self._longest(int(positions[0]), real, step), notes)
        read = time.perf_counter()
        rows = chain(given.without_failed(failures(fetched)))
        self._busy["transforming"] += (transformed := time.perf_counter()) - read
        if rows.positions is positions or np.array_equal(rows.positions, positions):
            batch = rows.batch() | {"mask": self.empty((len(rows),), np.float32)}
            batch["mask"].fill(1)
        else:
            known = real, self.schedule.source.index(given.stored) if len(real) else real
            batch = padded(rows, positions, known, chain.schema)
        self._busy["reading"] += read - start + time.perf_counter() - transformed
        return batch

    def sample(self) -> Rows:
        """The source's first rows through the chain, as if they were the first of the stream."""
        fetched = self._first(_SAMPLED_ROWS)
        positions = np.arange(len(fetched[0][1].slots))
        given = self._rows(fetched, positions, self._longest(0, positions, fetched))
        return self.schedule.chain(given.without_failed(failures(fetched)))

    def _first(self, count: int) -> list[Fetched]:
        source = self.schedule.source
        rows = np.arange(min(count, len(source)))
        return self._fetcher.fetch([Piece(rows, rows, source, rows)], False)

    def _longest(
        self, position: int, real: np.ndarray, step: list[Fetched] | None
    ) -> dict[str, int]:
        """`Rows.longest` of the step that has `position`, from its `real` rows if `step` has them.

        A step that is all padding goes by the source's first row.
        """
        schedule = self.schedule
        if not (schedule.chain.needs.longest or schedule.chain.needs.plans):
            return {}
        if not step:
            number = (position - schedule.position) // schedule.batch_size
            real = self.real(schedule.positions(number, 1, np.arange(schedule.batch_size)))
            pieces = self.stream.pieces(real, np.arange(len(real))) if len(real) else ()
            step = [({}, piece) for piece in pieces]
        if not step:
            real, step = np.arange(1), self._first(1)
        return longest(schedule, real, step, self._fetcher, self)

    def _rows(
        self,
        fetched: list[Fetched],
        positions: np.ndarray,
        longest: dict[str, int],
        notes: Notes | None = None,
    ) -> Rows:
        source, stored = self.schedule.source, self.empty((len(positions),), np.int64)
        index = self.empty((len(positions),), np.int64)
        alone = len(fetched) == 1 and in_order(fetched[0][1].slots)
        for _, piece in fetched:
            slots = slice(None) if alone else piece.slots
            stored[slots], index[slots] = piece.stored, source.index(piece.stored)
        columns: dict[str, Any] = {}
        for name, column in source.schema.items():
            parts = [(takes[name], piece.slots) for takes, piece in fetched]
            ready = (
                DENSE.as_it_is(column, parts[0][0]) if alone and kind_of(column) is DENSE else None
            )
            columns[name] = Unread(column, parts) if ready is None else ready
        return Rows(columns | {"index": index}, positions, stored, self, notes, longest)
