"""PyTorch's usual input for three jobs, in a DataLoader with one worker a core.

    python media_peer.py detection SECONDS FOLDER
    python media_peer.py speech SECONDS FILE...
    python media_peer.py video SECONDS FILE...

Each job's class says what it does.
"""

import collections
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import common
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import io, tv_tensors
from torchvision.transforms import v2

SIDE = 640


class Coco(Dataset):
    """Large-scale jitter: a scale of 0.5 to 2, a crop, a flip, and empty boxes dropped."""

    shape = 16, 3, SIDE, SIDE

    def __init__(self, root: str) -> None:
        folder = Path(root)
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


class Speech(Dataset):
    """Sounds at 16 kHz as Whisper's features, by soundfile and transformers."""

    shape = 32, 80, 3000

    def __init__(self, *paths: str) -> None:
        import soundfile
        import transformers

        self._paths, self._read = paths, soundfile.read
        self._extract = transformers.WhisperFeatureExtractor()

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> Any:
        samples, rate = self._read(self._paths[row], dtype="float32")
        return self._extract(samples, sampling_rate=rate, return_tensors="pt").input_features[0], 0


class Clips(Dataset):
    """16 frames, every 4th, by torchcodec at its quickest, with one crop and flip."""

    shape = 4, 16, 3, 224, 224

    def __init__(self, *paths: str) -> None:
        from torchcodec.decoders import VideoDecoder

        self._paths, self._open = paths, VideoDecoder
        self._recipe = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> Any:
        video = self._open(self._paths[row], seek_mode="approximate", num_ffmpeg_threads=1)
        first = random.randrange(len(video) - 60)
        return self._recipe(video.get_frames_in_range(first, first + 61, 4).data), 0


def collate(rows: list[Any]) -> Any:
    """default_collate stacks straight into shared memory."""
    images = torch.utils.data.default_collate([row[0].as_subclass(torch.Tensor) for row in rows])
    return images, [row[1] for row in rows]


def main(job: str, seconds: str, *paths: str) -> None:
    data: Any = {"detection": Coco, "speech": Speech, "video": Clips}[job](*paths)
    endless, workers = RandomSampler(data, num_samples=10**7), len(os.sched_getaffinity(0))
    batches: Any = iter(
        DataLoader(data, data.shape[0], sampler=endless, num_workers=workers, collate_fn=collate)
    )
    assert next(batches)[0].shape == data.shape
    common.rate(batches, 2 * common.WARMUP_SECONDS)
    rate = round(common.rate(batches, float(seconds)), 1)
    print(json.dumps({"peer": "pytorch", "workload": job, "rows_per_s": rate}))


if __name__ == "__main__":
    main(*sys.argv[1:])
