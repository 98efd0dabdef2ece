"""Users' scripts, as text, whose functions go to processes."""

HEAD = """
import multiprocessing, os, signal, sys, threading
import numpy as np, towerfeed
print("imported", flush=True)

def feed(fn):
    step = towerfeed.transforms.MapRows(fn, 1)
    return towerfeed.Feed(towerfeed.from_arrays({"x": [4]}), 1, seed=1, recipe=step)

def show(fn):
    print(next(feed(fn).numpy())["x"][0], flush=True)
"""

GUARDED = """
LOCK, SIZE = threading.Lock(), 1

def locked(row, rng):
    with LOCK:
        return {"x": row["x"] + 1}

def late(row, rng):
    return {"x": row["x"] + offset}

def sized(row, rng):
    return {"x": row["x"] * SIZE}

if __name__ == "__main__":
    class Inner:
        file = None

        def __call__(self, row, rng):
            self.file = self.file or open(__file__)
            return {"x": row["x"] + 4}

    offset, SIZE = 2, 10
    for fn in locked, late, sized, Inner(), lambda row, rng: {"x": -row["x"]}:
        show(fn)
    method, inner = Inner.__call__, Inner()
    show(lambda row, rng: inner(row, rng))
    assert Inner.__call__ is method and inner.file is None
"""

CHANGED = """
import argparse, dataclasses

@dataclasses.dataclass
class Config:
    size: int = 1

ARGS, CONFIG, TABLE = argparse.Namespace(size=1), Config(), np.zeros(3, int)
WORDS, ONES, RNG, LOCK = set("abcdef"), np.ones(9), np.random.default_rng(), threading.Lock()
SAME = argparse.Namespace(words=WORDS, ones=ONES, call=lambda: 1)

def of_namespace(row, rng): return {"x": ARGS.size}
def of_object(row, rng): return {"x": CONFIG.size}
def of_class(row, rng): return {"x": Config.size}
def of_array(row, rng): return {"x": TABLE[1]}
def by_name(row, rng): return {"x": bool(SAME and RNG) and __name__ == "__mp_main__"}
def locked(row, rng): return {"x": LOCK and ARGS.size}

if __name__ == "__main__":
    ARGS.size, CONFIG.size, Config.size, TABLE[1] = 2, 3, 4, 5
    for fn in of_namespace, of_object, of_class, of_array, by_name, locked:
        show(fn)
"""

UNGUARDED = """
import functools

FILE = None

@functools.cache
def factor(depth):
    return factor(depth - 1) if depth else 2

def doubled(row, rng):
    global FILE
    FILE = FILE or open(os.devnull)
    return {"x": row["x"] * factor(3)}

import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (12, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
show(doubled)
"""

HALF_GUARDED = """
show(lambda row, rng: row)
if __name__ == "__main__":
    pass
"""

WAITING = """
steps = feed(lambda row, rng: row).numpy()
next(steps)
try:
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    while True:
        next(steps)
except KeyboardInterrupt:
    print(next(steps)["x"][0])
    sys.exit(3)
"""

FIRST_TO_IMPORT = """
def drawn(row, rng):
    import torch
    row["x"] += 1
    return {"x": row["x"], "u": torch.rand(()), "threads": torch.get_num_threads()}

step = towerfeed.transforms.MapRows(drawn, 1)
ours = towerfeed.Feed(towerfeed.from_arrays({"x": [[4]]}), 1, seed=1, recipe=step)
first = next(ours.numpy())
print(*(first[name].item() for name in ("x", "u", "threads")))
"""
