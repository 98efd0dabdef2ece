"""Indexing and fetching tar shards' samples: members whose names agree up to the first dot."""

import array
import contextlib
import gzip
import io
import itertools
import re
import tarfile
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import IO, Any

import numpy as np
import xxhash

from towerfeed.datasets.shards.shards import CHUNK_BYTES, ForwardReader, Wanted
from towerfeed.datasets.shards.spans import Spans, merged, narrow
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files import signatures
from towerfeed.inputs.files.files import File, read_views
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.signatures import PADDING

BLOCK = tarfile.BLOCKSIZE
_METADATA = re.compile(r"__[^/]*__($|/)")
_NEW_NAME = re.compile(rb"(\d+) (\w[\w.]*)=")
_REGULAR, _EXTENDED = b"0\x007", b"xXL"
_RUN_SAMPLES = 16
KEY = "__key__"
MAX_FIELDS = 1024
Sample = dict[str, bytes]


class _BadTar(DataError):
    """Its text says what is wrong with the archive. The caller names the file."""

    def __init__(self, cause: str, remedy: str = signatures.RESTORE) -> None:
        super().__init__(cause)
        self.remedy = remedy


def _key_and_field(name: str) -> tuple[str, str] | None:
    """("a/22.0/1", "1.png") for a/22.0/1.1.png. None for a hidden name, or one with no dot."""
    dot = name.find(".", start := name.rfind("/") + 1)
    if dot <= start or dot == len(name) - 1 or (name[0] == "_" and _METADATA.match(name)):
        return None
    return name[:dot], name[dot + 1 :].lower()


def _members(stream: IO[bytes], facts: dict[str, Any]) -> Iterator[tuple[str, str, int, int, int]]:
    """(key, field, start, end, size) of each member of an archive, which is checked to its end.

    `start` and `end` are offsets that take in a member's headers and padding. `facts` gets
    "zeros", the number of them that end the archive.
    """
    try:
        with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if not (named := _key_and_field(info.name)) or info.isdir():
                    continue
                if not info.isreg() or info.issparse():
                    raise _BadTar(
                        f"holds {info.name} as a link, a device or a sparse file",
                        "Pack it again with tar --dereference --hard-dereference, and no --sparse.",
                    )
                yield *named, info.offset, archive.offset, info.size
            end = archive.offset
    except DataError:
        raise
    except (tarfile.TarError, ValueError) as error:
        raise _BadTar(f"is cut short, damaged or not a tar archive ({error})") from error
    # tarfile takes a cut or damaged header for the end.
    stream.seek(end)
    zeros = 0
    while rest := stream.read(2**16):
        if rest.strip(b"\0"):
            if zeros or not rest[0]:
                raise _BadTar(
                    f"goes on after the zeros at byte {end}, which mark its end",
                    "If it is joined archives, unpack it with tar --ignore-zeros and pack it "
                    "again. Otherwise a part was never downloaded: fetch it again.",
                )
            raise _BadTar(f"has a cut or damaged header at byte {end}")
        zeros += len(rest)
    if zeros < BLOCK:
        raise _BadTar(f"is cut short: it ends at byte {end + zeros} with no end mark")
    facts["zeros"] = zeros


def _extended(data: bytes) -> dict[bytes, bytes]:
    """The "<length> <name>=<value>\\n" lines of a PAX header."""
    found, at = {}, 0
    while (line := _NEW_NAME.match(data, at)) and (length := int(line[1])):
        found[line[2]] = data[line.end() : at + length - 1]
        at += length
    return found


def _contents(stream: IO[bytes], fields: Container[str]) -> Iterator[tuple[str, str, bytes | None]]:
    """(key, field, bytes) for each member of a part of an archive that `_members` has checked.

    The bytes are None unless the field is among `fields`. This reads only names and sizes, since
    tarfile would take longer over a small sample's headers than the rest of a feed does.
    """
    notes: dict[bytes, bytes] = {}
    try:
        while (head := stream.read(BLOCK)) and head[0]:
            kind, digits = head[156], head[124:136]
            if digits[0] & 128:
                size = int.from_bytes(digits[1:])
            else:
                size = int(digits.strip(b" \0") or b"0", 8)
            if kind in _EXTENDED:
                data = stream.read(size + -size % BLOCK)[:size]
                if kind == ord("L"):
                    notes[b"path"] = data.rstrip(b"\0")
                elif b"path=" in data or b"size=" in data:
                    notes |= _extended(data)
                continue
            name = head[:100].partition(b"\0")[0]
            if head[345]:
                name = head[345:500].partition(b"\0")[0] + b"/" + name
            if notes and kind != ord("K"):
                name, size, notes = notes.get(b"path", name), int(notes.get(b"size", size)), {}
            size *= kind not in b"123456"  # Links, devices and folders have no data.
            named = kind in _REGULAR and _key_and_field(name.decode(errors="surrogateescape"))
            content = stream.read(size) if named and named[1] in fields else None
            stream.seek(-size % BLOCK + (size if content is None else 0), 1)
            if content is not None and len(content) != size:
                raise _BadTar("is cut short")
            if named:
                yield *named, content
    except DataError:
        raise
    except (ValueError, IndexError, OverflowError) as error:
        raise _BadTar("has a damaged header") from error


@contextlib.contextmanager
def _named(file: File) -> Iterator[None]:
    try:
        yield
    except _BadTar as error:
        raise signatures.unreadable(file, str(error), "tar", remedy=error.remedy) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise signatures.unreadable(file, f"is cut short or damaged ({error})", "tar") from None


def _stream(file: File, packed: bool) -> IO[bytes]:
    # Locally, skipping a member saves reading it. Remotely it would cost a request.
    stream: Any = file.open(4 * CHUNK_BYTES if file.is_remote else 2**16)
    return io.BufferedReader(gzip.GzipFile(fileobj=stream), 2**16) if packed else stream


def index_tar(file: File) -> Index:
    """Reads every header. Samples are numbered as their first members appear."""
    packed = signatures.kind_of_bytes(file.head()) == "gzip"
    keys: dict[str, int] = {}
    fields: dict[str, int] = {}
    table, facts = array.array("q"), dict[str, Any]()
    with _named(file):
        for key, field, *place in _members(_stream(file, packed), facts) if file.size else ():
            check_cancelled()
            row, kind = keys.setdefault(key, len(keys)), fields.setdefault(field, len(fields))
            table.extend([row, kind, *place])
            if len(fields) > MAX_FIELDS:
                raise _BadTar(
                    f"has over {MAX_FIELDS} fields, such as {field!r} (a name's first dot ends "
                    "its key)",
                    "Pack it again with names such as <key>.jpg, which have no dot in the key.",
                )
        rows, kinds, starts, ends, sizes = np.frombuffer(table, np.int64).reshape(-1, 5).T
        names, cells = list(keys), np.sort(rows * MAX_FIELDS + kinds)
        if len(twice := cells[1:][cells[1:] == cells[:-1]]):
            row, kind = divmod(twice[0], MAX_FIELDS)
            raise _BadTar(
                f"holds {names[row]}.{list(fields)[kind]} twice",
                "Unpack it, which keeps the later one, and pack it again.",
            )
    found = {}
    for field, kind in fields.items():
        lacking = np.setdiff1d(np.arange(len(keys)), rows[kinds == kind])
        found[field] = [
            int(sizes[kinds == kind].sum()),
            names[lacking[0]] if len(lacking) else None,
        ]
    together = bool((rows[1:] >= rows[:-1]).all())
    text = "\0".join(names).encode(errors="surrogateescape")
    facts |= {
        "rows": len(keys),
        "bytes": int((ends - starts).sum()),
        "single": not packed,
        "hash": xxhash.xxh3_64_hexdigest(text + sizes.tobytes()),
        "fields": found | {KEY: [len(text), None]},  # Their bytes, and a sample that lacks one.
        "first": names[0] if names else None,
        "together": together,
    }
    if packed or not keys:
        return Index(facts)
    if together:
        firsts = np.unique(rows, return_index=True)[1]
        return Index(facts, Spans(np.append(starts[firsts], ends[-1])).arrays())
    places = np.zeros((2, len(keys), len(fields)), np.int64)
    places[:, rows, kinds] = starts // BLOCK, (ends - starts) // BLOCK
    return Index(facts, {"starts": narrow(places[0].ravel()), "blocks": narrow(places[1].ravel())})


def warn_of_blanks(files: Sequence[File], indexes: Sequence[Index]) -> None:
    """Zeros are a tar's end mark, so only their number shows a file that was never filled."""
    if empty := [file.path for file in files if not file.size]:
        warn(f"{empty[0]} has no bytes (a failed download?), so it is read as an empty shard.")
    pairs = [(file, index.facts) for file, index in zip(files, indexes, strict=True)]
    # Some stored indexes have no count of them.
    unknown = [
        f for f, facts in pairs if "zeros" not in facts and f.size - facts["bytes"] > PADDING
    ]
    blank = [file for file, facts in pairs if facts.get("zeros", 0) > PADDING]
    signatures.warn_of_zeros(blank + signatures.ending_in_zeros(unknown, PADDING + 1))


def _grouped(stream: IO[bytes], fields: Container[str]) -> Iterator[Sample]:
    """The samples of a stream in which each one's members are neighbours."""
    last, sample = None, {}
    for key, field, content in _contents(stream, fields):
        if key != last:
            if last is not None:
                yield sample
            last, sample = key, {KEY: key.encode(errors="surrogateescape")}
        if content is not None:
            sample[field] = content
    if last is not None:
        yield sample


def _unpacked(file: File, fields: Container[str]) -> Iterator[tuple[int, list[Sample]]]:
    samples = _grouped(_stream(file, True), fields)
    while run := list(itertools.islice(samples, _RUN_SAMPLES)):
        yield len(run), run
    raise _BadTar("is not the file that was indexed", signatures.REINDEX)


class MemberFetcher:
    """One thread's access to samples. It keeps its place in the last gzip file that it read."""

    def __init__(self, files: Sequence[File], indexes: Sequence[Index], fields: set[str]) -> None:
        self._files, self._indexes, self._fields = files, indexes, fields
        self._cursor = ForwardReader()

    def fetch(self, wanted: list[Wanted]) -> list[Sample]:
        """Each sample has its key, and those of the fields that it holds."""
        plans = [self._plan(*part) for part in wanted]
        files = [self._files[shard] for shard, _ in wanted]
        ranges = [(f, *r) for f, plan in zip(files, plans, strict=True) for r in plan[0]]
        fetched, samples = iter(read_views(ranges)), []
        for (shard, rows), file, (parts, held) in zip(wanted, files, plans, strict=True):
            index, streams = self._indexes[shard], [io.BytesIO(next(fetched)) for _ in parts]
            with _named(file):
                if "offsets" in index.arrays:
                    found = [s for stream in streams for s in _grouped(stream, self._fields)]
                    if len(found) != len(held):
                        raise _BadTar("is not the file that was indexed", signatures.REINDEX)
                    if len(held) > len(rows):
                        found = [found[at] for at in held.searchsorted(rows).tolist()]
                elif index.arrays:
                    found = self._gathered(streams, held)
                elif index.facts["together"]:
                    runs = self._cursor.pick(shard, rows, _unpacked(file, self._fields))
                    found = [run[at] for run, places in runs for at in places.tolist()]
                else:
                    found = self._gathered([_stream(file, True)], rows)
            samples += found
        return samples

    def _plan(self, shard: int, rows: np.ndarray) -> tuple[list[tuple[int, int]], np.ndarray]:
        """The ranges to read, and the rows in them; or for scattered members, the rows' order."""
        index = self._indexes[shard]
        if "offsets" in index.arrays:
            return Spans.of(index).cover(rows)
        if not index.arrays:
            return [], rows
        starts, sizes = (
            index.arrays[name].reshape(index.facts["rows"], -1)[rows].astype(np.int64) * BLOCK
            for name in ("starts", "blocks")
        )
        ranges = zip(starts[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True)
        return merged(sorted(ranges)), np.arange(len(rows))

    def _gathered(self, streams: Sequence[IO[bytes]], rows: np.ndarray) -> list[Sample]:
        """Samples whose members lie anywhere in `streams`, numbered as they first appear."""
        numbers: dict[str, int] = {}
        samples: dict[int, Sample] = {row: {} for row in rows.tolist()}
        for stream in streams:
            for key, field, content in _contents(stream, self._fields):
                check_cancelled()
                if (sample := samples.get(numbers.setdefault(key, len(numbers)))) is not None:
                    sample[KEY] = key.encode(errors="surrogateescape")
                    sample |= {} if content is None else {field: content}
        if len(numbers) <= rows[-1]:
            raise _BadTar("is not the file that was indexed", signatures.REINDEX)
        return list(samples.values())
