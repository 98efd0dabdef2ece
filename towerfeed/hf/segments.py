"""Checks that a model keeps the documents of a packed row apart."""

from collections.abc import Mapping
from typing import Any

import torch

_TOKENS = 4  # in each of a probe's two documents


def check_segments(
    model: torch.nn.Module, name: str, inputs: Mapping[str, Any], rows: int, rounds: bool
) -> None:
    """Raises if a row's first document changes the outputs for its second.

    Args:
        model: It is left in evaluation mode, in which it draws no random numbers.
        inputs: A collated batch. The probe has its options, such as `use_cache`.
        rows: In a rank's batch. Flash attention finds the documents only if there is one.
        rounds: Whether the model computes in less than float32. A mixture of experts then rounds
            each token's output in a way that depends on the other tokens.
    """
    places = torch.arange(2 * _TOKENS, device=inputs["input_ids"].device).repeat(min(rows, 2), 1)
    options = {key: value for key, value in inputs.items() if isinstance(value, bool)}
    if "attention_mask" in inputs:
        options["attention_mask"] = torch.ones_like(places)

    def second(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        outputs = model(input_ids=ids, position_ids=positions, **options)
        return outputs["logits" if isinstance(outputs, Mapping) else 0][:, _TOKENS:].float()

    def influence(positions: torch.Tensor) -> float:
        changed = places.where(places >= _TOKENS, places + _TOKENS)
        return float((second(places, positions) - second(changed, positions)).abs().mean(-1).max())

    model.eval()
    with torch.no_grad():
        try:
            apart, joined = influence(places % _TOKENS), influence(places)
        except TypeError as error:
            if "position_ids" not in str(error):
                raise
            apart = joined = 1
    if apart > joined * (0.1 if rounds else 0.001):
        raise ValueError(
            f"{name} lets the documents of a packed row see each other. Pad the rows with "
            "PadSequences instead of packing them. If this kind of model can tell documents by "
            "their position_ids, give it no attention_mask and no cache, as towerfeed.hf.causal_lm "
            "does, and with flash attention only one row a rank."
        )
