"""A rank's share of a pretended machine of 64 cores."""

import os
import sys
import types

import numpy as np
import pytest

import towerfeed
from tests.contract import rows_of
from tests.inputs.adapters.feeds import ThreadWatch
from towerfeed import transforms as T
from towerfeed.inputs.base import cores as module
from towerfeed.inputs.base.cores import cores

SRUN = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_CPUS_ON_NODE": "32", "SLURM_NODEID": "1"}
LIGHTNING = {"WORLD_SIZE": "16", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(environment=(), own=64, parent=64, gpus=0, group=0, cgroups="0::/", files=()):
        monkeypatch.setattr(os, "environ", dict(environment))
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: range(parent if pid else own), raising=False
        )
        torch = types.SimpleNamespace(
            device_count=lambda: gpus, is_initialized=lambda: group, get_world_size=lambda: group
        )
        for name in ("torch.cuda", "torch.distributed"):
            monkeypatch.setitem(sys.modules, name, torch)
        for name, text in {"own": cgroups, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(module, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(module, "_CGROUP_ROOT", tmp_path)
        module._quota.cache_clear()

    yield pretend
    module._quota.cache_clear()


@pytest.mark.parametrize(
    ("environment", "others", "share"),
    [
        ({}, {}, 64),
        ({}, {"own": 6}, 6),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "32"}, {}, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, {"own": 16, "parent": 16}, 2),
        ({"LOCAL_WORLD_SIZE": "8"}, {"own": 8}, 8),  # bound to its cores
        ({"LOCAL_WORLD_SIZE": "8"}, {"own": 32}, 8),  # bound to a socket, with three others
        ({"LOCAL_WORLD_SIZE": "100"}, {}, 1),
        ({"LOCAL_WORLD_SIZE": "4"} | SRUN, {"own": 8, "parent": 8}, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {"own": 16, "parent": 16}, 16),
        (SRUN, {"own": 32}, 8),
        (SRUN, {"own": 8, "parent": 8}, 8),
        (SRUN | {"SLURM_NODEID": "2"}, {"own": 32}, 16),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "32"}, {"own": 32}, 32),  # no srun
        (LIGHTNING, {}, 4),
        (LIGHTNING | {"MASTER_ADDR": "node0"}, {"gpus": 8}, 8),
        (LIGHTNING | {"MASTER_ADDR": "node0"}, {}, 64),
        ({"MASTER_ADDR": "localhost"}, {"group": 2}, 32),
        ({"LOCAL_WORLD_SIZE": "", "WORLD_SIZE": "many"}, {}, 64),
        ({"TOWERFEED_THREADS": "100", "LOCAL_WORLD_SIZE": "8"}, {}, 100),
    ],
)
def test_ranks_divide_the_cores_once(machine, environment, others, share):
    machine(environment, **others)
    assert cores() == share


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("cgroups", "files", "alone", "of_four"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64, 16),
        ("0::/", {"cpu.max": "1200000 100000"}, 12, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 1),
        ("0::/pod/a:b", {"pod/cpu.max": "800000 100000", "pod/a:b/cpu.max": "max 100000"}, 8, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/", version_1("cpu", 400000), 8, 2),
        ("1:cpu:/job", version_1("cpu", -1) | version_1("cpu/job", 125000), 3, 1),
        ("1:cpu:/", version_1("cpu", -1), 64, 16),
    ],
)
def test_ranks_share_a_containers_quota(machine, cgroups, files, alone, of_four):
    machine(cgroups=cgroups, files=files)
    assert cores() == alone
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    assert cores() == of_four


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_override_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("TOWERFEED_THREADS", text)
    with pytest.raises(ValueError, match="TOWERFEED_THREADS must be an integer from 1"):
        cores()


@pytest.mark.parametrize("shuffle_bytes", [None, 2**20])
def test_the_threads_follow_the_count_and_the_stream_does_not(monkeypatch, shuffle_bytes):
    images = np.random.default_rng(0).integers(0, 256, (200, 130, 130, 1), np.uint8)
    recipe, streams = [T.RandomResizedCrop(128), T.Normalize(), T.MixUp(1.0, 3)], []
    for count in (1, 3, 40):
        monkeypatch.setenv("TOWERFEED_THREADS", str(count))
        source = towerfeed.from_arrays({"image": images, "label": np.arange(200) % 3})
        feed = towerfeed.Feed(source, 8, seed=1, recipe=recipe, shuffle_bytes=shuffle_bytes)
        with ThreadWatch() as watch:
            steps = feed.numpy()
            streams.append((feed.state(3), rows_of(steps, 6)))
            assert 0 < sum(t.name == "towerfeed-compute" for t in watch.started()) <= count
    assert streams[0] == streams[1] == streams[2]
