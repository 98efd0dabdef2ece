"""Speech and video, end to end through `feed.numpy()`, beside PyTorch's usual loaders.

Both read each file from the system's page cache, and decode it, every time that it comes.
"""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import av
import numpy as np
import psutil
import soundfile

import towerfeed
from benchmarks import gil, photos, probe
from benchmarks.measure import Figure, Rate, Settings, interleave, seconds_of
from towerfeed import transforms as T

_ROWS = 4096
_CLIP = [T.DecodeVideo(16, 4), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
# The reader, the recipe, the batch size, the package that the peer needs, and the target.
JOBS: dict[str, Any] = {
    "speech": ("from_audio", [T.DecodeAudio(16_000), T.LogMel.whisper()], 32, "transformers", 3),
    "video": ("from_videos", _CLIP, 4, "torchcodec", 1.3),
}


def _peer_rate(command: list[str]) -> float:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])["rows_per_s"]


def peer(
    package: str, job: str, paths: Sequence[str], settings: Settings
) -> dict[str, Callable[[], float]]:
    """{package: what measures it}, if an interpreter has it."""
    script = os.path.join(settings.peer_folder, "media_peer.py")
    if python := os.path.exists(script) and photos.python_with(package, settings):
        command = [python, script, job, str(2 * settings.seconds), *paths]
        return {package: functools.partial(_peer_rate, command)}
    print(f"Not installed, so left out: {package}", file=sys.stderr)
    return {}


def write_sound(path: str, seconds: float, rate: int = 16_000, channels: int = 1) -> str:
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", rate, channels) as file:
        for left in range(round(seconds * rate), 0, -(2**20)):
            file.write(rng.normal(0, 0.02, (min(left, 2**20), channels)))
    return path


def write_video(path: str, frames: int, size: tuple[int, int], **options: str) -> str:
    """H.264 of a texture that drifts."""
    coarse = np.random.default_rng(0).integers(256, size=(size[0] // 4, size[1] // 4, 3))
    texture = coarse.astype(np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(path, "w") as file:
        track: Any = file.add_stream("h264", 30, options)
        track.height, track.width = size
        for number in range(frames):
            file.mux(track.encode(av.VideoFrame.from_ndarray(np.roll(texture, number, 1))))
        file.mux(track.encode())
    return path


def _rate(job: str, paths: Sequence[str], settings: Settings, longer: int = 1) -> Rate:
    reader, recipe, batch, *_ = JOBS[job]
    source = getattr(towerfeed, reader)([*paths] * -(-_ROWS // len(paths)))
    return Rate(towerfeed.Feed(source, batch, seed=1, recipe=recipe), batch, settings, longer)


def _rate_on(cores: int, *arguments: Any) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return _rate(*arguments)()


def _gil_share(*arguments: Any) -> float:
    return 100 * gil.share(_rate(*arguments))


def _contest(job: str, paths: Sequence[str], settings: Settings) -> Iterator[Figure]:
    (package, target), ours = JOBS[job][3:], _rate(job, paths, settings, 2)
    rates = interleave({"towerfeed": ours} | peer(package, job, paths, settings), settings.rounds)
    yield from (Figure(name, rate) for name, rate in rates.items())
    if package in rates:
        yield Figure(f"towerfeed / {package}", rates["towerfeed"] / rates[package], target)
    yield Figure("CPU ms a row, towerfeed", np.array(ours.cpu) / 1000)
    if len(os.sched_getaffinity(0)) > 1:
        alone = functools.partial(photos.apart, _rate_on)
        runs = {str(n): functools.partial(alone, n, job, paths, settings, 2) for n in (1, 2)}
        by_cores = interleave(runs, settings.rounds)
        yield Figure("two cores / one", by_cores["2"] / by_cores["1"], 1.7)
    yield Figure(
        "% of CPU time that holds the GIL", photos.apart(_gil_share, job, paths, settings, 3)
    )


def speech(work: str, settings: Settings) -> Iterator[Figure]:
    """FLAC files as Whisper's features: files a second at batch 32, and ratios"""
    paths = settings.sounds or [write_sound(f"{work}/{n}.flac", n) for n in (2, 3, 5, 10)]
    yield from _contest("speech", paths, settings)


def video(work: str, settings: Settings) -> Iterator[Figure]:
    """16 frames, every 4th, cropped to 224 and flipped: clips a second at batch 4, and ratios"""
    frames = max(64, round(300 * settings.scale))
    paths = settings.videos or [write_video(f"{work}/a.mp4", frames, (256, 340), g="100")]
    yield from _contest("video", paths, settings)


def _one_clip(reader: str, step: Any, paths: list[str]) -> list[float]:
    """Seconds, and MB read and held, for the central clip of the last. The first loads all code."""

    def clip(path: str) -> None:
        next(
            towerfeed.Feed(getattr(towerfeed, reader)(path), 1, evaluate=True, recipe=step).numpy()
        )

    clip(paths[0])
    idle, read = probe.megabytes("VmHWM"), psutil.Process().io_counters().read_chars
    seconds = seconds_of(lambda: clip(paths[1]))
    read = psutil.Process().io_counters().read_chars - read
    return [seconds, read / 1e6, probe.megabytes("VmHWM") - idle]


def long_files(work: str, settings: Settings) -> Iterator[Figure]:
    """The central clip of a local file of one hour, each time in a new process"""
    lengths, fast = (3, max(3, round(3600 * settings.scale))), {"preset": "ultrafast", "crf": "12"}
    sounds = [write_sound(f"{work}/{at}.flac", n, 44_100, 2) for at, n in enumerate(lengths)]
    videos = [
        write_video(f"{work}/{at}.mp4", 30 * n, (128, 128), **fast) for at, n in enumerate(lengths)
    ]
    for name, reader, step, paths in (
        ("10 s of FLAC", "from_audio", T.DecodeAudio(16_000, 10), sounds),
        ("16 frames of MP4", "from_videos", _CLIP, videos),
    ):
        yield Figure(f"{name}: the file, MB", os.path.getsize(paths[1]) / 1e6)
        for when in ("the first time", "again"):
            found = photos.apart(_one_clip, reader, step, paths)
            for what, value in zip(("seconds", "MB read", "MB more held"), found, strict=True):
                yield Figure(f"{name}, {when}: {what}", value)
