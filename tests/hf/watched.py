"""Runs an example and notes the rows that it trains on: watched.py NOTES LAST EXAMPLE [its flags].

The last rank is killed as it starts a step past LAST.
"""

import faulthandler
import json
import os
import runpy
import signal
import sys

from towerfeed.hf import Trainer

notes, last, example = sys.argv[1:4]
del sys.argv[1:4]
rank, training_step = int(os.environ["RANK"]), Trainer.training_step


def noted(trainer, model, inputs, *count):
    if rank == trainer.args.world_size - 1 and trainer.state.global_step == int(last):
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"{notes}-{rank}", "a") as file:
        print(json.dumps(inputs["input_ids"].tolist()), file=file)
    return training_step(trainer, model, inputs, *count)


Trainer.training_step = noted
faulthandler.dump_traceback_later(50)  # If it hangs, the output says where.
sys.path.insert(0, "examples")
try:
    runpy.run_path(f"examples/{example}.py", run_name="__main__")
except SystemExit as end:  # Under --run-path, torchrun waits for a rank to return.
    assert not end.code, end.code
