"""A detector's input, end to end through `feed.numpy()`, beside torchvision's v2 in a DataLoader.

Both read each photo's file from the system's page cache, and decode it, every time that it comes.
"""

import collections
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import towerfeed
from benchmarks import media, photos
from benchmarks.measure import Figure, Rate, Settings, interleave
from towerfeed import transforms as T

BATCH, SIDE = 16, 640
_ANNOTATIONS = "annotations/instances_val2017.json"
_LEAST_ROWS = 5000
_OBJECTS = 7  # an image, as in COCO


def _recipes() -> dict[str, list[towerfeed.Step]]:
    """The first is the peer's job."""
    jitter = [T.ScaleJitter((SIDE, SIDE), (0.5, 2)), T.RandomCrop(SIDE, pad_if_needed=True)]
    ssd = [T.RandomPhotometricDistort(), T.RandomZoomOut(), T.RandomIoUCrop(), T.Resize((300, 300))]
    last = [T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes()]
    return {"large-scale jitter": [*jitter, *last], "SSD's recipe": [*ssd, *last]}


def _made_up(work: str, settings: Settings) -> Path:
    """The photos of the photo sections, laid out as COCO's are, with random boxes."""
    folder, rng = Path(work, "made-up-coco"), np.random.default_rng(0)
    (folder / _ANNOTATIONS).parent.mkdir(parents=True)
    (folder / "val2017").symlink_to(root := os.path.abspath(photos.folder_of(work, settings)))
    images, objects = [], list[Any]()
    for number, path in enumerate(photos.paths_in(root)):
        images.append({"id": number, "file_name": os.path.relpath(path, root)})
        with Image.open(path) as image:
            boxes = rng.uniform(0.02, 0.5, (_OBJECTS, 4)) * (image.size * 2)
        objects += [{"image_id": number, "category_id": 1, "bbox": box} for box in boxes.tolist()]
    listed = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "thing"}]}
    (folder / _ANNOTATIONS).write_text(json.dumps(listed))
    return folder


def _source(folder: Path, work: str, settings: Settings) -> towerfeed.Source:
    """A few photos are listed many times, so that they are read as a real set's are."""
    listed, own = json.loads((folder / _ANNOTATIONS).read_text()), collections.defaultdict(list)
    for each in listed["annotations"]:
        own[each["image_id"]].append(each)
    images = listed["images"] * -(-settings.rows(_LEAST_ROWS) // len(listed["images"]))
    listed["images"] = [image | {"id": row} for row, image in enumerate(images)]
    objects = [(row, each) for row, image in enumerate(images) for each in own[image["id"]]]
    listed["annotations"] = [
        each | {"id": number, "image_id": row} for number, (row, each) in enumerate(objects)
    ]
    (path := Path(work, "listed-coco.json")).write_text(json.dumps(listed))
    return towerfeed.from_coco(folder / "val2017", path)


def detection(work: str, settings: Settings) -> Iterator[Figure]:
    """Photos with their boxes: images a second at batch 16, and ratios"""
    folder = Path(settings.coco) if settings.coco else _made_up(work, settings)
    source = _source(folder, work, settings)
    peer = media.peer("torchvision", "detection", [str(folder)], settings)
    ours = {
        name: Rate(towerfeed.Feed(source, BATCH, seed=1, recipe=recipe).numpy(), BATCH, settings)
        for name, recipe in _recipes().items()
    }
    rates = interleave({**ours, **peer}, settings.rounds)
    for name, contender in ours.items():
        yield Figure(f"{name}, towerfeed", rates[name])
        yield Figure(f"{name}, CPU µs an image", contender.cpu)
    for name in peer:
        yield Figure(f"large-scale jitter, {name}", rates[name])
        yield Figure(f"towerfeed / {name}", rates["large-scale jitter"] / rates[name], at_least=3)
