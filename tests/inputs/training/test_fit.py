import csv
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import tests.tensors  # noqa: F401
import towerfeed
from tests.inputs.training import runs
from tests.inputs.training.runs import SOURCE, Kill, build, run
from tests.support import ENVIRONMENT, python

HERE = Path(__file__).parent


def test_a_run_with_its_own_seeds_averaged_weights_and_a_schedule_resumes_exactly(tmp_path):
    runs.check_resuming(tmp_path)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_it_resumes_exactly_on_the_other_backends(tmp_path, backend):
    environment = ENVIRONMENT | {"KERAS_BACKEND": backend}
    assert python(HERE / "runs.py", tmp_path, env=environment)[0].split() == [backend]


def test_callbacks_begin_and_end_once_and_see_every_epoch(tmp_path):
    model, events = build(1), []
    run(model, tmp_path, Kill(3))
    noter = keras.callbacks.LambdaCallback(
        on_train_begin=lambda *_: events.append("begin"),
        on_epoch_end=lambda epoch, _: events.append(epoch),
        on_train_end=lambda *_: events.append("end"),
    )
    history = run(model, tmp_path, noter, keras.callbacks.CSVLogger(tmp_path / "log.csv"))
    assert events == ["begin", 0, 1, 2, "end"]
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == history["loss"] and len(rows) == 3


def test_a_callback_can_stop_a_resumed_run_at_any_point_of_its_first_epoch(tmp_path):
    model = build(1)

    def stop(batch, logs):
        model.stop_training = batch >= at

    for event, at, steps in [("train_batch", 1, 2), ("train_batch", 2, 3), ("epoch", 0, 3)]:
        folder, counter = tmp_path / f"{event}{at}", Kill()
        run(model, folder, Kill(3))
        run(model, folder, counter, keras.callbacks.LambdaCallback(**{f"on_{event}_end": stop}))
        assert counter.steps == steps


def test_a_kill_at_an_epochs_end_loses_nothing_that_callbacks_do_there(tmp_path):
    def attempt(model, folder, fatal=None):
        def end(epoch, _):
            if epoch == fatal:
                raise KeyboardInterrupt
            model.optimizer.learning_rate.assign(model.optimizer.learning_rate / 2)

        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        run(model, folder, keras.callbacks.LambdaCallback(on_epoch_end=end), swap, save_every=5)
        return model.get_weights()[0]

    attempt(model := build(1), tmp_path, fatal=1)
    # Keras swaps by adding and subtracting, which rounds.
    np.testing.assert_allclose(attempt(model, tmp_path), attempt(build(1), None), atol=1e-6)


def test_a_checkpoint_of_the_first_fit_restores_the_variables_it_holds(tmp_path):
    """That release's `run(build(1), folder, epochs=1)` wrote it, without the model's own seed."""
    shutil.copy(HERE.parents[1] / "fixtures/fit_1/checkpoint.npz", tmp_path)
    saved, model, counter = dict(np.load(tmp_path / "checkpoint.npz")), build(2), Kill()
    run(
        model,
        tmp_path,
        Kill(0),
        keras.callbacks.LambdaCallback(
            on_train_begin=(lambda _: saved.update(found=model.get_weights()[0]))
        ),
    )
    np.testing.assert_array_equal(saved["found"], saved["arr_0"])
    run(model, tmp_path, counter)
    assert counter.steps == 10 and int(model.optimizer.iterations) == 15


def test_feeds_in_the_wrong_role_are_refused():
    train, test = towerfeed.Feed(SOURCE, 4, seed=1), towerfeed.Feed(SOURCE, 4, evaluate=True)
    with pytest.raises(ValueError, match="fit needs a training feed"):
        towerfeed.fit(None, test)
    with pytest.raises(ValueError, match="validation_data is a training feed"):
        towerfeed.fit(None, train, validation_data=train)


def test_fit_goes_on_with_another_mixture_only_if_allowed(tmp_path):
    rows = {"image": np.ones((8, 2), np.float32), "label": np.zeros(8, np.float32)}
    parts = dict.fromkeys("ab", towerfeed.from_arrays(rows))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)

    def train(weight, epochs, **options):
        feed = towerfeed.Feed(towerfeed.mix(parts, {"a": 1, "b": weight}), 4, seed=0)
        return towerfeed.fit(
            model, feed, epochs=epochs, checkpoint_dir=tmp_path, verbose=0, **options
        )

    train(1, 1)
    with pytest.raises(towerfeed.DataError, match='allow="mixture"'):
        train(3, 2)
    assert len(train(3, 2, allow="mixture")["loss"]) == 1
    assert train(3, 2) == {}
