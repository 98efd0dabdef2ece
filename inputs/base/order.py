"""The seeded permutation and draws that define the stream. docs/order.md restates them.

Any change to the numbers that they give needs a new ORDER_VERSION.
"""

import functools
import hashlib
import math
from typing import Any

import numpy as np

from towerfeed.inputs.base.jit import Compiled, Kernel, Value, Variable, once

ORDER_VERSION = 1
MAX_POSITION = 2**62
_NARROW = 4096
_LANES = 16


def derive_key(*parts: object) -> int:
    """A 64-bit key from a seed and a purpose, such as `derive_key(7, "draws")`."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def hash64(key: Any, counter: Any) -> Any:
    """Output number `counter` of SplitMix64 seeded with `key`; for uint64 arrays and Values."""
    x = (counter + 1) * 0x9E3779B97F4A7C15 + key
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def below(bits: Any, limit: Any) -> Any:
    """Turns 64 random bits into an integer in [0, limit), for a limit under 2**32."""
    return ((bits >> 32) * limit) >> 32


def _encipher(k: Kernel, rounds: int, x: Value, epoch_key: Value, side: Value) -> Value:
    left, right = Variable(x // side), Variable(x % side)
    for number in k.range(rounds):
        total = left.get() + below(hash64(epoch_key, right.get() + (number << 32)), side)
        left.set(right.get())
        right.set((total < side).choose(total, total - side))
    return left.get() * side + right.get()


def _permute_body(rounds: int, each: bool, k: Kernel, *arguments: Value) -> None:
    """A round waits for the one before it, so whole vectors of rows go through each together."""
    out, positions, count, sizes, *shuffle = arguments

    def load(i: Value, lanes: int) -> list[Value]:
        position = k.load(positions + i * 8, lanes=lanes)
        epoch_length, key, side = (k.load(a + i * 8, lanes=lanes) if each else a for a in shuffle)
        return [position % epoch_length, hash64(key, position // epoch_length), side]

    whole = count & -_LANES
    for i in k.steps(whole, _LANES):
        k.store(out + i * 8, _encipher(k, rounds, *load(i, _LANES)))
    for i in k.range(count):
        size = k.load(sizes + i * 8) if each else sizes
        row, fresh = Variable(k.load(out + i * 8)), i >= whole
        with k.when(fresh | (row.get() >= size)):
            start, epoch_key, side = load(i, 0)
            row.set(_encipher(k, rounds, fresh.choose(start, row.get()), epoch_key, side))
            with k.loop_while(lambda row=row, size=size: row.get() >= size):  # type: ignore[misc]
                row.set(_encipher(k, rounds, row.get(), epoch_key, side))
            k.store(out + i * 8, row.get())


@once
def _permute_kernel(wide: bool, each: bool) -> Compiled:
    # A Feistel network with narrow halves needs more rounds before pairs of rows are uniform.
    return Compiled(functools.partial(_permute_body, 6 if wide else 16, each), 7)


def permute(positions: np.ndarray, size: int, key: int, epoch_length: int = 0) -> np.ndarray:
    """The rows at `positions` of an endless run of shuffles of range(size).

    Each epoch gives the first `epoch_length` rows (all, by default) of a shuffle of its own.
    """
    positions = np.ascontiguousarray(positions, np.int64)
    rows = np.empty_like(positions)
    side = max(4, math.isqrt(size - 1) + 1)
    kernel = _permute_kernel(size > _NARROW, False)
    kernel(rows, positions, positions.size, size, epoch_length or size, key, side)
    return rows


def permute_each(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`permute` with an int64 size, below 2**50, and a uint64 key for each position."""
    rows = np.empty(len(positions), np.int64)
    sides = np.maximum(4, np.sqrt(sizes - 1).astype(np.int64) + 1)
    for wide in (False, True):
        if len(at := np.flatnonzero((sizes > _NARROW) == wide)):
            found, size = np.empty(len(at), np.int64), sizes[at]
            kernel = _permute_kernel(wide, True)
            kernel(found, positions[at], len(at), size, size, keys[at], sides[at])
            rows[at] = found
    return rows


def row_seeds(positions: np.ndarray, key: int) -> np.ndarray:
    """int64 [rows, 2] seeds for `tf.random.stateless_*`."""
    row_keys = hash64(key, positions.astype(np.uint64))
    return hash64(row_keys[:, None], np.arange(2, dtype=np.uint64)).view(np.int64)
