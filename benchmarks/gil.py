"""The share of a process's CPU time that holds the GIL. One over it is the most cores it can use.

A timer that runs on CPU time interrupts whichever thread is running, and a native handler asks
whether that thread has the GIL. Sampling by the clock instead would also count a holder that is
only waiting for a core.
"""

import ctypes
import signal
from collections.abc import Callable

import numpy as np

from towerfeed.inputs.native import jit


def share(work: Callable[[], object]) -> float:
    """From 0 to 1, over all threads while `work` runs. Call it in a process that can be spared."""
    samples = np.zeros(2, np.int64)  # without the GIL, and with it
    check = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value or 0

    def count(k: jit.Kernel, _: jit.Value) -> None:
        slot = k.call(check).to(jit.I32).to(jit.I64) * 8 + samples.ctypes.data
        k.store(slot, k.load(slot) + 1)

    handler = jit.Compiled(count, 1)
    ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(handler.address))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    return float(samples[1] / max(1, samples.sum()))
