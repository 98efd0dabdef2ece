"""Rows' lengths, kept with each file's index, so that only the first run reads all for them."""

from collections.abc import Sequence

import numpy as np

from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import indexes
from towerfeed.inputs.files.index_file import Index
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.lengths import measured
from towerfeed.inputs.sources.memory import run_starts
from towerfeed.inputs.sources.source import Source


def cached_lengths(
    source: Source, keys: Sequence[str], files: Sequence[File], starts: np.ndarray, options: object
) -> np.ndarray:
    """`row_lengths` of a source whose `files` begin at the rows `starts`.

    `options` is JSON for all else that decides the columns.
    """
    runs, numbers = run_starts(source), {file: number for number, file in enumerate(files)}

    def build(file: File) -> Index:
        first, stop = starts[numbers[file] :][:2]
        inner = runs[runs.searchsorted(first) : runs.searchsorted(stop)]
        return Index({}, {"lengths": measured(source, keys, np.union1d(inner, [first, stop]), 1)})

    choice = [[key, str(source.schema[key])] for key in keys]
    found = indexes(files, f"lengths1-{fingerprint_of(choice, options)[:16]}", build)
    return np.concatenate([index.arrays["lengths"] for index in found])
