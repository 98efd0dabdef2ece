import json

import numpy as np
import pytest
from PIL import Image

from tests.annotated_files import RIGHT, write_coco
from tests.builders import png
from tests.contract import plain
from tests.support import ROOT, everything
from towerfeed import (
    Column,
    DataError,
    Feed,
    from_arrays,
    from_json,
    from_records,
    transforms,
    write_records,
)
from towerfeed.datasets.detection.coco import from_coco
from towerfeed.inputs.columns.schema import Role
from towerfeed.inputs.columns.text import objects
from towerfeed.inputs.pictures import coco_masks, picture
from towerfeed.inputs.records import manifest
from towerfeed.inputs.sources.source import Table

FIXTURE = ROOT / "tests/fixtures/format_3"


@pytest.fixture
def coco(tmp_path):
    return from_coco(*write_coco(tmp_path / "coco"), masks=True, keypoints=True)


def document(folder):
    return json.loads((folder / manifest.FILE_NAME).read_text())


def assert_declares_the_same(source, right):
    assert source.schema == right.schema
    assert [c.role for c in source.schema.values()] == [c.role for c in right.schema.values()]
    assert (source.classes, source.category_ids) == (right.classes, right.category_ids)


def test_roles_padding_mirror_and_ids_are_kept_also_beside_a_later_table(tmp_path, coco):
    write_records(coco, tmp_path / "out")
    write_records(from_arrays({"x": np.arange(3)}), tmp_path / "out", name="plain")
    assert document(tmp_path / "out")["format_version"] == 3
    assert "version" not in document(tmp_path / "out")["tables"]["plain"]
    for source in (from_records(tmp_path / "out", "data"), from_records(FIXTURE)):
        assert_declares_the_same(source, coco)
        found = everything(source)
        assert {name: plain(found[name]) for name in RIGHT} == RIGHT
        assert plain(found["masks"]) == plain(everything(coco)["masks"])


def test_without_roles_the_format_is_2_and_the_fingerprint_the_same(tmp_path, coco):
    schema = {name: Column(c.shape, c.dtype) for name, c in coco.schema.items()}
    write_records(Table(everything(coco), schema), tmp_path / "bare")
    write_records(coco, tmp_path / "roles")
    bare, roles = (document(tmp_path / name) for name in ("bare", "roles"))
    assert bare["format_version"] == 2 and "role" not in json.dumps(bare)
    assert bare["tables"]["data"]["fingerprint"] == roles["tables"]["data"]["fingerprint"]


def test_a_column_of_json_text_stays_one(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": "a"}\n{"x": [1]}\n')
    write_records(from_json(tmp_path / "a.jsonl"), tmp_path / "out")
    assert from_records(tmp_path / "out").schema["x"].role is Role.JSON


@pytest.mark.parametrize("edit", [("[0, 2, 1]", "[0, 2, 9]"), ('"role": "boxes"', '"role": "x"')])
def test_a_manifest_with_senseless_declarations_is_refused(tmp_path, edit):
    edited = json.loads(json.dumps(document(FIXTURE)).replace(*edit))
    edited["checksum"] = manifest.checksum(edited["tables"])
    (tmp_path / manifest.FILE_NAME).write_text(json.dumps(edited))
    with pytest.raises(DataError, match="is damaged"):
        from_records(tmp_path)


def test_max_side_scales_what_follows_the_image(tmp_path, coco):
    write_records(coco, tmp_path / "out", max_side=10)
    assert_declares_the_same(source := from_records(tmp_path / "out"), coco)
    found = everything(source)
    sizes = [picture.size(data) for data in found["image"]]
    assert sizes == [(5, 10), (10, 8), (10, 10)]
    assert plain(found["original_size"]) == RIGHT["original_size"]
    assert plain(found["boxes"]) == [
        [[2, 1, 6, 4], [0, 0, 0.625, 0.75]],
        [],
        [[1.25, 2.5, 6.25, 7.5]],
    ]
    assert found["keypoints"][0][0].tolist() == [[2.25, 1.25, 2], [2.5, 1.5, 1], [0, 0, 0]]
    painted = np.zeros((5, 10), np.uint8)
    painted[1:4, 2:6] = 1
    np.testing.assert_array_equal(coco_masks.decode(found["masks"][0][0], sizes[0]), painted)
    whole = np.zeros((16, 16), np.uint8)
    whole[4:12, 2:10] = 1
    shrunk = coco_masks.decode(found["masks"][2][0], sizes[2])
    np.testing.assert_array_equal(
        shrunk, Image.fromarray(whole).resize((10, 10), Image.Resampling.NEAREST)
    )


def test_max_side_names_the_photo_of_a_bad_mask(tmp_path):
    paths = write_coco(tmp_path, lambda c: c["annotations"][0]["segmentation"].update(counts=[3]))
    with pytest.raises(DataError, match=r"12\.jpg \(row 2\).*do not add up"):
        write_records(from_coco(*paths, masks=True), tmp_path / "out", max_side=10)


def test_max_side_shrinks_every_declared_mask_and_warns_of_other_boxes(tmp_path, coco):
    files = objects([png(np.ones(size, np.uint8)) for size in RIGHT["original_size"]])
    masks = Table({"a": files, "b": files}, dict.fromkeys("ab", Column((), bytes, role=Role.MASK)))
    source = coco.with_columns(masks).with_columns({"objects/bbox": np.ones((3, 4))})
    with pytest.warns(UserWarning, match="but not 'objects/bbox'"):
        write_records(source, tmp_path / "out", max_side=10)
    found = from_records(tmp_path / "out").read([0])
    assert {picture.size(found[name][0]) for name in ("image", "a", "b")} == {(5, 10)}


def test_steps_move_the_objects_of_records_as_those_of_their_source(tmp_path, coco):
    write_records(coco, tmp_path / "out")
    recipe = [transforms.RandomHorizontalFlip(1.0), transforms.Resize((20, 40))]
    for source in (coco, from_records(tmp_path / "out"), coco.cache(tmp_path / "cache")):
        batch = next(Feed(source, 3, seed=1, shuffle=False, recipe=recipe).numpy())
        assert batch["boxes"][0][0].tolist() == [16, 4, 32, 16]
        assert batch["keypoints"][0][0, :, 2].tolist() == [2, 0, 1]
        assert batch["masks"][0][0, 4:16, 16:32].all() and batch["masks"][0][0].sum() == 12 * 16
