"""A sound, or a span of it, as float32 at any rate: by libsndfile, or else by FFmpeg."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.media import containers
from towerfeed.inputs.media.containers import Encoded, Undecodable, cut_short, damaged

MAX_RATE, MAX_CHANNELS = 768_000, 64
MAX_SAMPLES = 2**29  # in all channels of what is decoded at once
MAX_SECONDS = 2**21  # 24 days

# Not MP3, whose length libsndfile guesses, and which it then cuts to that.
_FOR_LIBSNDFILE = re.compile(
    rb"(?s)(RIFF|RIFX|RF64).{4}WAVE|riff\.|FORM.{4}AIF|fLaC|OggS|caff|\.snd|NIST_1A"
)
_SHORT_CHUNK = re.compile(
    r"(?im)^ *(?:data|ssnd|riff|data size|riff size) *: (\d+) \(should be (\d+)"
)
_UNSET_SIZES = range(0x7FFF0000, 2**32)  # What a writer to a pipe puts in a header.
_CHECKED_SAMPLES = 2**24
_FILTER_REACH = 256  # samples at the lower rate
_WHOLE_SECONDS = 30  # Up to this length, FFmpeg decodes all of a file, which is exact.
_LEAD_SECONDS = 0.5  # A lossy decoder needs the sound before a span to settle.
_BARE = ("mp3", "aac")  # Formats that are only packets, with no length or index.


class _Decoder(Protocol):
    rate: int
    channels: int

    def length(self) -> int:
        """In samples a channel. For a long lossy file it may be some milliseconds off."""

    def claimed(self) -> float:
        """The seconds that the header gives, or 0."""

    def read(self, start: int, stop: int | None) -> np.ndarray:
        """float32 [samples, channels], up to the end of the file. Only once."""

    def check(self) -> None:
        """Decodes all of it, and keeps none."""


class _Libsndfile:
    def __init__(self, sound: Any, head: bytes) -> None:
        self._sound, self.rate, self.channels = sound, sound.samplerate, sound.channels
        for declared, found in (map(int, pair) for pair in _SHORT_CHUNK.findall(sound.extra_info)):
            if declared > found + 8 and declared not in _UNSET_SIZES:
                raise cut_short()
        count = re.match(rb"(?s)NIST_1A.*sample_count -i (\d+)", head)
        if count and sound.frames < int(count[1]) != sound.frames * sound.channels:
            raise cut_short()

    def length(self) -> int:
        return self._sound.frames

    def claimed(self) -> float:
        return self.length() / self.rate

    def read(self, start: int, stop: int | None) -> np.ndarray:
        stop = self.length() if stop is None else min(stop, self.length())
        _check_samples((stop - start) * self.channels)
        try:
            if stop < self.length() and self._sound.format == "FLAC":  # Only this shows a cut.
                self._sound.seek(self.length() - 1)
            self._sound.seek(start)
            samples = self._sound.read(stop - start, "float32", always_2d=True)
        except optional("soundfile", "audio").SoundFileError:
            raise damaged("it is cut short or damaged") from None
        if len(samples) < stop - start:
            raise cut_short()
        return samples

    def check(self) -> None:
        for start in range(0, self.length(), part := _CHECKED_SAMPLES // self.channels):
            _check_values(self.read(start, start + part))


class _Ffmpeg:
    def __init__(self, file: Encoded, stream: IO[bytes], stack: contextlib.ExitStack) -> None:
        self._file, self._track = file, containers.open_track(stream, "audio")
        self._container = stack.enter_context(self._track.container)
        self.rate, self.channels = self._track.rate, self._track.channels
        self._first = self._track.start_time or 0
        self._whole: np.ndarray | None = None
        self._table: np.ndarray | None = None

    def claimed(self) -> float:
        if self._track.duration:
            return float(self._track.duration * self._track.time_base)
        return (self._container.duration or 0) / 1e6

    def length(self) -> int:
        if self.claimed() <= _WHOLE_SECONDS:
            return len(self.read(0, None))
        if self._container.format.name not in _BARE:
            return round(self.claimed() * self.rate)
        if self._table is None:
            arrays = containers.indexed(self._file, "sound1", self._scan).arrays
            self._table = np.stack([arrays["places"], arrays["stamps"]])
        self._check_length(length := self._sample_at(int(self._table[1, -1])))
        return min(length, round(self.claimed() * self.rate)) if self._first else length

    def _scan(self) -> Index:
        """The place and time stamp of every 32nd packet, and then of the end."""
        marks, end = [], 0
        for number, packet in enumerate(containers.packets(self._track)):
            if not number % 32:
                marks.append((packet.pos, end))
            end += packet.duration
        places, stamps = np.array([*marks, (0, end)], np.int64).T
        return Index({}, {"places": places, "stamps": stamps})

    def _sample_at(self, stamp: int) -> int:
        return round((stamp - self._first) * self._track.time_base * self.rate)

    def _check_length(self, length: int) -> None:
        """Only an MP3 with a header for gapless playing states its length, and does not guess."""
        if not length:
            raise damaged("it holds no samples")
        name = self._container.format.name
        stated = self._first if name == "mp3" else name == "flac"
        if stated and length < (self.claimed() - 0.1) * self.rate:
            raise cut_short()

    def _seek(self, start: int) -> Iterator[Any]:
        """The packets from some time before sample `start`. Those from the start have no stamps."""
        track, lead = self._track, int((start / self.rate - _LEAD_SECONDS) / self._track.time_base)
        if self._table is not None:
            mark = max(0, self._table[1, :-1].searchsorted(self._first + lead, "right") - 1)
            place, stamp = self._table[:, mark].tolist()
            self._container.seek(place, unsupported_byte_offset=True)
            for packet in containers.packets(track):
                packet.pts, stamp = stamp, stamp + packet.duration
                yield packet
        # Matroska's stamps are milliseconds, so there a lossless sound is counted from its start.
        elif lead > 0 and (track.codec.lossy or track.time_base * self.rate <= 1):
            first = next(self._container.decode(track), None)  # It follows the codec's own delay.
            self._first = self._first if first is None or first.pts is None else first.pts
            self._container.seek(self._first + lead, stream=track)
            yield from containers.packets(track)
        else:
            for packet in containers.packets(track):
                packet.pts = None
                yield packet

    def check(self) -> None:
        self._decode(containers.packets(self._track), 2**62, None)

    def read(self, start: int, stop: int | None) -> np.ndarray:
        if stop is not None and self.claimed() > _WHOLE_SECONDS:
            _check_samples((stop - start) * self.channels)
            return self._decode(self._seek(start), start, stop)
        if self._whole is None:
            _check_samples(self.claimed() * self.rate * self.channels)
            self._whole = self._decode(containers.packets(self._track), 0, None)
        return self._whole[start:stop]

    def _decode(self, packets: Iterator[Any], start: int, stop: int | None) -> np.ndarray:
        codec, at = self._track.codec_context, None if stop else 0
        parts, count = [np.zeros((0, self.channels), np.float32)], 0
        floats = optional("av", "audio").AudioResampler("flt")
        for frame in (
            f for packet in itertools.chain(packets, [None]) for f in codec.decode(packet)
        ):
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise damaged("its rate or its number of channels changes on the way")
            if at is None:
                at = 0 if frame.pts is None else self._sample_at(frame.pts)
            if at + frame.samples > start:
                for made in floats.resample(frame):
                    part = made.to_ndarray().reshape(-1, self.channels)
                    parts.append(part[max(0, start - at) : stop and stop - at])
                _check_samples(count := count + frame.samples * self.channels)
            at += frame.samples
            if stop and at >= stop:
                break
        if not stop:
            self._check_length(at or 0)
        return np.concatenate(parts)


def _check_samples(count: float) -> None:
    if count > MAX_SAMPLES:
        raise Undecodable(
            f"{count:,.0f} samples pass the limit of {MAX_SAMPLES:,}. If it is not damaged, take "
            "clips, with DecodeAudio(seconds=...)."
        )


def _open_libsndfile(stream: IO[bytes], head: bytes, stack: contextlib.ExitStack) -> Any:
    """None for a codec that it lacks, or a file whose length it cannot tell."""
    soundfile = optional("soundfile", "audio")
    if _FOR_LIBSNDFILE.match(head):
        with contextlib.suppress(soundfile.SoundFileError):
            given = getattr(stream, "name", stream)  # With a descriptor, it reads without the GIL.
            sound = stack.enter_context(soundfile.SoundFile(given, closefd=False))
            if 0 < sound.frames < 2**62 and not sound.subtype.startswith("MPEG"):
                return sound
    return None


@contextlib.contextmanager
def _opened(file: Encoded) -> Iterator[_Decoder]:
    with containers.stream_of(file) as stream, contextlib.ExitStack() as stack:
        decoder: _Decoder
        if sound := _open_libsndfile(stream, head := containers.checked_head(stream), stack):
            decoder = _Libsndfile(sound, head)
        else:
            stack.enter_context(containers.ffmpeg_errors("audio"))
            decoder = _Ffmpeg(file, stream, stack)
        rate, channels = decoder.rate, decoder.channels
        if not (0 < rate <= MAX_RATE and 0 < channels <= MAX_CHANNELS):
            raise damaged(
                f"it claims {channels} channel(s) at {rate} Hz, and the limits are {MAX_CHANNELS} "
                f"and {MAX_RATE}"
            )
        if (seconds := decoder.claimed()) > MAX_SECONDS:
            raise damaged(f"it claims {seconds:,.0f} seconds, past the limit of {MAX_SECONDS:,}")
        yield decoder


def duration(file: Encoded) -> float:
    """The seconds that the header gives, or 0 if it cannot be read."""
    with contextlib.suppress(Undecodable), _opened(file) as decoder:
        return decoder.claimed()
    return 0


def check(file: Encoded) -> None:
    """Decodes all of it, a part at a time. Raises Undecodable."""
    with _opened(file) as decoder:
        decoder.check()


def _check_values(samples: np.ndarray) -> None:
    if not len(samples):
        raise damaged("it holds no samples")
    if not np.isfinite(samples).all():
        raise damaged("some of its samples are not finite")


class Clip(NamedTuple):
    """`samples` of them, which begin at this `share`, below 1, of the places that leave so many."""

    samples: int
    share: float


def decode(
    file: Encoded, rate: int | None, mono: bool, clip: Clip | None
) -> tuple[np.ndarray, int]:
    """float32 [samples, channels] at `rate`, or at the file's own, and its start in the whole.

    A clip of a short sound is short. Raises Undecodable.
    """
    with _opened(file) as decoder:
        own, rate = decoder.rate, rate or decoder.rate
        start, first, stop = 0, 0, None
        if clip:
            length = _resampled(decoder.length(), own, rate)
            start = int(clip.share * (max(0, length - clip.samples) + 1))
            reach = 0 if own == rate else _FILTER_REACH * -(-own // min(own, rate))
            period = own // math.gcd(own, rate)  # Only there does a sample of each rate coincide.
            first = max(0, start * own // rate - reach) // period * period
            stop = -(-(start + clip.samples) * own // rate) + reach
        samples = decoder.read(first, stop)
    _check_values(samples)
    if mono and samples.shape[1] > 1:
        samples = (sum(samples.T[1:], samples.T[0]) / np.float32(samples.shape[1]))[:, None]
    if own != rate:
        _check_samples((count := _resampled(len(samples), own, rate)) * samples.shape[1])
        samples = optional("soxr", "audio").resample(samples, own, rate)[:count]
    start_here = start - first * rate // own
    return samples[start_here : clip and start_here + clip.samples], start


def _resampled(count: int, own: int, rate: int) -> int:
    return (2 * count * rate + own) // (2 * own)
