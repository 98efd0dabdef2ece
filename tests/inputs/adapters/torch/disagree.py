"""Each of two ranks starts loaders that differ, and writes what was raised to a file."""

import json
import sys

import numpy as np
import torch.distributed as distributed

import towerfeed
from tests.inputs.adapters.feeds import numbers

early = numbers().torch()
next(iter(early))
distributed.init_process_group("gloo")
rank, late = distributed.get_rank(), numbers().torch()
next(iter(late))
late.load_state_dict(numbers().state(rank))
loaders = {
    "seed": numbers(seed=rank).torch(),
    "no seed": numbers(seed=None).torch(),
    "data": towerfeed.Feed(towerfeed.from_arrays({"x": np.arange(9) + rank}), 8, seed=1).torch(),
    "options": numbers(lanes=2 + 2 * rank).torch(),
    "batch size": numbers(batch_size=8 + rank).torch(),
    "evaluation": numbers(40 + rank, evaluate=True).torch(),
    "state": late,
    "shard": numbers().torch(shard=(0, 2)),
    "model parallel": numbers(seed=None).torch(shard=(rank, 4)),
    "restored": numbers(seed=None).torch(shard=(rank, 4)),
    "used before the group": early,
}
loaders["restored"].load_state_dict(numbers().state(0))
if rank == 0:
    loaders["on one rank"] = numbers().torch(shard=(0, 1))
found = {}
for name, loader in loaders.items():
    try:
        found[name] = next(iter(loader))["index"].tolist()
    except ValueError as error:
        found[name] = str(error)
with open(f"{sys.argv[1]}/disagree-{rank}.json", "w") as file:
    json.dump(found, file)
distributed.destroy_process_group()
