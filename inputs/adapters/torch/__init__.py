"""Feeding PyTorch."""

from towerfeed.inputs.base.checks import optional

optional("torch", "torch")

from towerfeed.inputs.adapters.torch.loader import Loader  # noqa: E402

__all__ = ["Loader"]
