"""Sounds, and videos whose frames show their own numbers."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import soundfile

SIZE, BITS = (48, 80), 10


def numbered(number, size=SIZE):
    """Stripes of its bits along the top, over a texture that drifts."""
    y, x = np.indices(size)
    pixels = np.stack([(x + number) * 7 % 200, (y * 5 + number * 3) % 220, (x + y) % 256], 2)
    pixels[:16] = (255 * (number >> (x[:16] * BITS // size[1]) & 1))[..., None]
    return pixels.astype(np.uint8)


def number_of(frame):
    middles = (2 * np.arange(BITS) + 1) * frame.shape[1] // (2 * BITS)
    return int((frame[8, middles].mean(1) > 127) @ 2 ** np.arange(BITS))


def encode(pictures, form="mp4", codec="h264", stamps=None, muxer=None, prepare=None, **options):
    file, pixel_format = io.BytesIO(), options.pop("pix_fmt", "yuv420p")
    with av.open(file, "w", form, container_options=muxer) as container:
        track = container.add_stream(codec, 25, {"g": "12", "threads": "1"} | options)
        (track.height, track.width), track.pix_fmt = pictures[0].shape[:2], pixel_format
        prepare and prepare(track)
        for number, pixels in enumerate(pictures):
            frame = (
                pixels if isinstance(pixels, av.VideoFrame) else av.VideoFrame.from_ndarray(pixels)
            )
            frame.pts, frame.time_base = stamps[number] if stamps else number, Fraction(1, 25)
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return file.getvalue()


@functools.cache
def video(count=40, size=SIZE, first=0):
    return encode([numbered(first + number, size) for number in range(count)], bf="3")


def all_frames(file):
    """A whole decode from the start."""
    with av.open(io.BytesIO(file)) as container:
        frames = container.decode(video=0)
        return [np.rot90(f.to_ndarray(format="rgb24"), f.rotation // 90) for f in frames]


def noise(count, channels=1, seed=0):
    """Exact in 16 bits."""
    return np.random.default_rng(seed).integers(-9999, 9999, (count, channels)).astype("f4") / 2**15


def sound(samples, rate=8000, form="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=form)
    return file.getvalue()


def by_ffmpeg(samples, rate, form, codec, muxer=None, **options):
    file, layout = io.BytesIO(), ["mono", "stereo"][samples.shape[1] - 1]
    with av.open(file, "w", form, container_options=muxer) as container:
        track = container.add_stream(codec, rate, options, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()
