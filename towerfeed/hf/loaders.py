"""Loaders that an Accelerator follows, saves and gathers from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import gather_object, recursively_apply

from towerfeed.inputs.adapters.torch.loader import Loader
from towerfeed.inputs.adapters.torch.tensors import Tensors
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.state import allowed

if TYPE_CHECKING:
    from towerfeed.inputs.adapters.torch.loader import Collate


class _BesideMask:
    def __init__(self, collate: Collate | None) -> None:
        self._collate = collate
        self.__name__ = getattr(collate, "__name__", type(collate).__name__)  # for errors

    def __call__(self, batch: Tensors) -> tuple[Any, torch.Tensor, int]:
        mask = batch["mask"].clone()
        real = int(mask.count_nonzero())
        return batch if self._collate is None else self._collate(batch), mask, real


class AcceleratedLoader(Loader[Any]):
    """A Loader that tells an Accelerator where its epochs end.

    Attributes:
        mask: That of the latest batch, whatever `collate` made of it.
        real_rows: How many of its rows are no padding.
    """

    remainder = 0  # accelerate would cut the last step to this many rows.

    def __init__(
        self,
        accelerator: Accelerator,
        feed: Feed,
        *,
        allow: str | Sequence[str] = (),
        collate: Collate | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(feed, Feed):
            raise ValueError(f"feed must be a towerfeed.Feed, not {feed!r}.")
        parallelism = accelerator.parallelism_config
        if parallelism and parallelism.non_data_parallel_size > 1:
            raise ValueError(
                "towerfeed.hf gives each rank rows of its own, which tensor, context and sequence "
                "parallelism cannot use. Use feed.torch(shard=(rank, world)) with the rank and "
                "size of the data-parallel group."
            )
        options = {"device": accelerator.device if accelerator.device_placement else None} | options
        super().__init__(feed, collate=collate, **options)
        self._collate = _BesideMask(collate)
        self._accelerator, self._allow = accelerator, tuple(allowed(allow))
        self.mask, self.real_rows, self.end_of_dataloader = torch.ones(0), 0, False

    def __iter__(self) -> Iterator[Any]:
        gradients = self._accelerator.gradient_state
        self.end_of_dataloader = False
        gradients._add_dataloader(self)
        try:
            for batch, self.mask, self.real_rows in super().__iter__():
                done = self._cursor.taken if self._evaluate else self.step
                self.end_of_dataloader = done % len(self) == 0
                yield batch
        finally:
            gradients._remove_dataloader(self)

    def load_state_dict(self, state: Mapping[str, Any], allow: str | Sequence[str] = ()) -> None:
        super().load_state_dict(state, allow or self._allow)

    def gather_real(self, data: Any, use_gather_object: bool = False) -> Any:
        """Every rank's `data` about the latest batch, joined, less what belongs to padding."""
        try:
            recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return gather_object(self._real(data))
        return recursively_apply(self._gather_tensor, data)

    def _real(self, values: Any) -> Any:
        """Those of this rank's `values` that count: one a row, or one for all its rows."""
        if self.real_rows == len(self.mask):
            return values
        if len(values) == len(self.mask):
            rows = self.mask.nonzero()[:, 0].tolist()
            return values[rows] if torch.is_tensor(values) else [values[row] for row in rows]
        if len(values) in (1, self.real_rows):
            return values if self.real_rows else values[:0]
        raise ValueError(
            f"gather_for_metrics drops padding by rows, but got {len(values)} values for "
            f"{len(self.mask)} rows. Give it one value a row, or drop the padding yourself by "
            "loader.mask, and call accelerator.gather."
        )

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, self._real(torch.atleast_1d(tensor.detach()))
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        if not max(sizes):
            return tensor
        filler = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
        slices = accelerator.gather(torch.cat([tensor, filler])).chunk(len(sizes))
        return torch.cat([values[:size] for values, size in zip(slices, sizes, strict=True)])


def prepare(
    accelerator: Accelerator, feed: Feed, *, allow: str | Sequence[str] = (), **options: Any
) -> AcceleratedLoader:
    """A loader in place of `accelerator.prepare(DataLoader(...))`, on the accelerator's device.

    `save_state` and `load_state` include a training feed's position, and `accumulate` syncs at
    each epoch's end. Prepared schedulers take one step for each of the optimizer's, on any number
    of ranks. In a loop over the loader, `gather_for_metrics` drops padding by `loader.mask`.

    Args:
        allow: What may differ from the run that `load_state` resumes, as in `Feed.restore`.
        options: Those of `feed.torch`.
    """
    loader = AcceleratedLoader(accelerator, feed, allow=allow, **options)
    _wrap(accelerator, "gather_for_metrics", _gather_for_metrics)
    if not feed.evaluate:
        accelerator.register_for_checkpointing(loader)
        _wrap(accelerator, "prepare_scheduler", _prepare_scheduler)
        for scheduler in accelerator._schedulers:
            scheduler.split_batches = True
    return loader


def _wrap(accelerator: Accelerator, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method of this one accelerator, once. `wrapper` gets it and the method."""
    method = getattr(accelerator, name)
    if getattr(method, "func", None) is not wrapper:
        setattr(accelerator, name, functools.partial(wrapper, accelerator, method))


def _gather_for_metrics(
    accelerator: Accelerator,
    method: Callable[..., Any],
    input_data: Any,
    use_gather_object: bool = False,
) -> Any:
    """accelerate can only drop a suffix of the last step."""
    loader = accelerator.gradient_state.active_dataloader
    gather = loader.gather_real if isinstance(loader, AcceleratedLoader) else method
    return gather(input_data, use_gather_object)


def _prepare_scheduler(
    _: Accelerator, method: Callable[..., AcceleratedScheduler], scheduler: object
) -> AcceleratedScheduler:
    """Unless it knows that ranks split one batch, a scheduler takes a step for each rank."""
    prepared = method(scheduler)
    prepared.split_batches = True
    return prepared
