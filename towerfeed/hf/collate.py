"""From a feed's columns to a model's arguments."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from towerfeed.inputs.adapters.torch.tensors import Tensors
from towerfeed.inputs.columns.ragged import Ragged

IGNORED = -100  # the label that Hugging Face's losses leave out
_NOT_TOKENS = ("labels", "targets", "segment_ids", "positions", "position_ids", "token_type_ids")


def causal_lm(batch: Tensors) -> dict[str, torch.Tensor | bool]:
    """A `collate` after which `model(**batch).loss` is right, for packed, padded or ragged rows.

    The tokens are `input_ids`, `tokens` or the only other sequence of integers.

    Returns:
        int64 `input_ids`, and `labels`: the feed's own or else the tokens, with -100 on padding and
        at each document's start. Packed rows also get `position_ids` and `use_cache=False`, and
        other rows `attention_mask`. Padding is always on the right, since models with absolute
        positions count them from the row's start.
    """
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"causal_lm takes a feed's dict of tensors, not a {type(batch).__name__}. Use it as "
            "feed.torch(collate=...), or with a feed in towerfeed.hf.Trainer."
        )
    key = _token_key(batch)
    inputs = _packed(batch, key) if is_packed(batch) else _padded(batch, key)
    if "mask" in batch:
        inputs["labels"][batch["mask"] == 0] = IGNORED
    return inputs


def is_packed(names: Collection[str]) -> bool:
    """Whether these columns are those of `pack`."""
    return "segment_ids" in names and "positions" in names


def _is_token_column(column: Any) -> bool:
    values, axes = (column.values, 1) if isinstance(column, Ragged) else (column, 2)
    if not torch.is_tensor(values) or values.is_sparse or values.ndim != axes:
        return False
    return not values.is_floating_point() and values.dtype != torch.bool


def _token_key(batch: Tensors) -> str:
    found = [name for name, column in batch.items() if _is_token_column(column)]
    if "labels" in batch and "labels" not in found:
        raise ValueError(
            "causal_lm needs `labels` to be one integer a token. If they are classes, leave "
            "causal_lm out, or rename them."
        )
    others = [name for name in found if name not in _NOT_TOKENS and not name.endswith("_mask")]
    chosen = [name for name in ("input_ids", "tokens") if name in found][:1] or others
    if len(chosen) != 1:
        raise ValueError(
            f"causal_lm cannot tell which of {others or list(batch)} holds the tokens. Tokenise "
            "text first, and name that column of integers 'input_ids'."
        )
    return chosen[0]


def _packed(batch: Tensors, key: str) -> dict[str, Any]:
    ids, positions = batch[key].long(), batch["positions"].long()
    real = batch["segment_ids"] > 0
    if "labels" in batch:
        labels = batch["labels"].long()
    elif "targets" in batch:  # Models shift their labels themselves.
        labels = batch["targets"].long().roll(1, 1)
    else:
        labels = ids
    labels = labels.where(real & (positions > 0), IGNORED)
    labels[:, 0] = IGNORED
    return {
        "input_ids": ids.where(real, 0),
        "labels": labels,
        "position_ids": positions.where(real, 0),
        # Models find the documents by their positions only if there is no cache and no mask.
        "use_cache": False,
    }


def _padded(batch: Tensors, key: str) -> dict[str, Any]:
    ids, present = _dense(batch, key)
    real = present
    if "attention_mask" in batch:  # as a tokenizer that pads stores it
        real = present & (_aligned(batch, "attention_mask", key, present) != 0)
    labels = _aligned(batch, "labels", key, present) if "labels" in batch else ids
    order = (~real).argsort(dim=1, stable=True)
    ids, labels, real = (each.gather(1, order) for each in (ids, labels, real))
    labels = labels.where(real, IGNORED)
    labels[:, :1] = IGNORED
    return {
        "input_ids": ids.where(real, ids.clamp(min=0)),
        "labels": labels,
        "attention_mask": real.long(),
    }


def _dense(batch: Tensors, key: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A column as int64 [rows, width], and where its values are."""
    column = batch[key]
    if not isinstance(column, Ragged):
        return column.long(), batch.get(f"{key}_mask", torch.ones_like(column)).bool()
    offsets = torch.as_tensor(column.offsets)
    lengths = offsets.diff()
    present = torch.arange(max(1, int(lengths.max())), device=lengths.device) < lengths[:, None]
    return _placed(column.values[offsets[0] : offsets[-1]], present), present


def _placed(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(places, dtype=torch.int64).masked_scatter_(places, values.long())


def _aligned(batch: Tensors, name: str, key: str, present: torch.Tensor) -> torch.Tensor:
    """The column `name`, laid out as the tokens are, which lie at `present`."""
    values, own = _dense(batch, name)
    bare = torch.is_tensor(batch[name]) and f"{name}_mask" not in batch
    if bare and values.shape == present.shape:
        return values
    if not own.sum(1).equal(present.sum(1)):
        raise ValueError(
            f"causal_lm needs one of {name!r} for each of {key!r}, but their lengths differ. "
            "Make them equally long, and truncate both alike."
        )
    return _placed(values[own], present)


def causal_inputs(accepted: Collection[str], batch: Tensors) -> Tensors:
    """`causal_lm`, and the other columns that `forward` takes, such as `pixel_values`."""
    own = {"input_ids", "attention_mask", *_NOT_TOKENS}
    return causal_lm(batch) | {name: batch[name] for name in (batch.keys() & accepted) - own}


def model_inputs(accepted: Collection[str], main: str, batch: Tensors) -> Tensors:
    """For models other than causal ones: the columns that `forward` takes, under its names.

    Args:
        accepted: The names of its arguments.
        main: The name of the first.
    """
    if is_packed(batch):
        raise ValueError(
            "Only causal language models keep packed documents apart. Pad the rows with "
            "PadSequences, or pass a data_collator of your own."
        )
    batch = dict(batch)
    own = {"input_ids": "tokens", "pixel_values": "image"}.get(main, main)
    for name, other in ((main, own), ("labels", "label")):
        if name not in batch and other in batch:
            batch |= {
                name + end: batch[other + end] for end in ("", "_mask") if other + end in batch
            }
    if f"{main}_mask" in batch:
        batch["attention_mask"] = batch[f"{main}_mask"].long() * batch.get("attention_mask", 1)
    if "labels_mask" in batch and _is_token_column(batch["labels"]):
        batch["labels"] = batch["labels"].where(batch["labels_mask"], IGNORED)
    inputs = {name: column for name, column in batch.items() if name in accepted}
    if not inputs:
        raise ValueError(
            f"The model takes none of {list(batch)}. Name a column {main!r}, or pass a "
            "data_collator that makes the model's arguments."
        )
    if ragged := [name for name, column in inputs.items() if isinstance(column, Ragged)]:
        raise ValueError(f"{ragged[0]!r} is ragged. Add PadSequences to the feed's recipe.")
    return inputs
