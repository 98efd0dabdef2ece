"""What Trainer keeps while it evaluates a feed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers import EvalPrediction

from towerfeed.hf.trainer_loader import TrainerLoader


class Evaluation:
    """One pass over a feed: this rank's sums, and the order in which rows were gathered."""

    def __init__(self, loader: TrainerLoader, as_objects: bool) -> None:
        self._loader, self._as_objects = loader, as_objects
        self.loss, self.weight, self.rows, self.has_loss = 0.0, 0, 0, False
        self._masks: list[torch.Tensor] = []
        self._loss_is_next = False

    def add(self, loss: torch.Tensor | None, weight: int) -> None:
        self._masks.append(self._loader.mask)
        self.rows += self._loader.real_rows
        self.has_loss = self._loss_is_next = loss is not None
        if loss is not None and weight:
            self.loss += float(loss) * weight
            self.weight += weight

    def gather(self, data: Any) -> Any:
        if self._loss_is_next:  # Trainer has repeated it per_device_eval_batch_size times.
            self._loss_is_next = False
            return self._loader.gather_real(data[:1].repeat(self._loader.real_rows))
        return self._loader.gather_real(data, self._as_objects)

    @functools.cached_property
    def _order(self) -> np.ndarray | None:
        return self._loader.stored_order(self._masks)

    def in_order(self, data: Any) -> Any:
        """`data`, with each array that has a value a row sorted as the source's rows are."""
        if (order := self._order) is None:
            return data

        def has_rows(values: object) -> bool:
            return isinstance(values, np.ndarray) and values.shape[:1] == order.shape

        return recursively_apply(lambda values: values[order], data, test_type=has_rows)

    def measure(
        self, compute_metrics: Callable[[EvalPrediction], Mapping[str, float]], seen: EvalPrediction
    ) -> Mapping[str, float]:
        fields = seen.predictions, seen.label_ids, seen.inputs, seen.losses
        return compute_metrics(EvalPrediction(*self.in_order(fields)))
