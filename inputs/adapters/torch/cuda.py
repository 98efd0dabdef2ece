"""Copies steps to a CUDA device through pinned buffers, on a stream of their own.

Three things keep that safe. A pinned buffer is refilled only after the event behind its copy.
The consumer's stream waits for that event before it reads. And each tensor is recorded on the
consumer's stream: the caching allocator would otherwise give its memory to the next copy as soon
as Python drops it, while queued kernels still read it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from towerfeed.inputs.adapters.steps import STEPS_AHEAD
from towerfeed.inputs.adapters.torch.collating import moved
from towerfeed.inputs.adapters.torch.tensors import Place, Tensors, shared_tensor, to_tensors
from towerfeed.inputs.columns.schema import Batch


class Sent(NamedTuple):
    """A step whose copies are queued.

    Attributes:
        flat: Every tensor that they fill.
        unsent: The ids of what only its own `to` can move, which runs on the consumer's stream.
    """

    step: Any
    flat: list[torch.Tensor]
    unsent: set[int]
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


def _placed(value: Any, place: Place) -> torch.Tensor | None:
    """An ordinary CPU tensor, dense or COO, through `place`; None for anything else."""
    ordinary = type(value) is torch.Tensor and value.is_cpu
    if not ordinary or value.requires_grad or value.is_quantized or value.is_nested:
        return None
    if value.is_sparse:
        indices, values = (_placed(part, place) for part in (value._indices(), value._values()))
        options: Any = {"check_invariants": False, "is_coalesced": value.is_coalesced()}
        return torch.sparse_coo_tensor(indices, values, value.shape, **options)
    if value.layout != torch.strided:
        return None
    # NumPy lacks some of the narrow floats.
    narrow = {1: torch.uint8, 2: torch.int16}.get(value.itemsize)
    bits = value if narrow is None else value.view(narrow)
    return place(bits.numpy(force=True)).view(value.dtype)


class Copier:
    """One thread calls `send`, and the consumer calls `receive` on what that returned."""

    def __init__(
        self,
        device: torch.device,
        widths: Mapping[str, int],
        collate: Callable[[Tensors], Any] | None = None,
    ) -> None:
        self._device, self._widths, self._stream = device, widths, _copy_stream(device)
        self._buffers = itertools.cycle([_PinnedBuffers() for _ in range(STEPS_AHEAD)])
        self._collate = collate

    def send(self, step: Batch) -> Sent:
        pinned, flat, unsent = next(self._buffers), list[torch.Tensor](), set[int]()

        def place(array: np.ndarray) -> torch.Tensor:
            flat.append(_start_copy(pinned.fill(len(flat), array), self._device))
            return flat[-1]

        def move(value: Any) -> Any:
            if (placed := _placed(value, place)) is None:
                unsent.add(id(value))
            return value if placed is None else placed

        torch.cuda.set_device(self._device)  # A new thread is on GPU 0, and would take its memory.
        collate = self._collate
        collated = None if collate is None else collate(to_tensors(step, self._widths))
        if pinned.copied is not None:
            pinned.copied.synchronize()
        with torch.cuda.stream(self._stream):
            plain = collate is None
            sent = to_tensors(step, self._widths, place) if plain else moved(collated, move)
        pinned.copied = copied = torch.cuda.Event(blocking=True)  # Waiting for it takes no core.
        copied.record(self._stream)
        return Sent(sent, flat, unsent, copied)

    def receive(self, sent: Sent) -> Any:
        """The step, for use on the current stream. For pinned copies only that stream waits."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(sent.copied)
        for tensor in sent.flat:
            tensor.record_stream(stream)
        if not sent.unsent:
            return sent.step
        return moved(sent.step, lambda one: one.to(self._device) if id(one) in sent.unsent else one)
