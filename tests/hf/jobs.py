"""What each rank does under torchrun: jobs.py FOLDER NAME [the NAME of an earlier run].

Rank 0 writes the results to FOLDER/NAME.json. With a second name, it only resumes that run.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator

import towerfeed
from tests.hf import models
from towerfeed import hf
from towerfeed.transforms import PadSequences

EPOCHS, ACCUMULATED, SAVED = 2, 3, 5  # An epoch is 10 micro-steps, or 4 updates.
BROKEN = [0, 1, 8, 9, 10, 11, 14]  # In steps of 4: a rank's first slice, a whole step, and a row.
EVALUATIONS = {
    "even": (8, {}),
    "one step": (80, {}),
    "lanes": (12, {"lanes": 4}),
    "grouped": (6, {"group_by_length": "input_ids"}),
}


def training_feed():
    return towerfeed.Feed(models.chats(), 4, seed=1)


def with_trainer(folder, resume=None, dropout=0.0):
    model = models.model(dropout=dropout)
    options = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": ACCUMULATED}
    args = models.arguments(folder, save_strategy="steps", save_steps=SAVED, **options)
    hf.Trainer(model, args, train_dataset=training_feed()).train(resume and str(resume))
    return models.weights(model).tolist()


def with_masked_rows(folder, kind, source):
    model, feed = models.model(kind), models.with_broken_rows(source, BROKEN, 4, shuffle=False)
    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "lr_scheduler_type": "constant"}
    trainer = hf.Trainer(model, models.arguments(folder, **options), train_dataset=feed)
    trainer.train()
    return models.weights(model).tolist(), [log["loss"] for log in trainer.state.log_history[:2]]


def evaluated(folder, kind, source, pack=False):
    seen, results = [], {}

    def note(found):
        seen.append([len(each) for each in found])
        return {}

    args = models.arguments(folder, include_for_metrics=["inputs", "loss"])
    trainer = hf.Trainer(models.model(kind), args, compute_metrics=note)
    for name, (size, options) in EVALUATIONS.items():
        if not pack or name != "grouped":
            recipe = None if pack else PadSequences()
            feed = towerfeed.Feed(source, size, evaluate=True, recipe=recipe, **options)
            output = trainer.predict(feed)
            first = output.predictions.reshape(len(output.predictions), -1)[:, 0].tolist()
            results[name] = output.metrics["test_loss"], seen.pop(), first
    return results


def with_accelerate(folder, resume=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    model = models.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
    early, late = (torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9) for _ in range(2))
    model, optimizer, early = accelerator.prepare(model, optimizer, early)
    loader = hf.prepare(accelerator, training_feed(), collate=hf.causal_lm)
    loader, late = accelerator.prepare(loader, late)
    if resume:
        accelerator.load_state(resume)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                count = 20 / accelerator.num_processes
                accelerator.backward(model(**batch, num_items_in_batch=count).loss)
                for each in optimizer, early, late:
                    each.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and late.scheduler.last_epoch == SAVED:
                accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return models.weights(model).tolist(), early.scheduler.last_epoch, late.scheduler.last_epoch


def gathered():
    accelerator, results = Accelerator(cpu=True), {}
    for name, (size, options) in EVALUATIONS.items():
        feed = towerfeed.Feed(models.chats(), size, evaluate=True, **options)
        loader = hf.prepare(accelerator, feed, collate=lambda batch: batch["index"])
        tensors, objects, means = results[name] = [], [], []
        for index in loader:
            tensors += accelerator.gather_for_metrics({"a": (index[:, None],)})["a"][0].tolist()
            objects += accelerator.gather_for_metrics(list(map(str, index.tolist())))
            means += accelerator.gather_for_metrics(index[loader.mask > 0].float().mean()).tolist()
    ordinary = accelerator.prepare(torch.utils.data.DataLoader(range(37), 4))
    return results, [row for x in ordinary for row in accelerator.gather_for_metrics(x).tolist()]


def main(folder, name, earlier=None):
    own, results = Path(folder, name), {}
    if not earlier:
        results = {
            "trainer": with_trainer(own / "trainer"),
            "dropout": with_trainer(own / "dropout", dropout=0.3),
            "masked chats": with_masked_rows(own, "llama", models.chats()),
            "masked reviews": with_masked_rows(own, "classifier", models.reviews()),
            "chats": evaluated(own, "gpt2", models.chats()),
            "reviews": evaluated(own, "classifier", models.reviews()),
            "tags": evaluated(own, "tagger", models.chats()),
            "packed": evaluated(own, "llama", towerfeed.pack(models.chats(), 16, True), True),
            "accelerate": with_accelerate(own / "accelerate"),
            "gathered": gathered(),
        }
        checkpoint = own / f"dropout/checkpoint-{SAVED}"
        results["dropout resumed"] = with_trainer(own / "again", checkpoint, 0.3)
    saved = Path(folder, earlier or name)
    results["trainer resumed"] = with_trainer(own / "again", saved / f"trainer/checkpoint-{SAVED}")
    results["accelerate resumed"] = with_accelerate(own / "again", saved / "accelerate")
    if Accelerator(cpu=True).is_main_process:
        own.with_suffix(".json").write_text(json.dumps(results))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
