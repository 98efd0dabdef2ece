"""The seeded permutation and hash. Any change to their numbers needs a new ORDER_VERSION."""

import math

import numpy as np

from towerfeed.inputs.base.seeds import below, hash64
from towerfeed.inputs.native.jit import Kernel, Value, Variable, compiled

_NARROW = 4096
_LANES = 16


def _encipher(k: Kernel, rounds: int, x: Value, epoch_key: Value, side: Value) -> Value:
    left, right = Variable(x // side), Variable(x % side)
    for number in k.range(rounds):
        total = left.get() + below(hash64(epoch_key, right.get() + (number << 32)), side)
        left.set(right.get())
        right.set((total < side).choose(total, total - side))
    return left.get() * side + right.get()


@compiled(7)
def _permute_kernel(wide: bool, each: bool, k: Kernel, *arguments: Value) -> None:
    """A round waits for the one before it, so whole vectors of rows go through each together."""
    out, positions, count, sizes, *shuffle = arguments
    # A Feistel network with narrow halves needs more rounds before pairs of rows are uniform.
    rounds = 6 if wide else 16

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


@compiled(4, brief=True)
def _hash_kernel(k: Kernel, *arguments: Value) -> None:
    out, positions, count, key = arguments
    for i, lanes in k.vectors(count, _LANES):
        k.store(out + i * 8, hash64(key, k.load(positions + i * 8, lanes=lanes)))


def hashes(key: int, positions: np.ndarray) -> np.ndarray:
    """`hash64(key, positions)` as uint64, in one pass."""
    found = np.empty(len(positions), np.uint64)
    _hash_kernel()(found, np.ascontiguousarray(positions, np.int64), len(found), key)
    return found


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
