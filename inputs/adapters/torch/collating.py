"""Runs the user's `collate`, and finds the tensors in what it returns."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from towerfeed.inputs.adapters.torch.tensors import Tensors
from towerfeed.inputs.base.errors import GeneratorError


class Collator:
    """Calls `collate` on each step in turn, from step number `first`. Its first error is final."""

    def __init__(self, collate: Callable[[Tensors], Any], first: int) -> None:
        self._collate, self._step = collate, first
        self.error: GeneratorError | None = None

    def __call__(self, batch: Tensors) -> Any:
        if self.error is not None:
            raise self.error
        try:
            collated = self._collate(batch)
        except Exception as error:
            name = getattr(self._collate, "__name__", type(self._collate).__name__)
            self.error = GeneratorError(
                f"On step {self._step}, collate={name} raised {error!r}. feed.explain lists a "
                "step's rows."
            )
            raise self.error from error
        self._step += 1
        return collated

    def close(self) -> None:
        """It holds nothing."""


def moved(value: Any, move: Callable[[Any], Any]) -> Any:
    """`value` with `move(x)` for each tensor in it, and for each other object that has a `to`.

    Mappings, lists, tuples and dataclasses keep their classes. What occurs twice is moved once.
    """
    return _visited({}, move, value)


def _visited(made: dict[int, tuple[Any, Any]], move: Callable[[Any], Any], value: Any) -> Any:
    """`made` keeps the originals too, so that no id is used again."""
    if id(value) not in made:
        made[id(value)] = value, _rebuilt(value, functools.partial(_visited, made, move), move)
    return made[id(value)][1]


def _rebuilt(value: Any, visit: Callable[[Any], Any], move: Callable[[Any], Any]) -> Any:
    if isinstance(value, (torch.Tensor, PackedSequence)):  # The latter's batch_sizes must stay.
        return move(value)
    if isinstance(value, Mapping):
        items = {key: visit(item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(items)  # type: ignore[call-arg]
        mapping = copy.copy(value)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([visit(item) for item in value])
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, visit(getattr(value, field.name)))
        return result
    return move(value) if callable(getattr(value, "to", None)) else value
