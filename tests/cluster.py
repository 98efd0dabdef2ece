"""Runs Python workers on loopback: python cluster.py '[[arguments of worker 0], ...]'.

TensorFlow's servers listen on every interface, so start this in a network namespace of its own.
It prints each worker's exit code, stdout and stderr as JSON.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def run(index):
    cluster = {"worker": [f"127.0.0.1:{20000 + i}" for i in range(len(workers))]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
    done = subprocess.run(
        [sys.executable, *workers[index]],
        env=os.environ | {"TF_CONFIG": json.dumps(config)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    return done.returncode, done.stdout, done.stderr


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    workers = json.loads(sys.argv[1])
    with ThreadPoolExecutor(len(workers)) as pool:
        print(json.dumps(list(pool.map(run, range(len(workers))))))
