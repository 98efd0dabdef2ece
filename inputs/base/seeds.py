"""The seeded hash and draws that define the stream. docs/reference/order.md restates them.

Any change to the numbers that they give needs a new ORDER_VERSION.
"""

import hashlib
from typing import Any

import numpy as np

ORDER_VERSION = 1
MAX_POSITION = 2**62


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


def row_seeds(positions: np.ndarray, key: int) -> np.ndarray:
    """int64 [rows, 2] seeds for `tf.random.stateless_*`."""
    row_keys = hash64(key, positions.astype(np.uint64))
    return hash64(row_keys[:, None], np.arange(2, dtype=np.uint64)).view(np.int64)
