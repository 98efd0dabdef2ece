"""Opens a sound or a video for FFmpeg, so that it reads nothing else and notices a cut."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import MissingDataError
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files import index_cache, signatures
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index

Encoded = bytes | str  # a file's content, or the path of a local one
MAX_FRAME_PIXELS = 2**26

# Each of these holds all of its data. Playlists, such as HLS, DASH and concat, are not among them.
_FORMATS = (
    "mov,matroska,avi,flv,mpegts,mpeg,asf,ogg,gif,ivf,nut,mxf,dv,yuv4mpegpipe,h264,hevc,m4v,"
    "mpegvideo,wav,w64,aiff,flac,mp3,aac,ac3,eac3,amr,wv,ape,caf,au,nistsphere,tta"
)
_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"styp"
_LONGEST_OGG_PAGE = 65307


class Undecodable(Exception):
    """Its text says why, and what to do, and does not name the file."""


class _NoStream(Undecodable):
    """The file opens, but has no stream of the kind that is wanted."""


def damaged(cause: str, error: type[Undecodable] = Undecodable) -> Undecodable:
    return error(f"{cause}. Replace it, or remove it.")


def cut_short() -> Undecodable:
    return damaged("it is cut short, as an unfinished download is")


def stream_of(file: Encoded) -> IO[bytes]:
    """It has no name, so that only content tells the format."""
    if isinstance(file, bytes):
        return io.BytesIO(file)
    try:
        return open(os.open(file, os.O_RDONLY), "rb", buffering=0)
    except FileNotFoundError:
        raise MissingDataError(
            f"{file} does not exist any more. Restore the file, or open the source without it."
        ) from None


def read_at(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    return stream.read(size)


def checked_head(stream: IO[bytes]) -> bytes:
    """The first bytes. Raises if the file is empty, or shorter than its container says.

    Decoders stop without a word where a file ends, and a clip may never come to that place.
    """
    size, head = stream.seek(0, os.SEEK_END), read_at(stream, 0, 1024)
    if not head:
        raise damaged("it is empty")
    if what := signatures.NOT_DATA.get(signatures.kind_of_bytes(head) or ""):
        raise Undecodable(f"it {what}")
    if _declared_end(stream, head, size) > size:
        raise cut_short()
    stream.seek(0)
    return head


def _declared_end(stream: IO[bytes], head: bytes, size: int) -> int:
    at = 0
    if head[4:8] in _BOXES:
        while len(box := read_at(stream, at, 16)) >= 8:
            length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
            if length < 8 or (at + length > size and box[4:8] not in (b"mdat", b"moov", b"moof")):
                break  # It runs to the end, or is a camera's own trailer.
            at += length
    elif head[8:12] == b"AVI ":
        while (chunk := read_at(stream, at, 8))[:4] == b"RIFF" and chunk[4:] != b"\xff" * 4:
            at += 8 + int.from_bytes(chunk[4:], "little")
        at -= 8  # Some writers count the chunk's own header.
    elif head[:4] == b"\x1aE\xdf\xa3" and (first := head.find(b"\x18S\x80g") + 4) > 4:
        width = 9 - head[min(first, len(head) - 1)].bit_length()
        unknown = 2 ** (7 * width) - 1  # as in a live recording
        length = int.from_bytes(head[first : first + width]) & unknown
        at = 0 if length == unknown else first + width + length
    elif head[:4] == b"OggS":
        tail = read_at(stream, max(0, size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
        page = tail[tail.rfind(b"OggS\0") :]
        count = page[26] if len(page) > 26 else 0
        at = size - len(page) + 27 + count + sum(page[27 : 27 + count])
    return at


@contextlib.contextmanager
def ffmpeg_errors(extra: str) -> Iterator[None]:
    try:
        yield
    except optional("av", extra).FFmpegError as error:
        raise damaged(f"it is damaged ({error.strerror})") from None


def open_track(stream: IO[bytes], kind: str) -> Any:
    """PyAV's first "audio" or "video" stream in a file. Its `container` is to be closed."""
    av, head = optional("av", kind), checked_head(stream)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    if kind == "video" and head[4:8] in _BOXES:  # Its header says all, so no frame need be tried.
        options |= {"probesize": "32", "codec_whitelist": "none"}
    limits = {"max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"}
    try:
        container = av.open(
            stream, "r", options=limits, container_options=options, metadata_errors="ignore"
        )
    except av.FFmpegError:
        raise damaged(f"it is damaged, or in no {kind} format that is read") from None
    cover = av.stream.Disposition.attached_pic
    tracks = [track for track in getattr(container.streams, kind) if not track.disposition & cover]
    if not tracks or tracks[0].codec_context is None:
        container.close()
        if tracks:
            raise damaged(f"its {kind} codec is unknown")
        raise damaged(f"it has no {kind} stream", _NoStream)
    for other in container.streams:
        if other is not tracks[0]:
            other.discard = av.stream.Discard.all
    tracks[0].codec_context.options, tracks[0].codec_context.thread_count = limits, 1
    return tracks[0]


def lacks_video(file: bytes) -> bool:
    """Whether it opens, and has none. MP4 and WebM also serve for sound alone."""
    try:
        open_track(stream_of(file), "video").container.close()
    except (Undecodable, ImportError) as error:
        return isinstance(error, _NoStream)
    return False


def packets(track: Any) -> Iterator[Any]:
    """Those that follow, without empty ones, which would end a decoder's stream."""
    for packet in track.container.demux(track):
        check_cancelled()
        if packet.is_corrupt:
            raise damaged("it is cut short or damaged")
        if packet.size:
            yield packet
        elif packet.pos is None and packet.dts is None:
            return  # PyAV's mark of the end. After it, a stream that began late would upset PyAV.


def indexed(file: Encoded, kind: str, build: Callable[[], Index]) -> Index:
    """What a pass over a file finds. That of a local file is made once, and kept on disk."""
    if isinstance(file, bytes):
        return build()
    return index_cache.indexes([File.at(file)], kind, lambda _: build(), quiet=True)[0]
