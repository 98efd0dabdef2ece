"""A LightningModule that notes the rows it sees. As a program, it trains on each rank."""

import json
import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.inputs.adapters.feeds import numbers


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(())), [], []

    def training_step(self, batch):
        self.trained += batch["index"].tolist()
        return ((self.weight - batch["x"]) ** 2).mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += batch["index"][batch["mask"] > 0].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"num_sanity_val_steps": 0, "enable_checkpointing": bool(callbacks)} | options
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet, **options)


if __name__ == "__main__":
    folder, name, *resume = sys.argv[1:]
    model, saver = Recorder(), ModelCheckpoint(folder, "{step}", every_n_train_steps=4)
    loaders = numbers(24).torch(), numbers(13, evaluate=True).torch()  # No process group yet.
    options = {"devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp", "max_epochs": 2}
    fitter = trainer([] if resume else [saver], num_sanity_val_steps=2, **options)
    fitter.fit(model, *loaders, ckpt_path=next(iter(resume), None))
    with open(f"{folder}/{name}-{fitter.global_rank}.json", "w") as file:
        json.dump([model.trained, model.validated], file)
