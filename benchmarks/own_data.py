"""Rates and memory of the sources for users' own data."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_svmlight_file

import towerfeed
from benchmarks import baselines, data, probe
from benchmarks.measure import BATCH, Figure, Rate, Settings, interleave, seconds_of


def _feed(source: Any) -> towerfeed.Feed:
    return towerfeed.Feed(source, BATCH, seed=1)


def _tokens(path: str) -> towerfeed.Feed:
    return _feed(towerfeed.from_tokens(path, data.vectors(), data.CLASSES))


def _libsvm(path: str, width: int) -> towerfeed.Feed:
    return _feed(towerfeed.from_libsvm(path, width))


def own_data(work: str, settings: Settings) -> Iterator[Figure]:
    """Your own data: thousands of rows a second at batch 1024, and ratios"""
    rows, rng = settings.rows(200_000), np.random.default_rng(0)
    arrays = {"x": rng.random((rows, 256), np.float32), "label": rng.integers(0, 10, rows)}
    paths = {name: os.path.join(work, f"{name}.dat") for name in arrays}
    for name, path in paths.items():
        towerfeed.write_nnef(np.asarray(arrays[name]), path)
    slices = tf.data.Dataset.from_tensor_slices(arrays).shuffle(rows).repeat().batch(BATCH)
    parts = towerfeed.from_arrays(arrays), towerfeed.from_nnef(paths)
    mixture = towerfeed.mix([towerfeed.Part(parts[0], 1), towerfeed.Part(parts[1], 9)])
    text, sparse = data.token_file(work, 10 * rows), data.libsvm_file(work, rows, 10**7)
    steps = {
        "from_arrays": _feed(parts[0]).dataset(),
        "from_nnef": _feed(parts[1]).dataset(),
        "from_tensor_slices": slices.prefetch(tf.data.AUTOTUNE),
        "mix of those two, 1:9": _feed(mixture).dataset(),
        "from_tokens": _tokens(text).dataset(),
        "tf.data generator of the same windows": baselines.token_windows(
            text, data.vectors(), data.CLASSES
        ),
        "from_libsvm": _libsvm(sparse, 10**7).dataset(),
    }
    timed = {name: Rate(each, BATCH, settings) for name, each in steps.items()}
    rates = interleave(timed, settings.rounds)
    yield from (Figure(name, rate / 1000) for name, rate in rates.items())
    rates["its parts"] = 1 / (0.1 / rates["from_arrays"] + 0.9 / rates["from_nnef"])
    for ours, other, target in (
        ("from_arrays", "from_tensor_slices", 5),
        ("from_nnef", "from_tensor_slices", 5),
        ("mix of those two, 1:9", "its parts", 0.7),
        ("from_tokens", "tf.data generator of the same windows", 10),
    ):
        yield Figure(f"{ours} / {other}", rates[ours] / rates[other], target)
    opening = {
        "ours": lambda: seconds_of(lambda: towerfeed.from_libsvm(sparse, 10**7)),
        "theirs": lambda: seconds_of(lambda: load_svmlight_file(sparse, n_features=10**7)),
    }
    times = interleave(opening, settings.rounds)
    name = "time to open a LibSVM file / scikit-learn's"
    yield Figure(name, times["ours"] / times["theirs"], at_most=1.5)


def own_memory(work: str, settings: Settings) -> Iterator[Figure]:
    """Your own data: peak memory above an idle TensorFlow"""
    for width in (10, 10**7):
        path = data.libsvm_file(work, settings.rows(200_000), width)
        run = probe.fresh_runs(1, functools.partial(_libsvm, path, width), 3)
        yield Figure(f"from_libsvm, {width:,} columns: MB", run.peak)
    count = settings.rows(10**8)
    run = probe.fresh_runs(1, functools.partial(_tokens, data.token_file(work, count)), 0.05)
    table = sum(vector.nbytes for vector in data.vectors().values())
    yield Figure(f"from_tokens, {count:,} tokens: seconds to the first batch", run.first_batch)
    yield Figure(
        "from_tokens: bytes a token above the table", (1e6 * run.peak - table) / count, at_most=8
    )
