"""How much memory a piece of a test takes."""

import contextlib
import gc
import threading
import tracemalloc


@contextlib.contextmanager
def peak_below(limit):
    """Fails if Python and NumPy ever hold `limit` new bytes. Leave no iterator open in it."""
    before = set(threading.enumerate())
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        # Python crashes if tracing stops while another thread allocates, as one that reads
        # ahead does: https://github.com/python/cpython/issues/128679
        gc.collect()
        for thread in set(threading.enumerate()) - before:
            if thread.name.startswith("towerfeed"):
                thread.join(10)
        tracemalloc.stop()
    assert peak < limit
