"""The example of a detector, under torchrun, with gloo, on loopback."""

import json

import numpy as np
from pycocotools import mask

from tests.builders import png, save
from tests.support import ROOT, cluster
from tests.test_timm_recipe import RANK


def test_it_finds_a_painted_square_in_the_pixels_of_each_original(tmp_path):
    rng, right = np.random.default_rng(0), {}
    for split, count in ("train", 32), ("val", 7):
        images, objects = [], []
        for row in range(100, 100 + count):
            pixels, side = np.zeros((*rng.integers(100, 160, 2), 3), np.uint8), rng.integers(40, 56)
            (x, y), kind = rng.integers(0, 100 - side, 2).tolist(), row % 2
            pixels[y : y + side, x : x + side, kind] = 255
            save(tmp_path / f"{split}/{row}.png", png(pixels))
            images.append({"id": row, "file_name": f"{row}.png"})
            box = [x, y, int(side), int(side)]
            objects.append({"id": row, "image_id": row, "category_id": 5 + kind, "bbox": box})
        classes, right = [{"id": 5, "name": "red"}, {"id": 6, "name": "green"}], objects
        whole = {"images": images, "annotations": objects, "categories": classes}
        save(tmp_path / f"annotations/instances_{split}.json", json.dumps(whole).encode())
    (script := tmp_path / "rank.py").write_text(RANK.replace("timm_recipe", "detector"))
    flags = [str(script), f"--data={tmp_path}", "--size=48", "--batch_size=12"]
    jobs = [
        [2, *flags, "--steps=250", f"--output={tmp_path}/found.json"],
        [1, *flags, "--steps=2", "--recipe=ssd", f"--output={tmp_path}/ssd.json"],
    ]
    (out,) = cluster([ROOT / "tests/inputs/adapters/torch/launch.py", json.dumps(jobs)])
    for code, text in json.loads(out):
        assert not code and "the boxes of 7 of 7 images" in text, text
    found, overlaps = json.loads((tmp_path / "found.json").read_text()), []
    for each in right:
        best = max((f for f in found if f["image_id"] == each["id"]), key=lambda f: f["score"])
        assert best["category_id"] == each["category_id"]
        overlaps.append(mask.iou([best["bbox"]], [each["bbox"]], [0]).item())
    assert np.mean(overlaps) > 0.5
