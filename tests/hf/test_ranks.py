"""Trainer and prepare on one and two ranks, under torchrun, with gloo, on loopback."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import towerfeed
from tests.hf import jobs, models
from tests.support import cluster

HERE = Path(__file__).parent
IDS, LABELS = models.documents()
CLASSES = np.arange(37) % 3
BOTH = pytest.mark.parametrize("ranks", ["1", "2"])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    runs = [[1, "1"], [2, "2"], [1, "2 to 1", "2"], [2, "1 to 2", "1"]]
    commands = [[ranks, HERE / "jobs.py", folder, *names] for ranks, *names in runs]
    (out,) = cluster([HERE / "launch.py", json.dumps(commands, default=str)])
    for code, output in json.loads(out):
        assert code == 0, output[-6000:]
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def descend(model, loss, rate):
    model.zero_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), rate).step()
    return loss.item()


def chat_loss(model, rows):
    return models.one_by_one(model, [IDS[row] for row in rows], [LABELS[row] for row in rows])


def review_loss(model, rows):
    return models.class_loss(model, [IDS[row] for row in rows], CLASSES[rows])


def test_trainer_gives_the_weights_of_plain_descent_on_any_ranks_resumed_or_not(results):
    model, steps = models.model(), jobs.training_feed().numpy()
    for update, size in enumerate([3, 3, 3, 1] * 2):
        rows = np.concatenate([step["index"] for step in itertools.islice(steps, size)])
        descend(model, chat_loss(model, rows), 0.1 * (1 - update / 8))
    for name, result in results.items():
        np.testing.assert_allclose(result["trainer resumed"], models.weights(model), 0, 1e-5, name)
    assert len(results) == 4


@BOTH
def test_a_run_resumed_within_an_epoch_ends_with_the_very_same_weights(results, ranks):
    result = results[ranks]
    for name in "trainer", "dropout", "accelerate":
        assert result[f"{name} resumed"] == result[name], name
    assert result["dropout"] != result["trainer"]


def test_accelerate_takes_the_same_steps_on_any_ranks(results):
    unbroken, *_ = results["1"]["accelerate"]
    assert np.abs(unbroken - models.weights(models.model())).max() > 0.01
    for name, result in results.items():
        weights, *steps = result["accelerate resumed"]
        np.testing.assert_allclose(weights, unbroken, 0, 1e-5, name)
        assert steps == [8, 8]


@BOTH
@pytest.mark.parametrize(
    ("name", "kind", "loss"),
    [("chats", "llama", chat_loss), ("reviews", "classifier", review_loss)],
)
def test_masked_rows_add_nothing_in_training(results, ranks, name, kind, loss):
    model = models.model(kind)
    updates = [np.setdiff1d(np.arange(8) + first, jobs.BROKEN) for first in (0, 8)]
    losses = [descend(model, loss(model, rows), 0.1) for rows in updates]
    weights, logged = results[ranks][f"masked {name}"]
    np.testing.assert_allclose(weights, models.weights(model), atol=1e-5)
    np.testing.assert_allclose(logged, losses, 1e-4)


@BOTH
@pytest.mark.parametrize(
    ("name", "kind", "loss"),
    [
        ("chats", "gpt2", chat_loss),
        ("reviews", "classifier", review_loss),
        ("tags", "tagger", lambda model, _: models.one_by_one(model, IDS, LABELS, shift=0)),
    ],
)
def test_37_rows_are_37_in_stored_order_and_the_loss_is_theirs(results, ranks, name, kind, loss):
    model = models.model(kind)
    firsts = [models.logits_of(model, row).flatten()[0].item() for row in IDS]
    right = loss(model, np.arange(37)).item()
    assert results[ranks][name].keys() == jobs.EVALUATIONS.keys()
    for how, (found, lengths, predicted) in results[ranks][name].items():
        assert found == pytest.approx(right, 1e-5) and lengths == [37] * 4, how
        np.testing.assert_allclose(predicted, firsts, 0, 1e-4, how)


@BOTH
def test_the_loss_of_packed_rows_is_that_of_their_documents(results, ranks):
    right = chat_loss(models.model(), range(37)).item()
    rows = len(towerfeed.pack(models.chats(), 16, True))
    found = [(loss, lengths) for loss, lengths, _ in results[ranks]["packed"].values()]
    assert found == [(pytest.approx(right, 1e-5), [rows] * 4)] * 3


@BOTH
def test_gather_for_metrics_drops_padding_wherever_it_lies(results, ranks):
    feeds, ordinary = results[ranks]["gathered"]
    assert ordinary == list(range(37)) and feeds.keys() == jobs.EVALUATIONS.keys()
    for tensors, objects, means in feeds.values():
        assert sorted(tensors) == [[row] for row in range(37)]
        assert objects == [str(row) for (row,) in tensors]
        assert means and np.isfinite(means).all()
