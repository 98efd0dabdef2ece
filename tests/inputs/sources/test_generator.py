import itertools
import threading
import time

import numpy as np
import pytest

import towerfeed
from tests.support import assert_same, cut
from tests.tensors import take
from towerfeed import Feed, from_generator


def counting(chunk):
    for row in range(5):
        yield {"x": np.full(3, chunk * 5 + row)}


def test_chunks_are_shuffled_and_every_epoch_is_whole():
    x = take(Feed(from_generator(counting, range(24), [5] * 24), 120, seed=0), 2)["x"][:, 0]
    assert sorted(x[:120]) == sorted(x[120:]) == list(range(120))
    assert set(x[:40] // 5) not in (set(range(8)), set(x[120:160] // 5))


def test_chunks_run_in_parallel():
    meeting = threading.Barrier(4, timeout=30)

    def fn(chunk):
        yield {"x": chunk}
        meeting.wait()

    assert take(Feed(from_generator(fn, range(4), 1), 4, evaluate=True))["x"].tolist() == [
        0,
        1,
        2,
        3,
    ]


SHARED = np.zeros(3, int)


@pytest.mark.parametrize(
    "buffer", [lambda: np.zeros(3, int), lambda: SHARED], ids=["own", "shared"]
)
def test_a_generator_may_reuse_its_buffer(buffer):
    def fn(chunk):
        out = buffer()
        for row in counting(chunk):
            out[:] = row["x"]
            time.sleep(0.001)
            yield {"x": out}

    batch = take(Feed(from_generator(fn, range(8), 5), 40, seed=0), 2)
    np.testing.assert_array_equal(batch["x"], np.repeat(batch["index"][:, None], 3, 1))


def test_a_generator_may_seed_the_global_random_state():
    def fn(chunk):
        np.random.seed(chunk)
        for _ in range(5):
            time.sleep(0.001)
            yield {"x": np.random.rand()}

    want = np.concatenate([np.random.RandomState(chunk).rand(5) for chunk in range(8)])
    np.testing.assert_array_equal(
        take(Feed(from_generator(fn, range(8), 5), 40, evaluate=True))["x"], want
    )


def test_resuming_replays_only_the_open_chunks():
    calls = []

    def fn(chunk):
        calls.append(chunk)
        return counting(chunk)

    feed = Feed(from_generator(counting, range(400), 5), 10, seed=0)
    want = take(feed, 151)
    resumed = Feed(from_generator(fn, range(400), 5), 10, seed=0).restore(feed.state(150))
    assert_same(take(resumed, 1), cut(want, 1500))
    assert not set(calls[2:]) & set(want["index"][:1480] // 5)  # Two calls look at the first row.


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (lambda: [{"x": 1}] * 2, towerfeed.DataError, "'bad.txt' yielded 2 rows"),
        (lambda: itertools.repeat({"x": 1}), towerfeed.DataError, "'bad.txt' yielded more than 3"),
        (lambda: [{"x": [1, 2]}], towerfeed.DataError, "'bad.txt'.* gave a 'x' of shape"),
        (lambda: [{"x": 1.5}], towerfeed.DataError, "'bad.txt'.* gave a 'x' of float64"),
        (lambda: [{"y": 1}], towerfeed.DataError, "'bad.txt'.* gave the keys"),
        (lambda: [1 / 0], towerfeed.GeneratorError, "'bad.txt'.* raised ZeroDivisionError"),
        (lambda: next(iter([])), towerfeed.GeneratorError, "'bad.txt'.* raised StopIteration"),
    ],
)
def test_a_fault_reaches_the_user_with_the_chunk(rows, error, message):
    source = from_generator(
        lambda c: rows() if c == "bad.txt" else [{"x": 1}] * 3, ["a", "bad.txt"], 3
    )
    with pytest.raises(error, match=message):
        next(Feed(source, 2, seed=0).towers())


@pytest.mark.parametrize("schema", [None, {"word": ((), "S3")}, {"word": ((), bytes)}])
@pytest.mark.parametrize("plain_rows", [1, 40])
def test_text_keeps_its_length_and_its_last_zero_wherever_it_comes(schema, plain_rows):
    words = [b"a"] * plain_rows + [b"abcd", b"b\0", b""]
    source = from_generator(lambda _: ({"word": w} for w in words), [0], len(words), schema=schema)
    assert source.read(np.arange(len(words)))["word"].tolist() == words
    assert take(Feed(source, len(words), evaluate=True))["word"].tolist() == words
