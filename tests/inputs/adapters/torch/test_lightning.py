import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.contract import rows_of
from tests.inputs.adapters.feeds import numbers, of_every_kind
from tests.inputs.adapters.torch.lit import Recorder, trainer
from towerfeed import Feed

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*(not resumable|shuffling enabled)")

STREAM = rows_of(numbers(24), 9)["index"]
SAVING = {
    "after each step": {"every_n_train_steps": 1},
    "after each epoch": {"save_on_train_epoch_end": True},
    "after each validation": {"save_on_train_epoch_end": False},
}


def fit(callbacks=(), path=None, seed=1, **options):
    model = Recorder()
    loaders = numbers(24, seed=seed).torch(), numbers(13, evaluate=True).torch()
    trainer(callbacks=list(callbacks), **options).fit(model, *loaders, ckpt_path=path)
    return model


def test_it_trains_on_the_stream_and_validates_each_row_once_after_a_sanity_check():
    model = fit(max_epochs=3, num_sanity_val_steps=1)
    assert model.trained == STREAM
    assert model.validated == [list(range(8))] + 3 * [list(range(13))]


@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 3}, {"max_steps": 9}, {"max_epochs": 3, "val_check_interval": 2}],
    ids=str,
)
@pytest.mark.parametrize("when", SAVING)
def test_every_checkpoint_resumes_at_its_next_step(tmp_path, when, options):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVING[when])
    weight = fit([saver], **options).weight
    paths = sorted(tmp_path.iterdir())[:4]
    assert len(paths) >= 3
    for path in paths:
        model = fit(path=path, **options)
        assert model.trained == STREAM[8 * int(path.stem.removeprefix("step=")) :], path.name
        assert model.weight == weight
        assert all(rows == list(range(13)) for rows in model.validated), path.name


def test_a_checkpoint_within_an_epoch_brings_its_seed(tmp_path):
    fit([ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)], max_steps=4)
    assert fit(path=tmp_path / "step=4.ckpt", seed=2, max_epochs=3).trained == STREAM[32:]


def test_shortened_epochs_are_the_starts_of_whole_ones():
    model = fit(max_epochs=3, limit_train_batches=2)
    assert model.trained == STREAM[:16] + STREAM[24:40] + STREAM[48:64]
    assert len(model.validated) == 3


def test_a_loader_made_anew_each_epoch_goes_on():
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return numbers(24).torch()

    model = Recorder()
    trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(
        model, Data()
    )
    assert model.trained == STREAM


def test_it_moves_and_casts_columns_of_every_kind():
    class Predictor(lightning.LightningModule):
        def predict_step(self, batch):
            return batch["dense"].dtype, batch["name"], [row.tolist() for row in batch["tokens"]]

    feed = Feed(of_every_kind(), 21, evaluate=True)
    found, right = trainer(precision="bf16-true").predict(Predictor(), feed.torch()), rows_of(feed)
    assert found == [(torch.bfloat16, right["name"], right["tokens"])]
