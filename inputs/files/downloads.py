"""Ranges of remote files, kept in `download_dir`. docs/reference/downloads.md gives the form.

Blocks are small, so that a read fetches little more than it needs, and those of one segment of a
file share a local file. A block counts only if it has its hash, so reading takes no lock, and
nothing that happens to the folder can give wrong bytes.
"""

import bisect
import collections
import contextlib
import dataclasses
import fcntl
import functools
import itertools
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from towerfeed.inputs.base.buffers import Pool
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files import block_folder, bulk, urls
from towerfeed.inputs.files.stores import Range, Remote, Version

BLOCK, SEGMENT = 2**13, 2**23
PATIENCE_SECONDS = 30.0  # with another process that is fetching the same blocks
_ENTRY = 16  # A segment's header has each block's place in the file, and its hash.
_GAP = 8 * BLOCK  # So much is fetched again to save a request.
_AT_ONCE = 1024  # spans that are claimed
_POOLED_BYTES = 2**24
_REST_SECONDS = 60.0  # after a write has failed
_scratch = Pool(spare=2)
_folders: "weakref.WeakKeyDictionary[Remote, _Downloads]" = weakref.WeakKeyDictionary()


def read(store: Remote, ranges: Sequence[Range]) -> list[bytes]:
    """What `store.read` gives. Every remote read comes through here."""
    folder, limit = store.options.download_dir, store.options.download_limit
    if folder is None:
        return store.read(ranges)
    downloads = _folders.get(store) or _folders.setdefault(store, _Downloads(folder, limit))
    if not all(part.version.stamp for part in ranges):
        downloads.complain("a file has no ETag or time, by which a change would show")
        return store.read(ranges)
    return downloads.read(store, ranges)


@dataclasses.dataclass(slots=True)
class _Span:
    """The whole blocks from byte `start` to `stop` of a remote file, which lie in one segment.

    Attributes:
        seed: The segment's own number. With a block's start added, it seeds that block's hash.
        missing: The start of each block that `data` still lacks.
    """

    url: str
    version: Version
    path: str
    seed: int
    start: int
    stop: int
    data: memoryview = dataclasses.field(init=False)
    missing: list[int] = dataclasses.field(init=False)

    @property
    def starts(self) -> range:
        return range(self.start, self.stop, BLOCK)

    def hashes(self, data: memoryview, start: int) -> list[int]:
        digest, seed = xxhash.xxh3_64_intdigest, self.seed + start
        return [digest(data[at : at + BLOCK], seed + at) for at in range(0, len(data), BLOCK)]


def _entry_at(start: int) -> int:
    return start % SEGMENT // BLOCK * _ENTRY


def _merged(runs: Iterable[tuple[int, int]], gap: int) -> list[list[int]]:
    """Each (start, stop) in order, with those that are less than `gap` apart made one."""
    result: list[list[int]] = []
    for start, stop in sorted(runs):
        if result and start < result[-1][1] + gap:
            result[-1][1] = max(result[-1][1], stop)
        else:
            result.append([start, stop])
    return result


def _by_segment(part: Range) -> Iterator[tuple[int, int, int]]:
    """The number of each segment that a range touches, and its start and stop there."""
    start, stop = part.offset, part.offset + part.size
    for number in range(start // SEGMENT, (stop - 1) // SEGMENT + 1):
        yield number, max(start, number * SEGMENT), min(stop, (number + 1) * SEGMENT)


def _load(spans: Sequence[_Span]) -> None:
    """Sets each one's `data` and `missing` from the disk, in two calls without the GIL."""
    sizes = [len(span.starts) * _ENTRY for span in spans]
    header, total = np.zeros(sum(sizes), np.uint8), sum(s.stop - s.start for s in spans)
    bulk.read_any([s.path for s in spans], [_entry_at(s.start) for s in spans], sizes, header)
    places = iter((header.view("<i8")[::2]).tolist())
    runs: list[list] = []  # the path, place and size of blocks that lie together
    for span in spans:
        follows = None
        for start, place in zip(span.starts, places, strict=False):
            if place != follows:
                runs.append([span.path if place else "", place, 0])
            runs[-1][2] += min(BLOCK, span.stop - start)
            follows = place and place + BLOCK
    buffer = (_scratch.empty if total <= _POOLED_BYTES else np.empty)((total,), np.uint8)
    paths, offsets, lengths = zip(*runs, strict=True)
    bulk.read_any(paths, offsets, lengths, buffer)
    hashes, view = iter(header.view("<u8")[1::2].tolist()), buffer.data
    for span in spans:
        span.data, view = view[: span.stop - span.start], view[span.stop - span.start :]
        found = zip(span.starts, span.hashes(span.data, span.start), hashes, strict=False)
        span.missing = [start for start, own, right in found if own != right]


class _Downloads:
    """One store's use of a folder. Threads may share it."""

    def __init__(self, folder: str, limit: int | None) -> None:
        self._folder, self._limit = os.path.join(folder, block_folder.FOLDER), limit
        self._resting_until, self._said = 0.0, set[str]()

    def complain(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            log.warning("Some downloads are not kept in %s: %s.", self._folder, cause)

    def read(self, store: Remote, ranges: Sequence[Range]) -> list[bytes]:
        wanted = collections.defaultdict(list)
        for part in ranges:
            for number, start, stop in _by_segment(part):
                blocks = start - start % BLOCK, min(stop + -stop % BLOCK, part.version.size)
                wanted[part.url, part.version, number].append(blocks)
        spans = {key: self._spans(*key, runs) for key, runs in wanted.items()}
        self._fill(store, [span for own in spans.values() for span in own])

        def cut(part: Range) -> Iterator[memoryview]:
            for number, start, stop in _by_segment(part):
                own = spans[part.url, part.version, number]
                span = own[bisect.bisect(own, start, key=lambda span: span.start) - 1]
                yield span.data[start - span.start : stop - span.start]

        return [b"".join(cut(part)) for part in ranges]

    def _spans(
        self, url: str, version: Version, number: int, runs: list[tuple[int, int]]
    ) -> list[_Span]:
        known_by = f"{urls.key(url)}\0{version.size}\0{version.stamp}\0{number}"
        name = xxhash.xxh3_128_hexdigest(os.fsencode(known_by))
        path, seed = block_folder.file_path(self._folder, name), int(name[-15:], 16)
        return [_Span(url, version, path, seed, *run) for run in _merged(runs, 0)]

    def _fill(self, store: Remote, spans: list[_Span]) -> None:
        """Fetches first what no other process is fetching, and then waits for the rest."""
        _load(spans)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while spans := [span for span in spans if span.missing]:
            late = time.monotonic() > deadline
            free = (s for s in spans if self._lock(s, fcntl.LOCK_EX | fcntl.LOCK_NB) or late)
            if not (mine := list(itertools.islice(free, _AT_ONCE))):
                check_cancelled()
                time.sleep(0.005 + len(spans) / 10_000)
                continue
            try:
                _load(mine)  # Another process may just have finished them.
                self._fetch(store, mine)
            finally:
                for span in mine:
                    self._lock(span, fcntl.LOCK_UN)
            deadline = deadline if late else time.monotonic() + PATIENCE_SECONDS

    @functools.cached_property
    def _claims(self) -> int:
        """Closing any descriptor of a file drops all the process's locks, so this stays open."""
        descriptor = block_folder.open_own(f"{self._folder}/claims")
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _lock(self, span: _Span, mode: int) -> bool:
        """A claim is a lock on a range of an empty file, so it ends with its process.

        Where there can be none, the answer is yes.
        """
        with contextlib.suppress(OSError):
            descriptor = self._claims
            try:
                fcntl.lockf(descriptor, mode, span.stop - span.start, span.seed + span.start)
            except (BlockingIOError, PermissionError):
                return False
        return True

    def _fetch(self, store: Remote, spans: list[_Span]) -> None:
        asked = [
            (span, Range(span.url, span.version, start, min(stop, span.stop) - start))
            for span in spans
            for start, stop in _merged(((at, at + BLOCK) for at in span.missing), _GAP)
        ]
        fetched, appends = store.read([part for _, part in asked]) if asked else [], []
        for (span, part), data in zip(asked, fetched, strict=True):
            at, span.missing = part.offset - span.start, []
            span.data[at : at + part.size] = data
            hashes = span.hashes(memoryview(data), part.offset)
            entries = np.array([range(0, part.size, BLOCK), hashes], "<u8").T
            size = min(SEGMENT, part.version.size - part.offset // SEGMENT * SEGMENT)
            header = _entry_at(size - 1) + _ENTRY
            appends.append((span.path, data, header, entries, _entry_at(part.offset)))
        if appends and time.monotonic() > self._resting_until:
            try:
                with block_folder.writing(self._folder, self._limit) as ledger:
                    for arguments in appends:
                        ledger.append(*arguments)
            except OSError as error:
                self._resting_until = time.monotonic() + _REST_SECONDS
                self.complain(str(error.strerror or error))
