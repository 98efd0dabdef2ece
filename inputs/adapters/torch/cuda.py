"""Copies steps to a CUDA device through pinned buffers, on a stream of their own.

Three things keep that safe. A pinned buffer is refilled only after the event behind its copy.
The consumer's stream waits for that event before it reads. And each tensor is recorded on the
consumer's stream: the caching allocator would otherwise give its memory to the next copy as soon
as Python drops it, while queued kernels still read it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from towerfeed.inputs.adapters.steps import STEPS_AHEAD
from towerfeed.inputs.adapters.torch.tensors import Tensors, shared_tensor, to_tensors
from towerfeed.inputs.columns.schema import Batch


class Sent(NamedTuple):
    """A step whose copies are queued. `flat` has every tensor that they fill."""

    tensors: Tensors
    flat: list[torch.Tensor]
    copied: Any


@dataclasses.dataclass
class _PinnedBuffers:
    """Pinned bytes for each array of one step, and the event behind their latest copies."""

    buffers: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    copied: Any = None

    def fill(self, number: int, array: np.ndarray) -> torch.Tensor:
        if number not in self.buffers or len(self.buffers[number]) < array.nbytes:
            # Pinning is slow, so a column that varies in size gets room to grow.
            self.buffers[number] = _pinned(array.nbytes * (2 if number in self.buffers else 1))
        dtype = shared_tensor(np.empty(0, array.dtype)).dtype
        pinned = self.buffers[number][: array.nbytes]
        # PyTorch's own copy would start a thread on every core.
        np.copyto(pinned.numpy().view(array.dtype).reshape(array.shape), array)
        return pinned.view(dtype).view(array.shape)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, since the allocator reuses memory only on the stream that had it."""
    return torch.cuda.Stream(device)


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(max(size, 16), dtype=torch.uint8, device="cpu", pin_memory=True)


def _start_copy(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    return pinned.to(device, non_blocking=True)


class Copier:
    """One thread calls `send`, and the consumer calls `receive` on what that returned."""

    def __init__(self, device: torch.device, widths: Mapping[str, int]) -> None:
        self._device, self._widths, self._stream = device, widths, _copy_stream(device)
        self._buffers = itertools.cycle([_PinnedBuffers() for _ in range(STEPS_AHEAD)])

    def send(self, step: Batch) -> Sent:
        pinned, flat = next(self._buffers), list[torch.Tensor]()

        def place(array: np.ndarray) -> torch.Tensor:
            flat.append(_start_copy(pinned.fill(len(flat), array), self._device))
            return flat[-1]

        torch.cuda.set_device(self._device)  # A new thread is on GPU 0, and would take its memory.
        if pinned.copied is not None:
            pinned.copied.synchronize()
        with torch.cuda.stream(self._stream):
            tensors = to_tensors(step, self._widths, place)
        pinned.copied = copied = torch.cuda.Event(blocking=True)  # Waiting for it takes no core.
        copied.record(self._stream)
        return Sent(tensors, flat, copied)

    def receive(self, sent: Sent) -> Tensors:
        """The tensors, for use on the current stream. Only that stream waits, never Python."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(sent.copied)
        for tensor in sent.flat:
            tensor.record_stream(stream)
        return sent.tensors
