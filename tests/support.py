"""Comparing batches, and running programs. It does not import TensorFlow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}


def real_rows(batch):
    return {name: column[batch["mask"] == 1] for name, column in batch.items()}


def cut(batch, start, stop=None):
    return {name: column[start:stop] for name, column in batch.items()}


def everything(source):
    return source.read(np.arange(len(source)))


def assert_same(one, two):
    assert one.keys() == two.keys()
    for name in one:
        np.testing.assert_array_equal(one[name], two[name], name)


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def start(*arguments, before=(), **options):
    command = [*before, sys.executable, *map(str, arguments)]
    options = {"env": ENVIRONMENT, "cwd": ROOT} | options
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, code=0):
    """The process's stdout and stderr, once it has exited with `code`."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, err[-3000:]
    return out, err


def python(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)


def cluster(*workers):
    """The stdout of each worker, given each one's arguments to Python."""
    isolate = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("workers need a network namespace with only loopback")
    arguments = json.dumps([list(map(str, worker)) for worker in workers])
    results = json.loads(python(ROOT / "tests/cluster.py", arguments, before=isolate)[0])
    for code, _, err in results:
        assert code == 0, err[-3000:]
    return [out for _, out, _ in results]
