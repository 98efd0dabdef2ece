"""Hugging Face's Trainer, for feeds."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import EvalLoopOutput, unwrap_peft_model

from towerfeed.hf.collate import IGNORED, causal_inputs, is_packed, model_inputs
from towerfeed.hf.evaluation import Evaluation
from towerfeed.hf.segments import check_segments
from towerfeed.hf.trainer_loader import FeedState, TrainerLoader
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.state import allowed

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.utils.data import DataLoader, Dataset

    from towerfeed.inputs.adapters.torch.loader import Collate

Inputs = dict[str, Any]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, which also takes feeds wherever it takes a data set.

    A feed's batch is one micro-step over all ranks. Each rank's loss is weighted by its counted
    labels, or else its real rows, so gradients and `eval_loss` do not depend on how rows are split.

    Args:
        data_collator: For feeds, a `collate`, which gets only real rows. By default the model gets
            the columns that its `forward` takes, through `causal_lm` if it is such a model.
        allow: What may differ from the checkpoint's feed, as in `Feed.restore`.
    """

    def __init__(
        self,
        model: Module | None = None,
        args: transformers.TrainingArguments | None = None,
        data_collator: Collate | None = None,
        train_dataset: Feed | Dataset | None = None,
        *arguments: Any,
        allow: str | Sequence[str] = (),
        **options: Any,
    ) -> None:
        self._allow = tuple(allowed(allow))
        sized = train_dataset.source if isinstance(train_dataset, Feed) else train_dataset
        super().__init__(model, args, data_collator, sized, *arguments, **options)
        self.train_dataset = train_dataset
        self._stock_collator = self.data_collator if data_collator is None else None
        self._shares = collections.deque[torch.Tensor]()  # of the micro-steps that are drawn
        self._checked = set[bool]()
        self.add_callback(FeedState)

    def get_train_dataloader(self) -> DataLoader | TrainerLoader:
        if not isinstance(self.train_dataset, Feed):
            return super().get_train_dataloader()
        if self.train_dataset.evaluate:
            raise ValueError("train_dataset is an evaluation feed. Make it without evaluate=True.")
        if self.args.auto_find_batch_size:
            raise ValueError("A feed has its own batch_size. Leave auto_find_batch_size out.")
        return self._loader(self.train_dataset)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if isinstance(dataloader, TrainerLoader):  # FeedState has restored it.
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(
        self, eval_dataset: str | Feed | Dataset | None = None
    ) -> DataLoader | TrainerLoader:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Feed):
            return self.get_test_dataloader(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Feed | Dataset) -> DataLoader | TrainerLoader:
        if not isinstance(test_dataset, Feed):
            return super().get_test_dataloader(test_dataset)
        if not test_dataset.evaluate:
            raise ValueError(
                f"{test_dataset!r} cannot be evaluated exactly. Make it with evaluate=True, or "
                "with feed.for_evaluation(source)."
            )
        return self._loader(test_dataset)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        if isinstance(self.train_dataset, Feed):
            return self.train_dataset.batch_size * args.gradient_accumulation_steps
        return super().get_total_train_batch_size(args)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], torch.Tensor | int | None]:
        loader = self.callback_handler.train_dataloader
        self._shares.clear()
        if not isinstance(loader, TrainerLoader):
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches, weights = [], []
        for _, inputs in zip(range(num_batches), epoch_iterator, strict=False):
            batches.append(inputs)
            weights.append(self._weight(inputs, loader))
        # Ranks average their gradients.
        mean = self.accelerator.reduce(sum(weights), "sum").clamp(min=1) / loader.shard[1]
        self._shares.extend(weight / mean for weight in weights)
        return batches, None

    def training_step(
        self, model: Module, inputs: Inputs, num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        if not self._shares:
            return super().training_step(model, inputs, num_items_in_batch)
        self._check_segments(model, inputs, self.callback_handler.train_dataloader)
        share, compute_loss = self._shares.popleft(), self.compute_loss

        def weighted(*arguments: Any, **options: Any) -> torch.Tensor:
            return (compute_loss(*arguments, **options) * share).where(share > 0, 0)

        # Wrapping, unlike overriding, also reaches a subclass's own compute_loss.
        with self._mean_losses(), _set(self, compute_loss=weighted, loss_is_scaled_for_ga=True):
            count = self._get_num_items_in_batch([inputs], self.args.device)
            return super().training_step(model, inputs, count if count is None else count.clamp(1))

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, TrainerLoader):
            return super().evaluation_loop(*arguments)
        run = Evaluation(dataloader, self.args.eval_use_gather_object)
        prediction_step, measure = self.prediction_step, self.compute_metrics

        def counted(model: Module, inputs: Inputs, *arguments: Any, **options: Any) -> Any:
            self._check_segments(model, inputs, dataloader)
            weight = int(self._weight(inputs, dataloader))
            outputs = prediction_step(model, inputs, *arguments, **options)
            run.add(outputs[0], weight)
            return outputs

        if measure is not None and not self.args.batch_eval_metrics:
            measure = functools.partial(run.measure, measure)
        with (
            self._mean_losses(),
            _set(
                self, prediction_step=counted, gather_function=run.gather, compute_metrics=measure
            ),
        ):
            output = super().evaluation_loop(*arguments)
        loss, weight, rows = np.sum(gather_object([(run.loss, run.weight, run.rows)]), 0).tolist()
        metrics = dict(output.metrics)
        if run.has_loss:
            metrics[f"{metric_key_prefix}_loss"] = loss / weight if weight else float("nan")
        predictions, labels = run.in_order((output.predictions, output.label_ids))
        return EvalLoopOutput(predictions, labels, metrics, int(rows))

    def end(self) -> None:
        """The process group is kept until exit, so that it outlives the model.

        If DDP held the last reference, it would wait with the GIL for gloo's threads, which may
        still need the GIL to free their last tensors. That hangs for ever.
        """
        if torch.distributed.is_available():
            atexit.register([torch.distributed.group.WORLD].clear)
        super().end()

    @functools.cached_property
    def _causal(self) -> bool:
        """Trainer goes by the name of the loss, and so misses GPT-2."""
        names = {kind.__name__ for kind in type(self._bare_model()).__mro__}
        known = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        config = getattr(self._bare_model(), "config", None)
        return self._loss_shifts_labels or (known and not getattr(config, "is_encoder_decoder", 0))

    def _bare_model(self) -> Module:
        return unwrap_peft_model(
            self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        )

    def _loader(self, feed: Feed) -> TrainerLoader:
        collate, model = self.data_collator, self._bare_model()
        if collate is self._stock_collator:
            accepted = {*inspect.signature(model.forward).parameters, *self.label_names} - {"mask"}
            main = getattr(model, "main_input_name", "input_ids")
            collate = (
                functools.partial(causal_inputs, accepted)
                if self._causal
                else functools.partial(model_inputs, accepted, main)
            )
        elif getattr(collate, "__module__", "").startswith("transformers."):
            raise ValueError(
                "transformers' collators take a list of rows, and a feed gives a dict of tensors. "
                "Leave data_collator out, or pass a function of that dict."
            )
        return TrainerLoader(self.accelerator, feed, collate, self._allow)

    @contextlib.contextmanager
    def _mean_losses(self) -> Iterator[None]:
        """Makes each loss the mean over its own batch, whether or not it uses Trainer's count."""
        with (
            _set(self.args, average_tokens_across_devices=False),
            _set(self, _loss_shifts_labels=self._causal),
        ):
            yield

    def _weight(self, inputs: Inputs, loader: TrainerLoader) -> torch.Tensor:
        """How many things the latest batch's loss is the mean of: counted labels, or rows."""
        labels: Any = inputs.get("shift_labels", inputs.get("labels"))
        if not loader.real_rows or not torch.is_tensor(labels) or labels.is_floating_point():
            return torch.tensor(loader.real_rows, device=loader.device)
        shifted = self._causal and "shift_labels" not in inputs
        return ((labels[..., 1:] if shifted else labels) != IGNORED).sum()

    def _check_segments(self, model: Module, inputs: Inputs, loader: TrainerLoader) -> None:
        several = loader.batch_size > 1
        if several in self._checked or not self._causal or not is_packed(loader.dataset.schema):
            return
        mask, bare = inputs.get("attention_mask"), self._bare_model()
        if "input_ids" in inputs and (mask is None or mask.ndim == 2):  # else the collator's affair
            if "position_ids" in inputs:
                half = any(weights.element_size() < 4 for weights in bare.parameters())
                rounds = half or bool(self.args.tf32) or self.accelerator.mixed_precision != "no"
                check_segments(model, type(bare).__name__, inputs, loader.batch_size, rounds)
            else:
                warn(
                    "data_collator gives packed rows no position_ids, so their documents see each "
                    "other. To keep them apart, start from towerfeed.hf.causal_lm(batch)."
                )
        self._checked.add(several)


@contextlib.contextmanager
def _set(owner: object, **values: object) -> Iterator[None]:
    """Gives an object these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
