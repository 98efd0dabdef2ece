"""What `group_by` sorts by."""

import io
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import towerfeed
from tests.contract import rows_of
from tests.reference import order
from towerfeed import Feed
from towerfeed import transforms as T
from towerfeed.inputs.pictures import batch

SIZES = np.random.default_rng(0).integers(4, 30, (24, 2)).tolist()
ASPECTS = [order.aspect(*size) for size in SIZES]


def picture(height, width, kind):
    """Of each three, two are stored on their side."""
    turned, exif, file = kind % 3 > 0, Image.Exif(), io.BytesIO()
    exif[0x0112] = (1, 6, 8)[kind % 3]
    image = Image.new("RGB", (height, width) if turned else (width, height))
    image.save(file, ("JPEG", "PNG")[kind % 2], exif=exif)
    return file.getvalue()


PICTURES = [picture(*size, row) for row, size in enumerate(SIZES)]


def sound(frames, rate, channels):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((channels, 2, rate, 0, "NONE", ""))
        out.writeframes(bytes(2 * channels * frames))
    return file.getvalue()


def sorted_rows(source, by):
    return rows_of(Feed(source, 1, evaluate=True, group_by=by))["index"]


def ascending(values):
    return np.argsort(values, kind="stable").tolist()


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.5, -1, np.inf, 0.25, -1], np.float16),
        np.array([1 + 2e-12, 1 + 1e-12, 1]),
        np.array([2**62 + 1, -5, 2**62]),
        np.array([True, False, True, False]),
    ],
)
def test_numbers_keep_their_sign_and_precision(tmp_path, values):
    towerfeed.write_records(source := towerfeed.from_arrays({"x": values}), tmp_path / "records")
    assert sorted_rows(source, "x") == sorted_rows(source, values.tolist()) == ascending(values)
    assert sorted_rows(towerfeed.from_records(tmp_path / "records"), "x") == ascending(values)


def test_images_sort_by_their_upright_aspect():
    assert sorted_rows(towerfeed.from_arrays({"image": PICTURES}), "image") == ascending(ASPECTS)


def test_shards_keep_the_aspects(tmp_path, monkeypatch):
    pq.write_table(pa.table({"photo": PICTURES}), path := tmp_path / "a.parquet", row_group_size=5)
    options = {"seed": 1, "group_by": "photo", "shuffle_bytes": 5000}
    first = rows_of(Feed(towerfeed.from_parquet(path), 4, **options), 6)["index"]
    monkeypatch.setattr(batch, "sizes", None)
    assert rows_of(Feed(towerfeed.from_parquet(path), 4, **options), 6)["index"] == first
    steps = np.sort(np.take(ASPECTS, first).reshape(6, 4), 0)
    assert steps.ravel().tolist() == sorted(ASPECTS)


def test_a_folder_of_photos_keeps_them_too(tmp_path, monkeypatch):
    for row, data in enumerate(PICTURES):
        (tmp_path / f"{row:02}.jpg").write_bytes(data)
    assert sorted_rows(towerfeed.from_images(tmp_path), "image") == ascending(ASPECTS)
    monkeypatch.setattr(batch, "sizes", None)
    assert sorted_rows(towerfeed.from_images(tmp_path), "image") == ascending(ASPECTS)


def derive(row):
    n = int(row["n"])
    return {"score": -n * 0.5, "tokens": np.zeros(n * 7 % 11, np.int32), "image": PICTURES[n]}


@pytest.mark.filterwarnings("ignore:.*lanes")
@pytest.mark.parametrize("by", ["score", "tokens", "image"])
@pytest.mark.parametrize("options", [{}, {"lanes": 2, "repeats": 2}, {"shuffle": False}])
def test_a_mapped_column_sorts_as_its_values_do(tmp_path, by, options):
    n = np.arange(24)
    values = {"score": -n, "tokens": n * 7 % 11, "image": ASPECTS}[by]
    pq.write_table(pa.table({"n": n}), path := tmp_path / "a.parquet", row_group_size=5)
    options = {"seed": 1, "shuffle_bytes": 100, **options}
    for source in (towerfeed.from_parquet(path), towerfeed.from_arrays({"n": n})):
        stream = rows_of(Feed(source.map(derive), 4, group_by=by, **options), 14)
        assert stream["index"] == rows_of(Feed(source, 4, group_by=values, **options), 14)["n"]
        assert stream["image"] == [PICTURES[row] for row in stream["index"]]


def test_a_broken_picture_is_left_to_on_error():
    source = towerfeed.from_arrays({"image": [b"broken", *PICTURES[1:5], b"", *PICTURES[6:]]})
    options = {"evaluate": True, "group_by": "image", "recipe": T.Resize((4, 4))}
    with pytest.warns(UserWarning) as caught:
        stream = rows_of(Feed(source, 4, on_error="mask", **options))
        with pytest.raises(towerfeed.DataError, match=r"row 0.*not a readable image"):
            rows_of(Feed(source, 4, **options))
    assert any("aspects of 2 of 24 rows" in str(each.message) for each in caught)
    assert stream["index"] == ascending([0, *ASPECTS[1:5], 0, *ASPECTS[6:]])
    assert stream["mask"] == [0, 0] + [1] * 22


def test_sounds_sort_by_seconds_and_not_by_size():
    pytest.importorskip("soundfile")
    shapes = [(900, 8000, 1), (1000, 16000, 2), (2000, 48000, 1), (700, 8000, 2)]
    source = towerfeed.from_arrays({"audio": [*(sound(*shape) for shape in shapes), b"RIFF"]})
    with pytest.warns(UserWarning, match=r"durations of 1 of 5 rows.*\(row 4\)"):
        rows = sorted_rows(source, "audio")
    assert rows == ascending([*(order.duration(*shape[:2]) for shape in shapes), 0])
    assert rows == [4, 2, 1, 3, 0]


@pytest.mark.parametrize("kind", ["AIFF", "AU", "CAF", "FLAC", "MP3", "NIST", "OGG", "RF64"])
def test_other_formats_of_sound_are_known(kind):
    soundfile, files = pytest.importorskip("soundfile"), [io.BytesIO() for _ in range(3)]
    for file, frames in zip(files, (9000, 3000, 6000), strict=True):
        soundfile.write(file, np.zeros(frames), 16000, format=kind)
    source = towerfeed.from_arrays({"audio": [file.getvalue() for file in files]})
    assert sorted_rows(source, "audio") == [1, 2, 0]


def test_real_sounds_of_each_format_are_known(shared):
    pytest.importorskip("soundfile")
    by_duration = [
        "wavex_2_48k_24b.wav",  # 0.5 s
        "test_audio_48000.opus",  # 1
        "LJ001-0008.flac",  # 1.8
        "common_voice_en_651325.mp3",  # 2.4
        "vorbis-eos.ogg",  # 5.4
    ]
    files = [(shared / "audio/formats" / name).read_bytes() for name in by_duration]
    assert sorted_rows(towerfeed.from_arrays({"audio": files[::-1]}), "audio") == [4, 3, 2, 1, 0]
    for file in files:
        assert sorted_rows(towerfeed.from_arrays({"audio": [file]}), "audio") == [0]


def test_a_ragged_column_has_the_stream_and_state_of_group_by_length():
    source = towerfeed.from_arrays({"tokens": [[0] * (row * 7 % 11) for row in range(40)]})
    old, new = (Feed(source, 4, seed=1, **{by: "tokens"}) for by in ("group_by_length", "group_by"))
    assert old.state(3)["options"] == {"group_by_length": "tokens", "batch_size": 4}
    assert rows_of(new.restore(old.state(3)), 9) == rows_of(old.numpy(3), 9)
    one_length = new.for_evaluation(towerfeed.from_arrays({"tokens": [[1, 2], [3, 4]]}))
    assert rows_of(one_length)["tokens"][:2] == [[1, 2], [3, 4]]


def test_an_array_is_copied_is_part_of_the_state_and_is_not_for_evaluation():
    source, values = towerfeed.from_arrays({"x": -np.arange(8)}), np.arange(8) % 3
    feed = Feed(source, 2, seed=1, group_by=values)
    same = Feed(source, 2, group_by=values.astype("f4")).restore(feed.state(0))
    values[:] = np.arange(8)
    assert rows_of(feed, 8) == rows_of(same, 8)
    with pytest.raises(ValueError, match="group_by is"):
        Feed(source, 2, group_by=values).restore(feed.state(0))
    assert rows_of(feed.for_evaluation(source))["index"] == list(range(8))
    by_column = Feed(source, 2, seed=1, group_by="x").for_evaluation(source)
    assert rows_of(by_column)["index"] == list(range(8))[::-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "y"}, "not 'y'. The source has"),
        ({"group_by": "vector"}, "must name a ragged column"),
        ({"group_by": "text"}, "no image or sound.*group_by_length='text'"),
        ({"group_by": "x"}, "NaN for row 1"),
        ({"group_by": [1, 2, 3]}, "each of the 2 rows"),
        ({"group_by": ["x", "text"]}, "name of one column"),
        ({"group_by": len}, "name of one column"),
        ({"group_by": "x", "group_by_length": "text"}, "only one"),
    ],
)
def test_what_cannot_be_sorted_is_named(options, message):
    columns = {"x": np.array([1, np.nan]), "text": ["a", "bc"], "vector": np.eye(2)}
    with pytest.raises(ValueError, match=message):
        Feed(towerfeed.from_arrays(columns), 2, seed=1, **options)
