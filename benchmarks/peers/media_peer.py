"""A detector's input from torchvision's v2, in a DataLoader with one worker a core.

    python media_peer.py detection SECONDS FOLDER

FOLDER holds val2017/ and annotations/instances_val2017.json. The job is large-scale jitter: a
scale of 0.5 to 2 towards 640, a crop to 640 x 640 that pads if needed, a flip, and empty boxes
dropped. Batches are 16 uint8 images, with a list of their targets.
"""

import collections
import json
import os
import sys
from pathlib import Path
from typing import Any

import common
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import io, tv_tensors
from torchvision.transforms import v2

BATCH, SIDE = 16, 640


class Coco(Dataset):
    def __init__(self, folder: Path) -> None:
        listed = json.loads((folder / "annotations/instances_val2017.json").read_text())
        objects = collections.defaultdict(list)
        for each in listed["annotations"]:
            objects[each["image_id"]].append(each)
        self._rows = [
            (str(folder / "val2017" / image["file_name"]), objects[image["id"]])
            for image in listed["images"]
        ]
        self._recipe = v2.Compose(
            [
                v2.ScaleJitter((SIDE, SIDE), (0.5, 2.0)),
                v2.RandomCrop(SIDE, pad_if_needed=True),
                v2.RandomHorizontalFlip(),
                v2.ConvertBoundingBoxFormat("XYXY"),
                v2.SanitizeBoundingBoxes(),
            ]
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        path, objects = self._rows[row]
        image = tv_tensors.Image(io.decode_image(path, "RGB"))
        boxes = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 4)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.shape[1:]),
            "labels": torch.tensor([each["category_id"] for each in objects]),
        }
        return self._recipe(image, target)


def collate(rows: list[Any]) -> Any:
    """default_collate stacks straight into shared memory."""
    images = torch.utils.data.default_collate([row[0].as_subclass(torch.Tensor) for row in rows])
    return images, [row[1] for row in rows]


def main(job: str, seconds: str, folder: str) -> None:
    data = {"detection": Coco}[job](Path(folder))
    endless, workers = RandomSampler(data, num_samples=10**7), len(os.sched_getaffinity(0))
    batches: Any = iter(
        DataLoader(data, BATCH, sampler=endless, num_workers=workers, collate_fn=collate)
    )
    assert next(batches)[0].shape == (BATCH, 3, SIDE, SIDE)
    common.rate(batches, 2 * common.WARMUP_SECONDS)
    rate = round(common.rate(batches, float(seconds)), 1)
    print(json.dumps({"peer": "pytorch", "workload": job, "rows_per_s": rate}))


if __name__ == "__main__":
    main(*sys.argv[1:])
