"""The loader that Trainer uses, and its place in a checkpoint."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate import Accelerator
from transformers.trainer_callback import ExportableState, TrainerCallback

from towerfeed.hf.loaders import AcceleratedLoader
from towerfeed.inputs.adapters.torch.tensors import Tensors
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.sampling.opening import open_stream

if TYPE_CHECKING:
    from transformers import TrainerControl, TrainerState, TrainingArguments

    from towerfeed.inputs.adapters.torch.loader import Collate


def _real_rows(batch: Tensors, limit: int) -> Tensors:
    rows = batch["mask"].nonzero()[:limit, 0]
    if len(rows) == len(batch["mask"]):
        return batch

    def taken(column: Any) -> Any:
        if isinstance(column, list):
            return [column[row] for row in rows.tolist()]
        return column.index_select(0, rows) if torch.is_tensor(column) else column[rows]

    return {name: taken(column) for name, column in batch.items()}


class _RealRows:
    """Collates only real rows, so that no loss need know of padding.

    A rank that has none must still run the model, or the others would wait for it. It gets real
    rows from elsewhere, on which any model gives finite numbers, and they count for nothing.
    """

    def __init__(self, feed: Feed, collate: Collate) -> None:
        self._feed, self._collate = feed, collate
        self._stand_in: Tensors | None = None
        self.__name__ = getattr(collate, "__name__", type(collate).__name__)  # for errors

    def __call__(self, batch: Tensors) -> Any:
        size = len(batch["mask"])
        if batch["mask"].any():
            self._stand_in = _real_rows(batch, size)
        elif self._stand_in is None:
            self._stand_in = _real_rows(self._first_real_step(), size)
        return self._collate(dict(self._stand_in))

    def _first_real_step(self) -> Tensors:
        for step in self._feed.torch(shard=(0, 1), long=True):
            if step["mask"].any():
                return step
        raise DataError(f"{self._feed!r} gives only padding. Check its data and its warnings.")


class TrainerLoader(AcceleratedLoader):
    """Collated real rows. Each training `for` goes on from the last, for up to `len` steps.

    So Trainer alone says where its epochs end, and no row is lost if a resumed run's are longer
    or shorter.
    """

    def __init__(
        self, accelerator: Accelerator, feed: Feed, collate: Collate, allow: str | Sequence[str]
    ) -> None:
        super().__init__(
            accelerator, feed, allow=allow, long=True, collate=_RealRows(feed, collate)
        )

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._passes(), len(self))

    def _passes(self) -> Iterator[Any]:
        while True:
            yield from super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """The state alone decides the position."""

    def _real(self, values: Any) -> Any:
        return values if self.real_rows else values[:0]

    def position(self) -> Callable[[], dict[str, Any]]:
        """What computes the present `state_dict` later, if it is needed."""
        return functools.partial(self._cursor.feed.state, self._cursor.taken)

    def stored_order(self, masks: Sequence[torch.Tensor]) -> np.ndarray | None:
        """What sorts an evaluation's real rows as the source has them; None if they are so.

        Args:
            masks: This rank's, for every step.
        """
        schedule = self._feed._resolve_after(0).schedule
        if not masks or not (schedule.order.lanes or schedule.order.sampler):
            return None
        real = self._accelerator.gather(torch.stack(list(masks))[None]).transpose(0, 1).flatten()
        positions = schedule.positions(0, len(masks), np.arange(schedule.batch_size))
        positions = positions[real.cpu().numpy() > 0]
        rows, stream = np.empty_like(positions), open_stream(schedule.source, schedule.order)
        for piece in stream.pieces(positions, np.arange(len(positions))):
            rows[piece.slots] = piece.stored
        return rows.argsort()


class FeedState(TrainerCallback, ExportableState):
    """Keeps the training feed's state in trainer_state.json, beside the step that it belongs to."""

    def __init__(self) -> None:
        self._position: Callable[[], dict[str, Any] | None] = lambda: None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        loader = given["train_dataloader"]
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("feed")
        if isinstance(loader, TrainerLoader) and state.global_step and not args.ignore_data_skip:
            if saved is None:
                raise ValueError(
                    "This checkpoint was not trained on a feed by towerfeed.hf.Trainer, so it "
                    "holds no position. Set ignore_data_skip=True to go on from the feed's step 0."
                )
            loader.load_state_dict(saved)
        self.on_optimizer_step(args, state, control, **given)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        """A checkpoint on a signal may come later, when the next step's batches are drawn."""
        loader = given["train_dataloader"]
        self._position = loader.position() if isinstance(loader, TrainerLoader) else lambda: None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "feed": self._position()}
