import pickle
import warnings

import numpy as np
import pytest

import towerfeed
from tests import s3
from tests.annotated_files import photo, voc_xml, write_coco, write_files
from tests.contract import check_source, plain
from tests.support import everything
from towerfeed import DataError
from towerfeed.datasets.detection import folders, voc, yolo
from towerfeed.datasets.detection.voc import from_voc
from towerfeed.datasets.detection.yolo import from_yolo

bucket = s3.bucket

ROW, BOX = "1 0.5 0.5 0.25 0.5\n", [15, 5, 25, 15]
NAMES = "names: [cat, dog]\n"
DOG = voc_xml(("dog", 16, 6, 25, 15))
YOLO = {"images/train/a.jpg": None, "images/train/b.jpg": None, "labels/train/a.txt": ROW}
VOC = {"JPEGImages/a.jpg": None, "Annotations/a.xml": DOG, "ImageSets/Main/trainval.txt": "a"}


def found(source):
    """Each row's class names and boxes."""
    batch = everything(source)
    names = [[source.classes[label] for label in row] for row in plain(batch["labels"])]
    return list(zip(names, [row.round(3).tolist() for row in batch["boxes"]], strict=True))


def at(photos, labels, suffix=".txt", content=ROW):
    return {f"{photos}/b.JPG": None, f"{photos}/_a.jpg": None, f"{labels}/_a{suffix}": content}


def test_yolo_keeps_the_contract_with_turned_photos(tmp_path):
    write_files(tmp_path, YOLO | {"labels/train/c.txt": "0 0 0 1 0 0.5 1\n" + ROW})
    photo(tmp_path / "images/train/c.jpg", (20, 40), orientation=8)
    right = {
        "image_id": [0, 1, 2],
        "original_size": [[20, 40], [20, 40], [40, 20]],
        "boxes": [[BOX], [], [[0, 0, 20, 40], [7.5, 10, 12.5, 30]]],
        "labels": [[1], [], [0, 1]],
    }
    check_source(from_yolo(tmp_path), right)


@pytest.mark.parametrize(
    ("files", "path", "split"),
    [
        (
            {"coco8.yaml": "path: ../sets/coco8\nval: images/val\nnames:\n  1: dog\n  0: cat\n"}
            | at("images/val", "labels/val"),
            "coco8.yaml",
            "val",
        ),
        (
            {"data.yaml": "path: set\ntrain: [images/x, images/y]\nnc: 2\n" + NAMES}
            | {"set/images/x/a.jpg": None, "set/images/y/a.jpg": None, "set/labels/x/a.txt": ROW},
            "",
            "train",
        ),
        (
            {"data.yaml": "val: ../valid/images\n" + NAMES} | at("valid/images", "valid/labels"),
            "",
            "valid",
        ),
        (
            {"data.yaml": "train: /content/x/train/images\n" + NAMES}
            | at("train/images", "train/labels"),
            "",
            "train",
        ),
        (
            {"obj.names": "cat\r\ndog\r\n", "train.txt": "data/obj/b.JPG\r\ndata\\obj\\_a.jpg\r\n"}
            | at("obj", "obj"),
            "",
            "train",
        ),
        ({"classes.txt": "\ufeffcat\ndog\n\n"} | at("images", "labels"), "", "train"),
        ({"classes.txt": "cat\ndog"} | at(".", "."), "", "train"),
    ],
    ids=["ultralytics", "lists", "roboflow", "colab", "cvat", "label studio", "labelimg"],
)
def test_yolo_layouts(tmp_path, files, path, split):
    source = from_yolo(write_files(tmp_path, files) / path, split)
    assert found(source) == [(["dog"], [BOX]), ([], [])] and source.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ("\ufeff1.0\t0.5  0.5 2.5e-1 .5 \r\n\r\n", ""),
        ("1 0.375 0.25 0.625 0.25 0.5 0.75", ""),
        ("1 0.5 0.5 0.25 0.5 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
    ],
)
def test_yolo_rows(tmp_path, row, settings):
    files = {"labels/train/a.txt": row, "labels/train/b.txt": "", "data.yaml": NAMES + settings}
    assert found(from_yolo(write_files(tmp_path, YOLO | files))) == [(["dog"], [BOX]), ([], [])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 is not one of 0 to 1"),
        ("-1 0.5 0.5 0.1 0.1", "class -1"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5"),
        ("1 0.5 nan 0.1 0.1", "not finite"),
        ("1 20 10 10 10", "no fraction"),
        ("1 0.5 0.5 -0.1 0.1", "negative"),
        ("1 0.5 0.5 0.1 0.1 0.97", "6 numbers"),
        ("dog 0.5 0.5 0.1 0.1", "not numbers"),
    ],
)
def test_yolo_errors_name_the_file_and_the_line(tmp_path, row, message):
    write_files(tmp_path, YOLO | {"labels/train/a.txt": ROW + row, "data.yaml": NAMES})
    with pytest.raises(DataError, match=f"a.txt, line 2: .*{message}"):
        from_yolo(tmp_path)


@pytest.mark.parametrize(
    ("settings", "split", "message"),
    [
        ("names: !!python/object/apply:os.getpid []", "train", "not plain YAML"),
        ("names: {0: a, 2: b}", "train", "numbered 0, 1, 2"),
        (NAMES + "nc: 3", "train", "nc: 3"),
        (NAMES, "val", "no split 'val'"),
        (NAMES + "val: ../valid/images", "val", "does not exist"),
    ],
)
def test_yolo_settings_that_cannot_be_meant(tmp_path, settings, split, message):
    with pytest.raises(DataError, match=f"data.yaml.*{message}"):
        from_yolo(write_files(tmp_path, YOLO | {"data.yaml": settings}), split)


def test_yolo_warns_of_labels_that_it_cannot_match_but_not_in_a_test_split(tmp_path):
    write_files(tmp_path, YOLO | {"images/val/a.jpg": None, "images/test/a.jpg": None})
    with warnings.catch_warnings(action="error"):
        assert found(from_yolo(tmp_path, "test")) == [([], [])]
    with pytest.warns(UserWarning, match="No photo like .*val/a.jpg"):
        from_yolo(tmp_path, "val")
    with pytest.warns(UserWarning, match="b.jpg.txt is named as no photo"):
        from_yolo(write_files(tmp_path, {"labels/train/b.jpg.txt": ROW}))


def test_splits_number_their_classes_alike(tmp_path):
    other = {"images/val/a.jpg": None, "labels/val/a.txt": "3 0.5 0.5 0.1 0.1"}
    write_files(tmp_path / "y", YOLO | other)
    assert {tuple(from_yolo(tmp_path / "y", s).classes) for s in ("train", "val")} == {(*"0123",)}
    write_files(tmp_path / "v", VOC | {"Annotations/_b.xml": voc_xml(("ant", 1, 1, 2, 2))})
    source = from_voc(tmp_path / "v")
    assert source.classes == ["ant", "dog"] and found(source) == [(["dog"], [BOX])]


def test_voc_keeps_the_contract_with_parts_and_decimals(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>7</xmin></bndbox></part><difficult>1</difficult>"
    xml = voc_xml(("\n cat ", 1.5, 2, " 9.25", 10), size=(0, 0), extra=part)
    files = {"JPEGImages/b 1.png": None, "Annotations/b 1.xml": b"\xef\xbb\xbf" + xml}
    files["ImageSets/Main/trainval.txt"] = "\ufeffb 1\r\na -1\r\n\r\n"
    right = {
        "image_id": [0, 1],
        "original_size": [[20, 40]] * 2,
        "boxes": [[[0.5, 1, 9.25, 10]], [BOX]],
        "labels": [[7], [11]],
        "difficult": [[True], [False]],
    }
    check_source(from_voc(write_files(tmp_path, VOC | files)), right)


@pytest.mark.parametrize(
    ("photos", "labels", "split"),
    [
        ("valid", "valid", "val"),
        ("images", "Annotations", "trainval"),
        ("train/images", "train/annotations", "train"),
        ("images/train", "annotations/train", "train"),
        (".", ".", "trainval"),
    ],
)
def test_voc_layouts(tmp_path, photos, labels, split):
    source = from_voc(write_files(tmp_path, at(photos, labels, ".xml", DOG)), split)
    assert found(source) == [(["dog"], [BOX]), ([], [])]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (voc_xml(("a", 1, 1, 2, 2), ("a", 1, "nan", 2, 2)), "object 2: .*finite"),
        (voc_xml(("a", 1, "", 2, 2)), "object 1: .*finite"),
        (voc_xml(("a", 5, 1, 2, 2)), "object 1: .*negative"),
        (voc_xml(("", 1, 1, 2, 2)), "object 1: .*no <name>"),
        (voc_xml(("a", 1, 1, 2, 2), extra="<difficult>2</difficult>"), "must be 0 or 1"),
        (voc_xml(size=(40, 20)), "has the width 20.*40 wide"),
        (b'<!DOCTYPE a [<!ENTITY e "dog">]>' + voc_xml(("&e;", 1, 1, 2, 2)), "no entities"),
        (DOG[:-5], "not plain XML"),
        (b"<annotations/>", "not <annotation>"),
    ],
)
def test_voc_errors_name_the_file_and_the_object(tmp_path, xml, message):
    with pytest.raises(DataError, match=f"a.xml.*{message}"):
        from_voc(write_files(tmp_path, VOC | {"Annotations/a.xml": xml}))


def test_voc_lists(tmp_path):
    lists = {f"ImageSets/Main/{name}.txt": "a\nb" for name in ("train", "test")}
    with pytest.raises(DataError, match=r"train\.txt, line 2: .*no photos named 'b'"):
        from_voc(write_files(tmp_path, VOC | lists), "train")
    with pytest.raises(DataError, match=r"b\.xml does not exist"):
        from_voc(write_files(tmp_path, {"JPEGImages/b.jpg": None}), "train")
    assert found(from_voc(tmp_path, "test")) == [(["dog"], [BOX]), ([], [])]
    with pytest.raises(DataError, match="has test, train, trainval"):
        from_voc(tmp_path, "val")


def test_real_files(shared):
    source = from_voc(shared / "detection/VOC2007")
    rows = found(source)
    assert [len(names) for names, _ in rows] == [5, 1, 4]
    assert rows[2][0] == ["dog", *["person"] * 3] and rows[2][1][0] == [0, 234, 182, 388]
    assert everything(source)["difficult"].values.sum() == 2
    batch = everything(from_yolo(shared / "detection/yolo"))
    right = np.loadtxt(shared / "detection/yolo/labels/train/000000000009.txt")
    centre, half = right[:, 1:3] * (640, 480), right[:, 3:] * (320, 240)
    np.testing.assert_allclose(batch["boxes"][0], np.c_[centre - half, centre + half], atol=1e-3)
    assert batch["labels"][0].tolist() == right[:, 0].tolist() and batch["boxes"].offsets[-1] == 13


CASES = [
    (from_yolo, YOLO | {"data.yaml": "train: ../images/train\n" + NAMES}, yolo, "_objects"),
    (from_voc, VOC, voc, "_trees"),
]


@pytest.mark.parametrize(("call", "files", "module", "parser"), CASES, ids=["yolo", "voc"])
def test_many_files_are_parsed_once_and_again_when_one_changes(
    tmp_path, monkeypatch, call, files, module, parser
):
    monkeypatch.setattr(folders, "_WORTH_STORING", 0)
    first = call(write_files(tmp_path, files))
    with monkeypatch.context() as patch:
        patch.setattr(module, parser, None)
        assert found(call(tmp_path)) == found(pickle.loads(pickle.dumps(first))) == found(first)
    write_files(tmp_path, {"labels/train/a.txt": "", "Annotations/a.xml": voc_xml()})
    assert found(call(tmp_path))[0] == ([], [])


@pytest.mark.parametrize(("call", "files"), [case[:2] for case in CASES], ids=["yolo", "voc"])
def test_a_bucket_gives_what_the_local_copy_does(tmp_path, monkeypatch, bucket, call, files):
    monkeypatch.setattr(folders, "_WORTH_STORING", 0)
    local = call(write_files(tmp_path, files))
    remote = call(bucket.upload(tmp_path, "set"), storage_options=bucket.options)
    assert found(pickle.loads(pickle.dumps(remote))) == found(local)
    assert remote.fingerprint == local.fingerprint


@pytest.mark.parametrize("name", ["coco", "yolo", "voc"])
def test_from_path_gives_the_photos_as_ever_and_names_the_reader(tmp_path, name):
    write_coco(tmp_path) if name == "coco" else write_files(
        tmp_path, YOLO if name == "yolo" else VOC
    )
    with warnings.catch_warnings(record=True, action="always") as seen:
        source, right = towerfeed.from_path(tmp_path), towerfeed.from_images(tmp_path)
    assert source.fingerprint == right.fingerprint
    assert sum(f"towerfeed.from_{name}(" in str(each.message) for each in seen) == 1


def test_from_path_is_silent_about_other_files_beside_photos(tmp_path):
    others = {"a.txt": "2 dogs", "a.json": '{"images": 3}', "a.xml": "<note/>", "a.jpg": None}
    with warnings.catch_warnings(action="error"):
        assert len(towerfeed.from_path(write_files(tmp_path, others))) == 1


def test_other_splits_and_other_sets_are_never_taken_for_the_one_asked_for(tmp_path):
    write_files(tmp_path, at("train/images", "train/labels") | {"preview.jpg": None})
    with pytest.raises(DataError, match=r"trainval\.txt"):
        from_voc(tmp_path)
    inner = {"data.yaml": "train: ../train/images\n" + NAMES, "train/images/a.jpg": None}
    assert len(from_yolo(write_files(tmp_path / "in", inner | {"train/labels/a.txt": ROW}))) == 1
