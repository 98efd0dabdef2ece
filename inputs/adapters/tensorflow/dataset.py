"""Hands a Producer's arrays to tf.data, without a copy."""

import atexit
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.runtime.schedule import SEEDS, Producer, Schedule
from towerfeed.inputs.sources import blocks

Tensors = dict[str, Any]
MapFunction = Callable[[Tensors, Any], Tensors]


class _Calls:
    """Counts TensorFlow's threads that are in our Python, so that exit can wait for them.

    One that asks for the GIL while the interpreter shuts down would abort the process.
    """

    def __init__(self) -> None:
        self.active: set[int] = set()
        self.last = 0.0
        self.exiting = False
        atexit.register(self._drain)

    def _drain(self) -> None:
        self.exiting = True
        blocks.cancel_all()
        deadline = time.monotonic() + 2
        while (now := time.monotonic()) < deadline and (self.active or now < self.last + 0.05):
            time.sleep(0.01)


_calls = _Calls()


class Pipeline:
    """A Producer as a tf.data.Dataset with one slice an element: a dict, or one for each tower.

    Attributes:
        dataset: The slices.
        aliases: Repeated keys that towers lack, to be added after the one copy to their devices.
        failures: The Producer's own exceptions by call, which TensorFlow passes on only as text.
        may_wait: Whether the element of a given number may be slow to come.
    """

    def __init__(self, producer: Producer) -> None:
        self.failures: dict[int, Exception] = {}
        self.may_wait = producer.may_wait
        renderer = producer.schedule.renderer
        self.aliases = renderer.aliases if producer.towers else {}
        schema = renderer.schema | ({SEEDS: Column((2,), np.int64)} if producer.seeds else {})
        # No reference to self: a cycle would keep a dropped feed's memory until a collection.
        call = functools.partial(_arrays, producer, list(schema), self.failures)
        types = [
            tf.as_dtype(dtype)
            for c in schema.values()
            for dtype in ((np.int64, c.dtype) if c.sparse else (c.dtype,))
        ]
        rows = producer.rows if producer.per_call == 1 else None

        def compute(number: tf.Tensor) -> Any:
            flat = iter(tf.numpy_function(call, [number], types, stateful=False))
            batch = {name: _tensor(flat, column, rows) for name, column in schema.items()}
            if producer.towers:
                return split_rows(batch, producer.towers)
            return batch | {alias: batch[name] for alias, name in renderer.aliases.items()}

        total = producer.total
        calls = tf.int64.max if total is None else -(-total // producer.per_call)
        dataset = tf.data.Dataset.range(calls).map(
            as_written(compute), num_parallel_calls=producer.parallel, deterministic=True
        )
        if rows is None:  # rebatch gives views of a call's buffers; unbatch would copy.
            dataset = dataset.rebatch(producer.rows // (producer.towers or 1), drop_remainder=True)
        count = tf.data.INFINITE_CARDINALITY if total is None else total
        self.dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))


as_written = tf.autograph.experimental.do_not_convert


def _arrays(
    producer: Producer, names: list[str], failures: dict[int, Exception], number: np.ndarray
) -> list[np.ndarray]:
    call = int(number)
    _calls.active.add(threading.get_ident())
    try:
        if _calls.exiting:
            raise StopIteration  # tf.data takes this as the end, and logs nothing.
        # After a failure, later steps fail too: carrying on would silently skip rows.
        for failed, error in list(failures.items()):
            if failed < call:
                raise error.with_traceback(None)
        try:
            batch = producer(call)
        except Exception as error:
            if _calls.exiting:
                raise StopIteration from None
            failures[call] = error
            raise
        failures.pop(call, None)
        flat = []
        for column in (batch[name] for name in names):
            if isinstance(column, np.ndarray):
                flat.append(column)
            else:
                flat += [np.stack([column.rows, column.columns], 1), column.values]
        return flat
    finally:
        _calls.last = time.monotonic()
        _calls.active.discard(threading.get_ident())


def _tensor(flat: Any, column: Column, rows: int | None) -> Any:
    tensor = next(flat)
    if column.sparse:
        values = next(flat)
        tensor.set_shape([None, 2])
        values.set_shape([None])
        return tf.SparseTensor(tensor, values, [rows, *column.shape])
    tensor.set_shape([rows, *column.shape])
    return tensor


def _tuned(dataset: tf.data.Dataset, sharding: Any) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = sharding
    # Calls already run ahead. One more prefetch thread would cost a hand-over every step.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.enabled = False
    return dataset.with_options(options)


def global_batches(schedule: Schedule, maps: Sequence[MapFunction], towers: int = 0) -> Pipeline:
    """Whole steps, after the user's functions: a dict, or with `towers` a tuple of that many."""

    def mapped(batch: Tensors) -> Any:
        return split_rows(_apply(maps, batch), towers) if towers else _apply(maps, batch)

    if maps:
        pipeline = Pipeline(Producer(schedule, seeds=True))
        pipeline.dataset = pipeline.dataset.map(
            as_written(mapped), num_parallel_calls=blocks.cores(), deterministic=True
        )
    else:
        pipeline = Pipeline(Producer(schedule, towers=towers))
    # If a strategy is given whole steps, cutting them by rows gives each worker its own slices.
    pipeline.dataset = _tuned(pipeline.dataset, tf.data.experimental.AutoShardPolicy.DATA)
    return pipeline


def _on_a_copy(function: MapFunction, batch: Tensors, seeds: Any) -> Tensors:
    return function(dict(batch), seeds)  # tf.function refuses changes to its own arguments.


def _apply(maps: Sequence[MapFunction], batch: Tensors) -> Tensors:
    seeds, rows = batch.pop(SEEDS), batch["mask"].shape[0]
    for function in maps:
        kept = {name: batch[name] for name in ("index", "mask")}
        result = tf.function(_on_a_copy)(function, batch, seeds)
        if not isinstance(result, dict):
            raise ValueError("feed.map's function must return a dict of tensors.")
        batch = kept | result
        for name, value in batch.items():
            if (
                not hasattr(value, "shape")
                or not value.shape[:1].is_compatible_with([rows])
                or (value.shape.rank == 0)
            ):
                raise ValueError(
                    f"feed.map's function gave {name!r} no first axis of {rows} rows, so towers "
                    "cannot share it. Give every value one entry a row."
                )
            if isinstance(value, tf.Tensor) and value.shape.rank:
                batch[name] = tf.ensure_shape(value, [rows, *value.shape[1:]])
        seeds = seeds * 6364136223846793005 + 1442695040888963407  # Each function gets its own.
    return batch


def split_rows(batch: Tensors, count: int) -> tuple[Tensors, ...]:
    """A batch cut in `count` equal runs of rows."""

    def split(value: Any) -> list[Any]:
        if not isinstance(value, tf.SparseTensor):
            return tf.split(value, count)
        # tf.sparse.split logs a deprecation warning about its own code.
        indices, values, shapes = tf.raw_ops.SparseSplit(
            split_dim=0,
            indices=value.indices,
            values=value.values,
            shape=value.dense_shape,
            num_split=count,
        )
        if value.shape[1:].is_fully_defined():
            shapes = [[batch["mask"].shape[0] // count, *value.shape[1:]]] * count
        return list(map(tf.SparseTensor, indices, values, shapes))

    towers = zip(*map(split, batch.values()), strict=True)
    return tuple(dict(zip(batch, parts, strict=True)) for parts in towers)


def replica_batches(
    schedule: Schedule, maps: Sequence[MapFunction], slices: int, mine: range
) -> tf.data.Dataset:
    """Slices `mine` of step 0, then those of step 1, and so on."""
    if maps:  # A function may mix a step's rows, so it needs all of them.

        def own(*towers: Tensors) -> tf.data.Dataset:
            parts = map(tf.data.Dataset.from_tensors, towers[mine.start : mine.stop])
            return functools.reduce(tf.data.Dataset.concatenate, parts)

        whole = global_batches(schedule, maps, slices).dataset
        steps = schedule.steps
        count = tf.data.INFINITE_CARDINALITY if steps is None else steps * len(mine)
        dataset = whole.flat_map(as_written(own))
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    else:
        dataset = Pipeline(Producer(schedule, slices, mine)).dataset
    return _tuned(dataset, tf.data.experimental.AutoShardPolicy.OFF)
