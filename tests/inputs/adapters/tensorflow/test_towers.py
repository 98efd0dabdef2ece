"""The path for GPUs, on logical CPUs that pass for them."""

import gc
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import towerfeed
from tests import warm
from tests.inputs.adapters.tensorflow.kinds import Decoding, EveryKind, check_rows
from tests.reference import stream_rows
from tests.support import assert_same
from tests.tensors import take, take_towers
from towerfeed.inputs.adapters.tensorflow import towers

NUMBERS = towerfeed.from_arrays({"x": np.arange(400.0)})


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    monkeypatch.setattr(towers, "_is_cpu", lambda device: False)


def before_each_copy(monkeypatch, function):
    """Calls `function(first row, device)` on the copier's thread."""

    def placed(tower, device, original=towers._placed):
        function(int(tower["x"][0]), device)
        return original(tower, device)

    monkeypatch.setattr(towers, "_placed", placed)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("mapped", [False, True])
def test_each_tower_gets_its_rows_and_int32_and_text_stay_on_the_host(mapped):
    feed = towerfeed.Feed(EveryKind(), 6, 3, seed=1, recipe=Decoding())
    feed = feed.map(lambda batch, _: batch) if mapped else feed
    steps, want = list(itertools.islice(feed.towers(), 5)), stream_rows(1, 22, 30).reshape(5, 3, 2)
    for step, number in itertools.product(range(5), range(3)):
        tower = steps[step][number]
        check_rows(want[step, number], *map(tower.get, ("sparse", "ragged", "text", "half")))
        there = [tower["half"], tower["mask"], tower["sparse"].values, tower["sparse"].indices]
        here = [tower["label"], tower["text"], tower["ragged"].values]
        assert [t.backing_device[-5:] for t in there + here] == [f"CPU:{number}"] * 4 + [
            "CPU:0"
        ] * 3
    assert feed.stats()["steps"] == 5


def test_an_evaluation_with_a_recipe_is_whole_and_then_stays_ended(data):
    feed = towerfeed.load("mnist", "test", data.dir, batch_size=8, num_gpus=4)
    assert_same(take_towers(feed), take(feed))
    steps = feed.towers()
    assert [step[3]["height"] for step in steps] == [28] * 3 and list(steps) == []


def test_devices_copy_at_once_each_on_one_thread_and_two_steps_ahead(monkeypatch):
    together, copies = threading.Barrier(4, timeout=30), []

    def note(row, device):
        together.wait()
        copies.append((row, device, threading.current_thread()))

    before_each_copy(monkeypatch, note)
    steps = towerfeed.Feed(NUMBERS, 4, 4, evaluate=True).towers()
    for _ in range(5):
        next(steps)
    wait_until(lambda: len(copies) >= 28)
    time.sleep(0.1)
    assert sorted(row for row, _, _ in copies) == list(range(4 * (5 + 2)))
    assert len({copy[1:] for copy in copies}) == len({copy[2] for copy in copies}) == 4


def test_threads_that_share_the_iterator_lose_no_step():
    steps = towerfeed.Feed(NUMBERS, 4, 2, evaluate=True).towers()
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda _: [[int(t["x"][0]) for t in step] for step in steps], range(4))
    assert sorted(itertools.chain(*parts)) == [[row, row + 2] for row in range(0, 400, 4)]


@pytest.mark.parametrize("cause", ["copy", "map"])
def test_an_error_comes_at_its_own_step_and_stays(monkeypatch, cause):
    def check(row, _):
        if row == 14:
            raise MemoryError("row 14")

    def mapped(batch, _):
        tf.debugging.Assert(batch["x"][2] != 14, ["row 14"])
        return batch

    feed = towerfeed.Feed(NUMBERS, 4, 2, evaluate=True)
    before_each_copy(monkeypatch, check)
    steps = (feed.map(mapped) if cause == "map" else feed).towers()
    assert [int(next(steps)[0]["x"][0]) for _ in range(3)] == [0, 4, 8]
    for _ in range(4):
        with pytest.raises(MemoryError if cause == "copy" else tf.errors.OpError, match="14"):
            next(steps)


def test_dropping_the_iterator_ends_its_threads_without_waiting_for_a_copy(monkeypatch):
    release, before = threading.Event(), set(threading.enumerate())
    before_each_copy(monkeypatch, lambda row, _: row < 4 or release.wait(30))
    gc.disable()
    try:
        next(towerfeed.Feed(NUMBERS, 4, 2, evaluate=True).towers())
        release.set()
        wait_until(lambda: set(threading.enumerate()) <= before)
    finally:
        gc.enable()


PROGRAM = """
import os, signal, sys, threading, time, numpy, towerfeed
from towerfeed.inputs.adapters.tensorflow import towers
towers._is_cpu = lambda device: False
signal.signal(2, signal.default_int_handler)
def chunk(number):
    for row in range(20_000):
        time.sleep(float(sys.argv[1]))
        yield {"x": numpy.ones(100)}
steps = towerfeed.Feed(towerfeed.from_generator(chunk, range(4), 20_000), 64, 2, seed=0).towers()
if float(sys.argv[1]):
    threading.Timer(0.3, os.kill, [os.getpid(), 2]).start()
next(steps)
"""


def test_neither_ctrl_c_nor_an_exit_waits_for_the_copiers(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    # A chunk would take over half an hour, so only an interrupted wait can pass.
    assert "KeyboardInterrupt" in warm.python(program, 0.1, code=-signal.SIGINT)[1]
    assert "Traceback" not in warm.python(program, 0)[1]


def test_the_warning_for_no_gpu_names_the_extra():
    with pytest.warns(
        UserWarning, match=r"sees no GPU.*pip install '(tensorflow\[and-cuda|\.\[gpu)\]"
    ):
        towers.tower_devices(2)
