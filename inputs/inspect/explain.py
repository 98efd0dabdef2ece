"""Where each row of a step came from, and what was drawn for it."""

import collections
from typing import Any

import numpy as np

from towerfeed.inputs.runtime.builder import BatchBuilder, Notes
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.opening import open_stream
from towerfeed.inputs.sources.access import find_rows
from towerfeed.inputs.sources.packing.pack import Packed
from towerfeed.inputs.sources.source import Source


def check_step(schedule: Schedule) -> None:
    if schedule.steps == 0:
        steps = -(
            -(schedule.order.span.padded if schedule.order.span else 0) // schedule.batch_size
        )
        raise ValueError(f"That step is past this evaluation's {steps} steps. They count from 0.")


def _stored_rows(schedule: Schedule, places: np.ndarray) -> dict[int, int]:
    """The source's row at each of these places of step 0, by its number among them."""
    positions, span = schedule.positions(0, 1, places), schedule.order.span
    real = np.arange(len(places)) if span is None else np.flatnonzero(positions < span.rows)
    stream = open_stream(schedule.source, schedule.order)
    return {
        slot: row
        for piece in (stream.pieces(positions[real], real) if len(real) else ())
        for slot, row in zip(piece.slots.tolist(), piece.stored.tolist(), strict=True)
    }


def origins(schedule: Schedule, places: np.ndarray) -> dict[int, str | None]:
    """The file of each of these places of step 0, by its number among them. Padding has none."""
    rows = _stored_rows(schedule, places)
    return {slot: schedule.source.origin(row) for slot, row in rows.items()}


def _parts(source: Source, stored: dict[int, int]) -> dict[int, str | int]:
    """For a mixture, the name of each place's part, or if it has none, its number."""
    slots, rows = np.array(list(stored), np.int64), np.array(list(stored.values()), np.int64)
    return {
        slot: part.name or number
        for number, part in enumerate(source.mixture_parts)
        for slot in slots[find_rows(part.rows, rows)[0]].tolist()
    }


def _deepest(source: Source, row: int) -> tuple[Source, int]:
    """The stored or packed row that a row is made from."""
    while found := source.beneath(row):
        source, row = found
    return source, row


def _document(source: Source, row: int, span: tuple[int, int]) -> dict[str, Any]:
    (stored, own), origin = _deepest(source, row), source.origin(row)
    index, in_file = source.index(np.array([row])).item(), stored.row_in_origin(own)
    return {"index": index, "origin": origin, "row": in_file if origin else None, "span": span}


def _documents(source: Source, stored: dict[int, int]) -> dict[int, list[dict[str, Any]]]:
    """For each place whose row is packed, one for each segment."""
    by_source, found = collections.defaultdict(list), collections.defaultdict(list)
    for place, row in stored.items():
        deepest, row = _deepest(source, row)
        by_source[deepest].append((place, row))
    for packed, pairs in by_source.items():
        if isinstance(packed, Packed):
            for at, row, start, stop in packed.segments(np.array(pairs)[:, 1]).tolist():
                found[pairs[at][0]].append(_document(packed.made_from[0], row, (start, stop)))
    return found


def explain(schedule: Schedule) -> list[dict[str, Any]]:
    """One dict for each row of step 0. Padding has the index -1, no origin and no draws.

    Where a mixture's parts have names, `part` is the row's, or None for padding. If any rows are
    packed, all have `documents`.
    """
    check_step(schedule)
    source, places, notes = schedule.source, np.arange(schedule.batch_size), Notes()
    positions, stored = schedule.positions(0, 1, places), _stored_rows(schedule, places)
    with BatchBuilder(schedule) as builder:
        index = builder.compute(positions, notes=notes)["index"].tolist()
        documents = _documents(source, stored)
    files, parts = {p: source.origin(row) for p, row in stored.items()}, _parts(source, stored)
    rows = [
        {"index": index[place], "origin": files.get(place), "draws": notes.get(position, {})}
        for place, position in enumerate(positions.tolist())
    ]
    packed = bool(documents) or isinstance(_deepest(source, 0)[0], Packed)
    named = any(part.name or packed for part in source.mixture_parts)
    for place, row in enumerate(rows):
        part = {"part": parts.get(place)} if named else {}
        row |= part
        if packed:
            row["documents"] = [document | part for document in documents.get(place) or ()]
    return rows
