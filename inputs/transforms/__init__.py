"""Transforms: given rows and their positions, the output rows."""
