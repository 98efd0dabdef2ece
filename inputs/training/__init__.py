"""Checkpoints, and `fit`."""
