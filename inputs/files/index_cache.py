"""Each shard's index: built once, then found in the user's cache or beside the data."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tqdm
import xxhash

from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import claims, storage, urls
from towerfeed.inputs.files.files import File, read_ranges
from towerfeed.inputs.files.stores import HASHED, concurrently

FOLDER = ".towerfeed-index"
SIGNATURE = b"towerfeed index 1\n"
_BODY = len(SIGNATURE) + 16
_THREADS = 16
_SAMPLES, _SAMPLE_BYTES = 4, 2048
_SAMPLED_AT_ONCE, _SPOT_CHECKS = 1024, 16  # files
_TICK_SECONDS = 0.01  # of the clock that files' times come from
_written: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("written", default=None)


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


class _IndexFile(NamedTuple):
    """An index, and the size and stamp of its file.

    Beside the data, `time` is the one that the index file was given. In the cache it is the
    indexed file's ctime, or 0 if that is not known.
    """

    index: Index  # type: ignore[assignment]
    size: int
    stamp: str
    time: int


def _encode(stored: _IndexFile) -> bytes:
    """A signature, a hash of the rest, a line of JSON, then the arrays."""
    index = stored.index
    layout = [[name, array.dtype.str, len(array)] for name, array in index.arrays.items()]
    line = json.dumps([index.facts, layout, index.sample, *stored[1:]]).encode()
    body = b"".join([line, b"\n", *(array.tobytes() for array in index.arrays.values())])
    return SIGNATURE + xxhash.xxh3_128_digest(body) + body


def _decode(content: bytes) -> _IndexFile | None:
    """None unless `content` is a whole index of this version."""
    if content[:_BODY] != SIGNATURE + xxhash.xxh3_128_digest(memoryview(content)[_BODY:]):
        return None
    try:
        at = content.index(b"\n", _BODY) + 1
        facts, layout, sample, *version = json.loads(content[_BODY:at])
        arrays = {}
        for name, dtype, count in layout:
            arrays[name] = np.frombuffer(content, dtype, count, at).copy()  # A copy is aligned.
            arrays[name].flags.writeable = False
            at += arrays[name].nbytes
    except (ValueError, TypeError):
        return None
    return _IndexFile(Index(facts, arrays, sample), *version)


def is_index(path: str) -> bool:
    """Whether a local file starts as an index does."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(len(SIGNATURE)) == SIGNATURE
    return False


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.environ.get("TOWERFEED_CACHE") or f"{home}/towerfeed", "index")


@contextlib.contextmanager
def beside_data() -> Iterator[list[str]]:
    """Sources opened in this block store their indexes beside the data. Gives the paths written."""
    written: list[str] = []
    token = _written.set(written)
    try:
        yield written
    finally:
        _written.reset(token)


def storing_beside() -> bool:
    """Whether this is inside `beside_data`, which has to see every file's index."""
    return _written.get() is not None


def sample_hash(file: File) -> str:
    """A hash of a file's size, its ends and two places between, which is the same for a copy."""
    return _sample_hashes([file])[0]


def sample_hashes(files: Sequence[File]) -> list[str]:
    runs = (files[at : at + _SAMPLED_AT_ONCE] for at in range(0, len(files), _SAMPLED_AT_ONCE))
    return [sample for run in runs for sample in _sample_hashes(run)]


def _sample_hashes(files: Sequence[File]) -> list[str]:
    def ranges_of(file: File) -> list[tuple[File, int, int]]:
        size = min(_SAMPLE_BYTES, file.size)
        offsets = sorted({(file.size - size) * n // (_SAMPLES - 1) for n in range(_SAMPLES)})
        return [(file, offset, size) for offset in offsets]

    ranges = list(map(ranges_of, files))
    parts = iter(read_ranges([part for own in ranges for part in own]))
    samples = (b"".join(next(parts) for _ in own) for own in ranges)
    return [xxhash.xxh3_128_hexdigest(s, f.size) for s, f in zip(samples, files, strict=True)]


def _stale(found: dict[File, Index], files: Sequence[File]) -> list[File]:
    """Those of `files` whose samples are not the ones in their indexes."""
    pairs = zip(files, sample_hashes(files), strict=True)
    return [file for file, sample in pairs if sample != found[file].sample]


def outwait_tick(files: Sequence[File]) -> None:
    """Any write after this gives a file other times than it has now."""
    if abs(time.time() - max((file.ctime for file in files), default=0) / 1e9) < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS)


def _doubtful(files: Sequence[File]) -> list[File]:
    """The files whose versions may not tell them from those that they replaced.

    A local file's ctime does, as does a hash. A server's stamp may be missing, or made from a time
    that a build tool fixed, as one that several files share is likely to be. Of the other remote
    files, one round of requests checks a few.
    """
    remote = [file for file in files if file.is_remote and not file.stamp.startswith(HASHED)]
    counts = collections.Counter(file.stamp for file in remote)
    doubtful = [file for file in remote if not file.stamp or counts[file.stamp] > 1]
    return list(dict.fromkeys(doubtful + remote[:: -(-len(remote) // _SPOT_CHECKS) or 1]))


def indexes(
    files: Sequence[File], kind: str, build: Callable[[File], Index], quiet: bool = False
) -> list[Index]:
    """The index of each file, with its `sample` set. `build(file)` makes those that are missing.

    `kind` is part of a file name, such as "tar1". It must change whenever `build` would give
    something else, so it holds a version and a hash of any options. `build` runs on several
    threads, under a progress bar unless `quiet`, and raises a DataError for a bad file. Processes
    that start together share the work. A cache that cannot be written costs a warning.
    """
    if not files:
        return []
    cache = _Cache(kind, build)
    found = cache.load(files)
    if missing := [file for file in dict.fromkeys(files) if file not in found]:
        found |= cache.fill(missing, quiet)
    # A file may be listed twice, and a source takes items out of its indexes.
    result = [Index(dict(i.facts), dict(i.arrays), i.sample) for i in map(found.__getitem__, files)]
    if (written := _written.get()) is not None:
        written += [cache.store_beside(*pair) for pair in zip(files, result, strict=True)]
    return result


class _Cache:
    def __init__(self, kind: str, build: Callable[[File], Index]) -> None:
        self._kind, self._build, self._folder = kind, build, cache_folder()
        self._unwritable: OSError | None = None
        self._absent: set[str] = set()  # folders of indexes

    def _path(self, file: File) -> str:
        key = xxhash.xxh3_128_hexdigest(os.fsencode(urls.key(file.path)))
        return os.path.join(self._folder, f"{key}.{self._kind}")

    def _path_beside(self, file: File) -> str:
        folder = file.path.rpartition("/" + file.name)[0]
        return storage.like(file.path, f"{folder}/{FOLDER}/{file.name}.{self._kind}")

    def _sample(self, file: File) -> str:
        return sample_hash(file)

    def _cached(self, file: File) -> _IndexFile | None:
        try:
            with open(self._path(file), "rb", buffering=0) as stream:
                return _decode(stream.read())
        except OSError:
            return None

    def load(self, files: Sequence[File]) -> dict[File, Index]:
        """The cached indexes that still hold."""
        found = {
            file: stored.index
            for file in files
            if (stored := self._cached(file)) and stored[1:] == (file.size, file.stamp, file.ctime)
        }
        if _stale(found, _doubtful(list(found))):  # Then no version here is to be trusted.
            for file in _stale(found, list(found)):
                del found[file]
        return found

    def _load_beside(self, file: File, sample: str, seen: bool) -> Index | None:
        """`seen` is whether the cache knows another version of the file with the same sample."""
        if os.path.dirname(path := self._path_beside(file)) in self._absent:
            return None
        try:
            beside = File.at(path)
            stored = _decode(beside.read())
        except (DataError, OSError):
            return None
        if not stored or (stored.size, stored.index.sample) != (file.size, sample):
            return None
        # A copy has new stamps, so the sample has to vouch for it. That could miss an edit, so it
        # does not count where the index was never copied, or the file was seen before.
        if stored.stamp != file.stamp and (seen or beside.stamp == str(stored.time)):
            return None
        return stored.index

    def store_beside(self, file: File, index: Index) -> str:
        path, now = self._path_beside(file), time.time_ns()
        content = _encode(_IndexFile(index, file.size, file.stamp, now))
        try:
            _write(path, content)
            if not file.is_remote:
                os.utime(path, ns=(now, now))
        except OSError as error:
            raise DataError(
                f"{path} cannot be written ({error.strerror}). Index a copy that can be, and copy "
                f"its {FOLDER} folder beside these files without keeping times, as cp -r does."
            ) from error
        return path

    def _make(self, file: File, wait: bool) -> Index | None:
        path = self._path(file) + ".claim"
        turn = claims.wait_for(path, f"indexing {file.path}") if wait else claims.claim(path)
        with turn as mine:
            if not mine:
                return None
            sample, cached = self._sample(file), self._cached(file)
            cached = cached if cached and cached.index.sample == sample else None
            version = file.size, file.stamp, file.ctime
            if cached and cached[1:] == version:  # Another process has just made it.
                return cached.index
            index = cached.index if cached and cached[1:] == (*version[:2], 0) else None
            index = index or self._load_beside(file, sample, cached is not None)
            index = index or dataclasses.replace(self._build(file), sample=sample)
            content = _encode(_IndexFile(index, *version))
            try:
                _write(self._path(file), content)
            except OSError as error:
                self._unwritable = error
            stored = _decode(content)  # So that a first run sees just what later ones will.
            return stored and stored.index

    def fill(self, files: list[File], quiet: bool) -> dict[File, Index]:
        outwait_tick(files)
        listable = (f for f in files if f.is_remote and not f.path.startswith("http"))
        folders = list(dict.fromkeys(os.path.dirname(self._path_beside(f)) for f in listable))
        self._absent = set(itertools.compress(folders, concurrently(_is_absent, folders)))
        threads = _THREADS if files[0].is_remote else min(cores(), _THREADS)
        made: dict[File, Index] = {}
        size, counting = sum(file.size for file in files), threading.Lock()
        bar = tqdm.tqdm(
            desc="Indexing", total=size, unit="B", unit_scale=True, delay=1, disable=quiet
        )

        def make(file: File, wait: bool) -> None:
            if index := self._make(file, wait):
                with counting:
                    made[file] = index
                    bar.update(file.size)

        with bar:
            for wait in (False, True):  # First what no other process is working on.
                left = [file for file in files if file not in made]
                concurrently(functools.partial(make, wait=wait), left, threads)
        if self._unwritable:
            warn(
                f"The index cannot be kept ({self._unwritable}), so each run builds it again. Set "
                "TOWERFEED_CACHE to a folder that can be written."
            )
        return made


def _is_absent(folder: str) -> bool:
    """One listing spares a request for each file, of which the Hub allows few."""
    try:
        return not storage.names(folder)
    except (DataError, OSError):  # A key may read and not list.
        return False


class _KeyedCache(_Cache):
    """Its files are only names."""

    def _sample(self, file: File) -> str:
        return ""

    def _load_beside(self, file: File, sample: str, seen: bool) -> Index | None:
        return None


def by_key(
    key: str, sizes: Sequence[int], kind: str, build: Callable[[int], Index], quiet: bool = False
) -> list[Index]:
    """`indexes` for the numbered pieces, of about `sizes` bytes, of what `key` stands for."""
    numbers = {File(f"/{key}/piece {n}", size, ""): n for n, size in enumerate(sizes)}
    cache = _KeyedCache(kind, lambda piece: build(numbers[piece]))
    found = cache.load(list(numbers))
    if missing := [piece for piece in numbers if piece not in found]:
        found |= cache.fill(missing, quiet)
    return [found[piece] for piece in numbers]


def _write(path: str, content: bytes) -> None:
    """Needs no fsync: an index that a power cut tore fails its hash, and is built again."""
    with storage.write_atomically(path, sync=False) as file:
        file.write(content)
