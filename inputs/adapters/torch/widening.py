"""`long=True`: integers as int64, which PyTorch's losses and indexing ask for."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from towerfeed.inputs.base.buffers import Allocate
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.roles import image_columns
from towerfeed.inputs.columns.schema import Batch, Column, Role, Schema
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.transforms.chain import Chain
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import Transform


def widened_schedule(schedule: Schedule) -> Schedule:
    """With one more transform, so that the Producer's threads do the work."""
    return dataclasses.replace(schedule, chain=schedule.chain.then(_Widening(schedule.chain)))


def widened_steps(steps: Iterable[Batch], schedule: Schedule) -> Iterator[Batch]:
    """For what `feed.map` gives, since its functions are written for the stored types."""
    known = schedule.schema | {a: schedule.schema[n] for a, n in schedule.chain.aliases.items()}

    def column(name: str, values: Any) -> Column:
        if not isinstance(values, np.ndarray):
            return Column((None,), values.values.dtype)
        found = Column(values.shape[1:], values.dtype)
        return dataclasses.replace(known.get(name, found), shape=found.shape, dtype=found.dtype)

    for step in steps:
        names = _narrow({name: column(name, values) for name, values in step.items()})
        yield step | {name: _widened(name, step[name], np.empty) for name in names}


def _narrow(schema: Schema) -> list[str]:
    """The columns to widen. Instance masks are pictures too, and would take 8 times the memory."""
    images = image_columns(schema) | {n for n, c in schema.items() if c.role is Role.INSTANCE_MASKS}
    integers = [name for name, column in schema.items() if column.dtype.kind in "iu"]
    return [name for name in integers if schema[name].dtype != np.int64 and name not in images]


def _widened(name: str, values: Any, allocate: Allocate) -> Any:
    if not isinstance(values, np.ndarray):  # ragged or sparse
        return dataclasses.replace(values, values=_widened(name, values.values, allocate))
    if values.dtype == np.uint64 and (most := values.max(initial=0)) >= 2**63:
        raise DataError(
            f"Column {name!r} holds {most}, which long=True cannot make an int64. Store it as "
            "int64, or leave `long` out and call .long() on the columns that need it."
        )
    out = allocate(values.shape, np.int64)
    out[...] = values
    return out


class _Widening(Transform):
    def __init__(self, chain: Chain) -> None:
        self._names, self.aliases = _narrow(chain.schema), chain.aliases
        self.schema = chain.schema | {
            name: dataclasses.replace(chain.schema[name], dtype=np.int64) for name in self._names
        }

    def __call__(self, rows: Rows) -> Rows:
        return rows.replace({n: _widened(n, rows[n], rows.work.empty) for n in self._names})
