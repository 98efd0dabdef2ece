"""The steps of a feed that has `feed.map` functions, as NumPy arrays again."""

from collections.abc import Iterator

import tensorflow as tf

from towerfeed.inputs.adapters.outlet import Outlet
from towerfeed.inputs.adapters.tensorflow.dataset import Pipeline
from towerfeed.inputs.adapters.tensorflow.stepping import StepIterator
from towerfeed.inputs.adapters.tensorflow.tensors import to_numpy
from towerfeed.inputs.columns.batches import pick
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.runtime.meter import Meter
from towerfeed.inputs.runtime.schedule import Slices


class MappedSteps(Iterator[Batch]):
    def __init__(self, outlet: Outlet, slices: Slices, meter: Meter) -> None:
        self._places = slices.places(outlet.schedule.batch_size)
        with tf.device("/cpu:0"):
            self._steps = StepIterator(Pipeline(outlet), meter)
        self.close, specs = self._steps.close, self._steps.element_spec.items()
        self.widths = {
            n: spec.shape[1] for n, spec in specs if isinstance(spec, tf.SparseTensorSpec)
        }

    def __next__(self) -> Batch:
        step = next(self._steps)
        return pick({name: to_numpy(name, value) for name, value in step.items()}, self._places)
