"""Trains on folders of photos with the input and loss of ResNet strikes back (a1, a2) or DeiT.

torchrun --nproc-per-node=8 examples/timm_recipe.py --train=D/train --test=D/val --recipe=a2

Run it again, on any number of ranks, and it resumes. The network and the optimiser are small
stand-ins. For the published results, take timm's, with the paper's schedule.
"""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from absl import flags
from torch import nn

import towerfeed
from towerfeed import transforms as T
from towerfeed.flags import program


class Settings(NamedTuple):
    """The flags of timm's train.py. All three recipes have --cutmix 1 and --aug-repeats 3."""

    aa: str
    train_interpolation: str
    reprob: float
    mixup: float
    smoothing: float
    bce_loss: bool
    crop_pct: float


RECIPES = {
    "a1": Settings("rand-m7-mstd0.5-inc1", "random", 0, 0.2, 0.1, True, 0.95),
    "a2": Settings("rand-m7-mstd0.5-inc1", "random", 0, 0.1, 0, True, 0.95),
    "deit": Settings("rand-m9-mstd0.5-inc1", "bicubic", 0.25, 0.8, 0.1, False, 0.875),
}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BCE_TARGET_THRESH = 0.2

TRAIN = flags.DEFINE_string("train", None, "The folder of training photos.", required=True)
TEST = flags.DEFINE_string("test", None, "The folder of test photos.", required=True)
RECIPE = flags.DEFINE_enum("recipe", "a2", list(RECIPES), "Whose input and loss to take.")
SIZE = flags.DEFINE_integer("size", 224, "The side of the crop.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 256, "Photos in a step, over all ranks.")
EPOCHS = flags.DEFINE_integer("epochs", 3, "Epochs in all, over every restart.", 0)
FOLDER = flags.DEFINE_string("checkpoint_dir", "timm_recipe_run", "A folder that all ranks see.")
EVERY = flags.DEFINE_integer("save_every", 100, "Steps between checkpoints.", 1)


def recipes(settings: Settings, size: int, classes: int) -> tuple[list[Any], list[Any]]:
    """The steps for training, and those for evaluation."""
    crop: Any = T.RandomResizedCrop(size, interpolation="bicubic", crop_pct=settings.crop_pct)
    normalize = T.Normalize(MEAN, STD, layout="CHW")
    evaluation = [crop, normalize]  # There the crop takes the centre, by crop_pct.
    if settings.train_interpolation == "random":
        crop = T.RandomChoice([T.RandomResizedCrop(size, interpolation="bilinear"), crop])
    training = [
        crop,
        T.RandomHorizontalFlip(),
        T.RandAugment.timm(settings.aa, interpolation=settings.train_interpolation),
        normalize,
        T.RandomErasing(settings.reprob, (0.02, 1 / 3), (0.3, 1 / 0.3), value="random"),
        T.RandomChoice([T.MixUp(settings.mixup, classes), T.CutMix(1.0, classes)]),
    ]
    return training, evaluation


def loss(settings: Settings, logits: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
    target = mixed * (1 - settings.smoothing) + settings.smoothing / mixed.shape[1]
    if settings.bce_loss:  # Each class with a large enough share counts as present.
        present = (target > BCE_TARGET_THRESH).float()
        return nn.functional.binary_cross_entropy_with_logits(logits, present)
    return nn.functional.cross_entropy(logits, target)


def network(classes: int) -> nn.Module:
    layers = [nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("Start this with torchrun. See --help.")
    gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if gpus else "gloo")
    settings, photos = RECIPES[RECIPE.value], towerfeed.from_images(TRAIN.value)
    if not photos.classes:
        raise ValueError("Training needs labels. Give --train one sub-folder for each class.")
    training, evaluation = recipes(settings, SIZE.value, len(photos.classes))
    train = towerfeed.Feed(photos, BATCH_SIZE.value, seed=1, recipe=training, repeats=3)
    held_out = towerfeed.from_images(TEST.value, classes=photos.classes)
    test = train.for_evaluation(held_out, recipe=evaluation)

    torch.manual_seed(1)
    model = network(len(photos.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.02)
    loader = train.torch(device)
    checkpoint = towerfeed.Checkpoint(FOLDER.value, train, [model, optimizer, loader])
    parallel = nn.parallel.DistributedDataParallel(model)
    leads = distributed.get_rank() == 0
    if leads:
        print(f"starting after step {loader.step}")
    for _ in range(loader.epoch, EPOCHS.value):
        for batch in loader:
            optimizer.zero_grad()
            loss(settings, parallel(batch["image"]), batch["label"]).backward()
            optimizer.step()
            if leads and (loader.step % EVERY.value == 0 or loader.step % len(loader) == 0):
                checkpoint.save(step=loader.step)
    del parallel  # If it outlives the process group, PyTorch may deadlock in stopping gloo.

    model.eval()
    right = torch.zeros((), dtype=torch.int64, device=device)
    with torch.inference_mode():
        for batch in test.torch(device):
            right += (model(batch["image"]).argmax(1) == batch["label"])[batch["mask"] > 0].sum()
    distributed.all_reduce(right)
    if leads:
        total = test.num_examples
        print(f"step {loader.step}: test accuracy {int(right) / total:.4f} on {total} examples")
    distributed.destroy_process_group()


if __name__ == "__main__":
    program.run(main, __doc__)
