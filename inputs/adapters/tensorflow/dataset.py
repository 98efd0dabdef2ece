"""A feed as a tf.data.Dataset, and taking its steps from Python."""

import dataclasses
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from towerfeed.inputs.adapters.agreement import check_drawn_seed
from towerfeed.inputs.adapters.resolved import ResolvedFeed
from towerfeed.inputs.adapters.steps import FORKED, Resources
from towerfeed.inputs.adapters.tensorflow import bridge, private
from towerfeed.inputs.adapters.tensorflow.maps import Maps
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, as_written, split_rows, to_numpy
from towerfeed.inputs.columns.batches import pick
from towerfeed.inputs.columns.roles import with_released_roles
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.producer import SEEDS, Producer
from towerfeed.inputs.runtime.schedule import WHOLE, Slices
from towerfeed.inputs.transforms.sizes import Stacking


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Builds datasets that have one element for each of a step's `slices.mine`."""

    feed: ResolvedFeed
    slices: Slices = WHOLE

    def __post_init__(self) -> None:
        if self.feed.seed_drawn:  # A strategy, or `Dataset.shard`, may yet divide whole steps.
            check_drawn_seed(self.slices)
        object.__setattr__(self, "feed", _with_static_shapes(self.feed))

    @functools.cached_property
    def _maps(self) -> Maps:
        return Maps(self.feed.maps)

    @property
    def _even(self) -> bool:
        """Whether tf.data can cut calls into steps."""
        return all(column.even for column in self.feed.schedule.schema.values())

    def producer(self, meter: Meter) -> Producer:
        mapped = bool(self.feed.maps)
        slices, single = WHOLE if mapped else self.slices, not self._even  # A map may mix rows.
        return Producer(self.feed.schedule, slices, meter, for_maps=mapped, single_steps=single)

    def _open(self) -> tuple[Producer, Meter]:
        meter = self.feed.new_meter()
        return self.producer(meter), meter

    def dataset(self, opener: bridge.Opener | None = None) -> tf.data.Dataset:
        """Each iterator has a Producer of its own: by default a new one."""
        schedule, slices, mapped = self.feed.schedule, self.slices, bool(self.feed.maps)
        size, aliases = schedule.batch_size // slices.count, schedule.chain.aliases
        schema = schedule.schema | ({SEEDS: Column((2,), np.int64)} if mapped else {})
        rows = schedule.batch_size if mapped else size * len(slices.mine)
        # Whoever gives an opener also closes its Producer, which ends any wait.
        interruptible, known = opener is None and not self.feed.quick, None if self._even else rows
        dataset = bridge.calls(opener or self._open, schema, aliases, known, interruptible)
        if self._even:  # rebatch gives views of a call's buffers; unbatch would copy.
            rows = rows if mapped else size
            dataset = dataset.rebatch(rows, drop_remainder=True)
        if mapped:
            dataset = self._maps.applied(dataset)
        if rows > size:
            wanted = slices.mine if mapped else range(len(slices.mine))
            dataset = dataset.flat_map(as_written(lambda b: _parts(b, rows // size, wanted)))
        steps = schedule.steps
        count = tf.data.INFINITE_CARDINALITY if steps is None else steps * len(slices.mine)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
        return dataset.with_options(_options(slices))


def _with_static_shapes(feed: ResolvedFeed) -> ResolvedFeed:
    """Batches of one image keep the shape that all the first rows have: models are built on it."""
    schedule, chain = feed.schedule, feed.schedule.chain
    last = chain.transforms[-1] if chain.transforms else None
    if not isinstance(last, Stacking) or chain.needs.plans:
        return feed
    transforms = *chain.transforms[:-1], (static := last.static())
    schema = with_released_roles(static.schema)
    chain = dataclasses.replace(chain, transforms=transforms, schema=schema)
    return dataclasses.replace(feed, schedule=dataclasses.replace(schedule, chain=chain))


def _parts(batch: Tensors, count: int, wanted: range | tuple[int, ...]) -> tf.data.Dataset:
    parts = split_rows(batch, count)
    singles = [tf.data.Dataset.from_tensors(parts[number]) for number in wanted]
    return functools.reduce(tf.data.Dataset.concatenate, singles)


def _options(slices: Slices) -> tf.data.Options:
    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    # If a strategy is given whole steps, cutting them by rows gives each worker its own slices.
    sharding = policies.DATA if slices is WHOLE else policies.OFF
    options.experimental_distribute.auto_shard_policy = sharding
    # Calls already run ahead. One more prefetch thread would cost a hand-over every step.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.enabled = False
    return options


class StepIterator(private.OwnedIterator):
    """An ordinary iterator to TensorFlow. For Python it is quick, and open to Ctrl-C.

    Threads may share it. It raises our own errors, and the first is final.
    """

    def __init__(self, pipeline: Pipeline, meter: Meter, counts: bool = True) -> None:
        self._producer, self._meter = pipeline.producer(meter), meter if counts else Meter()
        self._process = os.getpid()
        # The graph, which only a garbage collection frees, must not keep the Producer.
        producer = weakref.ref(self._producer)
        self._graph = pipeline.dataset(lambda: (producer(), None))  # type: ignore[arg-type, return-value]
        super().__init__(self._graph)
        self._resource, specs = private.resource_of(self), tf.nest.flatten(self.element_spec)
        self.close = weakref.finalize(self._resource, lambda own: own.close(), self._producer)
        self._names, self._shapes = sorted(self.element_spec), [None] * len(specs)
        plain = all(isinstance(spec, tf.TensorSpec) for spec in specs)
        self._types = [spec.dtype.as_datatype_enum for spec in specs] if plain else None
        self._lock, self._taken, self._mapped = threading.Lock(), 0, bool(pipeline.feed.maps)
        self.error: BaseException | None = None

    def __next__(self) -> Tensors:
        if not tf.executing_eagerly():
            return super().__next__()
        if self._process != os.getpid():
            raise RuntimeError(FORKED)
        with self._lock:
            if self.error is not None:
                raise self.error.with_traceback(None)
            call, place = divmod(self._taken, self._producer.per_call)
            start = time.perf_counter() if self._mapped or not place else 0
            if not place:  # Python handles no signal while it waits inside TensorFlow.
                self._producer.wait(call=call)
            self._taken += 1  # Ctrl-C takes effect once TensorFlow has given the step.
            try:
                step = self._take()
            except tf.errors.OutOfRangeError:
                self.close()
                raise StopIteration from None
            except tf.errors.OpError as error:
                self.error = self._producer.failure(call) or error
                self.close()
            else:
                self._meter.count(start and time.perf_counter() - start)
                return step
        raise self.error

    def _take(self) -> Tensors:
        """TensorFlow's own `next` spends longer on checking shapes than we do on a small batch."""
        if self._types is None or not tf.config.experimental.get_synchronous_execution():
            return self.get_next()
        flat = tf.raw_ops.IteratorGetNext(
            iterator=self._resource, output_types=self._types, output_shapes=self._shapes
        )
        return dict(zip(self._names, flat, strict=True))


class Batches(private.WrappedDataset):
    """A pipeline's dataset. It differs only in that Python iterates it with a StepIterator."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        super().__init__(pipeline.dataset())

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        return StepIterator(self._pipeline, self._pipeline.feed.new_meter())


def whole_steps(feed: ResolvedFeed) -> tf.data.Dataset:
    """What `feed.dataset()` returns."""
    return Batches(Pipeline(feed)) if tf.executing_eagerly() else Pipeline(feed).dataset()


def mapped_steps(feed: ResolvedFeed, resources: Resources) -> StepIterator:
    """Whole steps after the `feed.map` functions, on the host."""
    with tf.device("/cpu:0"):
        return resources.add(StepIterator(Pipeline(feed), resources.meter, counts=False))


def mapped_arrays(
    feed: ResolvedFeed, resources: Resources, slices: Slices
) -> tuple[Iterator[Batch], dict[str, int]]:
    """`array_steps` of a feed that has `feed.map` functions."""
    places, steps = slices.places(feed.schedule.batch_size), mapped_steps(feed, resources)
    specs = steps.element_spec.items()
    widths = {name: spec.shape[1] for name, spec in specs if isinstance(spec, tf.SparseTensorSpec)}
    return (pick({n: to_numpy(n, v) for n, v in step.items()}, places) for step in steps), widths
