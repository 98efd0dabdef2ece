"""Functions for MapRows that its processes can import."""

import os
import time

import numpy as np


def noisy(row, rng):
    words = np.frombuffer(row["text"], np.uint8)
    return {"x": row["x"] + rng.normal(), "tokens": words[: rng.integers(4)], "pid": os.getpid()}


def failing(row, rng):
    if row["index"] == 11:
        raise KeyError("eleven")
    return row


def dying(row, rng):
    if row["index"] == 11:
        os._exit(7)
    return row


def stuck(row, rng):
    time.sleep(60 * (row["index"] >= 10))
    return row
