import json
import pickle
import shutil

import numpy as np
import pytest

import towerfeed
from tests import s3
from tests.annotated_files import RIGHT, document, photo, write_coco
from tests.contract import check_source, plain, rows_of
from tests.support import ROOT, everything
from towerfeed import DataError, Feed
from towerfeed.datasets.detection import annotated, coco, coco_json
from towerfeed.datasets.detection.coco import from_coco
from towerfeed.inputs.files.files import File

bucket = s3.bucket


def read(source):
    return {name: plain(values) for name, values in everything(source).items()}


def assert_right(source, **other):
    found, right = read(source), RIGHT | other
    names = right.keys() & found.keys()
    assert len(names) >= 5 and {n: found[n] for n in names} == {n: right[n] for n in names}


def each(part, **changes):
    """An edit that sets fields of every entry, by functions of the entry."""

    def edit(content):
        for entry in content[part]:
            entry.update({name: change(entry) for name, change in changes.items()})

    return edit


def one(part, at, **fields):
    return lambda content: content[part][at].update(fields)


def test_it_keeps_the_contract(tmp_path):
    source = from_coco(*write_coco(tmp_path), masks=True, keypoints=True)
    files = [(tmp_path / f"photos/{own}.jpg").read_bytes() for own in RIGHT["image_id"]]
    check_source(source, {name: list(rows) for name, rows in RIGHT.items()} | {"image": files})
    assert (source.classes, source.category_ids) == (["zebra", "b\xe9e", "cat"], [2, 5, 10])
    assert source.schema["keypoints"].mirror == (0, 2, 1)
    masks = [[json.loads(text) for text in row] for row in read(source)["masks"]]
    given = [entry["segmentation"] for entry in document()["annotations"]]
    assert masks == [given[1:], [], given[:1]]


@pytest.mark.parametrize("name", ["instances", "person_keypoints"])
def test_real_files_agree_with_pycocotools(shared, name):
    path, points = shared / f"detection/coco/annotations/{name}_val2017.json", name != "instances"
    theirs = pytest.importorskip("pycocotools.coco").COCO(path)
    source = from_coco(shared / "detection/coco/val2017", path, masks=True, keypoints=points)
    found = read(source)
    assert found["image_id"] == theirs.getImgIds()
    for row, own in enumerate(found["image_id"]):
        right = theirs.imgToAnns[own]
        boxes = np.reshape([entry["bbox"] for entry in right], (-1, 4))
        boxes[:, 2:] += boxes[:, :2]
        assert found["boxes"][row] == boxes.astype(np.float32).tolist()
        columns = {
            "category_id": [source.category_ids[label] for label in found["labels"][row]],
            "iscrowd": found["crowd"][row],
            "segmentation": list(map(json.loads, found["masks"][row])),
        }
        if points:
            columns["keypoints"] = np.reshape(found["keypoints"][row], (-1, 51)).tolist()
        assert columns == {field: [entry[field] for entry in right] for field in columns}


@pytest.mark.parametrize(
    "edit",
    [
        each("images", height=lambda e: float(e["height"]), width=lambda e: str(e["width"])),
        each("images", height=lambda e: None, width=lambda e: 0),
        lambda content: content["images"][1].pop("width"),
        each("images", file_name=lambda e: "images/v1/photos/" + e["file_name"]),
        each("images", file_name=lambda e: "C:\\data\\" + e["file_name"]),
        each("images", file_name=lambda e: "/data/upload/1/" + e["file_name"]),
        each("images", coco_url=lambda e: f"x://y/z/{e['id']}.jpg", file_name=lambda e: None),
        each("images", id=lambda e: float(e["id"])),
        each("annotations", image_id=lambda e: str(e["image_id"])),
        each("annotations", category_id=lambda e: float(e["category_id"])),
        each("annotations", bbox=lambda e: list(map(str, e["bbox"]))),
        each("annotations", iscrowd=lambda e: bool(e.get("iscrowd")), area=lambda e: float("nan")),
        each("categories", id=lambda e: str(e["id"])),
    ],
)
def test_what_tools_write_is_read(tmp_path, edit):
    assert_right(from_coco(*write_coco(tmp_path, edit), keypoints=True))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_windows_saves_is_read(tmp_path, encoding):
    photos, path = write_coco(tmp_path)
    text = json.dumps(document(), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert_right(source := from_coco(photos, path, masks=True))
    assert source.classes[1] == "b\xe9e"


def test_ids_that_are_text_stay_text(tmp_path):
    def edit(content):
        each("images", id=lambda e: f"{e['id']:03}")(content)
        each("annotations", image_id=lambda e: f"{e['image_id']:03}")(content)

    assert_right(from_coco(*write_coco(tmp_path, edit)), image_id=[b"030", b"007", b"012"])


def test_a_test_split_has_no_objects(tmp_path):
    source = from_coco(*write_coco(tmp_path, lambda c: c.pop("annotations")), True, True)
    found = rows_of(Feed(source, 3, evaluate=True))
    assert found["boxes"] == found["masks"] == found["keypoints"] == [[], [], []]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (one("annotations", 1, bbox=[0, float("nan"), 1, 1]), r"annotations\[1\].bbox.*finite"),
        (one("annotations", 1, bbox=[0, "inf", 1, 1]), r"annotations\[1\] \(id 101\).*not finite"),
        (one("annotations", 1, bbox=[0, 1e300, 1, 1]), r"annotations\[1\].*not finite"),
        (one("annotations", 2, bbox=[5, 5, -1, 1]), r"annotations\[2\].*negative"),
        (one("annotations", 2, bbox=[5, 5, 1, 1, 30]), r"annotations\[2\].bbox"),
        (one("annotations", 2, image_id=8), r"annotations\[2\].*image_id 8 is not in `images`"),
        (one("annotations", 0, category_id=0), r"annotations\[0\].*category_id 0 is not in"),
        (one("annotations", 2, keypoints=[1, 2, 3]), r"annotations\[2\].*3 numbers for 3 points"),
        (one("annotations", 2, keypoints=[float("inf")] * 9), r"annotations\[2\].*not finite"),
        (one("categories", 1, keypoints=["tail"]), "different `keypoints`"),
        (one("categories", 1, id=10), "id 10 twice in `categories`"),
        (one("images", 1, id=30), "id 30 twice in `images`"),
        (one("images", 1, file_name=None), r"images\[1\].*file_name"),
        (one("images", 1, file_name="gone.jpg"), "lists 'gone.jpg'.*does not exist"),
        (one("images", 1, height=60), r"images\[1\].*height 60.*7.jpg is 24 wide and 30 high"),
        (each("images", file_name=lambda e: f"{e['id']}/7.jpg"), "both would be"),
        (each("annotations", segmentation=lambda e: []), "Drop masks=True"),
        (each("annotations", keypoints=lambda e: None), "Drop keypoints=True"),
        (lambda content: content["images"].clear(), "no `images`"),
    ],
)
def test_errors_name_the_file_and_the_entry(tmp_path, edit, message):
    with pytest.raises(DataError, match=f"objects.json.*{message}"):
        from_coco(*write_coco(tmp_path, edit), masks=True, keypoints=True)


def test_a_cut_file_is_refused(tmp_path):
    photos, path = write_coco(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"objects\.json is not JSON"):
        from_coco(photos, path)


def test_objects_without_masks_and_points_without_names_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match=r"annotations\[2\].*masks are empty"):
        source = from_coco(*write_coco(tmp_path, one("annotations", 2, segmentation=None)), True)
    assert read(source)["masks"][0][1] == b"[]"
    with pytest.warns(UserWarning, match="cannot swap"):
        paths = write_coco(tmp_path, one("categories", 0, keypoints=[]))
        assert_right(from_coco(*paths, keypoints=True))


@pytest.mark.parametrize(
    "names", ["LeftEye upright RightEye", "L_ear lip R_ear", "LHip rib RHip", "ear.l x ear.r"]
)
def test_left_and_right_are_found_in_any_spelling(tmp_path, names):
    paths = write_coco(tmp_path, one("categories", 0, keypoints=names.split()))
    assert from_coco(*paths, keypoints=True).schema["keypoints"].mirror == (2, 1, 0)


def test_sizes_are_the_upright_pictures_and_are_checked_on_every_read(tmp_path):
    paths = write_coco(tmp_path)
    photo(tmp_path / "photos/30.jpg", (40, 20), orientation=6)
    assert_right(source := from_coco(*paths))
    photo(tmp_path / "photos/30.jpg", (20, 40), orientation=6)
    with pytest.raises(DataError, match=r"images\[0\].*30.jpg is 20 wide.*EXIF"):
        source.read([0])


def test_a_damaged_photo_is_left_to_the_step_that_decodes(tmp_path):
    paths = write_coco(tmp_path, each("images", height=lambda e: None))
    (tmp_path / "photos/7.jpg").write_bytes(b"<html>")
    source = from_coco(*paths)
    recipe = [towerfeed.transforms.Resize((8, 8))]
    feed = Feed(source, 3, evaluate=True, recipe=recipe, on_error="mask")
    assert rows_of(feed)["mask"] == [1, 0, 1]
    with pytest.raises(DataError, match=r"7\.jpg is not a readable image"):
        source.read_columns(["original_size"])


def test_grouping_by_aspect_reads_no_photo(tmp_path):
    source = from_coco(*write_coco(tmp_path))
    by_files = towerfeed.from_images([str(path) for path in source.paths])
    orders = [Feed(each, 1, seed=3, group_by="image") for each in (source, by_files)]
    assert rows_of(orders[0], 6)["index"] == rows_of(orders[1], 6)["index"]
    (tmp_path / "photos/12.jpg").write_bytes(b"")
    assert rows_of(Feed(source, 3, evaluate=True, group_by="image"))["image_id"] in (
        [7, 12, 30],
        [30, 12, 7],
    )


DERIVED = {
    "subset": lambda s: towerfeed.subset(s, [2, 0]),
    "split": lambda s: towerfeed.split(s, 0.4)[0],
    "concat": lambda s: towerfeed.concat([s, s]),
    "mix": lambda s: towerfeed.mix({"a": s, "b": s}, {"a": 1, "b": 2}),
    "select": lambda s: s.select(["image", "boxes", "labels", "keypoints", "masks"]),
    "map": lambda s: s.map(lambda row: row | {"boxes": row["boxes"] + 1}),
    "fewer": lambda s: s.map(
        lambda row: {name: values[:1] for name, values in row.items()},
        keys=["boxes", "labels", "keypoints", "masks", "crowd"],
    ),
    "declared": lambda s: s.map(dict, keys=["labels"], schema={"labels": ((None,), "int64")}),
    "filter": lambda s: s.filter(lambda row: len(row["labels"]) > 0, keys=["labels"]),
    "cache": lambda s: s.cache(),
    "pickle": lambda s: pickle.loads(pickle.dumps(s)),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=list(DERIVED))
def test_roles_and_classes_survive(tmp_path, derive):
    source = from_coco(*write_coco(tmp_path), masks=True, keypoints=True)
    derived = derive(source)
    assert (derived.classes, derived.category_ids) == (source.classes, [2, 5, 10])
    for name in ("image", "boxes", "labels", "keypoints", "masks"):
        assert derived.schema[name] == source.schema[name]
        assert derived.schema[name].role is source.schema[name].role
    assert len(rows_of(Feed(derived, 2, seed=1), 2)["boxes"]) == 4


def test_keys_follow_the_annotations_and_the_photos_but_states_not_the_folder(tmp_path):
    def keys(folder, edit=lambda content: None):
        source = from_coco(*write_coco(tmp_path / folder, edit))
        return source.fingerprint, source.content_key()

    first = keys("a")
    source = from_coco(tmp_path / "a/photos", tmp_path / "a/objects.json")
    assert (source.fingerprint, source.content_key()) == first
    photo(tmp_path / "a/photos/30.jpg", orientation=3)
    assert source.content_key() != first[1]
    assert keys("b")[0] == first[0] != keys("b", one("annotations", 0, bbox=[2, 4, 8, 9]))[0]


def test_large_files_are_parsed_once_and_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(coco, "_WORTH_STORING", 0)
    paths = write_coco(tmp_path)
    source = from_coco(*paths, masks=True)
    assert b"counts" not in (pickled := pickle.dumps(source))
    with monkeypatch.context() as patch:
        patch.setattr(coco_json, "_document", None)
        assert read(from_coco(*paths, masks=True)) == read(pickle.loads(pickled)) == read(source)
    assert "keypoints" in from_coco(*paths, masks=True, keypoints=True).schema
    write_coco(tmp_path, one("annotations", 0, iscrowd=0))
    assert_right(from_coco(*paths, masks=True), crowd=[[False, False], [], [False]])


def test_the_stored_tables_of_version_1_open_and_equal_todays(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/objects_1", tmp_path / "index")
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    photos, path = write_coco(tmp_path)
    stored = annotated.Annotated("the fixture", ".", None, "coco")
    assert_right(stored)
    assert stored.category_ids == [2, 5, 10] and stored.schema["keypoints"].mirror == (0, 2, 1)
    today = coco_json.parse(File.at(path), str(photos), True, True).arrays
    assert today.keys() == stored._arrays.keys()
    for name in today.keys() - {"paths"}:
        np.testing.assert_array_equal(today[name], stored._arrays[name], name, strict=True)


def test_a_bucket_gives_what_the_local_copy_does(tmp_path, bucket):
    local = from_coco(*write_coco(tmp_path), masks=True)
    url = bucket.upload(tmp_path, "coco")
    remote = from_coco(
        f"{url}/photos/", f"{url}/objects.json", True, storage_options=bucket.options
    )
    assert read(pickle.loads(pickle.dumps(remote))) == read(local)
    assert remote.fingerprint == local.fingerprint and remote.content_key()
