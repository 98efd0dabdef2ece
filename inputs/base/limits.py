"""Limits of size that several layers share. docs/reference/limits.md lists them all."""

MAX_ROWS = 2**48
MAX_ROW_BYTES = 2**28
MAX_BLOCKS = 2**28  # An epoch's order of blocks is held in memory.
MAX_LISTED_ROWS = 2**32  # where each row needs a number of its own, as in a split
MAX_BATCH_ROWS = 2**24
MAX_BATCH_BYTES = 2**34
MAX_TOWERS = 1024
MAX_SLICES = 2**20
MAX_SIDE = 8192
MAX_CHANNELS = 32
MAX_PIXELS = 178_956_970  # Pillow refuses more by default, too.
