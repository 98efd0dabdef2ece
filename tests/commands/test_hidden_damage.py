"""Images that lost part of their data, and decode all the same."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import towerfeed
from tests import builders, shard_files
from tests.inputs.pictures.samples import by_pillow, noise, saved
from towerfeed import DataError, Feed
from towerfeed import transforms as T
from towerfeed.commands import verify
from towerfeed.inputs.pictures import picture

PHOTO = Image.fromarray(noise(np.random.default_rng(0), 16, 16)).resize((128, 128))
GOOD = saved(PHOTO)
KINDS = {
    "baseline": GOOD,
    "progressive": saved(PHOTO, progressive=True),
    "restart markers": saved(PHOTO, restart_marker_blocks=1),
    "grey": saved(PHOTO.convert("L")),
    "CMYK": saved(PHOTO.convert("CMYK")),
}


def without_middle(data):
    return data[:-900] + data[-200:]


BAD = without_middle(GOOD)


@pytest.mark.parametrize("kind", KINDS)
def test_a_lost_or_repeated_part_is_found(kind):
    data = KINDS[kind]
    assert picture.hidden_damage(data) is None
    for damaged in without_middle(data), data[:-200] + data[-900:]:
        assert "Corrupt JPEG data" in picture.hidden_damage(damaged)


def test_flaws_that_change_no_pixel_are_no_damage():
    for flawed in [
        GOOD[:-2] + bytes(300) + GOOD[-2:],
        GOOD[:-2] + b"abc" + GOOD[-2:],
        GOOD + b"a trailer" * 9 + bytes(100),
        GOOD[:20] + b"stray bytes between two headers" + GOOD[20:],
        GOOD.replace(b"JFIF\0\1", b"JFIF\0\7"),
        KINDS["restart markers"].replace(b"\xff\xd1", b"padding before a restart\xff\xd1"),
    ]:
        assert picture.hidden_damage(flawed) is None
        assert picture.decode(flawed).tobytes() == by_pillow(GOOD).tobytes()


def test_of_real_photos_none_is_called_damaged(shared):
    files = [*(shared / "odd-photos").rglob("*.*"), *(shared / "photos").rglob("*.JPEG")]
    assert len(files) > 100
    assert not [file for file in files if picture.hidden_damage(file.read_bytes())]


def test_a_pngs_checksums_are_checked():
    data = saved(PHOTO, "PNG")
    assert picture.hidden_damage(data) is None
    assert "checksum" in picture.hidden_damage(data[:-16] + bytes(4) + data[-12:])


def folder(at, files, **options):
    for number, data in enumerate(files):
        builders.save(at / f"photos/{number}.jpg", data)
    return towerfeed.from_images(at / "photos", **options)


def tar(at, files):
    members = [(f"{number}.jpg", data) for number, data in enumerate(files)]
    builders.save(at / "a.tar", shard_files.tar(members))
    return towerfeed.from_webdataset(at / "a.tar")


def table(at, values):
    pq.write_table(pa.table({"pictures": values}), at / "a.parquet")
    return towerfeed.from_parquet(at / "a.parquet")


def records(at, source):
    towerfeed.write_records(source, at / "records")
    return towerfeed.from_records(at / "records")


def tfrecords(at, files):
    examples = [shard_files.example({"image/encoded": data}) for data in files]
    builders.save(at / "a.tfrecord", shard_files.framed(examples))
    return towerfeed.from_tfrecords(at / "a.tfrecord")


def tfds(at, files):
    paths = folder(at, files).paths
    builders.tfds_folder(
        at / "set",
        "set",
        lambda kinds: {"image": kinds.Image(shape=(128, 128, 3))},
        [[{"image": path} for path in paths]],
    )
    return towerfeed.from_tfds(at / "set", "train")


SOURCES = {
    "folder": folder,
    "folder, with a size": lambda at, files: folder(at, files, size=8),
    "tar": tar,
    "TFRecords": tfrecords,
    "table": table,
    "table, after empty rows": lambda at, files: table(at, [b""] * 20 + files),
    "records": lambda at, files: records(at, folder(at, files)),
    "records of lists": lambda at, files: records(at, table(at, [files[:1], files])),
    "LMDB": lambda at, files: towerfeed.from_lmdb(
        builders.database(at / "db", [builders.datum(data, 0) for data in files])
    ),
    "TFDS": tfds,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_verify_finds_it_in_every_source(tmp_path, capsys, kind):
    for name, files, code in ("good", [GOOD, GOOD], 0), ("bad", [GOOD, BAD], 1):
        (tmp_path / name).mkdir()
        assert verify.run_on(None, {name: SOURCES[kind](tmp_path / name, files)}) == code
        assert capsys.readouterr().out.count("premature end of data segment") == code


def test_reencoding_warns_that_it_hides_the_damage(tmp_path):
    with pytest.warns(UserWarning, match=r"1\.jpg \(row 1\) is damaged") as heard:
        towerfeed.write_records(folder(tmp_path, [GOOD, BAD]), tmp_path / "small", max_side=64)
    assert len(heard) == 1


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("data", [*KINDS.values(), saved(PHOTO, "PNG")], ids=[*KINDS, "PNG"])
def test_a_file_that_ends_in_zeros_is_an_error_whatever_the_crop(tmp_path, data, size):
    for kept in 0, len(data) - 900, len(data) - 100:
        source = folder(tmp_path, [data[:kept].ljust(len(data), b"\0")], size=size)
        with pytest.raises(DataError, match=r"0\.jpg.* not a readable image \(it ends in zeros"):
            next(Feed(source, 1, evaluate=True, recipe=T.CenterCrop(4)).numpy())


def strips_last(tiff):
    """libtiff puts the tags last. Other writers put them first, so zeros leave them whole."""
    tags = Image.open(io.BytesIO(tiff)).tag_v2
    starts = np.array(tags[273], "<u4")
    head, _, tail = tiff.rpartition(starts.tobytes())
    return head + (starts + len(tiff)).tobytes() + tail + tiff[: starts[-1] + tags[279][-1]]


LARGE = PHOTO.resize((256, 256))
OTHERS = {"WebP": saved(LARGE, "WEBP")} | {
    codec: strips_last(saved(LARGE, "TIFF", compression=codec))
    for codec in ("jpeg", "tiff_lzw", "tiff_adobe_deflate", "packbits")
}


@pytest.mark.parametrize("kind", OTHERS)
def test_zeros_are_refused_in_place_of_data_and_ignored_behind_it(kind):
    data = OTHERS[kind]
    assert np.array_equal(picture.decode(data + bytes(9000)), by_pillow(data))
    with pytest.raises(picture.Unreadable):
        picture.decode(data[:-1200] + bytes(1200))


@pytest.mark.parametrize("lossless", [False, True])
def test_a_flat_area_that_webp_codes_as_zeros_is_no_damage(lossless):
    pixels = np.array(PHOTO.resize((640, 640)))
    pixels[16:] = 0
    options = {"lossless": lossless, "quality": 0 if lossless else 100, "method": 0}
    data = saved(Image.fromarray(pixels), "WEBP", **options)
    assert data.endswith(bytes(64))
    assert np.array_equal(picture.decode(data), by_pillow(data))


@pytest.mark.parametrize(("data", "mark"), [(GOOD, 2), (saved(PHOTO, "PNG"), 12)], ids=["J", "P"])
def test_zeros_in_place_of_the_end_mark_alone_change_no_pixel(tmp_path, data, mark):
    source = folder(tmp_path, [data[:-mark] + bytes(500)])
    step = next(Feed(source, 1, evaluate=True, recipe=T.Decode()).numpy())
    assert np.array_equal(step["image"][0], by_pillow(data))
