"""Some frames of a video, as upright RGB. They equal those of a whole decode from the start."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.media import containers, timeline
from towerfeed.inputs.media.containers import MAX_FRAME_PIXELS, Encoded, Undecodable, damaged
from towerfeed.inputs.media.timeline import REORDER, Key, Timeline

MAX_CLIP_BYTES = 2**32
_SHORT_SECONDS = 120  # The timeline of a longer file is worth keeping.
_WORTH_A_SEEK = 8  # frames
_KEYS_TRIED = 3  # A key frame may be one from which only later frames come right.
_thread = threading.local()


class _Video:
    def __init__(self, file: Encoded, stream: IO[bytes], stack: contextlib.ExitStack) -> None:
        self._file, self._stream, self._stack = file, stream, stack
        self.rewind()

    def rewind(self) -> Any:
        """Opens it anew, as not every format can seek."""
        self._stack.close()
        self._track = containers.open_track(self._stream, "video")
        self._stack.enter_context(self._track.container)
        self._codec = self._track.codec_context
        return self._track

    def check_size(self, frames: int) -> None:
        _check_size(self._codec.height, self._codec.width, frames)

    def timelines(self) -> Iterator[Timeline]:
        """The quickest first. Each later one is for when the frames did not come as it said."""
        if 0 < (self._track.container.duration or self._seconds() * 1e6) <= _SHORT_SECONDS * 1e6:
            found = timeline.from_packets(self._track)
        else:
            found = self._kept("frames1", lambda: timeline.from_packets(self._track))
        if found:
            yield found
        if found := self._kept("decoded1", lambda: timeline.by_decoding(self.rewind())):
            yield found
            yield found._replace(keys=found.keys[:1])

    def _seconds(self) -> float:
        return (self._track.duration or 0) * (self._track.time_base or 0)

    def _kept(self, kind: str, make: Callable[[], Timeline | None]) -> Timeline | None:
        none = Timeline(0, np.zeros((0, 3), np.int64), False)
        index = containers.indexed(self._file, kind, lambda: (make() or none).as_index())
        return found if (found := Timeline.of(index)).frames else None

    def read(self, line: Timeline, numbers: list[int], clip: "_Clip") -> bool:
        """Puts the frames with these ascending numbers in `clip`. False if they do not all come."""
        befores, decode = line.keys[:, 0], self._by_stamps if line.stamped else self._by_counting
        keys = (befores.searchsorted(numbers, "right") - 1).tolist()
        jumps = np.flatnonzero(befores[keys[1:]] - np.array(numbers[:-1]) > _WORTH_A_SEEK) + 1
        for first, stop in itertools.pairwise([0, *jumps.tolist(), len(numbers)]):
            for key in range(keys[first], -1, -1)[:_KEYS_TRIED]:
                wanted, place = [n - int(befores[key]) for n in numbers[first:stop]], first
                with contextlib.suppress(optional("av", "video").FFmpegError):
                    for frame in decode(self._packets_from(line, key), wanted, key > 0):
                        clip.put(place, frame)
                        place += 1
                if place == stop:
                    break
            else:
                return False
        return True

    def _packets_from(self, line: Timeline, number: int) -> Iterator[Any]:
        """From that key frame on, or none. Formats differ in where a seek lands."""
        key, second = Key(*line.keys[number].tolist()), int(1 / self._track.time_base)
        for stamp in (key.stamp, key.stamp - second) if number or line.stamped else ():
            self._track.container.seek(stamp, stream=self._track)
            packets = containers.packets(self._track)
            first = next((p for p in packets if (p.pos or 0) >= key.place), None)
            if first is not None and key.is_at(first):
                return itertools.chain([first], packets)
        return iter(()) if number else containers.packets(self.rewind())

    def _by_stamps(self, packets: Iterator[Any], wanted: list[int], _: bool) -> Iterator[Any]:
        """`wanted` counts among these packets' frames. It ends early where anything is amiss."""
        codec, held, stamps = self._codec, [], []
        alone, h264 = codec.codec.intra_only, codec.name == "h264"
        for packet in packets:
            held.append(packet)
            stamps += [] if packet.is_discard else [packet.pts]
            if len(stamps) > wanted[-1] + (0 if alone else REORDER):
                break
        if None in stamps or not wanted[-1] < len(set(stamps)) == len(stamps):
            return
        stamps.sort()
        if stamps[wanted[0]] < held[0].pts:  # It is shown before the key frame, and refers back.
            return
        coming, shown = [stamps[number] for number in wanted], -np.inf
        needed = set(coming)
        del held[max(at for at, packet in enumerate(held) if packet.pts in needed) + 1 :]
        for packet in [*(p for p in held if not alone or p.pts in needed), None]:
            if h264 and packet is not None:  # In HEVC, higher layers refer to such frames.
                codec.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            for frame in codec.decode(packet):
                odd = frame.is_corrupt or (h264 and frame.interlaced_frame) or frame.pts is None
                if odd or frame.pts <= shown or (coming and frame.pts > coming[0]):
                    return
                if coming and (shown := frame.pts) == coming[0]:
                    del coming[0]
                    yield frame

    def _by_counting(
        self, packets: Iterator[Any], wanted: list[int], sought: bool
    ) -> Iterator[Any]:
        """`wanted` counts from the key frame, which is the first packet's if it was `sought`."""
        count, needed = -1 if sought else 0, set(wanted)
        self._codec.skip_frame = "DEFAULT"
        for number, packet in enumerate(itertools.chain(packets, [None])):
            if packet is not None:
                packet.pts = number
            for frame in self._codec.decode(packet):
                if count < 0 and not (frame.pts == 0 and frame.key_frame):
                    continue
                if frame.is_corrupt:
                    return
                if (count := max(0, count)) in needed:
                    yield frame
                count += 1
            if count > wanted[-1] or (count < 0 and number > 4 * REORDER):
                return


class _Clip:
    """Makes frames upright RGB, at the size of the first, as soon as they come."""

    def __init__(self, frames: int, empty: Allocate) -> None:
        self.pixels, self._frames, self._empty = np.zeros(0, np.uint8), frames, empty

    def put(self, place: int, frame: Any) -> None:
        if not place:
            _check_size(frame.height, frame.width, self._frames)
            self._size, self._turn = (frame.width, frame.height), _turn_of(frame)
        if not hasattr(_thread, "converter"):  # It keeps its tables from frame to frame.
            _thread.converter = optional("av.video.reformatter", "video").VideoReformatter()
        rgb = _thread.converter.reformat(frame, *self._size, "rgb24", threads=1)
        upright = self._turn(rgb.to_ndarray())
        if not place:
            self.pixels = self._empty((self._frames, *upright.shape), np.uint8)
        self.pixels[place] = upright


def _turn_of(frame: Any) -> Callable[[np.ndarray], np.ndarray]:
    """What the display matrix asks for, to the nearest quarter turn, with any mirror."""
    # Not `frame.side_data`, which would keep the frame in a cycle.
    sides = optional("av.sidedata.sidedata", "video").SideDataContainer(frame)
    if (matrix := sides.get("DISPLAYMATRIX")) is None:
        return lambda pixels: pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swaps = abs(b) > abs(a)
    down, across = (-1 if term < 0 else 1 for term in ((b, c) if swaps else (d, a)))
    return lambda pixels: (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]


def _check_size(height: int, width: int, frames: int) -> None:
    if height * width > MAX_FRAME_PIXELS or 3 * height * width * frames > MAX_CLIP_BYTES:
        raise Undecodable(
            f"{frames} frame(s) of {height} x {width} pass the limits of {MAX_FRAME_PIXELS:,} "
            f"pixels a frame and {MAX_CLIP_BYTES >> 30} GiB a clip. Shrink it, or take fewer."
        )


@contextlib.contextmanager
def _opened(file: Encoded, frames: int) -> Iterator[_Video]:
    with (
        containers.stream_of(file) as stream,
        containers.ffmpeg_errors("video"),
        contextlib.ExitStack() as stack,
    ):
        (video := _Video(file, stream, stack)).check_size(frames)
        yield video


def decode(
    file: Encoded, frames: int, stride: int, share: float, empty: Allocate = np.empty
) -> tuple[np.ndarray, int]:
    """A clip, uint8 [frames, height, width, 3], and the number of its first frame.

    It begins at this `share`, below 1, of the places that leave enough. Raises Undecodable.
    """
    with _opened(file, frames) as video:
        for line in video.timelines():
            start = int(share * (max(0, line.frames - (frames - 1) * stride - 1) + 1))
            numbers = sorted({min(start + n * stride, line.frames - 1) for n in range(frames)})
            if line.frames and video.read(line, numbers, clip := _Clip(frames, empty)):
                clip.pixels[len(numbers) :] = clip.pixels[len(numbers) - 1].copy()
                return clip.pixels, start
    raise damaged("its frames cannot be decoded")


def check(file: Encoded) -> None:
    """Decodes every frame. Raises Undecodable."""
    with _opened(file, 1) as video:
        if not timeline.by_decoding(video.rewind()).frames:
            raise damaged("it holds no frames")
