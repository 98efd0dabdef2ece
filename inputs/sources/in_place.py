"""Rows left where they lie, in however many tables, for a caller that copies a part of each."""

import functools

import numpy as np

from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.sources.derived import Completed
from towerfeed.inputs.sources.memory import in_memory
from towerfeed.inputs.sources.source import Source

Located = list[tuple[dict[str, Take], np.ndarray]]  # columns, and which of the rows they hold


@functools.singledispatch
def locate(source: Source, rows: np.ndarray) -> Located:
    """Rows of a source that is resident or held. One made of others registers a way here."""
    return [(in_memory(source).take(rows), np.arange(len(rows)))]


@locate.register
def _completed(source: Completed, rows: np.ndarray) -> Located:
    if source.access.resident and not source._constants:
        return locate(source._base, rows)
    return locate.dispatch(Source)(source, rows)
