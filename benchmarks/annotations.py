"""Opening annotations of the size of COCO's training set, beside pycocotools."""

import contextlib
import io
import json
import os
import shutil
import time
from collections.abc import Iterator
from unittest import mock

import numpy as np
from PIL import Image

import towerfeed
from benchmarks import probe
from benchmarks.measure import Figure, Settings, interleave

IMAGES, OBJECTS, CLASSES = 118_000, 860_000, 80
_SHAPES = 1000  # different polygons


def write_coco(folder: str, images: int, objects: int) -> None:
    """Entries with COCO's fields, and polygons of 27 corners on average. The photos are links."""
    rng = np.random.default_rng(0)
    os.makedirs(f"{folder}/photos")
    Image.new("RGB", (640, 480)).save(f"{folder}/photo.jpg")
    entries = []
    for number in range(images):
        os.symlink("../photo.jpg", f"{folder}/photos/{(name := f'{5 * number:012}.jpg')}")
        entries.append(
            {"license": 3, "file_name": name, "coco_url": f"http://example.org/train2017/{name}"}
            | {"height": 480, "width": 640, "date_captured": "2013-11-14 20:55:31"}
            | {"flickr_url": f"http://example.org/8429/{name}", "id": 5 * number}
        )
    shapes = [
        json.dumps(
            {
                "segmentation": [rng.uniform(0, 480, 2 * rng.integers(4, 51)).round(2).tolist()],
                "area": rng.uniform(0, 10**5),
                "iscrowd": 0,
                "bbox": rng.uniform(0, 240, 4).round(2).tolist(),
                "category_id": int(rng.integers(CLASSES)) + 1,
            },
            separators=(",", ": "),
        )[:-1]
        for _ in range(_SHAPES)
    ]
    categories = [{"id": number + 1, "name": f"class {number}"} for number in range(CLASSES)]
    with open(f"{folder}/instances.json", "w") as file:
        file.write(json.dumps({"images": entries, "categories": categories})[:-1])
        for number, row in enumerate(rng.integers(images, size=objects).tolist()):
            start = "," if number else ', "annotations": ['
            file.write(f'{start}{shapes[number % _SHAPES]},"image_id": {5 * row},"id": {number}}}')
        file.write("]}")


def _ours(folder: str) -> tuple[float, ...]:
    """Seconds, CPU seconds, and the process's MB of private memory, then and at the peak."""
    from_coco, start, cpu = towerfeed.from_coco, time.perf_counter(), time.process_time()
    source = from_coco(f"{folder}/photos", f"{folder}/instances.json", masks=True)
    times = time.perf_counter() - start, time.process_time() - cpu
    steps = towerfeed.Feed(source, 16, seed=1).numpy()
    next(steps)
    return *times, probe.megabytes("RssAnon"), probe.megabytes("VmHWM")


def _theirs(folder: str) -> tuple[float, ...]:
    from pycocotools.coco import COCO

    start, cpu = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        _held = COCO(f"{folder}/instances.json")
    times = time.perf_counter() - start, time.process_time() - cpu
    return *times, probe.megabytes("RssAnon"), probe.megabytes("VmHWM")


def annotations(work: str, settings: Settings) -> Iterator[Figure]:
    """Opening COCO's JSON with polygons, at the size of its training set, in a new process"""

    def first() -> tuple[float, ...]:
        shutil.rmtree(f"{folder}/cache", ignore_errors=True)
        return again()

    def again() -> tuple[float, ...]:
        return probe.in_a_new_process(_ours, folder, idle=None)

    def theirs() -> tuple[float, ...]:
        return probe.in_a_new_process(_theirs, folder, idle=None)

    folder = os.path.join(work, "annotations")
    try:
        write_coco(folder, settings.rows(IMAGES), settings.rows(OBJECTS))
        yield Figure("The file, MB", os.path.getsize(f"{folder}/instances.json") / 1e6)
        with mock.patch.dict(os.environ, TOWERFEED_CACHE=f"{folder}/cache"):
            runs = interleave({"first": first, "again": again, "theirs": theirs}, settings.rounds)
    finally:
        shutil.rmtree(folder)
    (seconds, cpu, _, peak), later, other = (run.T for run in runs.values())
    yield Figure("pycocotools, seconds", other[0])
    yield Figure("pycocotools, MB of private memory", other[2])
    yield Figure("The first time, seconds", seconds)
    yield Figure("The first time, MB at the peak", peak)
    yield Figure("The first time: pycocotools' seconds / ours", other[0] / seconds, at_least=1)
    yield Figure("The first time: pycocotools' CPU / ours", other[1] / cpu)
    yield Figure("From the cache, seconds", later[0], at_most=1)
    yield Figure("From the cache, CPU seconds", later[1])
    yield Figure("From the cache, MB of private memory at the first batch", later[2], at_most=200)
