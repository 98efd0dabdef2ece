"""Numbered rows, with no notion of seeds, order or devices."""
