"""Which slice of each step a process takes under torch.distributed, and whether ranks agree."""

import contextlib
from typing import Any

import torch
import torch.distributed as distributed

from towerfeed.inputs.adapters import agreement
from towerfeed.inputs.adapters.outlet import Outlet


def own_shard() -> tuple[int, int]:
    """(rank, world) in the default process group, or (0, 1) while there is none."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def compare(outlet: Outlet, shard: tuple[int, int], device: torch.device) -> None:
    """If `shard` divides steps among the whole process group, raises unless all ranks agree.

    Any other shard may belong to a loader that only some ranks use, so it waits for none.
    """
    rank, world = shard
    if world == 1 or world != own_shard()[1]:
        return
    gathered: list[Any] = [None] * world
    # NCCL gathers on the current device. Gloo fills tensors on a thread of its own, which may
    # not write those made in inference mode.
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with on_device, torch.inference_mode(False):
        distributed.all_gather_object(gathered, (outlet.describe(), rank))
    descriptions, ranks = zip(*gathered, strict=True)
    agreement.check(descriptions, "rank")
    if missing := set(range(world)) - set(ranks):
        raise ValueError(
            f"No rank takes shard=({min(missing)}, {world}), so its rows would never be seen. "
            "Leave `shard` out, and each rank takes its own."
        )
