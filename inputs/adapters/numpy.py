"""A Producer's calls, cut into steps: the thinnest adapter."""

import collections
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from towerfeed.inputs.adapters.agreement import check_drawn_seed
from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import Producer
from towerfeed.inputs.runtime.schedule import WHOLE, Slices

Cut = Callable[[Batch, int], Iterable[Any]]


def cut_steps(call: Batch, rows: int) -> Iterator[Batch]:
    for first in range(0, len(call["mask"]), rows):
        yield {name: values[first : first + rows] for name, values in call.items()}


class Steps(Iterator[Batch]):
    """Dicts of arrays. Threads may share it; each step goes to one of them.

    Args:
        cut: Gives the steps of a call, each of which has that many rows.

    Attributes:
        widths: The width of each sparse column.
    """

    def __init__(self, producer: Producer, meter: Meter, cut: Cut = cut_steps) -> None:
        self._producer, self._meter, self._cut = producer, meter, cut
        self._aliases = tuple(producer.schedule.chain.aliases.items())
        self.widths = {n: c.shape[0] for n, c in producer.schedule.schema.items() if c.sparse}
        self._lock = threading.Lock()
        self._call: Batch | None = None
        self._ready: collections.deque[Batch] = collections.deque()

    def __next__(self) -> Batch:
        with self._lock:
            waited = 0.0
            if not self._ready:
                start = time.perf_counter()
                # Kept until it is cut, so that Ctrl-C loses no step.
                if (call := self._call or self._producer.take()) is None:
                    self._producer.close()
                    raise StopIteration
                self._call, waited = call, time.perf_counter() - start
                self._ready, self._call = (
                    collections.deque(self._cut(call, self._producer.rows)),
                    None,
                )
            self._meter.count(waited)
            step = self._ready.popleft()
        for alias, name in self._aliases:
            step[alias] = step[name]
        return step

    def close(self) -> None:
        """Stops reading ahead, as dropping the iterator does."""
        self._producer.close()


def open_steps(outlet: Outlet, slices: Slices = WHOLE, meter: Meter | None = None) -> Steps:
    """The given slices of each step, joined.

    An adapter whose consumer waits elsewhere passes a `meter`, which nobody else reads.
    """
    if outlet.seed_drawn:
        check_drawn_seed(slices)
    meter = meter or outlet.monitor.new_meter()
    if outlet.maps:
        from towerfeed.inputs.adapters.tensorflow.arrays import MappedSteps

        return MappedSteps(outlet, slices, meter)  # type: ignore[return-value]
    outlet.monitor.note_slices(slices)
    return Steps(Producer(outlet.schedule, slices, meter), meter)
