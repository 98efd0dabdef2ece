"""Trains a small detector, and evaluates it at full size, on each image once.

torchrun --nproc-per-node=8 examples/detector.py --format=yolo --data=coco8
torchrun --nproc-per-node=8 examples/detector.py --format=coco --data=coco --recipe=ssd

It writes the boxes that it finds, in the original pictures' pixels, as COCO's results are written.
The network is a small stand-in, which predicts a class and a box at each object's centre.
"""

import json
import os
from typing import Any

import torch
import torch.distributed as distributed
from absl import flags
from torch import nn
from torch.nn import functional

import towerfeed
from towerfeed import transforms as T
from towerfeed.flags import program

STRIDE, MOST_BOXES = 8, 100
NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), layout="CHW")

DATA = flags.DEFINE_string("data", None, "The data set's folder.", required=True)
FORMAT = flags.DEFINE_enum("format", "coco", ["coco", "yolo", "voc"], "Its layout.")
TRAIN = flags.DEFINE_string("train", "train", "The training split, such as train2017.")
TEST = flags.DEFINE_string("test", "val", "The test split, such as val2017.")
RECIPE = flags.DEFINE_enum("recipe", "jitter", ["jitter", "ssd"], "Large-scale jitter, or SSD's.")
SIZE = flags.DEFINE_integer("size", 512, "The side of a training image.", 32)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Images in a step, over all ranks.")
STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", 0)
OUTPUT = flags.DEFINE_string("output", "detections.json", "Where to write the boxes.")


def open_split(split: str) -> towerfeed.Source:
    if FORMAT.value == "coco":
        annotations = f"{DATA.value}/annotations/instances_{split}.json"
        return towerfeed.from_coco(f"{DATA.value}/{split}", annotations)
    reader = towerfeed.from_yolo if FORMAT.value == "yolo" else towerfeed.from_voc
    return reader(DATA.value, split)


def recipes(size: int) -> tuple[list[Any], list[Any]]:
    """The steps for training, and those for evaluation."""
    jitter = [T.ScaleJitter((size, size), (0.5, 2)), T.RandomCrop(size, pad_if_needed=True)]
    ssd = [T.RandomPhotometricDistort(), T.RandomZoomOut(), T.RandomIoUCrop(), T.Resize([size] * 2)]
    last = [T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes(), NORMALIZE]
    whole = [T.Resize(None, max_size=size), NORMALIZE, T.PadImages(multiple=STRIDE)]
    return [*(ssd if RECIPE.value == "ssd" else jitter), *last], whole


def network(classes: int) -> nn.Module:
    """At each cell: a score for each class, and the log of the distances to a box's four sides."""
    layers, width = list[nn.Module](), 3
    for stride, dilation in (2, 1), (2, 1), (2, 1), (1, 2), (1, 4):
        layers += [nn.Conv2d(width, width := 32, 3, stride, dilation, dilation), nn.ReLU()]
    nn.init.constant_((head := nn.Conv2d(width, classes + 4, 1)).bias[:classes], -3)
    return nn.Sequential(*layers, head)


def centres(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (torch.stack([x, y], 1) + 0.5) * STRIDE


def loss(out: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
    boxes, labels, offsets = batch["boxes"].values, batch["labels"].values, batch["boxes"].offsets
    rows = torch.arange(len(out), device=out.device).repeat_interleave(offsets.diff())
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / (2 * STRIDE)).long().T
    scores, wanted = out[:, :-4], torch.zeros_like(out[:, :-4])
    wanted[rows, labels, y, x] = 1
    sides = torch.cat([centres(y, x) - boxes[:, :2], boxes[:, 2:] - centres(y, x)], 1)
    total = functional.binary_cross_entropy_with_logits(scores, wanted, reduction="sum")
    total += (out[rows, -4:, y, x] - (sides.clamp(1) / STRIDE).log()).abs().sum()
    return total / max(1, len(boxes))


def detections(out: torch.Tensor, batch: dict[str, Any], row: int, ids: Any) -> list[Any]:
    """One image's boxes, taken from the resized picture back to the original."""
    size, original = batch["image_size"][row], batch["original_size"][row]
    height, width = (-(-size // STRIDE)).tolist()  # The cells past these are padding.
    scores, sides = out[row, :-4, :height, :width].sigmoid(), out[row, -4:].exp() * STRIDE
    peaks = scores * (scores == functional.max_pool2d(scores, 3, 1, 1))
    best, places = peaks.flatten().topk(min(MOST_BOXES, int(peaks.count_nonzero())))
    labels, y, x = torch.unravel_index(places, peaks.shape)
    near, far = centres(y, x) - sides[:2, y, x].T, centres(y, x) + sides[2:, y, x].T
    near, far = (torch.minimum(corner.clamp(0), size.flip(0)) for corner in (near, far))
    boxes = torch.cat([near, far - near], 1) * (original / size).flip(0).repeat(2)
    image = batch["image_id"][row]
    image = image.decode() if isinstance(image, bytes) else int(image)
    return [
        {"image_id": image, "category_id": ids[label], "bbox": box, "score": score}
        for label, box, score in zip(labels.tolist(), boxes.tolist(), best.tolist(), strict=True)
    ]


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("Start this with torchrun. See --help.")
    gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if gpus else "gloo")
    source, (training, whole) = open_split(TRAIN.value), recipes(SIZE.value // STRIDE * STRIDE)
    train = towerfeed.Feed(source, BATCH_SIZE.value, seed=1, recipe=training)
    test = train.for_evaluation(open_split(TEST.value), recipe=whole)
    classes = len(source.classes or ())

    torch.manual_seed(1)
    model = network(classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    parallel, loader = nn.parallel.DistributedDataParallel(model), train.torch(device)
    while loader.step < STEPS.value:
        for batch in loader:
            optimizer.zero_grad()
            loss(parallel(batch["image"]), batch).backward()
            optimizer.step()
            if loader.step == STEPS.value:
                break
    del parallel  # If it outlives the process group, PyTorch may deadlock in stopping gloo.

    mine, ids = [], source.category_ids or range(classes)
    with torch.inference_mode():
        for batch in test.torch(device):
            out = model(batch["image"])
            mine += [detections(out, batch, row, ids) for row in batch["mask"].nonzero()[:, 0]]
    ranks: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(ranks, mine)
    if distributed.get_rank() == 0:
        images = [image for rank in ranks for image in rank]
        with open(OUTPUT.value, "w") as file:
            json.dump([box for image in images for box in image], file)
        print(f"wrote the boxes of {len(images)} of {test.num_examples} images to {OUTPUT.value}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    program.run(main, __doc__)
