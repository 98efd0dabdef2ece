"""Spans: parts of the rows of ragged columns, left where they lie. See `Source.spans`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.columns import ragged
from towerfeed.inputs.columns.schema import Column, Take


class Spans(NamedTuple):
    """Those of one column's spans that lie in one array, which may hold anything between them.

    Attributes:
        firsts: Where each starts in `values`.
        lengths: Those of their whole rows.
        slots: Which of the spans that were asked for they are.
    """

    values: np.ndarray
    firsts: np.ndarray
    lengths: np.ndarray
    slots: np.ndarray


SpansByKey = dict[str, list[Spans]]


def in_rows(
    takes: Mapping[str, Take], keys: Sequence[str], starts: np.ndarray, places: np.ndarray | None
) -> SpansByKey:
    """The spans from `starts` on, of whole rows: those at `places` of `takes`, or all in turn."""
    found, own = SpansByKey(), slice(None) if places is None else places
    for key in keys:
        firsts, lengths = ragged.spans(takes[key])
        values, slots = takes[key].table.values, np.arange(len(starts))
        found[key] = [Spans(values, firsts[own] + starts, lengths[own], slots)]
    return found


def item_bytes(column: Column) -> int:
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def in_bytes(
    raw: np.ndarray, column: Column, offsets: np.ndarray, lengths: np.ndarray
) -> list[Spans]:
    """The spans of numbers that start at these `offsets` of uint8, aligned or not."""
    size, found = item_bytes(column), []
    firsts = offsets // size
    shifts = offsets - firsts * size
    for shift in np.flatnonzero(np.bincount(shifts)).tolist():
        slots, shape = np.flatnonzero(shifts == shift), column.shape[1:]
        values = np.ndarray(((len(raw) - shift) // size, *shape), column.dtype, raw, shift)
        found.append(Spans(values, firsts[slots], lengths[slots], slots))
    return found


def merged(groups: Iterable[tuple[SpansByKey, np.ndarray]]) -> SpansByKey:
    """All spans, from those of groups of them and the slots of each group."""
    found = SpansByKey()
    for group, slots in groups:
        for key, parts in group.items():
            found.setdefault(key, []).extend(p._replace(slots=slots[p.slots]) for p in parts)
    return found
