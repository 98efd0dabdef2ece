"""Each kind of column as PyTorch holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.gather import ranges
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.columns.sparse import SparseRows

Tensors = dict[str, Any]
Place = Callable[[np.ndarray], torch.Tensor]


class TensorRagged(Ragged):
    """A Ragged of tensors. Trainers move it with `to`, or by setting the fields of a copy."""

    __setattr__ = object.__setattr__

    def to(self, *arguments: Any, **options: Any) -> TensorRagged:
        """As `Tensor.to`. The offsets follow the values' device, and stay int64."""
        values, later = self.values.to(*arguments, **options), options.get("non_blocking", False)
        return TensorRagged(values, self.offsets.to(values.device, non_blocking=later))

    def __getitem__(self, rows: Any) -> Any:
        rows = rows.cpu().numpy() if isinstance(rows, torch.Tensor) else rows
        if not isinstance(rows, slice) and not np.ndim(rows):
            return super().__getitem__(rows)
        offsets = self.offsets.cpu().numpy()
        firsts, lengths = offsets[:-1][rows], np.diff(offsets)[rows]
        values = self.values[torch.from_numpy(ranges(firsts, lengths))]
        return TensorRagged(values, self.offsets.new_tensor(offsets_of(lengths)))


def shared_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's own memory."""
    if array.dtype.kind == "V":  # bfloat16, which NumPy itself does not know
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def to_tensors(step: Batch, widths: Mapping[str, int], place: Place = shared_tensor) -> Tensors:
    """A step's columns. Those that are one array under two names stay one tensor.

    Args:
        widths: Those of the sparse columns.
        place: Makes a tensor of an array of numbers.
    """
    tensors, made = {}, dict[int, Any]()
    for name, values in step.items():
        if (tensor := made.get(id(values))) is None:
            if isinstance(values, np.ndarray):
                tensor = values.tolist() if values.dtype.hasobject else place(values)
            elif isinstance(values, SparseRows):
                tensor = _sparse(name, values, widths[name], place)
            elif values.values.dtype.hasobject:
                tensor = [row.tolist() for row in values]
            else:
                tensor = TensorRagged(place(values.values), place(values.offsets))
            made[id(values)] = tensor
        tensors[name] = tensor
    return tensors


def _sparse(name: str, rows: SparseRows, width: int | None, place: Place) -> torch.Tensor:
    """It is checked here, since PyTorch's own check would wait for the device."""
    if width is None:
        raise ValueError(
            f"feed.map gave the sparse column {name!r} no fixed width. Build its dense_shape from "
            "Python integers."
        )
    indices = np.stack([rows.rows, rows.columns], dtype=np.int64)
    if (outside := indices[1][(indices[1] < 0) | (indices[1] >= width)]).size:
        raise DataError(
            f"The sparse column {name!r} is {width} wide, but has an entry at {outside[0]}. "
            "Correct the data or its schema."
        )
    down, across = np.diff(indices)
    return torch.sparse_coo_tensor(
        place(indices),
        place(rows.values),
        (len(rows), width),
        check_invariants=False,
        is_coalesced=bool(((down > 0) | (across > 0)).all()),
    )
