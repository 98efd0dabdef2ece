"""Streams: which row stands at each position."""
