"""Taking a dataset's steps from Python: quickly, with our own errors, and open to Ctrl-C."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.adapters.steps import FORKED, Resources
from towerfeed.inputs.adapters.tensorflow import private
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline
from towerfeed.inputs.adapters.tensorflow.tensors import Tensors, to_numpy
from towerfeed.inputs.columns.batches import pick
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.schedule import Slices


class StepIterator(private.OwnedIterator):
    """An ordinary iterator to TensorFlow. Threads may share it, and its first error is final."""

    def __init__(self, pipeline: Pipeline, meter: Meter, counts: bool = True) -> None:
        self._producer, self._meter = pipeline.producer(meter), meter if counts else Meter()
        self._process = os.getpid()
        # The graph, which only a garbage collection frees, must not keep the Producer.
        producer = weakref.ref(self._producer)
        self._graph = pipeline.dataset(lambda: (producer(), None))  # type: ignore[arg-type, return-value]
        super().__init__(self._graph)
        self._resource, specs = private.resource_of(self), tf.nest.flatten(self.element_spec)
        self.close = weakref.finalize(self._resource, _close, self._producer)
        self._names, self._shapes = sorted(self.element_spec), [None] * len(specs)
        plain = all(isinstance(spec, tf.TensorSpec) for spec in specs)
        self._types = [spec.dtype.as_datatype_enum for spec in specs] if plain else None
        self._lock, self._taken, self._mapped = threading.Lock(), 0, bool(pipeline.outlet.maps)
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


def _close(producer: Any) -> None:
    producer.close()


class Batches(private.WrappedDataset):
    """A pipeline's dataset. It differs only in that Python iterates it with a StepIterator."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        super().__init__(pipeline.dataset())

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        return StepIterator(self._pipeline, self._pipeline.outlet.monitor.new_meter())


def mapped_steps(outlet: Outlet, resources: Resources) -> StepIterator:
    """Whole steps after the `feed.map` functions, on the host."""
    with tf.device("/cpu:0"):
        return resources.add(StepIterator(Pipeline(outlet), resources.meter, counts=False))


def mapped_arrays(
    outlet: Outlet, resources: Resources, slices: Slices
) -> tuple[Iterator[Batch], dict[str, int]]:
    """`array_steps` of a feed that has `feed.map` functions."""
    places, steps = slices.places(outlet.schedule.batch_size), mapped_steps(outlet, resources)
    specs = steps.element_spec.items()
    widths = {name: spec.shape[1] for name, spec in specs if isinstance(spec, tf.SparseTensorSpec)}
    return (pick({n: to_numpy(n, v) for n, v in step.items()}, places) for step in steps), widths
