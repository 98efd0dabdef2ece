"""Runs the DDP example and notes its rows: watched.py NOTES LAST_STEP [the example's flags].

Rank 1 is killed as it takes a step past LAST_STEP.
"""

import json
import os
import runpy
import signal
import sys

from towerfeed.inputs.adapters.torch.loader import Cursor

notes, last = sys.argv[1], int(sys.argv[2])
del sys.argv[1:3]
rank, take = int(os.environ["RANK"]), Cursor.take


def noted(cursor):
    batch = take(cursor)
    if rank == 1 and cursor.taken > last:
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"{notes}-{'test' if cursor.feed.evaluate else 'train'}-{rank}", "a") as file:
        print(json.dumps(batch["index"][batch["mask"] > 0].tolist()), file=file)
    return batch


Cursor.take = noted
try:
    runpy.run_path("examples/torch_ddp.py", run_name="__main__")
except SystemExit as end:  # Under --run-path, torchrun waits for a rank to return.
    assert not end.code, end.code
