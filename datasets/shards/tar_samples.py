"""WebDataset's samples in a tar archive: the members whose names agree up to the first dot."""

import dataclasses
import re
import tarfile
from collections.abc import Container, Iterator
from typing import IO

from towerfeed.inputs.base.errors import DataError

BLOCK = tarfile.BLOCKSIZE
_METADATA = re.compile(r"__[^/]*__($|/)")
_NEW_NAME = re.compile(rb"(\d+) (\w[\w.]*)=")
_REGULAR, _EXTENDED = b"0\x007", b"xXL"


class BadTar(DataError):
    """Its text says what is wrong with the archive. The caller names the file."""


@dataclasses.dataclass(slots=True)
class Member:
    """A sample's field. `start` and `end` are offsets that take in its headers and padding."""

    key: str
    field: str
    start: int
    end: int
    size: int


def key_and_field(name: str) -> tuple[str, str] | None:
    """("a/22.0/1", "1.png") for a/22.0/1.1.png. None for a hidden name, or one with no dot."""
    dot = name.find(".", start := name.rfind("/") + 1)
    if dot <= start or dot == len(name) - 1 or (name[0] == "_" and _METADATA.match(name)):
        return None
    return name[:dot], name[dot + 1 :].lower()


def members(stream: IO[bytes]) -> Iterator[Member]:
    """The samples' members in a whole archive, which is checked from end to end."""
    try:
        with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if not (named := key_and_field(info.name)) or info.isdir():
                    continue
                if not info.isreg() or info.issparse():
                    raise BadTar(
                        f"holds {info.name} as a link or sparse file (tar's options --dereference "
                        "and --hard-dereference store the data itself)"
                    )
                yield Member(*named, info.offset, archive.offset, info.size)
            end = archive.offset
    except (tarfile.TarError, ValueError) as error:
        if isinstance(error, DataError):
            raise
        raise BadTar(f"is cut short, damaged or not a tar archive ({error})") from error
    # tarfile takes a cut or damaged header for the end.
    stream.seek(end)
    zeros = 0
    while rest := stream.read(2**16):
        if rest.strip(b"\0"):
            cause = "goes on after its end (joined archives?)" if zeros or not rest[0] else ""
            raise BadTar(cause or f"has a cut or damaged header at byte {end}")
        zeros += len(rest)
    if zeros < BLOCK:
        raise BadTar(f"is cut short: it ends at byte {end + zeros} with no end mark")


def _extended(data: bytes) -> dict[bytes, bytes]:
    """The "<length> <name>=<value>\\n" lines of a PAX header."""
    found, at = {}, 0
    while (line := _NEW_NAME.match(data, at)) and (length := int(line[1])):
        found[line[2]] = data[line.end() : at + length - 1]
        at += length
    return found


def contents(stream: IO[bytes], fields: Container[str]) -> Iterator[tuple[str, str, bytes | None]]:
    """(key, field, bytes) for each member of a part of an archive that `members` has checked.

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
            named = kind in _REGULAR and key_and_field(name.decode(errors="surrogateescape"))
            content = stream.read(size) if named and named[1] in fields else None
            stream.seek(-size % BLOCK + (size if content is None else 0), 1)
            if content is not None and len(content) != size:
                raise BadTar("is cut short")
            if named:
                yield *named, content
    except (ValueError, IndexError, OverflowError) as error:
        if isinstance(error, DataError):
            raise
        raise BadTar("has a damaged header") from error
