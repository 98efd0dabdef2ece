import pickle
import shutil

import lmdb
import numpy as np
import pytest

import towerfeed
from tests.builders import database, datum, png, rows
from tests.support import assert_same, everything
from towerfeed import DataError
from towerfeed.commands import verify


@pytest.mark.parametrize("kind", ["raw", "float", "encoded"])
def test_each_kind_of_datum_comes_out_planar(tmp_path, kind):
    images, labels = rows(7, (3, 5, 6))
    images = images / np.float32(7) if kind == "float" else images
    labels = labels.astype(np.int32) - 2
    stored = [png(x.transpose(1, 2, 0)) for x in images] if kind == "encoded" else images
    path = database(tmp_path / "db", map(datum, stored, labels), subdir=kind != "raw")
    assert_same(everything(towerfeed.from_lmdb(path)), {"image": images, "label": labels})


def test_rows_are_found_across_blocks_by_two_sources_at_once(tmp_path):
    images, labels = rows(9000, (1, 2, 2))
    database(tmp_path, map(datum, images, labels))
    wanted = [8999, 0, 4096, 4095]
    for source in [towerfeed.from_lmdb(tmp_path), towerfeed.from_lmdb(tmp_path / "data.mdb")]:
        assert_same(source.read(wanted), {"image": images[wanted], "label": labels[wanted]})


def test_a_real_database_is_read_without_writing_to_its_folder(shared, tmp_path):
    shutil.copy(shared / "lmdb/mini_caffe/data.mdb", tmp_path)
    with lmdb.open(str(tmp_path), readonly=True, lock=False) as env, env.begin() as txn:
        values = [value for _, value in txn.cursor()]
    found = everything(towerfeed.from_lmdb(tmp_path))
    assert found["image"].shape == (380, 3, 32, 32) and found["label"].sum() == 325
    assert found["label"][:10].tolist() == [1, 1, 1, 0, 1, 1, 0, 1, 1, 0]
    assert all(x.tobytes() in value for x, value in zip(found["image"], values, strict=True))
    assert [path.name for path in tmp_path.iterdir()] == ["data.mdb"]


def test_a_real_database_of_something_else_is_refused(shared):
    with pytest.raises(DataError, match=r"b'0' in .*data\.mdb is not a Caffe Datum"):
        towerfeed.from_lmdb(shared / "lmdb/tfio_plain")


def test_images_of_several_sizes_need_a_size(tmp_path):
    pictures = [png(np.full((side, side), 9 * side, np.uint8)) for side in (4, 6)]
    database(tmp_path, map(datum, pictures, [0, 1]))
    with pytest.raises(DataError, match=r"b'00000001' .* pass `size`"):
        everything(towerfeed.from_lmdb(tmp_path))
    images = everything(towerfeed.from_lmdb(tmp_path, size=(2, 3)))["image"]
    assert images.tolist() == [[[[value] * 3] * 2] for value in (36, 54)]


@pytest.mark.parametrize("keep", [0, 100, 20_000])
def test_a_cut_database_is_an_error_and_no_crash(tmp_path, keep):
    path = database(tmp_path, map(datum, *rows(100, (3, 16, 16)))) / "data.mdb"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=r"data\.mdb .*whole copy"):
        towerfeed.from_lmdb(tmp_path)


def test_a_whole_database_that_ends_before_its_freed_last_pages_is_read(tmp_path):
    images, labels = rows(9, (3, 40, 40))
    with lmdb.open(str(tmp_path), map_size=2**26) as env:
        for number, value in enumerate(map(datum, images, labels)):
            with env.begin(write=True) as txn:
                txn.put(b"%d" % number, value)
        with env.begin(write=True) as txn:
            txn.put(b"scratch", bytes(10**6))
            txn.delete(b"scratch")
        claimed = env.info()["last_pgno"] * env.stat()["psize"]
    content = (tmp_path / "data.mdb").read_bytes()
    assert len(content) < claimed
    assert_same(everything(towerfeed.from_lmdb(tmp_path)), {"image": images, "label": labels})
    last = max(content.index(image.tobytes()) for image in images)
    for keep in range(8192, last + images[0].size, 2048):
        (tmp_path / str(keep)).write_bytes(content[:keep])
        with pytest.raises(DataError, match="whole copy"):
            towerfeed.from_lmdb(tmp_path / str(keep))


def test_a_pickled_source_opens_its_database_again_unless_that_has_changed(tmp_path):
    images, labels = rows(5, (1, 2, 2))
    saved = pickle.dumps(towerfeed.from_lmdb(database(tmp_path, map(datum, images, labels))))
    assert_same(everything(pickle.loads(saved)), {"image": images, "label": labels})
    database(tmp_path, map(datum, *rows(900, (1, 2, 2))))
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(saved)


def test_labels_are_read_without_decoding_images(tmp_path):
    database(tmp_path, map(datum, [png(np.zeros((2, 2), np.uint8)), b"no picture"], [4, 7]))
    with towerfeed.from_lmdb(tmp_path).open(["label"]) as read:
        assert read(np.arange(2))["label"].tolist() == [4, 7]


def test_verify_takes_encoded_images_of_several_sizes(tmp_path, capsys):
    files = [png(np.zeros((side, 9, 3), np.uint8)) for side in (4, 8)]
    for name, last, code in ("good", files[1], 0), ("bad", files[1][:45], 1):
        path = database(tmp_path / name, [datum(data, 0) for data in [*files, last]])
        assert verify.run_on(None, {name: towerfeed.from_lmdb(path)}) == code
        assert capsys.readouterr().out.count("00000002") == code
