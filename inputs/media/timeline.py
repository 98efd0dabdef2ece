"""How many frames a video shows, and at which of them decoding can begin."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.media import containers
from towerfeed.inputs.media.containers import cut_short, damaged

MAX_FRAMES = 2**25
REORDER = 17  # A frame is decoded fewer than so many places after the one at which it is shown.

# In these a packet is one shown frame, but for interlaced H.264 and for MPEG-4's placeholders.
_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mpeg4", "mpeg2video", "mpeg1video")
_PLACEHOLDER_BYTES = 9
_STAMP_EACH_FRAME = ("mov", "matroska", "flv", "mpegts", "ivf", "nut")
_CHUNK_HEADER = 8  # AVI's index points at it, and a packet after it.


class Key(NamedTuple):
    """A key frame: how many frames come before it, its place in the file, and a time to seek to."""

    before: int
    place: int
    stamp: int

    def is_at(self, packet: Any) -> bool:
        return packet.is_keyframe and 0 <= packet.pos - self.place <= _CHUNK_HEADER


class Timeline(NamedTuple):
    """`keys` is [keys, 3], as `Key`. The first is the start of the file.

    Attributes:
        stamped: Frames are shown in the order of their packets' time stamps, and `before` counts
            packets. Otherwise only decoding tells, and `before` counts the frames that it gives.
    """

    frames: int
    keys: np.ndarray
    stamped: bool

    def as_index(self) -> Index:
        return Index({"frames": self.frames, "stamped": self.stamped}, {"keys": self.keys.ravel()})

    @classmethod
    def of(cls, index: Index) -> "Timeline":
        return cls(keys=index.arrays["keys"].reshape(-1, 3), **index.facts)


class _Packet(NamedTuple):
    place: int
    size: int
    stamp: int
    key: bool
    hidden: bool  # An edit list leaves it out, though others may need it.


def _check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise damaged(f"it has or claims more than {MAX_FRAMES:,} frames, which is the limit")


def format_of(track: Any) -> str:
    return track.container.format.name.partition(",")[0]


def from_packets(track: Any) -> Timeline | None:
    """Without decoding: from the header's index, or from a pass. None if packets do not tell."""
    codec, name = track.codec_context, format_of(track)
    _check_count(track.frames)
    ordered = name in _STAMP_EACH_FRAME or (name == "avi" and not codec.has_b_frames)
    if not ordered or not (codec.codec.intra_only or codec.codec.canonical_name in _FRAME_A_PACKET):
        return None
    packets = containers.packets(track)
    first = list(itertools.islice(packets, 3))
    if not first or not first[0].is_keyframe or None in [packet.pts for packet in first]:
        return None
    if any(packet.pts < first[0].pts and not packet.is_discard for packet in first):
        return None  # They lack what they refer to, so no decoder shows them.
    listed = _in_header(track, first[0].pts) if name in ("mov", "avi") else None
    if listed is None:
        listed = _in_a_pass(itertools.chain(first, packets))
    if not listed:
        return None
    places, sizes, stamps, keys, hidden = np.array(listed, np.int64).T
    placeholders = codec.name == "mpeg4" and sizes.min() <= _PLACEHOLDER_BYTES
    if placeholders or not keys[0] or (np.diff(places) <= 0).any():
        return None
    table = np.column_stack([np.cumsum(1 - hidden) - (1 - hidden), places, stamps])
    return Timeline(int(len(listed) - hidden.sum()), table[keys > 0], True)


def _in_header(track: Any, first_stamp: int) -> Sequence[_Packet] | None:
    """None if its index is not whole, as that of a fragmented file may be."""
    index = track.index_entries
    _check_count(len(index))
    if not len(index) or not track.frames or not track.duration:
        return None
    delay, span = first_stamp - index[0].timestamp, index[-1].timestamp - index[0].timestamp
    if span * len(index) < (track.duration - 1) * (len(index) - 1) and len(index) != track.frames:
        return None
    if index[-1].pos + index[-1].size > track.container.size:
        raise cut_short()
    return [_Packet(e.pos, e.size, e.timestamp + delay, e.is_keyframe, e.is_discard) for e in index]


def _in_a_pass(packets: Any) -> Sequence[_Packet]:
    """Empty if their time stamps cannot give the order."""
    listed = list[_Packet]()
    for packet in packets:
        if packet.pts is None or packet.pos is None:
            return []
        listed.append(
            _Packet(packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard)
        )
        _check_count(len(listed))
    stamps = np.array([packet.stamp for packet in listed])
    late = stamps.argsort() - np.arange(len(stamps))
    return listed if late.max() < REORDER and len(np.unique(stamps)) == len(stamps) else []


def by_decoding(track: Any) -> Timeline:
    """Decodes every frame. Raises Undecodable if one is damaged."""
    keys, starts, count, last = [Key(0, 0, 0)], dict[int, tuple[int, int]](), 0, -1
    for number, packet in enumerate(itertools.chain(containers.packets(track), [None])):
        if packet is not None:
            stamp, place = packet.dts if packet.pts is None else packet.pts, packet.pos or -1
            if packet.is_keyframe and stamp is not None and place > last:
                starts[number] = place, stamp
            packet.pts, last = number, max(last, place)
        for frame in track.codec_context.decode(packet):
            if frame.is_corrupt:
                raise damaged(f"its frame {count} is damaged")
            if count and frame.key_frame and frame.pts in starts:
                keys.append(Key(count, *starts.pop(frame.pts)))
            _check_count(count := count + 1)
    return Timeline(count, np.array(keys, np.int64), False)
