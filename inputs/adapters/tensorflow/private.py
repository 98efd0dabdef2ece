"""All that we use of TensorFlow's and Keras' private APIs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type

OwnedIterator: Any = tf.data.IteratorSpec(()).value_type

# tf.constant would copy the array first. This shares it, if it is aligned and the device a CPU.
shared_tensor: Callable[[np.ndarray, str], tf.Tensor] = tf.__internal__.EagerTensor

# tf.identity at a tenth of the cost. Between CPU devices it shares the buffer.
on_device: Callable[[tf.Tensor, str], tf.Tensor] = tf.__internal__.EagerTensor._copy_to_device

# What tf.function compares to choose a trace for an argument.
trace_type_of: Callable[[Any, Any], Any] = trace_type.from_value


def resource_of(iterator: Any) -> tf.Tensor:
    """The tensor whose end is also that of TensorFlow's iterator."""
    return iterator._iterator_resource


def is_class_weighting(function: Any) -> bool:
    """Whether this is the function that Keras maps over a dataset for `fit(class_weight=)`."""
    return getattr(function, "__name__", "") == "class_weights_map_fn"


class WrappedDataset(tf.data.Dataset):
    """The same dataset, under a class of our own."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._wrapped = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._wrapped]

    @property
    def element_spec(self) -> Any:
        return self._wrapped.element_spec
