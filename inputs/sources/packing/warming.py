"""Compiles the kernels of a first packed batch, for a core that would otherwise wait."""

import numpy as np

from towerfeed.inputs.columns.gather import STREAMED_BATCH
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.native.permutation import permute, permute_each
from towerfeed.inputs.native.search import search
from towerfeed.inputs.sources.arrays import from_arrays
from towerfeed.inputs.sources.packing.pack import pack

_LENGTH = 2**10


def compile_packing() -> None:
    """Shuffles, searches and packs a few made-up int32 tokens, as is done with a cache of them."""
    places = np.arange(2)
    permute(places, 2, 0)
    permute_each(places, np.array([2, 2**20]), places.astype(np.uint64))
    search(places, places, places)
    documents = Ragged.from_lengths([_LENGTH] * 2, np.zeros(2 * _LENGTH, np.int32))
    rows = pack(from_arrays({"ids": documents}), _LENGTH, seed=None)
    rows.read(np.zeros(STREAMED_BATCH // (4 * _LENGTH), np.int64))
