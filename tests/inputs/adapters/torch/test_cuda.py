"""The order of copies, against a stand-in for CUDA that runs queued work as late as it may."""

import collections
import contextlib
import ctypes
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.inputs.adapters.feeds import numbers, of_every_kind, pictures, soon
from towerfeed import Feed
from towerfeed.inputs.adapters.torch import cuda

LOCK = threading.RLock()


class Stream:
    def __init__(self, device=None):
        self.queue, self.done = collections.deque(), 0

    def add(self, work):
        with LOCK:
            self.queue.append(work)

    def run_to(self, count):
        with LOCK:
            while self.done < count:
                self.done += 1
                self.queue.popleft()()

    def synchronize(self):
        self.run_to(self.done + len(self.queue))

    def wait_event(self, event):
        self.add(event.synchronize)


class Event:
    def __init__(self, blocking=False):
        self.synchronize = lambda: None

    def record(self, stream):
        with LOCK:
            count = stream.done + len(stream.queue)
        self.synchronize = lambda: stream.run_to(count)


class Gpu:
    """Like the caching allocator, it gives a dropped tensor's memory straight to the next copy,
    unless the tensor was recorded on a stream: then only once that stream has caught up."""

    def __init__(self, monkeypatch):
        self.main, self.thread = Stream(), threading.local()
        self.free, self.users, self.pinned, self.copies = [], {}, [], 0
        for name, value in {
            "Stream": Stream,
            "Event": Event,
            "stream": self.using,
            "current_stream": lambda device: getattr(self.thread, "stream", self.main),
            "set_device": lambda device: setattr(self.thread, "device", device),
            "current_device": lambda: 1,
            "device_count": lambda: 2,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: self.record(t, s))
        monkeypatch.setattr(cuda, "_pinned", self.pin)
        monkeypatch.setattr(cuda, "_start_copy", self.start_copy)

    @contextlib.contextmanager
    def using(self, stream):
        self.thread.stream = stream
        yield
        del self.thread.stream

    def pin(self, size):
        self.pinned.append(torch.empty(max(size, 16), dtype=torch.uint8))
        return self.pinned[-1]

    def record(self, tensor, stream):
        self.users[tensor.data_ptr()] = stream

    def release(self, block):
        stream, give = self.users.pop(block.ctypes.data, None), lambda: self.free.append(block)
        stream.add(give) if stream else give()

    def start_copy(self, pinned, device):
        assert device == self.thread.device == torch.device("cuda:1")
        assert any(pinned.untyped_storage().data_ptr() == p.data_ptr() for p in self.pinned)
        block, size = self.free.pop() if self.free else np.zeros(2**19, "u1"), pinned.nbytes
        source, lease = pinned.reshape(-1).view(torch.uint8).numpy(), block[:]
        self.thread.stream.add(lambda: np.copyto(block[:size], source))
        weakref.finalize(lease, self.release, block)
        self.copies += 1
        return torch.from_numpy(lease)[:size].view(pinned.dtype).view(pinned.shape)

    def read_later(self, tensor):
        """As a kernel does, it knows only the address. The list gets the bytes when it has run."""
        found, address, size = [], tensor.data_ptr(), tensor.nbytes
        self.main.add(lambda: found.append(ctypes.string_at(address, size)))
        return found


@pytest.fixture
def gpu(monkeypatch):
    yield Gpu(monkeypatch)
    cuda._copy_stream.cache_clear()


def wrong_steps(gpu, lag, collate=None):
    """The consumer drops each step at once, and its stream runs only every `lag` steps."""
    feed, reads = pictures(400, evaluate=True), []
    for number, batch in enumerate(feed.torch("cuda", collate=collate), 1):
        reads.append(gpu.read_later(batch["image"]))
        del batch
        assert soon(lambda n=number: gpu.copies >= 4 * min(n + 2, 25))
        if number % lag == 0:
            gpu.main.synchronize()
    gpu.main.synchronize()
    assert len(reads) == 25
    return sum(read != [step["image"].tobytes()] for read, step in zip(reads, feed, strict=False))


@pytest.mark.parametrize("collate", [None, collections.UserDict])
@pytest.mark.parametrize("lag", [1, 7])
def test_kernels_read_the_right_bytes_however_late_they_run(gpu, lag, collate):
    assert not wrong_steps(gpu, lag, collate)
    assert len(gpu.pinned) == 2 * 4


@pytest.mark.parametrize("safeguard", ["record_stream", "wait_event", "synchronize"])
def test_the_stand_in_notices_each_safeguard_left_out(gpu, monkeypatch, safeguard):
    if safeguard == "synchronize":
        monkeypatch.setattr(
            cuda._PinnedBuffers, "copied", property(lambda _: None, lambda *_: None)
        )
    else:
        owner = torch.Tensor if safeguard == "record_stream" else Stream
        monkeypatch.setattr(owner, safeguard, lambda *_: None)
    assert wrong_steps(gpu, 1 if safeguard == "wait_event" else 7)


def test_it_copies_two_steps_ahead_and_counts_only_those_handed_out(gpu):
    feed = numbers()
    loader = feed.torch("cuda:1")
    next(iter(loader))
    assert soon(lambda: gpu.copies == 3 * 3)
    time.sleep(0.1)
    assert gpu.copies == 3 * 3
    assert loader.state_dict() == feed.state(1) and feed.stats()["steps"] == 1
    assert loader.pin_memory


@pytest.mark.parametrize("options", [{"seed": 1}, {"evaluate": True}])
def test_columns_of_every_kind_and_size_arrive(gpu, options):
    feed = Feed(of_every_kind(), 2, **options)
    for batch, right in zip(feed.torch("cuda"), feed.torch(), strict=True):
        gpu.main.synchronize()
        assert batch["name"] == right["name"] and batch["words"] == right["words"]
        assert torch.equal(batch["dense"], right["dense"])
        assert torch.equal(batch["bag"].to_dense(), right["bag"].to_dense())
        assert [row.tolist() for row in batch["tokens"]] == [r.tolist() for r in right["tokens"]]


def test_bfloat16_and_booleans_arrive(gpu):
    copier = cuda.Copier(torch.device("cuda:1"), {})
    step = {"x": np.array([[1.5], [-3]], ml_dtypes.bfloat16), "y": np.array([True, False])}
    batch = copier.receive(copier.send(step))
    gpu.main.synchronize()
    assert batch["x"].dtype == torch.bfloat16 and batch["x"].tolist() == [[1.5], [-3]]
    assert batch["y"].tolist() == [True, False]


def test_every_pass_and_loader_copies_on_one_stream_a_device(gpu, monkeypatch):
    made = []
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: made.append(device) or Stream())
    train, test = numbers().torch("cuda"), numbers(evaluate=True).torch("cuda:1")
    for epoch in range(3):
        train.set_epoch(epoch)
        next(iter(train))
        assert len(list(test)) == 5
    assert made == [torch.device("cuda:1")]


def test_what_collate_returns_goes_through_pinned_buffers(gpu):
    def collate(batch):
        x = batch["dense"]
        odd = x.T, x.sum(), x.bfloat16().T, x > 0.5, x[:0], torch.complex(x, x).conj()
        return *odd, batch["tokens"], batch["bag"], x, x

    feed = Feed(of_every_kind(), 7, evaluate=True)
    loaders = (feed.torch(device, long=True, collate=collate) for device in ("cuda", None))
    for (*odd, tokens, bag, x, same), right in zip(*loaders, strict=True):
        gpu.main.synchronize()
        for one, other in zip(odd, right, strict=False):
            assert one.dtype == other.dtype and torch.equal(one, other)
        assert torch.equal(tokens.values, right[6].values) and tokens.values.dtype == torch.int64
        assert torch.equal(bag.to_dense(), right[7].to_dense()) and x is same
    assert gpu.copies == 3 * 11


def test_an_object_that_moves_itself_does_so_on_the_consumers_thread(gpu):
    class Graph:
        def to(self, device):
            return device, threading.current_thread()

    step = next(iter(numbers().torch("cuda", collate=lambda batch: [Graph(), batch["x"]])))
    assert step[0] == (torch.device("cuda:1"), threading.current_thread())
