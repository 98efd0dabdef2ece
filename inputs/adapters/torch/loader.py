"""What `feed.torch()` returns."""

from __future__ import annotations

import dataclasses
import functools
import threading
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias

from towerfeed.inputs.adapters.resolved import Monitor, ResolvedFeed
from towerfeed.inputs.adapters.steps import Steps
from towerfeed.inputs.base.checks import integer, optional
from towerfeed.inputs.rows.processes import Hold
from towerfeed.inputs.runtime.schedule import Slices

if TYPE_CHECKING:
    import torch
    from typing_extensions import TypeVar

    from towerfeed.inputs.adapters.torch.tensors import Tensors
    from towerfeed.inputs.feed import Feed

    DeviceLike: TypeAlias = torch.device | str | int | None
    Collate: TypeAlias = Callable[[Tensors], Any]
    Collated = TypeVar("Collated", default=Tensors)
else:
    Collated = typing.TypeVar("Collated")


class _NoTimeout(int):
    """0 to whoever only looks. A DataLoader that is rebuilt with it first checks its sign."""

    def __lt__(self, _: object) -> NoReturn:
        raise TypeError(
            "A towerfeed loader cannot be rebuilt as a DataLoader, as skip_first_batches does. "
            "To resume, use loader.load_state_dict, towerfeed.hf.Trainer or towerfeed.hf.prepare "
            "with accelerator.load_state. Each goes to the next step itself, so skip nothing."
        )


class Loader(Generic[Collated]):
    """Dicts of tensors, or what `collate` makes of them, in place of a DataLoader and its sampler.

    In training, each `for` goes on from where the last stopped, to the next multiple of `len`.
    In evaluation, each is a whole pass. Nothing is read, and torch.distributed is not asked,
    before the first step is taken: a loader may be made before the process group is.

    Attributes:
        dataset: The feed's source.
    """

    # Scripts and trainers read these of a DataLoader.
    batch_sampler = None
    drop_last = False
    num_workers = 0
    timeout: int = _NoTimeout()

    def __init__(
        self,
        feed: Feed,
        device: DeviceLike = None,
        shard: tuple[int, int] | None = None,
        *,
        long: bool = False,
        collate: Callable[[Tensors], Collated] | None = None,
    ) -> None:
        optional("torch", "torch")
        from towerfeed.inputs.adapters.torch import devices

        if long not in (True, False):
            raise ValueError(f"long must be True or False, not {long!r}.")
        if collate is not None and not callable(collate):
            raise ValueError(f"collate must be a function of a dict of tensors, not {collate!r}.")
        self._long, self._collate = long, collate
        resolved = feed._resolve_after(0)
        self.dataset, self._evaluate = resolved.schedule.source, resolved.schedule.evaluate
        self.device, self._shard = devices.checked(device), None
        self._rows, self._length = resolved.schedule.batch_size, feed.steps_per_epoch
        if resolved.schedule.steps is not None:
            self._length = resolved.schedule.steps  # fewer, if it was restored
        if shard is not None:
            slices = Slices.of_rank(shard)
            slices.places(self._rows)
            self._shard = slices.mine[0], slices.count
        self._feed, self._monitor = feed, resolved.monitor
        self._cursor = Cursor(feed, self._monitor)
        self._first = resolved.schedule.position // self._rows
        self._compared: tuple[int, int] | None = None
        self._named_epoch: int | None = None
        self._hold = Hold()  # Processes outlive a pass, and a restore.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Collated]:
        return _Evaluation(self) if self._evaluate else _Epoch(self)

    def __repr__(self) -> str:
        return f"<Loader of {self._feed!r} on {self.device}, at step {self.step}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compared": None}

    @property
    def shard(self) -> tuple[int, int]:
        """(rank, world)."""
        from towerfeed.inputs.adapters.torch import devices

        return self._shard or devices.own_shard()

    @property
    def batch_size(self) -> int:
        """This rank's rows in a step."""
        return self._rows // self.shard[1]

    @property
    def pin_memory(self) -> bool:
        return self.device.type == "cuda"

    @property
    def sampler(self) -> Sampler:
        return Sampler(self)

    @property
    def step(self) -> int:
        """Steps handed out since training began, over all restarts; or in the latest evaluation."""
        return self._first + self._cursor.taken

    @property
    def epoch(self) -> int:
        """The epoch of the next step, from 0."""
        return self.step // max(1, self._length)

    def set_epoch(self, epoch: int) -> None:
        """Skips to the start of `epoch`, if that lies ahead. It never goes back.

        A script need not call this. It serves those that resume from an epoch's number alone, as
        Lightning does from a checkpoint taken between epochs. A loader that has a state trusts
        that over the number, which Lightning's restarts can advance: for it, a change of number
        only drops what is left of the epoch under way.
        """
        epoch, before = integer("epoch", epoch), self._named_epoch
        skipped, self._named_epoch = epoch * self._length - self.step, epoch
        if self._first and not self._evaluate:
            skipped = 0 if before in (None, epoch) else -self.step % self._length
        if skipped > 0 and not self._evaluate:
            self._move_to(self._cursor.feed, self._cursor.taken + skipped)

    def state_dict(self) -> dict[str, Any]:
        """`feed.state` after the steps handed out. It is the same on every rank."""
        return self._cursor.feed.state(self._cursor.taken)

    def load_state_dict(self, state: Mapping[str, Any], allow: str | Sequence[str] = ()) -> None:
        """Goes on from a `state_dict` or a `feed.state`, saved on any number of ranks.

        Args:
            allow: What may differ from the saved run, as in `Feed.restore`.

        Raises:
            ValueError: The data or other options differ.
        """
        self._move_to(self._feed.restore(state, allow))
        self._compared = self._named_epoch = None

    def close(self) -> None:
        """Stops reading ahead and ends its processes, as dropping the loader does.

        A later `for` goes on from here.
        """
        self._cursor.close()
        self._hold.close()

    def _move_to(self, feed: Feed, taken: int = 0) -> None:
        self._cursor.close()
        self._cursor = Cursor(feed, self._monitor, taken)
        self._first = feed._resolve_after(0).schedule.position // self._rows

    def _open(self, cursor: Cursor) -> None:
        """Starts reading, unless `cursor` is already doing so for this shard and device."""
        from towerfeed.inputs.adapters.torch import devices

        place = shard, device = self.shard, devices.numbered(self.device)
        # Comparing comes first: a rank that left on an error of its own would hang the others.
        if self._compared != shard:
            devices.compare_ranks(cursor.resolved(), shard, device)
            self._compared = shard
        if cursor.place != place:
            resolved = cursor.resolved()
            self._hold = Hold(resolved.schedule.source.pools | resolved.schedule.chain.needs.pools)
            cursor.close()
            start = functools.partial(
                devices.tensor_steps,
                shard=shard,
                device=device,
                long=self._long,
                collate=self._collate,
            )
            cursor.steps, cursor.place = Steps(resolved, start), place


class Cursor:
    """A place in a feed. Since `taken` is all its state, it can be closed and opened at any time.

    Attributes:
        taken: Steps handed out, from the feed's step 0.
        lock: To be held while taking a step.
        steps, place: While it is open, the steps that follow, and their shard and device.
    """

    def __init__(self, feed: Feed, monitor: Monitor, taken: int = 0) -> None:
        self.feed, self.monitor, self.taken, self.lock = feed, monitor, taken, threading.RLock()
        self.steps: Steps[Any] | None = None
        self.place: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.feed, self.monitor, self.taken)

    def resolved(self) -> ResolvedFeed:
        return dataclasses.replace(self.feed._resolve_after(self.taken), monitor=self.monitor)

    def take(self) -> Any:
        assert self.steps is not None
        try:
            step = next(self.steps)
            self.taken += 1
            return step
        except KeyboardInterrupt:  # It may have come between taking a step and counting it.
            self.close()
            raise

    def close(self) -> None:
        steps, self.steps, self.place = self.steps, None, None
        if steps is not None:
            steps.close()


class _Epoch(Iterator[Any]):
    """It finds its end at its first step, since trainers make it before they restore the loader."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._end = loader, 0
        self._cursor: Cursor | None = None
        self._ended = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, cursor = self._loader, self._loader._cursor
        with cursor.lock:
            if cursor is not self._cursor and not self._ended:
                loader._open(cursor)
                self._cursor = cursor
                self._end = cursor.taken + len(loader) - loader.step % len(loader)
            if self._ended or cursor.taken >= self._end:
                self._ended = True
                raise StopIteration
            if cursor.place is None:
                loader._open(cursor)
            return cursor.take()


class _Evaluation(Iterator[Any]):
    """A pass of its own. The loader only follows its count, so dropping it stops its threads."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._cursor = loader, Cursor(loader._feed, loader._monitor)

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, cursor = self._loader, self._cursor
        with cursor.lock:
            if cursor.taken == len(loader):
                raise StopIteration
            if cursor.place is None:
                loader._open(cursor)
                loader._move_to(loader._feed)
            step = cursor.take()
            loader._cursor.taken = cursor.taken
            if cursor.taken == len(loader):  # A trainer that knows `len` never asks for more.
                cursor.close()
            return step


@dataclasses.dataclass(frozen=True)
class Sampler:
    """What scripts use of a DistributedSampler."""

    loader: Loader[Any]

    def __len__(self) -> int:
        """This rank's rows in an epoch, with any padding."""
        return len(self.loader) * self.loader.batch_size

    @property
    def rank(self) -> int:
        return self.loader.shard[0]

    @property
    def num_replicas(self) -> int:
        return self.loader.shard[1]

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
