"""A place in a feed, from which tensors are taken."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from towerfeed.inputs.adapters.numpy import array_steps
from towerfeed.inputs.adapters.outlet import Monitor, Outlet
from towerfeed.inputs.adapters.steps import Resources, Steps, ahead
from towerfeed.inputs.adapters.torch.cuda import Copier
from towerfeed.inputs.adapters.torch.tensors import Tensors, shared_tensor, to_tensors
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.schedule import Slices


class FeedLike(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def state(self, steps_done: int) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> FeedLike: ...

    def _outlet_after(self, steps: int) -> Outlet: ...


class Cursor:
    """It reads ahead only while it is open. Since `taken` is all its state, it can always reopen.

    Attributes:
        taken: Steps handed out, from the feed's step 0.
        lock: To be held while taking a step.
    """

    def __init__(self, feed: FeedLike, monitor: Monitor, taken: int = 0) -> None:
        self.feed, self.monitor, self.taken, self.lock = feed, monitor, taken, threading.RLock()
        self._steps: Steps[Tensors] | None = None
        self._opened_for: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.feed, self.monitor, self.taken)

    @property
    def is_open(self) -> bool:
        return self._steps is not None

    def outlet(self) -> Outlet:
        return dataclasses.replace(self.feed._outlet_after(self.taken), monitor=self.monitor)

    def open(self, shard: tuple[int, int], device: torch.device) -> None:
        """Starts reading, unless this process is already doing so for that shard and device."""
        if self.is_open and self._opened_for == (shard, device, os.getpid()):
            return
        self.close()
        self._steps = Steps(self.outlet(), functools.partial(_tensor_steps, shard, device))
        self._opened_for = shard, device, os.getpid()

    def take(self) -> Tensors:
        assert self._steps is not None
        try:
            step = next(self._steps)
            self.taken += 1
            return step
        except KeyboardInterrupt:  # It may have come between taking a step and counting it.
            self.close()
            raise

    def close(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()


def _tensor_steps(
    shard: tuple[int, int], device: torch.device, outlet: Outlet, resources: Resources
) -> Iterator[Tensors]:
    steps, widths = array_steps(outlet, resources, Slices.of_rank(shard))
    if device.type != "cuda":
        return map(_converter(outlet, widths, device), steps)
    copier = Copier(device, widths)
    return map(copier.receive, ahead(map(copier.send, steps), resources))


def _converter(
    outlet: Outlet, widths: Mapping[str, int], device: torch.device
) -> Callable[[Batch], Tensors]:
    if device.type != "cpu":
        return lambda step: to_tensors(step, widths, lambda array: shared_tensor(array).to(device))
    schema, aliases = outlet.schedule.schema, outlet.schedule.chain.aliases
    if outlet.maps or any(c.sparse or c.ragged or c.dtype.kind in "SOV" for c in schema.values()):
        return lambda step: to_tensors(step, widths)

    def plain(step: Batch) -> Tensors:
        """With small images, asking each column's kind would be much of a rank's work."""
        for name in schema:
            step[name] = torch.from_numpy(step[name])
        for alias, name in aliases.items():
            step[alias] = step[name]
        return step

    return plain
