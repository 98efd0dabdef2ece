"""Feeds for Hugging Face's `transformers` and `accelerate`, which are imported only when used."""

from typing import TYPE_CHECKING

from towerfeed.inputs.base.checks import optional

if TYPE_CHECKING:
    from towerfeed.hf.collate import causal_lm
    from towerfeed.hf.loaders import prepare
    from towerfeed.hf.trainer import Trainer

__all__ = ["Trainer", "causal_lm", "prepare"]

_MODULES = {"Trainer": "trainer", "causal_lm": "collate", "prepare": "loaders"}


def _lazy(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'towerfeed.hf' has no attribute {name!r}")
    return getattr(optional(f"towerfeed.hf.{_MODULES[name]}", "hf"), name)


if not TYPE_CHECKING:  # A type checker would then accept any name.
    __getattr__ = _lazy


def __dir__() -> list[str]:
    return __all__
