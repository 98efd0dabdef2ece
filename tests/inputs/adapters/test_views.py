"""What feed.torch() and feed.jax() both promise: NumPy's values, and its life cycle."""

import itertools
import json
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import towerfeed
from tests import tensors  # noqa: F401  feed.map uses TensorFlow.
from tests.builders import png, save
from tests.contract import rows_of
from tests.inputs.adapters.feeds import ThreadWatch, numbers, of_every_kind, pictures, soon
from tests.support import assert_same, python
from towerfeed import Feed
from towerfeed import transforms as T
from towerfeed.inputs.adapters import jax as jax_steps

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(params=["torch", "jax", "jax, ahead on a thread"])
def view(request, monkeypatch):
    monkeypatch.setattr(jax_steps, "_copies", lambda _: "thread" in request.param)
    return lambda feed: iter(getattr(feed, request.param.split(",")[0])())


def arrays(batch):
    """bfloat16 becomes float32, which holds it exactly."""
    return {
        name: np.asarray(value.float() if torch.is_tensor(value) else value, np.float32)
        if "bfloat16" in str(value.dtype)
        else np.asarray(value)
        for name, value in batch.items()
    }


def assert_as_numpy(view, feed):
    batches = list(itertools.islice(view(feed), feed.steps_per_epoch))
    assert len(batches) == feed.steps_per_epoch
    for batch, right in zip(batches, feed, strict=False):
        assert_same(arrays(batch), arrays(right))
    return batches


@pytest.mark.parametrize("evaluate", [False, True])
def test_photos_in_lanes_arrive_as_bfloat16(view, tmp_path, evaluate):
    rng = np.random.default_rng(0)
    for row in range(11):
        save(tmp_path / f"{row % 2}/{row}.png", png(rng.integers(0, 256, (20 + row, 30, 3), "u1")))
    recipe = [T.RandomResizedCrop(14), T.Normalize(0.5, 0.2, dtype="bfloat16", layout="CHW")]
    feed = Feed(towerfeed.from_images(tmp_path), 8, 0, 1, evaluate, recipe=recipe, lanes=2)
    image = assert_as_numpy(view, feed)[0]["image"]
    assert "bfloat16" in str(image.dtype) and image.shape == (8, 3, 14, 14)


def test_padded_columns_take_each_steps_length(view):
    source = of_every_kind(41, keys=["tokens"])
    feed = Feed(
        source, 8, evaluate=True, group_by_length="tokens", recipe=T.PadSequences(multiple=1)
    )
    assert len({batch["tokens"].shape for batch in assert_as_numpy(view, feed)}) > 1


def test_a_built_in_data_set_keeps_its_aliases(view, data):
    feed = towerfeed.load("mnist", "test", data.dir, batch_size=8)
    assert all(batch["recons_image"] is batch["images"] for batch in assert_as_numpy(view, feed))


def test_a_map_is_applied(view):
    feed = numbers(21, evaluate=True).map(lambda batch, _: batch | {"x": batch["x"] + 1})
    assert assert_as_numpy(view, feed)[0]["x"][2] == 7


def test_a_maps_sparse_column_keeps_its_width_or_is_refused():
    import tensorflow as tf

    def spread(batch, _):
        return batch | {"hot": tf.sparse.from_dense(tf.one_hot(batch["index"], 50))}

    feed = numbers(8, evaluate=True).map(spread)
    assert torch.equal(next(iter(feed.torch()))["hot"].to_dense(), torch.eye(50)[:8])
    with pytest.raises(ValueError, match="Column 'hot' is sparse"):
        next(feed.jax())


def test_a_held_batch_never_changes(view):
    feed = pictures(64 * 200, 64, side=8)
    held = list(itertools.islice(view(feed), 0, 200, 70))
    for _ in zip(range(200), view(feed), strict=False):
        pass
    for batch, step in zip(held, (0, 70, 140), strict=True):
        assert_same(arrays(batch), next(feed.numpy(step)))


def row_by_row(function, rows=64):
    """`function(index)` is called for each row, as its step is computed."""

    def call(row, _):
        if started:
            function(row["x"] // 3)
        return row

    started = False
    feed = numbers(rows, evaluate=True, recipe=T.MapRows(call))
    started = True
    return feed


def test_an_error_comes_at_its_step_and_stays(view):
    def fail(index):
        if index == 20:
            raise KeyError("no such thing")

    steps = view(row_by_row(fail))
    assert rows_of(steps, 2)["index"] == list(range(16))
    for _ in range(3):
        with pytest.raises(Exception, match="no such thing"):
            next(steps)


def test_dropping_it_never_waits_and_ends_its_threads(view):
    go, waiting = threading.Event(), []
    feed = row_by_row(lambda index: index < 8 or waiting.append(1) or go.wait(60))
    with ThreadWatch() as watch:
        start = time.monotonic()
        for _ in view(feed):
            assert soon(lambda: waiting)
            break
        assert time.monotonic() - start < 50 and watch.started()
        go.set()
        assert watch.ended()


def test_a_training_loader_keeps_its_threads_until_it_is_closed_or_dropped():
    with ThreadWatch() as watch:
        loader = numbers().torch()
        iter(loader), len(loader), loader.state_dict()
        assert not watch.started()
        next(iter(loader))
        assert watch.started()
        loader.close()
        assert watch.ended()
        next(iter(loader))
        del loader
        assert watch.ended()


def test_ctrl_c_ends_a_wait_and_loses_no_step(view):
    go = threading.Event()
    steps = view(row_by_row(lambda index: index < 8 or go.wait(60), 24))
    next(steps)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(
                0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]
            ).start()
            next(steps)
    finally:
        signal.signal(signal.SIGINT, before)
        go.set()
    assert rows_of(steps)["index"] == list(range(8, 24))


def test_threads_may_share_it(view):
    steps = view(numbers(800, evaluate=True))
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(rows_of, [steps] * 4))
    assert sorted(row for part in parts for row in part.get("index", [])) == list(range(800))


def test_stats_are_the_consumers_own(view):
    slow, quick = row_by_row(lambda _: time.sleep(0.004)), numbers(80)
    assert len(list(view(slow))) == slow.stats()["steps"] == 8
    for _ in zip(range(3), view(quick), strict=False):
        time.sleep(0.1)
    assert quick.stats()["steps"] == 3
    assert quick.stats()["waiting_share"] < slow.stats()["waiting_share"]


def test_a_new_process_takes_used_and_unused_pickles_without_tensorflow_and_exits_at_once(tmp_path):
    feed = pictures(side=8)
    loader, evaluation = feed.torch(), iter(feed.for_evaluation(feed.source).torch())
    unused = pickle.dumps((feed, loader))
    next(iter(loader)), next(feed.jax()), next(evaluation)
    (tmp_path / "all").write_bytes(pickle.dumps([unused, feed, loader, evaluation]))
    out, err = python(Path(__file__).with_name("unpickle.py"), tmp_path / "all")
    first, second = (next(feed.numpy(step))["image"].tolist() for step in (0, 1))
    assert json.loads(out) == [first, first, first, second, list(range(16, 32))]
    assert "Traceback" not in err
