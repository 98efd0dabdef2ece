"""Which part of a mixture has each position, and how far each part has come there.

A feed's positions are those that steps and states count. Drawn positions are those of the
mixture's own stream, before `repeats` shows each row several times and grouping sorts them.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.base.seeds import below, derive_key, hash64
from towerfeed.inputs.native.jit import I64, Kernel, Value, compiled
from towerfeed.inputs.native.search import run_of
from towerfeed.inputs.sampling.mixture_cycles import Cycle, by_midpoints, by_tijdeman
from towerfeed.inputs.sampling.stream import Order
from towerfeed.inputs.sources.source import Source

Name = str | int  # A part of mix([Part, ...]) is known by its number.


class Phase(NamedTuple):
    """From the feed's position `start` on, these parts take turns.

    Attributes:
        weights: Positive and in lowest terms. Ties in the cycle go to the earlier.
        fixed: It has the cycle of mix([Part, ...]), which always starts at its first turn.
    """

    start: int
    weights: tuple[tuple[Name, int], ...]
    fixed: bool = False


class PartHistory(NamedTuple):
    """What a part keeps for as long as a run lasts.

    Attributes:
        seed: What follows the feed's seed in the part's.
        epoch_length: Rows in each of its epochs; 0 is all.
        rows: How many of the feed's positions before `Past.since` are its own.
        counts: The rows that each lane had drawn of it at `Past.start`; () is none.
    """

    fingerprint: str
    seed: str
    epoch_length: int = 0
    rows: int = 0
    counts: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Past:
    """What `Order.restored` knows of a run up to the last change of its mixture.

    Attributes:
        parts: All that the run has had, those that were dropped included.
        since: The feed's position from which its own weights apply.
        start: The drawn position at which the first phase starts.
        held: Earlier phases, which finish the pool that was under way at the change.
        pool: `Stream.pool`, which would otherwise follow the parts' lengths.
    """

    parts: Mapping[Name, PartHistory] = dataclasses.field(default_factory=dict)
    since: int = 0
    start: int = 0
    held: tuple[Phase, ...] = ()
    pool: int = 0


NO_PAST = Past()


def names_of(mixture: Source) -> list[Name]:
    return [part.name or number for number, part in enumerate(mixture.mixture_parts)]


def is_weighted(source: Source) -> bool:
    return any(part.name for part in source.mixture_parts[:1])


def _phase(start: int, weights: Iterable[tuple[Name, int]], fixed: bool = False) -> Phase:
    if not (positive := [(name, weight) for name, weight in weights if weight]):
        raise ValueError(
            f"No row is left of any part that has a weight from position {start} on. Keep some of "
            "their rows, or give another part a weight there."
        )
    divisor = math.gcd(*(weight for _, weight in positive))
    return Phase(start, tuple((name, weight // divisor) for name, weight in positive), fixed)


def phases_of(mixture: Source, past: Past) -> tuple[Phase, ...]:
    """All phases from `past.start` on. A part that has no rows has no weight."""
    named = zip(names_of(mixture), mixture.mixture_parts, strict=True)
    parts = {name: part for name, part in named if len(part.source)}
    if not is_weighted(mixture):
        return (_phase(0, ((name, part.ratio) for name, part in parts.items()), True),)
    names, starts = sorted(parts), [start for start, _ in mixture.mixture_parts[0].phases]
    own = (
        _phase(max(starts[n], past.since), ((name, parts[name].phases[n][1]) for name in names))
        for n in range(bisect.bisect_right(starts, past.since) - 1, len(starts))
    )
    # The same weights again begin no phase.
    return (*past.held, *(next(same) for _, same in itertools.groupby(own, lambda p: p.weights)))


def first_drawn(position: int, order: Order) -> int:
    """The drawn position from which no lane shows a row before the feed's `position`."""
    lanes = order.lanes or 1
    place, lane = divmod(position, lanes)
    drawn, shown = divmod(place, order.repeats)
    return (drawn + 1) * lanes if shown else drawn * lanes + lane


@dataclasses.dataclass(frozen=True)
class RunningPhase:
    """A phase, in which each lane runs through cycles of its own.

    Attributes:
        parts: The mixture's number for each of the cycle's parts.
        earlier: [parts, lanes], the rows drawn before `start`.
        key: What picks the turn at which each cycle starts. With None, that is its first.
    """

    start: int
    parts: np.ndarray
    earlier: np.ndarray
    cycle: Cycle
    key: int | None

    def _first_turns(self, cycles: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        if self.key is None:
            return np.zeros_like(cycles)
        unsigned = cycles.astype(np.uint64), lanes.astype(np.uint64)
        return _first_turn(self.key, *unsigned, len(self.cycle)).astype(np.int64)

    def counts(self, position: int) -> np.ndarray:
        cycle, width = self.cycle, self.earlier.shape[1]
        lanes, own = np.arange(width), np.arange(len(self.parts))[:, None]
        places = (lanes - self.start) // width - (lanes - position) // width
        cycles, rest = np.divmod(places, len(cycle))
        first, counts = self._first_turns(cycles, lanes), self.earlier.copy()
        counts[self.parts] += cycles * cycle.weights[own]
        counts[self.parts] += cycle.before(own, first + rest) - cycle.before(own, first)
        return counts

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cycle, found = self.cycle, np.empty((2, len(positions)), np.int64)
        _turns_kernel(self.key is not None)(
            *(found, np.ascontiguousarray(positions, np.int64), len(positions)),
            *(self.start, self.key or 0, self.parts, self.earlier, self.earlier.shape[1]),
            *(len(cycle), cycle.owners, cycle.turns, cycle.weights, cycle.firsts, cycle.by_part),
        )
        return found[0], found[1]


@compiled(14)
def _turns_kernel(seeded: bool, k: Kernel, *arguments: Value) -> None:
    out, positions, count, start, key, parts, earlier, width = arguments[:8]
    size, owners, turns, weights, firsts, by_part = arguments[8:]
    for i in k.range(count):
        position = k.load(positions + i * 8)
        # Only a mixing partner is asked for before the first phase. The lane's first row stands in.
        place, lane = (position - start).at_least(0) // width, position % width
        first = _first_turn(key, place // size, lane, size) if seeded else k.constant(0)
        cycles, place = (place + first) // size, (place + first) % size
        own = k.load(owners + place * 8)
        part, weight, low = (k.load(array + own * 8) for array in (parts, weights, firsts))
        turn = cycles * weight + k.load(turns + place * 8)
        if seeded:  # less the part's turns before the first
            last, listed = own * size + first - 1, by_part + low * 8
            before = run_of(k, listed, weight, last)
            turn = turn - before - (k.load(listed) <= last).to(I64)
        k.store(out + i * 8, part)
        turn = turn + k.load(earlier + (part * width + lane) * 8)
        k.store(out + (count + i) * 8, turn * width + lane)


def _first_turn(key: Any, cycle: Any, lane: Any, size: Any) -> Any:
    """For uint64 arrays and Values."""
    return below(hash64(hash64(key, cycle), lane), size)


class Turns:
    """Parts are numbered as `names` are. All positions are drawn ones. Threads may share it.

    Attributes:
        starts: Each phase's first position.
    """

    def __init__(
        self, names: Sequence[Name], phases: Sequence[Phase], past: Past, order: Order
    ) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}
        self._phases, self._seed, self._lanes = phases, order.seed, order.lanes or 1
        self.starts = [past.start, *(first_drawn(phase.start, order) for phase in phases[1:])]
        self._first_counts = np.zeros((len(names), self._lanes), np.int64)
        for number, name in enumerate(names):
            if name in past.parts and past.parts[name].counts:
                self._first_counts[number] = past.parts[name].counts
        self._recent: dict[int, RunningPhase] = {}

    def phase_at(self, position: int) -> int:
        return max(0, bisect.bisect_right(self.starts, position) - 1)

    def running(self, number: int) -> RunningPhase:
        """A phase, which follows from the nearest earlier one that is still known."""
        recent = self._recent
        if number in recent:
            return recent[number]
        known = max((n for n in recent if n < number), default=0)
        phase = recent.get(known) or self._begin(0, self._first_counts)
        for n in range(known + 1, number + 1):
            phase = self._begin(n, phase.counts(self.starts[n]))
        self._recent = dict([*list(recent.items())[-7:], (number, phase)])
        return phase

    def _begin(self, number: int, counts: np.ndarray) -> RunningPhase:
        phase = self._phases[number]
        names, weights = zip(*phase.weights, strict=True)
        parts = np.array([self._numbers[name] for name in names])
        if phase.fixed:
            return RunningPhase(self.starts[number], parts, counts, by_midpoints(weights), None)
        key = derive_key(self._seed, "turns", phase.start)
        return RunningPhase(self.starts[number], parts, counts, by_tijdeman(weights), key)

    def counts(self, position: int) -> np.ndarray:
        """[parts, lanes]: the rows drawn before `position`."""
        return self.running(self.phase_at(position)).counts(position)

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part at each position, and that part's own position there."""
        first, last = self.phase_at(int(positions.min())), self.phase_at(int(positions.max()))
        if first == last:
            return self.running(first).at(positions)
        numbers = np.searchsorted(self.starts[1:], positions, "right")
        parts, inner = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            own = numbers == number
            parts[own], inner[own] = self.running(number).at(positions[own])
        return parts, inner


def turns_of(mixture: Source, order: Order) -> Turns:
    """The latest few are shared, so that a run goes through its earlier phases only once."""
    past = order.restored or NO_PAST
    deciding = Order(order.seed, lanes=order.lanes, repeats=order.repeats)
    return _shared_turns(tuple(names_of(mixture)), phases_of(mixture, past), past, deciding)


_shared_turns = functools.lru_cache(4)(Turns)
