import itertools
import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import WhisperFeatureExtractor, audio_utils

import towerfeed
from tests import warm
from tests.contract import rows_of
from tests.inputs.transforms.pictures import pages
from tests.media_files import noise, sound
from towerfeed import DataError, Feed
from towerfeed import transforms as T

PAGE = pages("media")
SOUNDS = [noise(count, seed=count)[:, 0] for count in (900, 40, 3001, 1500, 2200, 1, 1000, 777)]
FILES = [sound(samples, form=["WAV", "FLAC"][at % 2]) for at, samples in enumerate(SOUNDS)]
SOURCE = towerfeed.from_arrays({"audio": FILES})
MEL = T.LogMel(8000, 128, 50, 20)


def first(recipe, source=SOURCE, **options):
    feed = Feed(source, len(source), recipe=recipe, **{"seed": 1} | options)
    return next(feed.numpy()), [row["draws"] for row in feed.explain(0)]


@pytest.mark.parametrize("evaluate", [False, True])
def test_a_clip_starts_where_the_page_says_and_is_padded(evaluate):
    batch, draws = first(T.DecodeAudio(8000, 0.125), evaluate=evaluate)
    for at, row in enumerate(batch["index"]):
        u = None if evaluate else PAGE.draws(1, "DecodeAudio", 0, at)
        start = PAGE.start(u, len(SOUNDS[row]), 1000)
        assert draws[at] == {"start": start}
        right = SOUNDS[row][start : start + 1000]
        np.testing.assert_array_equal(batch["audio"][at], np.pad(right, (0, 1000 - len(right))))
        np.testing.assert_array_equal(batch["audio_mask"][at], np.arange(1000) < len(right))


def test_channels_are_kept_and_one_is_repeated():
    stereo = noise(50, 2)
    files = [FILES[1], sound(stereo), *[FILES[1]] * 6, sound(noise(9, 3))]
    step = T.DecodeAudio(8000, mono=False, key="wav")
    steps = Feed(towerfeed.from_arrays({"wav": files}), 2, evaluate=True, recipe=step)
    batch = next(
        Feed(towerfeed.subset(steps.source, [0, 1]), 2, evaluate=True, recipe=step).numpy()
    )
    np.testing.assert_array_equal(batch["wav"][0], np.stack([SOUNDS[1]] * 2, 1))
    np.testing.assert_array_equal(batch["wav"][1], stereo)
    with pytest.raises(DataError, match=r"row 8.*3 channels, and the first files have 2"):
        list(steps)


def reference(samples, rate, n_fft, hop, n_mels):
    filters = audio_utils.mel_filter_bank(
        n_fft // 2 + 1, n_mels, 0, rate / 2, rate, "slaney", "slaney"
    )
    window = audio_utils.window_function(n_fft)
    return audio_utils.spectrogram(
        samples, window, n_fft, hop, power=2, mel_filters=filters, log_mel="log"
    ).T


@pytest.mark.parametrize(
    "options", [(8000, 128, 50, 20), (1600, 100, 7, 9), (44_100, 2048, 512, 128)]
)
def test_features_are_those_of_transformers_from_files_or_samples(options):
    files = towerfeed.from_arrays({"audio": [sound(each, options[0]) for each in SOUNDS]})
    mel, copy = T.LogMel(*options), T.MapRows(lambda row, rng: row)
    for source, recipe in [
        (files, mel),
        (files, [T.DecodeAudio(options[0]), mel]),
        (files, [T.DecodeAudio(options[0], 4000 / options[0]), copy, mel]),
        (towerfeed.from_arrays({"wave": SOUNDS}), T.Compose(mel, key="wave")),
    ]:
        batch, _ = first(recipe, source)
        assert batch.keys() == {"features", "index", "mask"}
        for row, features in zip(batch["index"], batch["features"], strict=True):
            if len(SOUNDS[row]) > 1:  # A constant is all rounding, away from 0 Hz.
                np.testing.assert_allclose(features, reference(SOUNDS[row], *options), atol=2e-3)


@pytest.mark.parametrize("n_mels", [80, 128])
def test_whispers_features_are_its_extractors(n_mels):
    counts = 1, 159, 16_000, 479_500, 479_790, 480_000, 500_000
    sounds = [noise(n)[:, 0] * np.linspace(1, 1e-4, n, dtype="f4") ** 4 for n in counts]
    sounds.append(np.zeros(999, np.float32))
    files = [sound(each, 16_000, subtype="FLOAT") for each in sounds]
    recipe = [T.DecodeAudio(16_000), T.LogMel.whisper(n_mels)]
    with pytest.warns(UserWarning, match="row 6 .* longer than the 30 seconds"):
        batch, _ = first(recipe, towerfeed.from_arrays({"audio": files}), evaluate=True)
    right = WhisperFeatureExtractor(n_mels)(sounds, sampling_rate=16_000).input_features
    np.testing.assert_allclose(batch["features"], right, atol=1e-3)


def test_whispers_features_of_real_speech(shared):
    import soundfile

    source = towerfeed.from_audio(shared / "audio/LibriSpeech")
    sounds = [soundfile.read(path, dtype="float32")[0] for path in source.paths]
    right = WhisperFeatureExtractor()(sounds, sampling_rate=16_000).input_features
    batch, _ = first(T.LogMel.whisper(), source, evaluate=True)
    np.testing.assert_allclose(batch["features"], right, atol=1e-3)


@pytest.mark.parametrize("mel", [MEL, T.LogMel.whisper()])
def test_spec_augment_masks_what_the_page_says_and_not_in_evaluation(mel):
    step, turn = T.SpecAugment(2, 7, 3, 15), (lambda x: x) if mel is MEL else np.transpose
    (plain, _), (batch, draws) = first(mel), first([mel, step])
    for at, row in enumerate(batch["index"]):
        frames = 1 + len(SOUNDS[row]) * mel.rate // 8000 // mel.hop_length
        u, right = PAGE.draws(1, "SpecAugment", 0, at), turn(plain["features"][at]).copy()
        across, along = PAGE.spec_augment(u, mel.n_mels, frames, 2, 7, 3, 15)
        assert draws[at] == {"freq_masks": across, "time_masks": along}
        for start, width in across:
            right[:frames, start : start + width] = 0
        for start, width in along:
            right[start : start + width] = 0
        np.testing.assert_array_equal(turn(batch["features"][at]), right)
    kept = [first(recipe, evaluate=True)[0]["features"][2] for recipe in (mel, [mel, step])]
    np.testing.assert_array_equal(*kept)


def test_a_branch_keeps_each_rows_own_frames():
    steps = (
        T.LogMel.whisper(),
        T.RandomApply([T.MapRows(lambda row, rng: row)]),
        T.SpecAugment(0, 0, 2, 50),
    )
    np.testing.assert_array_equal(first(steps)[0]["features"], first(steps[::2])[0]["features"])


def test_spec_augment_leaves_stored_features_alone():
    stored = [np.ones((count, 4), np.float32) for count in (5, 9)]
    source = towerfeed.from_arrays({"features": stored})
    assert not first(T.SpecAugment(9, 4, 9, 9), source)[0]["features"].values.all()
    assert source.read([0, 1])["features"].values.all()


@given(
    recipe=st.sampled_from(
        [
            [T.DecodeAudio(16_000)],
            [T.DecodeAudio(6000, 0.1)],
            [T.DecodeAudio(8000, 0.2), MEL, T.SpecAugment(1, 4, 1, 4), T.PadSequences(40)],
        ]
    ),
    lanes=st.sampled_from([None, 2]),
    group_by=st.sampled_from([None, "audio"]),
    evaluate=st.booleans(),
    world=st.sampled_from([2, 4]),
)
@pytest.mark.filterwarnings("ignore:.*lane", "ignore:.*mask 0", "ignore:.*cannot read the")
def test_ranks_and_resuming_keep_the_stream(recipe, lanes, group_by, evaluate, world):
    source = towerfeed.from_arrays({"audio": [*FILES, b"", FILES[0][:500], *FILES[:3]]})
    options = {"lanes": lanes, "group_by": group_by, "evaluate": evaluate, "on_error": "mask"}
    feed, each = Feed(source, 4, seed=2, recipe=recipe, **options), 4 // world
    whole = rows_of(feed, 4)
    assert [
        i for i, real in zip(whole["index"], whole["mask"], strict=True) if real and i in (8, 9)
    ] == []
    mine = rows_of(feed.numpy(shard=(1, world)), 4)
    assert mine == {
        n: [v for at, v in enumerate(all_) if at % 4 // each == 1] for n, all_ in whole.items()
    }
    restored = pickle.loads(pickle.dumps(feed)).restore(feed.state(2))
    assert rows_of(restored, 2) == {name: values[8:] for name, values in whole.items()}


def test_every_view_gives_the_same_features():
    import jax

    feed = Feed(SOURCE, 8, seed=1, recipe=[T.DecodeAudio(8000), MEL, T.PadSequences()])
    right, one = next(feed.numpy()), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    for view in feed.torch(), feed.jax(one), feed.dataset():
        batch = next(iter(view))
        for name in "features", "features_mask":
            np.testing.assert_array_equal(batch[name], right[name])


def test_the_recorded_stream():
    _, draws = first([T.DecodeAudio(8000, 0.1), MEL, T.SpecAugment(1, 9, 1, 9)], seed=5)
    assert draws[:2] == [
        {"start": 102, "freq_masks": [[2, 5]], "time_masks": [[2, 9]]},
        {"start": 0, "freq_masks": [[11, 9]], "time_masks": [[0, 7]]},
    ]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ([T.DecodeAudio(16_000), MEL], "Give both the same rate"),
        (T.DecodeAudio(8000, key="flac"), "key="),
        ([T.DecodeAudio(8000, mono=False), MEL], "one channel"),
        ([T.DecodeAudio(8000), T.PadSequences(), MEL], "PadSequences after LogMel"),
        ([MEL, T.PadSequences(99), T.SpecAugment(1, 1, 1, 1)], "PadSequences after SpecAugment"),
        ([T.DecodeAudio(8000), T.SpecAugment(1, 1, 1, 1)], "Put LogMel first"),
    ],
)
def test_mistakes_are_named(recipe, message):
    with pytest.raises(ValueError, match=message):
        Feed(SOURCE, 2, recipe=recipe)


def test_grouped_digits_are_mostly_real_samples(shared):
    digits = towerfeed.from_parquet(shared / "audio/spoken-digits")
    feed = Feed(
        digits, 16, seed=1, recipe=[T.DecodeAudio(16_000), T.PadSequences()], group_by="audio"
    )
    masks = [batch["audio_mask"] for batch in itertools.islice(feed, 38)]
    assert sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks) >= 0.85


def test_the_example_tells_high_tones_from_low_ones(tmp_path):
    rng = np.random.default_rng(0)
    for name, hertz in ("low", 300), ("high", 2000):
        (tmp_path / name).mkdir()
        for row in range(20):
            tone = np.sin(np.arange(rng.integers(1500, 3000)) * 2 * np.pi * hertz / 8000)
            (tmp_path / name / f"{row}.wav").write_bytes(
                sound(tone / 2 + noise(len(tone))[:, 0] / 9)
            )
    out, _ = warm.python("examples/spoken_digits.py", f"--data={tmp_path}", "--epochs=12")
    assert re.search(r"test accuracy 1\.0000 on 8 examples", out)
