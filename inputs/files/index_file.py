"""A shard's index as bytes: a signature, a hash of the rest, a line of JSON, then the arrays."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np
import xxhash

_SIGNATURE = b"towerfeed index 1\n"
_BODY = len(_SIGNATURE) + 16


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """What one pass over a file found.

    Attributes:
        facts: JSON values. They come back as JSON gives them, so tuples as lists.
        arrays: One-dimensional arrays of numbers. They come back read-only.
        sample: A hash of a sample of the file, the same for any copy. It suits a fingerprint.
    """

    facts: dict[str, Any]
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    sample: str = ""


class Stored(NamedTuple):
    """An index, the size and stamp of its file, and the time that the index file was given."""

    index: Index  # type: ignore[assignment]
    size: int
    stamp: str
    written: int


def encode(stored: Stored) -> bytes:
    index = stored.index
    layout = [[name, array.dtype.str, len(array)] for name, array in index.arrays.items()]
    line = json.dumps([index.facts, layout, index.sample, *stored[1:]]).encode()
    body = b"".join([line, b"\n", *(array.tobytes() for array in index.arrays.values())])
    return _SIGNATURE + xxhash.xxh3_128_digest(body) + body


def decode(content: bytes) -> Stored | None:
    """None unless `content` is a whole index of this version."""
    if content[:_BODY] != _SIGNATURE + xxhash.xxh3_128_digest(memoryview(content)[_BODY:]):
        return None
    try:
        at = content.index(b"\n", _BODY) + 1
        facts, layout, sample, size, stamp, written = json.loads(content[_BODY:at])
        arrays = {}
        for name, dtype, count in layout:
            arrays[name] = np.frombuffer(content, dtype, count, at).copy()  # A copy is aligned.
            arrays[name].flags.writeable = False
            at += arrays[name].nbytes
    except (ValueError, TypeError):
        return None
    return Stored(Index(facts, arrays, sample), size, stamp, written)
