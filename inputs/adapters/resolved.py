"""All that an adapter needs of a feed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from towerfeed.inputs.adapters.advice import advice
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.schedule import Schedule, Slices
from towerfeed.inputs.transforms.transform import Step

MapFunction = Callable[[dict[str, Any], Any], dict[str, Any]]


class Monitor:
    """What a feed remembers of its iterators: the latest one's meter, and what it has said."""

    def __init__(self, windows_without_lanes: bool = False) -> None:
        self.meter, self._needs_lanes, self._complained = Meter(), windows_without_lanes, [False]

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self._needs_lanes,)

    def new_meter(self, advise: Callable[[str | None], str]) -> Meter:
        complained = self._complained

        def complain(share: float, cause: str | None) -> None:
            if not complained[0]:
                complained[0] = True
                text = "The program has spent %.0f%% of its time waiting for this feed, %s"
                log.warning(text, 100 * share, advise(cause))

        self.meter = Meter(complain)
        return self.meter

    def note_slices(self, slices: Slices) -> None:
        if self._needs_lanes and len(slices.mine) < slices.count:
            self._needs_lanes = False
            warn(
                "This feed is read in windows, so each worker reads all of the data to get its "
                "own slices. Pass `lanes`, a multiple of the number of workers such as "
                f"Feed(..., lanes={slices.count}), and each reads only its share."
            )


@dataclasses.dataclass(frozen=True)
class ResolvedFeed:
    """A feed from some step on.

    Attributes:
        maps: The `feed.map` functions that apply.
        quick: All rows are in memory, and no step takes long to compute.
        seed_drawn: The seed was neither given nor restored.
        describe: Gives what workers must agree on, for `agreement.check`.
    """

    schedule: Schedule
    recipe: Sequence[Step]
    maps: tuple[MapFunction, ...]
    monitor: Monitor
    quick: bool
    seed_drawn: bool
    describe: Callable[[], dict[str, Any]]

    def new_meter(self) -> Meter:
        """One for a new iterator, which `feed.stats()` then reads."""
        advise = functools.partial(advice, self.schedule, self.recipe, bool(self.maps))
        return self.monitor.new_meter(advise)
