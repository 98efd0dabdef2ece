"""Feeding PyTorch. `loader` can be imported without it, for annotations."""
