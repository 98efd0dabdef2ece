"""Documents in each kind of source, and their packed rows in plain Python."""

import numpy as np

import towerfeed
from tests.reference import order
from towerfeed import Ragged


def corpus(lengths, dtype=np.int32, first=1):
    """Tokens count over all documents, so each says where it belongs."""
    return np.split((np.arange(sum(lengths)) + first).astype(dtype), np.cumsum(lengths)[:-1])


def arrays(**columns):
    return towerfeed.from_arrays({name: Ragged.from_rows(rows) for name, rows in columns.items()})


def laid_out(lengths, length, unit_lengths, run_rows, whole=False, seed=0, cached=True):
    """The rows of each run, as the docs give them."""
    runs = order.packed_runs(seed, lengths, unit_lengths, run_rows * length, cached)
    return [(order.whole_rows if whole else order.cut_rows)(run, lengths, length) for run in runs]


def filled(rows, documents, length):
    """The columns of rows that are lists of (document, start, stop)."""
    columns = {name: np.zeros((len(rows), length), int) for name in ("tokens", "segment_ids")}
    columns["positions"], columns["targets"] = np.zeros((2, len(rows), length), int)
    columns["targets"] -= 100
    for number, row in enumerate(rows):
        at = 0
        for segment, (document, start, stop) in enumerate(row, 1):
            place, tokens = (number, slice(at, at := at + stop - start)), documents[document]
            columns["tokens"][place], columns["segment_ids"][place] = tokens[start:stop], segment
            columns["positions"][place] = range(stop - start)
            columns["targets"][place] = [*tokens.tolist(), -100][start + 1 : stop + 1]
    return columns
