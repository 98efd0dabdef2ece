"""A clip equals the same span of a whole decode, and a bad file is refused."""

import functools
import io

import av
import numpy as np
import psutil
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from tests import media_files
from tests.media_files import by_ffmpeg, noise
from towerfeed.inputs.media import sound
from towerfeed.inputs.media.containers import Undecodable

SAMPLES = noise(30_011, 2)
LOSSLESS = {
    **{
        form: functools.partial(media_files.sound, form=form, subtype="PCM_16")
        for form in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC")
    },
    "alac": functools.partial(by_ffmpeg, form="ipod", codec="alac"),
    "flac in matroska": functools.partial(by_ffmpeg, form="matroska", codec="flac"),
}
LOSSY = {
    "mp3": functools.partial(by_ffmpeg, form="mp3", codec="mp3"),
    "mp3 with no header": functools.partial(
        by_ffmpeg, form="mp3", codec="mp3", muxer={"write_xing": "0"}, abr="1", b="32k"
    ),
    "m4a": functools.partial(by_ffmpeg, form="ipod", codec="aac", aac_pns="0", aac_coder="fast"),
    "adts": functools.partial(by_ffmpeg, form="adts", codec="aac", aac_pns="0", aac_coder="fast"),
    "opus": functools.partial(by_ffmpeg, form="ogg", codec="libopus", compression_level="0"),
    "webm": functools.partial(by_ffmpeg, form="webm", codec="libopus", compression_level="0"),
    "vorbis": functools.partial(media_files.sound, form="OGG"),
}


@functools.cache
def made(kind, rate=8000):
    return (LOSSLESS | LOSSY)[kind](SAMPLES, rate)


def whole(file, rate=None, mono=False):
    return sound.decode(file, rate, mono, None)[0]


@pytest.mark.parametrize("kind", LOSSLESS)
def test_lossless_files_give_their_samples(kind, tmp_path):
    (path := tmp_path / "misnamed.mp3").write_bytes(made(kind))
    for file in (made(kind), str(path)):
        np.testing.assert_array_equal(whole(file), SAMPLES)
        np.testing.assert_array_equal(whole(file, 8000, True)[:, 0], SAMPLES.mean(1))
        assert sound.duration(file) == pytest.approx(len(SAMPLES) / 8000, abs=1e-3)
        sound.check(file)


@given(
    kind=st.sampled_from(["WAV", "FLAC", "alac", "flac in matroska"]),
    own=st.sampled_from([800, 8000, 22_050, 44_100, 44_101]),  # At 800, FFmpeg seeks.
    rate=st.sampled_from([1000, 8000, 16_000, 48_000]),
    count=st.sampled_from([1, 700, 5000, 10**6]),
    share=st.sampled_from([0, 0.001, 0.37, 0.5, 0.99, 1 - 2**-32]),
)
def test_a_lossless_clip_is_that_of_the_whole_also_when_resampled(kind, own, rate, count, share):
    right = whole(file := made(kind, own), rate)
    clip, start = sound.decode(file, rate, False, sound.Clip(count, share))
    assert abs(len(right) - len(SAMPLES) * rate / own) <= 0.5
    if kind != "flac in matroska":  # Its header has only milliseconds.
        assert start == int(share * (max(0, len(right) - count) + 1))
    np.testing.assert_allclose(clip, right[start : start + count], atol=1e-4)


@pytest.mark.parametrize("kind", [*LOSSY, "alac", "flac in matroska", "FLAC"])
def test_a_clip_of_a_long_file_is_that_of_the_whole(kind, tmp_path):
    seconds = np.arange(8000 * 40) / 8000
    sweep = 0.3 * np.sin(2 * np.pi * seconds * (20 + seconds / 2))[:, None].astype(np.float32)
    (path := tmp_path / "long").write_bytes((LOSSLESS | LOSSY)[kind](sweep, 8000))
    right = whole(str(path), 8000)
    assert abs(len(right) - len(sweep)) < 3000
    for share in 0, 0.003, 0.41, 0.9:
        clip, start = sound.decode(str(path), 8000, True, sound.Clip(4000, share))
        assert abs(start - share * (len(right) - 4000)) < 600  # AAC pads its end.
        # WebM's stamps are milliseconds, in which this sound moves by up to 0.1.
        tolerance = 1e-4 if kind in LOSSLESS else 0.1 if kind == "webm" else 0.01
        np.testing.assert_allclose(clip, right[start : start + 4000], atol=tolerance)
    sound.check(str(path))


@pytest.mark.parametrize("own", [22_050, 44_100, 48_000])
@pytest.mark.parametrize(("hertz", "gain"), [(8040, 0), (10_000, 0), (6000, 1)])
def test_resampling_is_band_limited(own, hertz, gain):
    tone = 0.9 * np.sin(2 * np.pi * hertz * np.arange(own) / own)
    found = whole(media_files.sound(tone, own, subtype="FLOAT"), 16_000)[2000:-2000, 0]
    right = gain * 0.9 * np.sin(2 * np.pi * hertz * np.arange(2000, 14_000) / 16_000)
    assert np.abs(found - right).max() < 0.9e-3


def test_real_files(shared):
    lengths = {}
    for path in shared.glob("audio/**/*.*"):
        if path.suffix in (".txt", ".csv", ".parquet"):
            continue
        lengths[path.name] = len(found := whole(path.read_bytes()))
        if path.suffix == ".m4a":
            right = np.hstack([frame.to_ndarray() for frame in av.open(path).decode(audio=0)]).T
        else:
            right = soundfile.read(path, dtype="float32", always_2d=True)[0]
        np.testing.assert_allclose(found, right[: len(found)], atol=1e-4)
        resampled = whole(str(path), 16_000, True)
        for share in 0, 0.4, 0.9999:
            clip, start = sound.decode(str(path), 16_000, True, sound.Clip(4000, share))
            np.testing.assert_allclose(clip, resampled[start : start + 4000], atol=1e-4)
    assert sorted(lengths.values()) == [
        *(8000, 24_000, 33_075, 33_360, 39_325, 39_325, 39_325, 41_885, 48_000, 52_400),
        *(63_740, 86_640, 114_048, 166_960, 237_888, 425_984),
    ]


@pytest.mark.parametrize("kind", [*LOSSLESS, "mp3", "m4a", "opus", "webm", "vorbis"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.9])
@pytest.mark.parametrize("clip", [None, sound.Clip(10, 0)])
def test_a_cut_file_is_refused_even_for_a_clip_before_the_cut(kind, share, clip):
    with pytest.raises(Undecodable, match=r"cut short|damaged"):
        sound.decode(made(kind)[: int(len(made(kind)) * share) | 1], 8000, True, clip)


@pytest.mark.parametrize("form", ["wav", "flac"])
def test_a_file_that_was_written_to_a_pipe_is_whole(form):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    with av.open(file := Pipe(), "w", form) as container:
        track = container.add_stream("pcm_s16le" if form == "wav" else form, 8000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(SAMPLES.reshape(1, -1), "flt", "stereo")
        frame.sample_rate = 8000
        container.mux([*track.encode(frame), *track.encode()])
    np.testing.assert_array_equal(whole(file.getvalue()), SAMPLES)
    clip, start = sound.decode(file.getvalue(), 8000, False, sound.Clip(11, 0.5))
    assert start == 15_000 and np.array_equal(clip, SAMPLES[start : start + 11])


def test_other_files_and_headers_past_the_limits_are_refused_with_their_cause():
    flac, wave = made("FLAC"), made("WAV")
    for file, cause in [
        (b"", "empty"),
        (media_files.sound(np.zeros(0)), "no samples"),
        (media_files.sound(np.float32([0, np.nan]), subtype="FLOAT"), "not finite"),
        (media_files.video(), "no audio stream"),
        (b"#EXTM3U\n#EXTINF:3,\na.wav\n", "no audio format"),
        (b"Some words.\n" * 99, "no audio format"),
        (flac[:22] + b"\x7f\xff\xff\xff" + flac[26:], "pass the limit"),
        (wave[:24] + (10**9).to_bytes(4, "little") + wave[28:], "the limits are"),
    ]:
        with pytest.raises(Undecodable, match=cause):
            whole(file, 8000)
    with pytest.raises(Undecodable, match="pass the limit"):
        whole(wave[:24] + (1).to_bytes(4, "little") + wave[28:], 48_000)


@pytest.mark.parametrize("seed", range(6))
def test_damage_gives_an_error_or_the_same_samples_every_time(seed):
    rng = np.random.default_rng(seed)
    for kind in LOSSLESS | LOSSY:
        file = np.frombuffer(made(kind), np.uint8).copy()
        file[rng.integers([len(file), 80][seed % 2], size=3)] = rng.integers(256, size=3)
        results = []
        for _ in range(2):
            try:
                clip = [None, None, sound.Clip(999, 0.6)][seed % 3]
                results.append(sound.decode(file.tobytes(), 8000, True, clip)[0].tobytes())
            except Undecodable as error:
                results.append(str(error))
        assert results[0] == results[1], kind


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "mp3", "alac"])
def test_a_clip_of_a_long_file_reads_little_of_it(tmp_path, kind):
    """An MP3 has no index, so it is read whole once."""
    options = {"b": "160k", "compression_level": "9"} if kind == "mp3" else {}
    file = (LOSSLESS | LOSSY)[kind](noise(16_000 * 150), 16_000, **options)
    (path := tmp_path / "long").write_bytes(file)
    sound.decode(str(path) if kind == "mp3" else made(kind), 8000, True, sound.Clip(9, 0))
    before = psutil.Process().io_counters().read_chars
    assert len(sound.decode(str(path), 8000, True, sound.Clip(8000, 0.8))[0]) == 8000
    assert psutil.Process().io_counters().read_chars - before < len(file) / 4
