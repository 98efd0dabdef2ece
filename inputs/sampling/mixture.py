"""A mixture's parts take turns in one fixed, evenly interleaved cycle."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from towerfeed.inputs.sampling.stream import Order, Piece, Stream
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.subset import share


class MixtureStream(Stream):
    """With lanes, each runs the cycle over its own positions, in its own lane of each part."""

    def __init__(
        self, mixture: Source, order: Order, open_stream: Callable[[Source, Order], Stream]
    ) -> None:
        numbered = dict(enumerate(mixture.mixture_parts))
        left = {number: part for number, part in numbered.items() if len(part.source)}
        self._parts, self._lanes = list(left.values()), order.lanes or 1
        lengths = [max(1, share(len(part.source), part.usage)) for part in self._parts]
        self.advice = (*_memory_advice([s.source for s in self._parts], order),)
        self._streams = [
            open_stream(
                part.source,
                dataclasses.replace(order, seed=f"{order.seed}/part/{number}", epoch_length=length),
            )
            for (number, part), length in zip(left.items(), lengths, strict=True)
        ]
        divisor = math.gcd(*(part.ratio for part in self._parts))
        self._ratios = [part.ratio // divisor for part in self._parts]
        # Turn j of a part with ratio r falls at time (j + 1/2) / r; ties go to the earlier part.
        times = np.concatenate([(np.arange(ratio) + 0.5) / ratio for ratio in self._ratios])
        places = np.argsort(np.argsort(times, kind="stable"))
        self._places = np.split(places, np.cumsum(self._ratios)[:-1])
        self._owner, self._turn = np.empty_like(places), np.empty_like(places)
        for number, own in enumerate(self._places):
            self._owner[own], self._turn[own] = number, np.arange(len(own))
        ends = [self._position(number, length - 1) + 1 for number, length in enumerate(lengths)]
        main = [end for end, part in zip(ends, self._parts, strict=True) if part.main]
        self.epoch_length = min(main or ends)
        self.reach = min(stream.reach for stream in self._streams)
        self.singly = any(stream.singly for stream in self._streams)
        if any(identities := [stream.identity for stream in self._streams]):
            self.identity = {"parts' order": identities}
        self.advice += tuple(text for stream in self._streams for text in stream.advice)
        if gone := [number for number in numbered if number not in left]:
            self.advice += (
                f"No row of part {gone[0]} of the mixture is left, so the other parts share its "
                "turns. Keep some of its rows, or leave it out of the mixture.",
            )

    def _position(self, number: int, inner: int) -> int:
        """Where in the mixture a part's own position falls."""
        place, lane = divmod(inner, self._lanes)
        cycle, turn = divmod(place, self._ratios[number])
        return (cycle * len(self._owner) + int(self._places[number][turn])) * self._lanes + lane

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        lanes = self._lanes
        places = positions // lanes if lanes > 1 else positions
        cycle = places // len(self._owner)
        place = places - cycle * len(self._owner)
        owner = self._owner[place]
        for number, (part, stream) in enumerate(zip(self._parts, self._streams, strict=True)):
            if not len(own := np.flatnonzero(owner == number)):
                continue
            inner = cycle[own] * self._ratios[number] + self._turn[place[own]]
            if lanes > 1:
                inner = inner * lanes + positions[own] % lanes
            yield from (piece.in_mixture(part) for piece in stream.pieces(inner, slots[own]))


def _memory_advice(sources: list[Source], order: Order) -> Iterator[str]:
    held = [s for s in sources if s.access.loads_whole(order.shuffle_bytes, order.lanes)]
    size = sum(len(source) * source.row_bytes for source in held)
    if size > blocks.MEMORY_LIMIT:
        yield (
            f"Each of {len(held)} parts of this mixture is under 2 GiB and is loaded whole, which "
            f"takes {size / 2**30:.1f} GiB in all. To stream them in windows, pass shuffle_bytes."
        )
