"""What a file is, by its first bytes, and errors that say so."""

import re
import zlib
from collections.abc import Sequence

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files.files import File, read_ranges
from towerfeed.inputs.files.tfrecord import payload_length

RESTORE = "Restore the file, or leave it out of the paths."
REINDEX = "Restore the file or, if it was edited on purpose, `touch` it to have it indexed again."
ZEROS = "as an unfinished download or a power cut leaves a file"
PADDING = 10240 + 512  # The most zeros that tar ends a file with, unless it is told otherwise.
_STARTS = {
    b"version https://git-lfs": "lfs",
    b"/annex/objects/": "annex",
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"MMIDIDX": "megatron",
    b"\x83\xafp\xd1\r\x88J?": "arrayrecord",  # The hash of the block header that starts every one.
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"P*M\x18\4\0\0\0": "zstd",  # A frame to skip, with which pzstd starts.
    b"\xfd7zXZ\x00": "xz",
    b"\x1f\x8b\x08": "gzip",
}
# Each needs a byte that no text has. AVIF and HEIF pictures lie in MP4's container too.
_MEDIA = {
    "sound": re.compile(
        rb"(?s)(?=.{0,63}\0)(RIFF.{4}WAVE|RF64.{4}WAVE|FORM.{4}AIF[FC]|fLaC[\0\x80]\0\0"
        rb"|ID3[\x02-\x04]\0|OggS\0\x02(?!.{22}(\x80theora|fishead))|.{4}ftypM4[AB] )"
    ),
    "video": re.compile(
        rb"(?s)RIFF.{4}AVI LIST|\x1aE\xdf\xa3.{1,60}(webm|matroska)|OggS\0\x02"
        rb"|\0\0..ftyp(?!avi[fs]|hei[cx]|m[is]f1)"
    ),
}
NOT_DATA = {
    "lfs": "is a Git LFS pointer, not the data. In its repository, run: git lfs pull",
    "annex": "is a git-annex pointer, not the data. In its repository, run: git annex get",
    "page": "is a web page or XML, not data. If a download failed, download it again.",
}
OTHER_DATA = {
    "tfrecord": "holds TFRecords. Use towerfeed.from_tfrecords.",
    "arrayrecord": "is an ArrayRecord file. Use towerfeed.from_tfrecords.",
    "tar": "is a tar archive. Use towerfeed.from_webdataset.",
    "parquet": "is a Parquet file. Use towerfeed.from_parquet.",
    "arrow": "is an Arrow file. Use towerfeed.from_arrow.",
    "megatron": "is a Megatron index. Use towerfeed.from_token_file.",
    "sound": "holds sound. Use towerfeed.from_audio.",
    "video": "holds video. Use towerfeed.from_videos.",
    "zip": "is a zip archive. Unpack it first.",
    "zstd": "is compressed with Zstandard. Unpack it first.",
    "xz": "is compressed with xz. Unpack it first.",
    "bzip2": "is compressed with bzip2. Unpack it first.",
}
_READ_PACKED = {("gzip", "tfrecord"), ("zlib", "tfrecord"), ("gzip", "tar")}


def is_zlib_of_records(head: bytes) -> bool:
    """At other levels and window sizes, zlib's header may be text, such as "x^"."""
    try:
        return payload_length(zlib.decompressobj().decompress(head, 12)) is not None
    except zlib.error:
        return False


def kind_of_bytes(head: bytes) -> str | None:
    """The kind of file that starts so, given 512 bytes or all there are. None if it is unknown.

    The kinds are "tfrecord", "arrayrecord", "tar", "parquet", "arrow", "megatron"; "gzip", "zlib",
    "zip", "zstd", "xz", "bzip2"; "sound", "video"; "lfs", "annex", "page"; and "empty".
    """
    if not head:
        return "empty"
    # First, since a record's length may look like any other signature.
    if payload_length(head) is not None:
        return "tfrecord"
    if head[257:262] == b"ustar":
        return "tar"
    for start, kind in _STARTS.items():
        if head.startswith(start):
            return kind
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"  # A block, or the end of an empty stream.
    if head[:4] == b"\xff" * 4 and head[7:12] in (b"\0\x10\0\0\0", b"\0\x04\0\0\0"):
        return "arrow"  # A stream: a marker, a message's length, and its root at 16 (Polars: 4).
    if head[:2] in (b"\x78\x01", b"\x78\x9c", b"\x78\xda") or is_zlib_of_records(head):
        return "zlib"
    for kind, signature in _MEDIA.items():
        if signature.match(head):
            return kind
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return "page" if text.startswith((b"<!doctype html", b"<html", b"<?xml")) else None


def kind_of(file: File) -> str | None:
    """As `kind_of_bytes`, but what a gzip or zlib file holds, where that is known."""
    head = file.head(4096)
    kind = kind_of_bytes(head)
    if kind in ("gzip", "zlib"):
        try:
            return kind_of_bytes(zlib.decompressobj(47).decompress(head, 512)) or kind
        except zlib.error:
            return kind
    return kind


def refuse_pointer(file: File) -> None:
    """Raises if the file only stands for the data. It reads none but the smallest files."""
    if 0 < file.size < 1024 and (kind := kind_of_bytes(file.head())) in ("lfs", "annex"):
        raise DataError(f"{file.path} {NOT_DATA[kind]}")


def ending_in_zeros(files: Sequence[File], count: int) -> list[File]:
    """The files whose last `count` bytes are all zeros."""
    long = [file for file in files if file.size >= count > 0]
    ends = read_ranges([(file, file.size - count, count) for file in long])
    return [file for file, end in zip(long, ends, strict=True) if not end.strip(b"\0")]


def warn_of_zeros(files: Sequence[File]) -> None:
    """For files that end in more zeros than is usual, but that their format allows."""
    if files:
        more = f" (and {len(files) - 1} more)" if len(files) > 1 else ""
        warn(
            f"{files[0].path}{more} ends in a long run of zeros, {ZEROS}, so rows may be missing "
            "or blank. Unless it was written so, fetch or write it again."
        )


def unreadable(file: File, cause: str, *expected: str, remedy: str = RESTORE) -> DataError:
    """The error for a file that a reader of the `expected` kinds failed on.

    If the file is of another known kind, the error says so and names the call that reads it.
    Otherwise it reads "<path> <cause>.", so `cause` is such as "is cut short in record 3".
    """
    kind, outer = kind_of(file), kind_of_bytes(file.head(4096))
    if outer != kind and kind in OTHER_DATA and (outer, kind) not in _READ_PACKED:
        return DataError(
            f"{file.path} is compressed with {outer}. Unpack it first. That {OTHER_DATA[kind]}"
        )
    expected += ("zstd",) * ("JSON" in expected)  # Its reader unpacks that.
    if kind not in expected and (known := (NOT_DATA | OTHER_DATA).get(kind or "")):
        return DataError(f"{file.path} {known}")
    if kind not in ("tar", "arrayrecord") and ending_in_zeros([file], min(file.size, 64)):
        cause += f". It ends in zeros, {ZEROS}"
    return DataError(f"{file.path} {cause}. {remedy}")
