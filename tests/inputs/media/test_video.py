"""A clip equals the same span of a whole decode, and a bad file is refused."""

import functools
import io
import socket

import av
import numpy as np
import psutil
import pytest

from tests import media_files
from tests.media_files import all_frames, encode, number_of, numbered
from towerfeed.inputs.media import timeline, video
from towerfeed.inputs.media.containers import Undecodable

COUNT = 70
PYRAMID = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1:keyint=10"}
UNEVEN = np.cumsum(np.random.default_rng(0).choice([1, 2, 9], COUNT)).tolist()
HEVC = {"codec": "hevc", "x265-params": "log-level=none:pools=none:keyint=16:temporal-layers=3"}
# Each kind, and whether its packets tell its timeline.
KINDS = {
    "b-frames": (PYRAMID, True),
    "open groups": (OPEN, True),
    "16 b-frames": ({"x264-params": "bframes=16:b-adapt=0:scenecut=0", "g": "50"}, True),
    "one key frame": (PYRAMID | {"g": "999"}, True),
    "edit list": (PYRAMID | {"stamps": list(range(-15, COUNT - 15))}, True),
    "late start": (PYRAMID | {"stamps": list(range(99, COUNT + 99))}, True),
    "variable rate": (PYRAMID | {"stamps": UNEVEN}, True),
    "fragments": (PYRAMID | {"muxer": {"movflags": "frag_keyframe"}}, True),
    "only fragments": (PYRAMID | {"muxer": {"movflags": "frag_keyframe+empty_moov+dash"}}, True),
    "10 bits": (PYRAMID | {"pix_fmt": "yuv444p10le"}, True),
    "matroska": (OPEN | {"form": "matroska", "stamps": UNEVEN}, True),
    "live matroska": (PYRAMID | {"form": "matroska", "muxer": {"live": "1"}}, True),
    "transport stream": (PYRAMID | {"form": "mpegts"}, True),
    "flv": (PYRAMID | {"form": "flv"}, True),
    "hevc": (HEVC, True),
    "vp9": ({"form": "webm", "codec": "vp9", "cpu-used": "8"}, True),
    "mjpeg avi": ({"form": "avi", "codec": "mjpeg", "pix_fmt": "yuvj420p"}, True),
    "avi with gaps": ({"form": "avi", "codec": "mpeg4", "stamps": UNEVEN}, True),
    "mpeg-4": ({"codec": "mpeg4", "bf": "2"}, True),
    "intra refresh": ({"x264-params": "intra-refresh=1:keyint=10:bframes=0"}, None),
    "interlaced": ({"x264-params": "interlaced=1"}, None),
    "avi with b-frames": ({"form": "avi", "codec": "mpeg4", "bf": "2"}, False),
    "h.264 in avi": (OPEN | {"form": "avi"}, False),
    "vp8": ({"form": "webm", "codec": "vp8"}, False),
    "program stream": ({"form": "mpeg", "codec": "mpeg2video", "bf": "2"}, False),
    "bare h.264": (PYRAMID | {"form": "h264"}, False),
    "gif": ({"form": "gif", "codec": "gif", "pix_fmt": "rgb8"}, False),
}


@functools.cache
def made(kind):
    return encode([numbered(number) for number in range(COUNT)], **KINDS[kind][0])


def assert_clips(file, whole, frames, stride, starts=None):
    slack = max(0, len(whole) - (frames - 1) * stride - 1)
    for start in range(slack + 1) if starts is None else np.linspace(0, slack, starts, dtype=int):
        clip, found = video.decode(file, frames, stride, (start + 0.5) / (slack + 1))
        right = [whole[min(start + n * stride, len(whole) - 1)] for n in range(frames)]
        assert found == start and np.array_equal(clip, right), (start, frames, stride)


@pytest.mark.parametrize("kind", KINDS)
def test_every_clip_is_that_of_a_whole_decode(kind, tmp_path, monkeypatch):
    whole = all_frames(file := made(kind))
    assert list(map(number_of, whole)) == list(range(15 * (kind == "edit list"), COUNT))
    if KINDS[kind][1]:
        monkeypatch.setattr(timeline, "by_decoding", None)
    (path := tmp_path / "misnamed.m3u8").write_bytes(file)
    assert_clips(str(path), whole, 3, 2)
    assert_clips(file, whole, 3, 27, 4)
    assert_clips(file, whole, 30, 4)
    assert_clips(file, whole, 1, 1, 2)


def test_frames_that_lack_what_they_refer_to_are_not_counted():
    """As when a file is cut at an open group, without encoding it again."""
    source = av.open(io.BytesIO(made("open groups")))
    with av.open(file := io.BytesIO(), "w", "matroska") as target:
        track = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets[[p.is_keyframe for p in packets].index(True, 1) :]:
            packet.stream = track
            target.mux(packet)
    whole = all_frames(file.getvalue())
    assert number_of(whole[0]) == 10
    assert_clips(file.getvalue(), whole, 3, 2, 6)


def test_real_files(shared):
    counts = {}
    for path in sorted(shared.glob("video/*")):
        counts[path.name] = len(whole := all_frames(path.read_bytes()))
        assert_clips(str(path), whole, 16, 4, 3)
        assert_clips(path.read_bytes(), whole, 2, 1, 3)
    assert list(counts.values()) == [146, 280, 225, 100, 32, 164, 300, 3, 3]
    assert video.decode(str(shared / "video/video_90.mov"), 1, 1, 0)[0].shape == (1, 568, 320, 3)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_display_matrix_is_honoured(degrees, mirrored):
    pictures = [numbered(5)] * 2
    file = encode(pictures, prepare=lambda t: t.set_display_rotation(degrees, hflip=mirrored))
    right = np.rot90(all_frames(encode(pictures))[0], degrees // 90)
    np.testing.assert_array_equal(video.decode(file, 1, 1, 0)[0][0], right[:, :: 1 - 2 * mirrored])


@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
@pytest.mark.parametrize("full", [False, True])
def test_the_colour_matrix_and_range_are_honoured(space, red, blue, full):
    colour = np.array([200, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    levels = np.array([luma, (90 - luma) / (2 - 2 * blue), (200 - luma) / (2 - 2 * red)])
    levels = np.add(
        levels * (1 if full else np.divide([219, 224, 224], 255)), [16 * (not full), 128, 128]
    )
    planes = np.broadcast_to(levels.round().astype(np.uint8)[:, None, None], (3, 18, 18))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        track = container.add_stream(
            "h264", 25, {"qp": "0"}, pix_fmt="yuv444p", width=18, height=18
        )
        frame = av.VideoFrame.from_ndarray(planes.copy(), "yuv444p")
        for each in (frame, track.codec_context):
            each.colorspace, each.color_range = space, 1 + full
        container.mux([*track.encode(frame), *track.encode()])
    assert np.abs(video.decode(file.getvalue(), 1, 1, 0)[0] - colour).max() <= 2


@pytest.mark.parametrize("size", [(17, 33), (18, 34), (31, 2), (50, 70)])
def test_odd_sizes_give_no_stale_memory(size):
    file = encode([np.full((*size, 3), 90, np.uint8)], "webm", "vp9")
    for level in 0, 255:
        clip, _ = video.decode(file, 2, 1, 0, lambda shape, kind: np.full(shape, level, kind))  # noqa: B023
        assert clip.shape == (2, *size, 3) and np.abs(clip - 90.0).max() <= 3


@pytest.mark.parametrize(
    "kind", ["b-frames", "fragments", "matroska", "vp9", "mjpeg avi", "avi with b-frames", "flv"]
)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_cut_file_is_refused_even_for_a_clip_before_the_cut(kind, share):
    file = made(kind)[: int(len(made(kind)) * share) | 1]
    with pytest.raises(Undecodable, match=r"cut short|damaged"):
        video.decode(file, 1, 1, 0)


def test_other_files_are_refused_with_their_cause():
    for file, cause in [
        (b"", "empty"),
        (b"<!DOCTYPE html><p>Not found", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (media_files.sound(media_files.noise(99)), "no video stream"),
        (bytes(9999), "no video format"),
        (b"\xff\xd8\xff\xe0" + bytes(99), "no video format"),
    ]:
        with pytest.raises(Undecodable, match=cause):
            video.decode(file, 1, 1, 0)


@pytest.mark.parametrize("seed", range(4))
def test_damage_gives_an_error_or_the_same_frames_every_time(seed):
    rng = np.random.default_rng(seed)
    for kind in KINDS:
        file = np.frombuffer(made(kind), np.uint8).copy()
        file[rng.integers(len(file), size=6)] = rng.integers(256, size=6)
        results = []
        for level in 0, 255:
            try:
                empty = functools.partial(lambda n, shape, kind: np.full(shape, n, kind), level)
                results.append(video.decode(file.tobytes(), 4, 3, 0.6, empty)[0].tobytes())
            except Undecodable as error:
                results.append(str(error))
        assert results[0] == results[1], kind


def test_a_header_past_the_limits_is_refused():
    huge = b"YUV4MPEG2 W9000 H9000 F25:1 C420jpeg\nFRAME\n" + bytes(99)
    with pytest.raises(Undecodable, match=r"9000 x 9000 pass the limits|no video format"):
        video.decode(huge, 1, 1, 0)
    with pytest.raises(Undecodable, match="4 GiB a clip"):
        video.decode(media_files.video(2, (200, 200)), 2**16, 1, 0)
    at = (file := made("mjpeg avi")).index(b"strh") + 40
    with pytest.raises(Undecodable, match="claims more than"):
        video.decode(file[:at] + (2**30).to_bytes(4, "little") + file[at + 4 :], 1, 1, 0)


def test_a_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part.ts").write_bytes(made("transport stream"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            "ffconcat version 1.0\nfile part.ts\n",
            hls.format(tmp_path / "part.ts"),
            hls.format(f"http://127.0.0.1:{server.getsockname()[1]}/part.ts"),
        ):
            (path := tmp_path / "list.m3u8").write_text(text)
            for file in (str(path), text.encode()):
                with pytest.raises(Undecodable, match="no video format"):
                    video.decode(file, 1, 1, 0)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("form", ["mp4", "matroska", "avi"])
def test_a_clip_of_a_long_file_reads_little_of_it(tmp_path, form):
    """One frame a second. Only a format with no index of frames is read whole, once."""
    rng, count = np.random.default_rng(0), 600
    pictures = [numbered(number) for number in range(count)]
    for pixels in pictures:
        pixels[16:] = rng.integers(256, size=pixels[16:].shape)
    stamps, options = list(range(0, 25 * count, 25)), {"qp": "1", "preset": "ultrafast"}
    (path := tmp_path / "long").write_bytes(encode(pictures, form, stamps=stamps, **options))
    if form == "matroska":
        video.decode(str(path), 4, 2, 0)
    before = psutil.Process().io_counters().read_chars
    clip, start = video.decode(str(path), 4, 2, 0.8)
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 4
    assert list(map(number_of, clip)) == [start, start + 2, start + 4, start + 6] and start == 475
