"""A mixture's order: its parts take turns, and each runs through an order of its own."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from towerfeed.inputs.sampling.mixture_turns import (
    NO_PAST,
    Name,
    PartHistory,
    Past,
    is_weighted,
    names_of,
    turns_of,
)
from towerfeed.inputs.sampling.stream import Order, Piece, Stream
from towerfeed.inputs.sampling.windows import by_lane
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.source import MixturePart, Source
from towerfeed.inputs.sources.subset import share


def history_of(name: Name, part: MixturePart, past: Past) -> PartHistory:
    """What the run knows of a part, or else what it starts with, less its fingerprint."""
    if name in past.parts:
        return past.parts[name]
    if part.name:
        return PartHistory("", f"name/{name}")
    length = max(1, share(len(part.source), part.usage))
    return PartHistory("", f"part/{name}", length if length < len(part.source) else 0)


def order_of(history: PartHistory, order: Order) -> Order:
    """A part's own order, in a mixture that has `order`."""
    return dataclasses.replace(
        order,
        seed=f"{order.seed}/{history.seed}",
        epoch_length=history.epoch_length,
        sampler=None,
        restored=None,
    )


class MixtureStream(Stream):
    """With lanes, each takes turns over its own positions, in its own lane of each part."""

    def __init__(
        self, mixture: Source, order: Order, open_stream: Callable[[Source, Order], Stream]
    ) -> None:
        past, names = order.restored or NO_PAST, names_of(mixture)
        self._parts, self.pool = mixture.mixture_parts, past.pool
        self._turns = turns_of(mixture, order)
        left = {number: part for number, part in enumerate(self._parts) if len(part.source)}
        self.advice = (*_memory_advice([part.source for part in left.values()], order),)
        self._streams = {
            n: open_stream(part.source, order_of(history_of(names[n], part, past), order))
            for n, part in left.items()
        }
        streams = self._streams.values()
        self.reach = min(stream.reach for stream in streams)
        self.singly = any(stream.singly for stream in streams)
        if is_weighted(mixture):  # A state holds its parts' identities one by one.
            self.epoch_length = len(mixture)
        else:
            self.epoch_length = self._first_end(order.lanes or 1)
            if any(identities := [stream.identity for stream in streams]):
                self.identity = {"parts' order": identities}
        self.advice += tuple(text for stream in streams for text in stream.advice)
        if gone := [name for number, name in enumerate(names) if number not in left]:
            self.advice += (
                f"No row of part {gone[0]!r} of the mixture is left, so the other parts share its "
                "turns. Keep some of its rows, or leave it out of the mixture.",
            )

    def _first_end(self, lanes: int) -> int:
        """The position after the last row of the first main part whose epoch ends."""
        cycle, ends, main = self._turns.running(0).cycle, [], []
        for own, (number, stream) in enumerate(self._streams.items()):
            turn, lane = divmod(stream.epoch_length - 1, lanes)
            ends.append(cycle.place(own, turn) * lanes + lane + 1)
            if self._parts[number].main:
                main.append(ends[-1])
        return min(main or ends)

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        numbers, inner = self._turns.at(positions)
        for number, own in by_lane(numbers, len(self._parts)):  # It groups any small numbers.
            for piece in self._streams[number].pieces(inner[own], slots[own]):
                yield piece.in_mixture(self._parts[number])


def _memory_advice(sources: list[Source], order: Order) -> Iterator[str]:
    held = [s for s in sources if s.access.loads_whole(order.shuffle_bytes, order.lanes)]
    size = sum(len(source) * source.row_bytes for source in held)
    if size > blocks.MEMORY_LIMIT:
        yield (
            f"Each of {len(held)} parts of this mixture is under 2 GiB and is loaded whole, which "
            f"takes {size / 2**30:.1f} GiB in all. To stream them in windows, pass shuffle_bytes."
        )
