"""Feeding JAX."""

from towerfeed.inputs.base.checks import optional

optional("jax", "jax")

from towerfeed.inputs.adapters.jax.steps import global_steps  # noqa: E402

__all__ = ["global_steps"]
