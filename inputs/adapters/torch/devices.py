"""Where a loader's steps go: the device, and the slice that is this rank's."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as distributed

from towerfeed.inputs.adapters import agreement
from towerfeed.inputs.adapters.numpy import array_steps
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.steps import Resources, ahead
from towerfeed.inputs.adapters.torch.collating import Collator, moved
from towerfeed.inputs.adapters.torch.cuda import Copier
from towerfeed.inputs.adapters.torch.tensors import Tensors, shared_tensor, to_tensors
from towerfeed.inputs.adapters.torch.widening import widened_schedule, widened_steps
from towerfeed.inputs.base.cores import torch_world
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.schedule import Slices


def checked(device: Any) -> torch.device:
    try:
        # torch.device(0) needs an accelerator, and would not say so as clearly.
        found = torch.device(f"cuda:{device}" if type(device) is int else device or "cpu")
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be a torch.device, or a name such as 'cuda:0', not {device!r}. A rank's "
            "slice is given as shard=(rank, world)."
        ) from error
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device is {found}, but PyTorch sees {count} GPUs. Check CUDA_VISIBLE_DEVICES and "
            "that this PyTorch was built for CUDA, or leave `device` out."
        )
    return found


def numbered(device: torch.device) -> torch.device:
    """`device`, with "cuda" as the GPU that is current now."""
    unnamed = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if unnamed else device


def own_shard() -> tuple[int, int]:
    """(rank, world) in the default process group, or (0, 1) while there is none."""
    return (distributed.get_rank(), world) if (world := torch_world()) else (0, 1)


def compare_ranks(feed: ResolvedFeed, shard: tuple[int, int], device: torch.device) -> None:
    """If `shard` divides steps among the whole process group, raises unless all ranks agree.

    Any other shard may belong to a loader that only some ranks use, so it waits for none.
    """
    rank, world = shard
    if world == 1 or world != torch_world():
        return
    gathered: list[Any] = [None] * world
    # NCCL gathers on the current device. Gloo fills tensors on a thread of its own, which may
    # not write those made in inference mode.
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with on_device, torch.inference_mode(False):
        distributed.all_gather_object(gathered, (feed.describe(), rank))
    descriptions, ranks = zip(*gathered, strict=True)
    agreement.check(descriptions, "rank")
    if missing := set(range(world)) - set(ranks):
        raise ValueError(
            f"No rank takes shard=({min(missing)}, {world}), so its rows would never be seen. "
            "Leave `shard` out, and each rank takes its own."
        )


def tensor_steps(
    feed: ResolvedFeed,
    resources: Resources,
    *,
    shard: tuple[int, int],
    device: torch.device,
    long: bool,
    collate: Callable[[Tensors], Any] | None,
) -> Iterator[Any]:
    if long and not feed.maps:
        feed = dataclasses.replace(feed, schedule=widened_schedule(feed.schedule))
    steps, widths = array_steps(feed, resources, Slices.of_rank(shard))
    if long and feed.maps:
        steps = widened_steps(steps, feed.schedule)
    if collate is not None:
        first = feed.schedule.position // feed.schedule.batch_size
        collate = resources.add(Collator(collate, first))
    if device.type == "cuda":
        copier = Copier(device, widths, collate)
        return map(copier.receive, ahead(map(copier.send, steps), resources))
    if collate is not None:
        collated = ahead(map(lambda step: collate(to_tensors(step, widths)), steps), resources)
        if device.type == "cpu":
            return collated
        return (moved(step, lambda value: value.to(device)) for step in collated)
    if device.type != "cpu":
        return (to_tensors(s, widths, lambda array: shared_tensor(array).to(device)) for s in steps)
    schema, aliases = feed.schedule.schema, feed.schedule.chain.aliases
    if feed.maps or any(c.sparse or c.ragged or c.dtype.kind in "SOV" for c in schema.values()):
        return (to_tensors(step, widths) for step in steps)

    def plain(step: Batch) -> Tensors:
        """With small images, asking each column's kind would be much of a rank's work."""
        for name in schema:
            step[name] = torch.from_numpy(step[name])
        for alias, name in aliases.items():
            step[alias] = step[name]
        return step

    return map(plain, steps)
