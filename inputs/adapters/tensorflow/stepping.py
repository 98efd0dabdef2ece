"""Taking steps from Python: quickly, with our own errors, and without blocking Ctrl-C."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline

_OwnedIterator: Any = tf.data.IteratorSpec(()).value_type


class Stepper:
    """Each call gives the next element's tensors, flat, or raises tf.errors.OutOfRangeError.

    TensorFlow's own `next` spends longer on checking shapes than we spend on a small batch.
    """

    def __init__(self, iterator: Any, pipeline: Pipeline) -> None:
        specs = tf.nest.flatten(iterator.element_spec)
        self.dense = all(isinstance(spec, tf.TensorSpec) for spec in specs)
        self._types = [spec.dtype.as_datatype_enum for spec in specs] if self.dense else []
        self._shapes = [None] * len(specs)
        self._resource = tf.nest.flatten(iterator, expand_composites=True)[0]
        self._plain = _OwnedIterator(
            components=[self._resource], element_spec=iterator.element_spec
        )
        self._dataset = pipeline.dataset  # TensorFlow forgets our function when this is collected.
        self._failures, self._may_wait, self._taken = pipeline.failures, pipeline.may_wait, 0
        self._pending: concurrent.futures.Future[list[Any]] | None = None

    def _take(self) -> list[Any]:
        if not self.dense or not tf.config.experimental.get_synchronous_execution():
            return tf.nest.flatten(self._plain.get_next())
        return tf.raw_ops.IteratorGetNext(
            iterator=self._resource, output_types=self._types, output_shapes=self._shapes
        )

    def _take_aside(self) -> list[Any]:
        """Python handles no signal while its main thread waits inside TensorFlow."""
        if self._pending is None:  # Else an interrupted wait goes on, and no step is lost.
            self._pending = on_a_thread(self._take)
        self._pending.exception()
        done, self._pending = self._pending, None
        return done.result()

    def __call__(self) -> list[Any]:
        try:
            aside = self._pending or self._may_wait(self._taken)
            flat = self._take_aside() if aside else self._take()
        except tf.errors.OutOfRangeError:
            raise
        except tf.errors.OpError:
            if not self._failures:
                raise
        else:
            self._taken += 1
            return flat
        raise self._failures[min(self._failures)]


def on_a_thread(function: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Unlike an executor's, this thread does not hold up the program's exit."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="towerfeed-wait", daemon=True).start()
    return future


class _Iterator(_OwnedIterator):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.dataset)
        self._step, self._names = Stepper(self, pipeline), sorted(self.element_spec)

    def __next__(self) -> dict[str, Any]:
        if not tf.executing_eagerly():
            return super().__next__()
        try:
            return dict(zip(self._names, self._step(), strict=True))
        except tf.errors.OutOfRangeError:
            raise StopIteration from None


class Batches(tf.data.Dataset):
    """A pipeline's dataset. It differs only in that Python iterates it through a Stepper."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        super().__init__(tf.data.experimental.to_variant(pipeline.dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._pipeline.dataset]

    @property
    def element_spec(self) -> dict[str, Any]:
        return self._pipeline.dataset.element_spec

    def __iter__(self) -> Any:
        return _Iterator(self._pipeline) if tf.executing_eagerly() else super().__iter__()
