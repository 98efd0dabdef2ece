"""Runs torchrun several times, in forks of a process that has imported PyTorch, which is slow.

    python launch.py '[[ranks, script, argument, ...], ...]'

It prints each run's exit code and output as JSON.
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile

import lightning  # noqa: F401
import torch._dynamo
from torch.distributed import run

import towerfeed.flags  # noqa: F401


def torchrun(output, port, ranks, *command):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run.main([*options, "--run-path", "--start-method=fork", *map(str, command)])


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    gc.freeze()
    results = []
    for port, job in enumerate(json.loads(sys.argv[1]), 21000):
        with tempfile.TemporaryFile("a+") as output:
            agent = multiprocessing.get_context("fork").Process(
                None, torchrun, args=(output, port, *job)
            )
            agent.start()
            agent.join(60)
            agent.terminate()  # If it still runs, it ends its ranks.
            agent.join()
            output.seek(0)
            results.append([agent.exitcode, output.read()])
    print(json.dumps(results))
