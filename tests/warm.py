"""Runs programs in forks of one process that has imported TensorFlow, which takes seconds.

Each program is still a process of its own, with fresh flags and devices, and a real exit. Where
the system allows it, all run in a network namespace that has only loopback, since TensorFlow's
servers listen on every interface.
"""

import atexit
import fcntl
import functools
import gc
import itertools
import json
import os
import runpy
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster import SET_INTERFACE_FLAGS, UP
from tests.support import ENVIRONMENT, ROOT

_PORTS = itertools.count(20000)


def python(script, *arguments, code=0):
    """A program's stdout and stderr, once it has exited with `code`. It may follow "-c"."""
    return _run([([script, *arguments], {})], code)[0]


def cluster(count, script, *arguments):
    """The stdout of each of `count` workers of a MultiWorkerMirroredStrategy."""
    if not _isolation():
        pytest.skip("workers need a network namespace with only loopback")
    workers = {"worker": [f"127.0.0.1:{next(_PORTS)}" for _ in range(count)]}
    configs = ({"cluster": workers, "task": {"type": "worker", "index": i}} for i in range(count))
    jobs = [([script, *arguments], {"TF_CONFIG": json.dumps(config)}) for config in configs]
    return [out for out, _ in _run(jobs, 0)]


def _run(jobs, code):
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([folder, jobs], default=str), file=server.stdin, flush=True)
        codes = json.loads(server.stdout.readline())
        results = [[Path(folder, f"{i}.{n}").read_text() for n in (1, 2)] for i in range(len(jobs))]
    for found, (_, err) in zip(codes, results, strict=True):
        assert found == code, err[-3000:]
    return results


@functools.cache
def _isolation():
    command = ["unshare", "--map-root-user", "--net"]
    works = shutil.which("unshare") and not subprocess.run([*command, "true"]).returncode
    return command if works else []


@functools.cache
def _server():
    server = subprocess.Popen(
        [*_isolation(), sys.executable, "-m", "tests.warm", *_isolation()[:1]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=ENVIRONMENT,
        cwd=ROOT,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _become(arguments, environment, output):
    signal.alarm(200)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{output}.{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(environment)
    sys.argv = list(map(str, arguments))
    if sys.argv[0] == "-c":
        Path(f"{output}.py").write_text(sys.argv[1])
        sys.argv[:2] = [f"{output}.py"]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _serve(isolated):
    gc.disable()
    import keras  # noqa: F401  It imports TensorFlow, and does not start its runtime.

    gc.freeze()  # Else each fork would go through these objects again.
    gc.enable()
    if isolated:
        with socket.socket() as control:
            fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    for line in sys.stdin:
        (folder, jobs), children = json.loads(line), []
        for number, job in enumerate(jobs):
            children.append(os.fork() or _become(*job, f"{folder}/{number}"))
        print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children], flush=True)


if __name__ == "__main__":
    _serve(isolated=bool(sys.argv[1:]))
