"""Limits of size that several layers share. docs/limits.md lists them all."""

MAX_SIDE = 8192
MAX_CHANNELS = 32
