"""Classifies short sounds from log-mel features, with SpecAugment, and tests on a fifth of them.

python examples/spoken_digits.py --data=spoken-digits

The data is a folder with one sub-folder a class, or Hugging Face's Parquet files with `audio` and
`label`, such as those of the Free Spoken Digit Dataset.
"""

import torch
from absl import flags
from torch import nn

import towerfeed
from towerfeed import transforms as T
from towerfeed.flags import program

DATA = flags.DEFINE_string(
    "data", None, "The folder of sounds, or of Parquet files.", required=True
)
EPOCHS = flags.DEFINE_integer("epochs", 40, "Passes over the training rows.", 1)
RATE, BANDS = 8000, 40


class Model(nn.Module):
    """Padding is zeroed before each layer, so no sound's result depends on those beside it."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        shapes = (BANDS, 1), (64, 2), (64, 3)
        self.layers = nn.ModuleList(nn.Conv1d(n, 64, 5, 1, 2 * gap, gap) for n, gap in shapes)
        self.head = nn.Linear(64, classes)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        x, real = batch["features"].mT, batch["features_mask"][:, None]
        kept = (x != 0) & real  # SpecAugment's zeros stay zeros, which is now the mean.
        x = (x - x.sum((1, 2), keepdim=True) / kept.sum((1, 2), keepdim=True).clamp(1)) * kept / 4
        for layer in self.layers:
            x = layer(x).relu() * real
        return self.head(x.amax(2))


def main() -> None:
    sounds = towerfeed.from_path(DATA.value)
    if not sounds.classes:
        raise ValueError("Training needs labels. Give --data one sub-folder for each class.")
    training, held_out = towerfeed.split(sounds, 0.2)
    features = [T.DecodeAudio(RATE), T.LogMel(RATE, 256, 80, BANDS), T.SpecAugment(2, 6, 2, 6)]
    recipe = [*features, T.PadSequences()]
    train = towerfeed.Feed(training, 16, seed=1, recipe=recipe, group_by="audio")
    test = train.for_evaluation(held_out)

    torch.manual_seed(1)
    model, loader = Model(len(sounds.classes)), train.torch(long=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, EPOCHS.value * len(loader))
    for _ in range(EPOCHS.value):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch["label"]).backward()
            optimizer.step()
            schedule.step()
    with torch.inference_mode():
        right = sum(((model(b).argmax(1) == b["label"]) * b["mask"]).sum() for b in test.torch())
    print(f"test accuracy {float(right) / test.num_examples:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
