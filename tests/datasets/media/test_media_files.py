import itertools

import numpy as np
import pytest

import towerfeed
from tests import shard_files
from tests.builders import save
from tests.contract import rows_of
from tests.media_files import by_ffmpeg, noise, number_of, sound, video
from tests.support import everything
from towerfeed import DataError, Feed, MissingDataError, from_audio, from_path, from_videos
from towerfeed import transforms as T
from towerfeed.commands import verify

NAMES = "no/0.wav", "no/deep/1.FLAC", "yes/2.wav"
SOUNDS = [noise(100 * (3 - row), seed=row) for row in range(3)]


@pytest.fixture
def folder(tmp_path):
    for name, samples in zip(NAMES, SOUNDS, strict=True):
        save(tmp_path / "set" / name, sound(samples, form=name.split(".")[1]))
    save(tmp_path / "set/no/._0.wav", b"\0\5")
    save(tmp_path / "set/metadata.csv", b"file_name,text\nno/0.wav,no\n")
    return tmp_path / "set"


def test_folders_lists_and_single_files(folder):
    for source in from_audio(folder), from_path(folder):
        rows = everything(source)
        assert source.classes == ["no", "yes"] and rows["label"].dtype == np.int64
        assert rows["label"].tolist() == [0, 0, 1]
        assert rows["audio"].tolist() == [(folder / name).read_bytes() for name in NAMES]
    assert next(Feed(source, 3, evaluate=True).numpy())["audio"].tolist() == rows["audio"].tolist()
    listed = from_audio([folder / name for name in NAMES], ["b", "a", "b"], classes=["b", "a"])
    assert everything(listed)["label"].tolist() == [0, 1, 0]
    for one in (
        from_audio(folder / NAMES[2]),
        from_audio(folder / "yes"),
        from_path(f"{folder}/y*/*"),
    ):
        assert len(one) == 1 and list(one.schema) == ["audio"]
    with pytest.raises(DataError, match="has no videos"):
        from_videos(folder)
    with pytest.raises(MissingDataError, match=r"none\.wav does not exist"):
        from_audio(folder / "none.wav")


def test_a_file_that_has_gone_is_never_masked(folder):
    feed = Feed(from_audio(folder), 3, seed=1, recipe=T.DecodeAudio(8000), on_error="mask")
    (folder / NAMES[1]).unlink()
    with pytest.raises(MissingDataError, match=r"1\.FLAC does not exist any more"):
        next(feed.numpy())


def test_records_caches_and_functions_get_the_bytes(folder, tmp_path):
    source, step = from_audio(folder), T.DecodeAudio(8000)
    towerfeed.write_records(source, tmp_path / "records")
    sized = source.map(lambda row: row | {"size": len(row["audio"])})
    assert everything(sized)["size"].tolist() == [(folder / n).stat().st_size for n in NAMES]
    others = towerfeed.from_records(tmp_path / "records"), source.cache(tmp_path / "cache"), sized
    for each in (*others, towerfeed.concat([source, others[0]])):
        found = rows_of(Feed(each, 3, evaluate=True, recipe=step))["audio"]
        assert found == [own[:, 0].tolist() for own in SOUNDS] * (len(each) // 3)


WRAPPERS = {
    "itself": lambda source: source,
    "split": lambda source: towerfeed.split(source, 0.5)[1],
    "filter": lambda source: source.filter(lambda row: row["label"] > 0, keys="label"),
    "columns": lambda source: source.select(["audio"]).with_columns({"n": range(4)}),
    "map": lambda source: source.map(lambda row: {"n": row["label"]}, keys="label"),
    "concat": lambda source: towerfeed.concat([source, towerfeed.subset(source, [1])]),
    "mix": lambda source: towerfeed.mix({"a": source, "b": source}, {"a": 1, "b": 2}),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("options", [{"evaluate": True}, {"lanes": 2}, {"group_by": "audio"}])
@pytest.mark.filterwarnings("ignore:.*lane")
def test_a_file_past_the_limit_of_a_row_gives_clips(tmp_path, name, options, short_calls):
    """Five hours of silence, which take no disk, with noise in the middle."""
    size, middle = 300 * 2**20, noise(8000)
    head, data = sound(middle)[:44], sound(middle)[44:]
    with open(path := tmp_path / "long.wav", "wb") as file:
        file.write(
            head[:4] + (size + 36).to_bytes(4, "little") + head[8:40] + size.to_bytes(4, "little")
        )
        file.truncate(44 + size)
        file.seek(44 + size // 2 - 8000)
        file.write(data)
    source = WRAPPERS[name](from_audio([path] * 4, [0, 1, 1, 1]))
    batch = next(Feed(source, 2, seed=1, recipe=T.DecodeAudio(8000, 1), **options).numpy())
    np.testing.assert_array_equal(batch["audio"][1], middle[:, 0] * ("evaluate" in options))
    with pytest.raises(DataError, match="limit of 256 MiB"):
        source.read([0])


def test_videos_in_folders_and_in_tars_give_the_same_clips(tmp_path):
    files = [video(20, first=100 * row) for row in range(3)]
    for row, file in enumerate(files):
        save(tmp_path / f"videos/class{row}/a.mp4", file)
    save(tmp_path / "a.tar", shard_files.tar([(f"{n}.mp4", f) for n, f in enumerate(files)]))
    tars = towerfeed.from_webdataset(tmp_path / "a.tar", {"video": "mp4"})
    for source in from_videos(tmp_path / "videos"), from_path(tmp_path / "videos"), tars:
        (batch,) = Feed(source, 3, evaluate=True, recipe=T.DecodeVideo(2, 5))
        numbers = list(map(number_of, itertools.chain(*batch["video"])))
        assert numbers == [7, 12, 107, 112, 207, 212]


def test_verify_lists_each_bad_file(folder, tmp_path, capsys):
    save(folder / "yes/cut.wav", sound(SOUNDS[0])[:300])
    save(folder / "yes/empty.mp3", b"")
    damaged = bytearray(video(60))
    damaged[len(damaged) // 3 : len(damaged) // 2] = bytes(len(damaged) // 2 - len(damaged) // 3)
    for name, content in {"good": video(), "damaged": damaged, "mute": sound(SOUNDS[0])}.items():
        save(tmp_path / f"videos/{name}.mp4", bytes(content))
    webm = by_ffmpeg(SOUNDS[0], 8000, "webm", "libopus")
    table = towerfeed.from_arrays({"speech": [webm, webm], "clip": [video(), video()[:999]]})
    sources = {"a": from_audio(folder), "b": from_videos(tmp_path / "videos"), "c": table}
    assert verify.run_on(None, sources) == 1
    lines = capsys.readouterr().out.splitlines()
    wanted = "cut.wav", "empty.mp3", "damaged.mp4", "mute.mp4", "arrays (row 1) is not usable video"
    assert len(lines) == 5 and all(name in line for name, line in zip(wanted, lines, strict=True))
