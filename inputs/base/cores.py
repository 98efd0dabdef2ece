"""How many cores this process should keep busy. Only speed depends on it, never the stream."""

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from towerfeed.inputs.base.checks import integer

_MAX_THREADS = 4096
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """TOWERFEED_THREADS, or else this rank's share of the cores and of a container's quota."""
    if text := os.environ.get("TOWERFEED_THREADS", "").strip():
        return integer(
            "TOWERFEED_THREADS", int(text) if text.isdecimal() else text, 1, _MAX_THREADS
        )
    own, (ranks, shared) = _allowed_cores(), _local_ranks()
    # A rank that is already bound to its share keeps all of it.
    return min(own, math.ceil(min(max(own, shared), _quota()) / ranks))


def torch_world() -> int:
    """The ranks in PyTorch's default process group, or 0 if there is none. It imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", bool)():
        return distributed.get_world_size()
    return 0


def from_environment(name: str) -> int:
    """A count that a launcher has set, or 0."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _allowed_cores(process: int = 0) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):  # Only Linux has it.
        return os.cpu_count() or 1


def _local_ranks() -> tuple[int, int]:
    """The job's processes on this machine, and the cores that they had before any was bound."""
    if ranks := from_environment("LOCAL_WORLD_SIZE"):  # torchrun, which is the ranks' parent
        return ranks, _allowed_cores(os.getppid())
    if (ranks := from_environment("OMPI_COMM_WORLD_LOCAL_SIZE") or _slurm_tasks()) > 1:
        return ranks, from_environment("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1
    # Lightning's launchers and torch.multiprocessing bind nothing, and give only the job's size.
    ranks = torch_world() or from_environment("WORLD_SIZE")
    if ranks > 1 and os.environ.get("MASTER_ADDR") not in ("127.0.0.1", "localhost", "::1"):
        cuda = sys.modules.get("torch.cuda")  # On several machines, each has one rank a GPU.
        ranks = min(ranks, cuda.device_count() if cuda else 1)
    return max(1, ranks), 0


def _slurm_tasks() -> int:
    """srun's tasks on this node, from a list such as "8(x3),4". A batch script has no such list."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    each = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return each[from_environment("SLURM_NODEID") % len(each)] if each else 0


@functools.cache
def _quota() -> float:
    """The least CPU time, in cores, that any cgroup around this process allows."""
    quotas = [math.inf]
    for files in _quota_files():
        with contextlib.suppress(OSError, ValueError):  # No quota is "max" or -1, or no file.
            quota, period = map(int, " ".join(map(Path.read_text, files)).split())
            quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def _quota_files() -> Iterator[list[Path]]:
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):  # A container may see its own group as the root.
            if not controllers:  # version 2
                yield [_CGROUP_ROOT / group / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [
                    _CGROUP_ROOT / "cpu" / group / f"cpu.cfs_{n}_us" for n in ("quota", "period")
                ]
