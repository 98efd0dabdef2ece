"""Tables with a number for each row: built once, in the user's cache, and mapped by all ranks."""

import json
import os
from collections.abc import Callable

import numpy as np
import xxhash

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import claims, index_cache, mapping, storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import SIGNATURE, Index

LEAST_ROWS = 2**18  # Tables of fewer take a few MB, and no time to build.
_BODY = len(SIGNATURE) + 16
_LINE_BYTES = 2**16


def mapped_index(
    rows: int, key: Callable[[], str], kind: str, doing: str, build: Callable[[], Index]
) -> Index:
    """What `build` gives, for about so many `rows`. One process builds it, while others wait.

    `key()` is a hash of all that decides it, and `kind` is as for `index_cache.indexes`. A cache
    that cannot be written costs a warning, and memory.
    """
    if rows < LEAST_ROWS or index_cache.storing_beside():
        return build()
    path = os.path.join(index_cache.cache_folder(), f"{key()}.{kind}")
    if found := _load(path):
        return found
    with claims.wait_for(path + ".claim", doing):
        if found := _load(path):
            return found
        built = build()
        try:
            _store(path, built)
        except OSError as error:
            warn(
                f"A table cannot be kept ({error}), so each process builds and holds its own. Set "
                "TOWERFEED_CACHE to a folder that can be written, and has room."
            )
            return built
        del built
    return _load(path) or build()


def _store(path: str, index: Index) -> None:
    """A signature, a hash of the rest, a line of JSON, then the arrays, each of them aligned."""
    arrays = sorted(index.arrays.items(), key=lambda item: -item[1].itemsize)
    line = json.dumps([index.facts, [[n, a.dtype.str, len(a)] for n, a in arrays]]).encode()
    line += b" " * (-(_BODY + len(line) + 1) % 8) + b"\n"
    parts, digest = [memoryview(line), *(array.data for _, array in arrays)], xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    with storage.write_atomically(path, sync=False) as file:  # A torn one fails its hash.
        file.writelines([SIGNATURE, digest.digest(), *parts])


def _load(path: str) -> Index | None:
    """None unless the file is there and whole."""
    try:
        file = File.at(path)
        content = mapping.side_by_side([file])[: file.size]
    except (DataError, OSError):
        return None
    if content[:_BODY].tobytes() != SIGNATURE + xxhash.xxh3_128_digest(content[_BODY:].data):
        return None
    line = content[_BODY:][:_LINE_BYTES].tobytes().partition(b"\n")[0]
    (facts, layout), at, arrays = json.loads(line), _BODY + len(line) + 1, {}
    for name, dtype, count in layout:
        arrays[name] = np.frombuffer(content, dtype, count, at)
        at += arrays[name].nbytes
    return Index(facts, arrays)
