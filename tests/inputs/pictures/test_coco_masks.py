import json

import numpy as np
import pytest
from pycocotools import mask as coco

from towerfeed.inputs.pictures.coco_masks import decode

SIZE = 37, 53


def text(value):
    return json.dumps(value).encode()


def test_polygons_equal_pycocotools_also_past_the_edges():
    rng = np.random.default_rng(0)
    for _ in range(40):
        polygons = [rng.uniform(-20, 70, 2 * n).tolist() for n in rng.integers(3, 9, 3)]
        right = coco.decode(coco.merge(coco.frPyObjects(polygons, *SIZE)))
        assert np.array_equal(decode(text(polygons), SIZE), right)


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.998, 1])
def test_both_kinds_of_run_lengths_give_the_mask_back(share):
    mask = np.asfortranarray(np.random.default_rng(1).random(SIZE) < share, np.uint8)
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    plain = np.diff([0, *changes, mask.size]).tolist()
    for counts in plain, coco.encode(mask)["counts"].decode():
        assert np.array_equal(decode(text({"size": SIZE, "counts": counts}), SIZE), mask)


@pytest.mark.parametrize("polygons", [[], [[]], [[1, 2, 30, 40]]])
def test_polygons_of_under_three_points_are_empty(polygons):
    assert not decode(text(polygons), SIZE).any()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"size": [53, 37], "counts": [37 * 53]}, r"its size is \(53, 37\)"),
        ({"size": SIZE, "counts": [5, 10**9]}, "do not add up"),
        ({"size": SIZE, "counts": [-1, 37 * 53 + 1]}, "do not add up"),
        ({"size": SIZE, "counts": []}, "do not add up"),
        ({"size": SIZE, "counts": "55"}, "do not add up"),
        ({"size": SIZE, "counts": "5P"}, "not compressed run lengths"),
        ({"size": SIZE, "counts": "5 ~"}, "not compressed run lengths"),
        ({"size": SIZE, "counts": ""}, "not compressed run lengths"),
        ({"size": SIZE, "counts": [10**30]}, "not the JSON"),
        ({"counts": [1]}, "not the JSON"),
        ([1, 2, 3, 4, 5, 6], "not the JSON"),
        (None, "not the JSON"),
        ([[0, 0, 1, 1, float("nan"), 3]], "not finite"),
        ([[0, 0, 1, 1, 1e12, 3]], "not finite, or past"),
        ([[0, 0, 1e6, 1, 0, 3]], "outline is longer"),
    ],
)
def test_damaged_ones_are_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        decode(text(value), SIZE)
