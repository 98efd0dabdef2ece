"""Trainer in one process."""

import json
import shutil
import types
import weakref

import numpy as np
import pytest
import torch
import transformers

import towerfeed
from tests.hf import models
from towerfeed import hf

IDS, LABELS = models.documents()


@pytest.fixture
def make(tmp_path):
    def trainer(train=None, test=None, model=None, collate=None, allow=(), **options):
        args = models.arguments(tmp_path, **options)
        return hf.Trainer(model or models.model(), args, collate, train, test, allow=allow)

    return trainer


def evaluation(source, size=8, **options):
    return towerfeed.Feed(source, size, evaluate=True, **options)


def packed(size=4):
    return towerfeed.Feed(towerfeed.pack(models.chats(), 16, whole=True), size, seed=1)


class Noting:
    """A collator that notes the rows on which a model is trained."""

    def __init__(self, model):
        self.rows = []
        model.register_forward_pre_hook(self.note, with_kwargs=True)

    def __call__(self, batch):
        return hf.causal_lm(batch) | {"rows": torch.stack([batch["part"], batch["index"]], 1)}

    def note(self, model, arguments, inputs):
        self.rows += inputs.pop("rows").tolist()
        return arguments, inputs


def test_a_dict_of_feeds_and_ordinary_data_sets(make):
    rows = np.arange(48).reshape(8, 6)
    ordinary = [{"input_ids": row, "labels": row} for row in rows]
    shard = evaluation(models.chats(), eval_shard="1/3")
    tests = {"all": evaluation(models.chats()), "ordinary": ordinary, "shard": shard}
    trainer = make(towerfeed.Feed(models.chats(), 8, seed=1), tests, eval_strategy="epoch")
    trainer.train()
    assert trainer.state.global_step == 15 and trainer.state.epoch == 3
    assert sum("eval_all_loss" in log for log in trainer.state.log_history) == 3
    found, model = trainer.evaluate(), trainer.model
    right = {"all": (IDS, LABELS), "ordinary": (rows, rows), "shard": (IDS[12:24], LABELS[12:24])}
    for name, data in right.items():
        loss = models.one_by_one(model, *data).item()
        assert found[f"eval_{name}_loss"] == pytest.approx(loss, 1e-5)
    assert trainer.evaluate("all")["eval_loss"] == found["eval_all_loss"]


def test_on_an_ordinary_data_set_it_is_the_ordinary_trainer(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in np.arange(48).reshape(12, 4)]
    options = {"per_device_train_batch_size": 2, "max_steps": 4, "save_strategy": "steps"}
    args = models.arguments(tmp_path, save_steps=3, **options)
    theirs = transformers.Trainer(models.model(), args, train_dataset=rows)
    theirs.train()
    for checkpoint in str(tmp_path / "checkpoint-3"), None:
        ours = hf.Trainer(models.model(), args, train_dataset=rows)
        ours.train(checkpoint)
        np.testing.assert_array_equal(models.weights(ours.model), models.weights(theirs.model))


def test_resuming_with_other_weights_parts_and_batches_repeats_and_skips_no_row(make, tmp_path):
    def rows_of(weights, size, steps, resume, **options):
        parts = {name: models.chats(seed=seed) for seed, name in enumerate(weights)}
        feed = towerfeed.Feed(towerfeed.mix(parts, weights), size, seed=1, shuffle=False)
        noting = Noting(model := models.model())
        options |= {"max_steps": steps, "save_strategy": "steps"}
        make(feed, None, model, noting, **options).train(resume)
        return noting.rows

    first, changed = rows_of({"a": 1, "b": 1}, 4, 5, False), {"a": 1, "b": 3, "c": 2}
    with pytest.raises(ValueError, match='allow="mixture"'):
        rows_of(changed, 6, 12, True)
    options = {"allow": "mixture", "restore_callback_states_from_checkpoint": True}
    second = rows_of(changed, 6, 12, True, gradient_accumulation_steps=2, **options)
    third = rows_of(changed, 12, 14, True)
    assert [len(rows) for rows in (first, second, third)] == [20, 78, 24]
    for number in range(3):
        own = [index for part, index in first + second + third if part == number]
        assert own == [place % 37 for place in range(len(own))] and len(own) > 20
    anew = rows_of({"z": 1}, 4, 15, True, ignore_data_skip=True)
    assert anew == [[0, row] for row in range(4)]


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_on_a_signal_holds_just_the_steps_that_were_trained(make, tmp_path, event):
    feed = towerfeed.Feed(models.chats(), 4, seed=1)
    trainer = make(feed, max_steps=3, gradient_accumulation_steps=2)
    signalled = transformers.TrainerCallback()
    setattr(signalled, event, lambda *_, **__: trainer._save_checkpoint(trainer.model, None))
    trainer.callback_handler.callbacks.insert(0, signalled)
    trainer.train()
    saved = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["FeedState"]["feed"] == feed.state(4)


def test_a_checkpoint_without_a_position_is_refused(make, tmp_path):
    rows, options = [{"input_ids": [1, 2], "labels": [1, 2]}], {"save_strategy": "steps"}
    args = models.arguments(tmp_path, max_steps=1, **options)
    transformers.Trainer(models.model(), args, train_dataset=rows).train()
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        make(packed(), max_steps=2, **options).train(True)
    make(packed(), max_steps=2, ignore_data_skip=True, **options).train(True)
    shutil.rmtree(tmp_path / "checkpoint-1")
    assert make(packed(), max_steps=3).train(True).global_step == 3


@pytest.mark.parametrize("scale", [0.02, 0.3])
def test_bloom_is_refused_packed_rows_but_not_padded_ones(make, scale):
    model = models.model("bloom", initializer_range=scale)
    trainer = make(packed(), packed().for_evaluation(packed().source), model)
    for call in trainer.train, trainer.evaluate:
        with pytest.raises(ValueError, match=r"BloomForCausalLM lets .* see each other"):
            call()
    loss = trainer.evaluate(evaluation(models.chats()))["eval_loss"]
    assert loss == pytest.approx(models.one_by_one(model, IDS, LABELS).item(), 1e-5)


@pytest.mark.parametrize("kind", ["llama sdpa", "gpt2 eager"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_segments_are_checked_once(make, kind, dtype):
    model, widths = models.model(*kind.split(), dropout=0.3).to(dtype), []
    model.lm_head.register_forward_hook(lambda _, __, out: widths.append(out.shape[1]))
    trainer = make(packed(), evaluation(packed().source, 40), model, max_steps=2)
    trainer.train()
    trainer.evaluate()
    assert widths == [8] * 4 + [16] * 3


def test_a_collator_that_lets_documents_see_each_other(make):
    def with_a_mask(batch):
        return hf.causal_lm(batch) | {"attention_mask": batch["segment_ids"] > 0}

    def plain(batch):
        return {"input_ids": batch["input_ids"], "labels": batch["labels"]}

    with pytest.raises(ValueError, match="no attention_mask"):
        make(packed(), collate=with_a_mask).train()
    with pytest.warns(UserWarning, match="no position_ids"):
        make(packed(), collate=plain, max_steps=1).train()


@pytest.mark.filterwarnings("ignore:.*broken")
def test_a_subclass_losses_are_weighted_too(tmp_path):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

        def prediction_step(self, model, inputs, *_, **__):
            return model(**inputs).loss.detach(), None, None

    feed = models.with_broken_rows(models.chats(), [0, 1, 2, 4, 5], 2, shuffle=False)
    args = models.arguments(tmp_path, max_steps=1, gradient_accumulation_steps=5)
    trainer = Own(model := models.model(), args, train_dataset=feed)
    right = models.one_by_one(model, IDS[6:], LABELS[6:]).item()
    test = feed.for_evaluation(feed.source, on_error="mask")
    assert trainer.evaluate(test)["eval_loss"] == pytest.approx(right)
    right = models.one_by_one(model, IDS[6:10], LABELS[6:10]).item()
    assert trainer.train().training_loss == pytest.approx(right)


def test_gpt2_with_labels_on_first_tokens(make):
    def collate(batch):
        inputs = hf.causal_lm(batch)
        inputs["labels"][:, 0] = 1
        return inputs

    model = models.model("gpt2")
    found = make(model=model, collate=collate).evaluate(evaluation(models.chats()))
    assert found["eval_loss"] == pytest.approx(models.one_by_one(model, IDS, LABELS).item(), 1e-5)


def test_metrics_by_batch_see_each_row_once(tmp_path):
    calls = []

    def count(found, compute_result):
        calls.append((len(found.label_ids), compute_result))
        return {"rows": sum(rows for rows, _ in calls)}

    args = models.arguments(tmp_path, batch_eval_metrics=True)
    trainer = hf.Trainer(models.model(), args, compute_metrics=count)
    assert trainer.evaluate(evaluation(models.chats(), 16, lanes=4))["eval_rows"] == 37
    assert calls == [(16, False), (16, False), (5, True)]


def test_images_reach_a_model_under_its_names(make):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=8, patch_size=4)
    model = transformers.ViTForImageClassification(config).eval()
    images, classes = torch.randn(7, 3, 8, 8), torch.arange(7) % 2
    columns = {"image": images.numpy(), "label": classes.numpy(), "name": list("abcdefg")}
    right, trainer = model(images, labels=classes), make(model=model)
    found = trainer.predict(evaluation(towerfeed.from_arrays(columns), 4))
    assert found.metrics["test_loss"] == pytest.approx(right.loss.item(), 1e-5)
    found = trainer.predict(evaluation(towerfeed.from_arrays({"image": images.numpy()}), 4))
    np.testing.assert_allclose(found.predictions, right.logits.detach(), atol=1e-6)
    assert "test_loss" not in found.metrics


def test_the_process_group_outlives_the_model(make, monkeypatch):
    """Else a run on gloo hangs at its end now and then."""
    trainer, at_exit = make(), []
    monkeypatch.setattr("atexit.register", at_exit.append)
    monkeypatch.setattr(torch.distributed, "group", types.SimpleNamespace(WORLD=set()))
    group = weakref.ref(torch.distributed.group.WORLD)
    trainer.end()
    torch.distributed.group.WORLD = None
    assert group() is not None
    at_exit.pop()()
    assert group() is None


def test_mistakes_are_named(make):
    train, classifier = towerfeed.Feed(models.chats(), 4, seed=1), models.model("classifier")
    other = towerfeed.from_arrays({"x": np.arange(4)})
    cases = {
        "without evaluate=True": make(evaluation(models.chats())).train,
        "for_evaluation": make(test=train).evaluate,
        "auto_find_batch_size": make(train, auto_find_batch_size=True).train,
        "list of rows": make(train, collate=transformers.DefaultDataCollator()).train,
        "Only causal": make(packed(), model=classifier).train,
        "Add PadSequences": make(test=evaluation(models.reviews()), model=classifier).evaluate,
        "takes none of": make(test=evaluation(other), model=classifier).evaluate,
    }
    for message, call in cases.items():
        with pytest.raises((ValueError, towerfeed.GeneratorError), match=message):
            call()
    with pytest.raises(ValueError, match="allow takes"):
        hf.Trainer(classifier, allow="seed")
