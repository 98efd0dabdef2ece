"""A Producer's calls, cut into steps: the thinnest adapter."""

import threading
import time
from collections.abc import Iterator

from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import Producer
from towerfeed.inputs.runtime.schedule import WHOLE, Slices


class Steps(Iterator[Batch]):
    """Dicts of arrays. Threads may share it; each step goes to one of them.

    Attributes:
        widths: The width of each sparse column.
    """

    def __init__(self, producer: Producer, meter: Meter) -> None:
        self._producer, self._meter, self._lock = producer, meter, threading.Lock()
        self._aliases = tuple(producer.schedule.chain.aliases.items())
        self.widths = {n: c.shape[0] for n, c in producer.schedule.schema.items() if c.sparse}
        self._call: Batch = {}
        self._done = self._rows = 0

    def __next__(self) -> Batch:
        with self._lock:
            waited = 0.0
            if self._done == self._rows:
                self._call, start = {}, time.perf_counter()
                if (call := self._producer.take()) is None:
                    self._producer.close()
                    raise StopIteration
                self._call, self._done, self._rows = call, 0, len(call["mask"])
                waited = time.perf_counter() - start
            rows = slice(self._done, self._done + self._producer.rows)
            step = {name: values[rows] for name, values in self._call.items()}
            for alias, name in self._aliases:
                step[alias] = step[name]
            self._meter.count(waited)
            self._done = rows.stop
            return step

    def close(self) -> None:
        """Stops reading ahead, as dropping the iterator does."""
        self._producer.close()


def open_steps(outlet: Outlet, slices: Slices = WHOLE, meter: Meter | None = None) -> Steps:
    """The given slices of each step, joined.

    An adapter whose consumer waits elsewhere passes a `meter`, which nobody else reads.
    """
    meter = meter or outlet.monitor.new_meter()
    if outlet.maps:
        from towerfeed.inputs.adapters.tensorflow.arrays import MappedSteps

        return MappedSteps(outlet, slices, meter)  # type: ignore[return-value]
    outlet.monitor.note_slices(slices)
    return Steps(Producer(outlet.schedule, slices, meter), meter)
