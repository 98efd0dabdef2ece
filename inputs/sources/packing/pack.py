"""Rows of one length, packed from documents. They are computed when needed, never stored."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column, Deferred, Schema, Take, describe
from towerfeed.inputs.rows.processes import Hold
from towerfeed.inputs.sources import facts
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.content import source_key
from towerfeed.inputs.sources.derived import Mapped
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.mixture import with_parts
from towerfeed.inputs.sources.packing.layout import Layout, Placements, RunRule, lay_out
from towerfeed.inputs.sources.packing.segments import NO_TARGET, Segments
from towerfeed.inputs.sources.source import Keys, Read, Source
from towerfeed.inputs.sources.spans import Spans, SpansByKey, in_rows
from towerfeed.inputs.sources.user_source import SourceLike, as_source

MAX_LENGTH = 2**24
# Part of the order: the least rows in a run of units, without and with `whole`. A run's last row
# is padded, and best fit needs many documents to choose from.
_RUN_ROWS = {False: 256, True: 4096}
_CACHED_RUN_ROWS = {False: 1024, True: 4096}
_OWN = ("segment_ids", "positions", "targets")


class Packed(Source):
    """`predicted` is the column that `targets` follows, if there are any."""

    def __init__(
        self, base: Source, keys: list[str], predicted: str | None, layout: Layout, access: Access
    ) -> None:
        self._base, self._keys, self._predicted, self._layout = base, keys, predicted, layout
        self.made_from = [base]
        schema = _schema(base.schema, keys, predicted, layout.length)
        size = sum(column.nbytes or 8 * layout.length for column in schema.values())
        units = np.unique(layout.run_rows) if access.in_units else None
        access = dataclasses.replace(access, row_bytes=size, units=units)
        super().__init__(f"packed {base.name}", schema, layout.run_rows[-1], access)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        held = self.access.resident and not self.access.mapped
        return self._packed(rows, (self._base.in_memory() if held else self._base).spans)

    @contextlib.contextmanager
    def reader(self, keys: Keys) -> Iterator[Read]:
        def whole(names: list[str], rows: np.ndarray, starts: np.ndarray, _: object) -> SpansByKey:
            wanted, places = np.unique(rows, return_inverse=True)
            takes = {name: Take(values, None) for name, values in read(wanted).items()}
            return in_rows(takes, names, starts, places)

        def read_rows(rows: np.ndarray) -> Batch:
            takes = self._packed(rows, whole) if in_runs else self.take(rows)
            return {name: takes[name].values() for name in keys or takes}

        # Runs of units come in turn from one reader, which keeps its place in a gzip file.
        in_runs = self.access.in_units and not self.access.mapped
        with self._base.open(self._keys) as read:
            yield read_rows

    def segments(self, rows: np.ndarray) -> np.ndarray:
        """For each segment, in order: which of `rows` has it, its document, a start and a stop."""
        placed, key = self._layout.placements(rows), self._keys[0]
        starts, stops = (-placed.starts).clip(0), self._layout.length - placed.starts
        # A document fills its room, unless that ends with the row, where padding may follow.
        lengths, last = placed.room.copy(), np.flatnonzero(placed.room == stops)
        if len(last):
            found = self._base.spans([key], placed.documents[last], starts[last], stops[last])
            lengths[last] = _lengths(found[key], len(last))
        stops = np.minimum(stops, lengths)
        return np.stack([placed.rows, placed.documents, starts, stops], 1)[starts < stops]

    def _packed(self, rows: np.ndarray, spans: Callable[..., SpansByKey]) -> dict[str, Take]:
        placed, length, count = self._layout.placements(rows), self._layout.length, len(rows)
        stops = length + bool(self._predicted) - placed.starts  # A target may lie past the row.
        parts = spans(self._keys, placed.documents, np.maximum(-placed.starts, 0), stops)
        segments = self._checked_segments(placed, parts, count)
        writers: dict[str, Any] = {
            k: functools.partial(segments.tokens, parts[k], self.schema[k].padding)
            for k in self._keys
        }
        writers |= {"segment_ids": segments.segment_ids, "positions": segments.positions}
        if self._predicted:
            writers["targets"] = functools.partial(segments.targets, parts[self._predicted])
        return {n: Take(Deferred(self.schema[n], count, w), None) for n, w in writers.items()}

    def _checked_segments(self, placed: Placements, parts: SpansByKey, count: int) -> Segments:
        lengths, *others = (_lengths(own, len(placed.rows)) for own in parts.values())
        segments = Segments(placed, lengths, self._layout.length, count)
        changed = segments.misfits + [at for own in others for at in np.flatnonzero(own != lengths)]
        if changed:
            raise DataError(
                f"Row {placed.documents[min(changed)]} of {self._base.name} is no longer as "
                "long as when it was packed. Make the source give the same lengths every time."
            )
        return segments

    def content_key(self) -> str:
        return source_key(self, self._base.content_key(), self._predicted, self._layout)

    def origin(self, row: int) -> str | None:
        return self._base.origin(int(self._layout.placements(np.array([row])).documents[0]))

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        layout = self._layout
        seed, units = layout.shuffle.seed, layout.shuffle.units or ()
        options = [seed, not layout.whole, self._predicted, schema_parts(self.schema)]
        return fingerprint_of("pack", self._base.stream_fingerprint, options, layout.starts, *units)


def _lengths(parts: list[Spans], count: int) -> np.ndarray:
    lengths = np.empty(count, np.int64)
    for part in parts:
        lengths[part.slots] = part.lengths
    return lengths


def _schema(base: Schema, keys: list[str], predicted: str | None, length: int) -> Schema:
    def usable(dtype: np.dtype) -> Any:
        """No framework looks tokens up by these unsigned types."""
        return {"<u2": np.int32, "<u4": np.int64}.get(
            dtype.str, object if dtype.kind == "S" else dtype
        )

    schema = {
        k: Column((length, *base[k].shape[1:]), usable(base[k].dtype), padding=base[k].padding)
        for k in keys
    }
    schema |= dict.fromkeys(_OWN[:2], Column((length,), np.int32))
    if predicted:
        wide = not np.can_cast(base[predicted].dtype, np.int32)
        schema["targets"] = Column((length,), np.int64 if wide else np.int32, padding=NO_TARGET)
    return schema


def _as_ragged(keys: list[str], batch: Batch) -> Batch:
    return {
        k: Ragged(batch[k].ravel(), np.arange(len(batch[k]) + 1) * batch[k].shape[1]) for k in keys
    }


def _documents(source: Source) -> tuple[Source, list[str]]:
    """The ragged columns, or if there are none, lists that happen to have one length."""
    if keys := [name for name, column in source.schema.items() if column.ragged]:
        return source, keys
    lists = {n: c for n, c in source.schema.items() if len(c.shape) == 1 and not c.sparse}
    if not lists:
        raise ValueError(
            f"pack needs a column of token lists, and {source.name} has {describe(source.schema)}. "
            "Tokenise text first."
        )
    schema = {name: Column((None,), column.dtype) for name, column in lists.items()}
    convert = functools.partial(_as_ragged, list(lists))
    return Mapped(source.name, schema, convert, source), list(lists)


def _predicted(schema: Schema, keys: list[str], targets: Any) -> str | None:
    integers = [k for k in keys if schema[k].dtype.kind in "iu" and len(schema[k].shape) == 1]
    usual = [name for name in ("tokens", "input_ids") if name in keys][:1] or integers
    chosen = [targets] if isinstance(targets, str) else usual
    if targets and (len(chosen) != 1 or chosen[0] not in integers):
        raise ValueError(
            f"targets needs to know which column of integers holds the tokens, among {integers}. "
            "Pass its name, as in targets='ids'."
        )
    return chosen[0] if targets else None


def _masks_labels(source: Source, keys: list[str]) -> bool:
    """Whether `labels` declares that it leaves tokens out of the loss, or a sample shows it."""
    column = source.schema.get("labels")
    if column is None or "labels" not in keys or column.dtype.kind != "i" or column.shape[1:]:
        return False
    if column.padding == NO_TARGET:
        return True
    with Hold(source.pools), source.open(["labels"]) as read:
        return bool((read(source.sample_rows())["labels"].values == NO_TARGET).any())


def pack(
    source: SourceLike,
    length: int,
    whole: bool = False,
    targets: bool | str = False,
    seed: int | None = 0,
) -> Source:
    """A source of rows of `length` tokens, in which each token of `source` appears once.

    All ragged columns are packed alike, and other columns are left out. Rows also have
    `segment_ids`, from 1 and 0 on padding, and `positions`, from 0 in each segment.

    Args:
        whole: Cut no document, and fill rows by best fit.
        targets: Adds `targets`: each token's successor in its document, else -100. It may name
            the column to follow, such as a masked "labels".
        seed: Decides the order of the documents. None keeps the stored order.
    """
    source, length = as_source(source), integer("length", length, 1, MAX_LENGTH)
    seed = None if seed is None else integer("seed", seed, None)
    if any(part.name for part in source.mixture_parts):  # Its weights then count packed rows.
        return with_parts(source, lambda part: pack(part, length, whole, targets, seed))
    if source.access.mixed:
        raise ValueError("Packing a mixture would lose its ratios. Pack each part, then mix.")
    source.check_listable("pack")
    source, keys = _documents(source)
    source = source.select(keys) if source.lazy else source  # Nothing else is held or computed.
    predicted = _predicted(source.schema, keys, targets)
    if clash := set(keys) & set(_OWN if predicted else _OWN[:2]):
        raise ValueError(f"Packed rows have their own {clash.pop()!r}. Rename that column.")
    access = source.access.after_pack(source.maps(keys))
    if access.resident and not access.mapped:
        source.in_memory()
    lengths = source.fact(facts.lengths(source.schema, keys))
    if not lengths.any():
        raise DataError(f"{source.name} has no tokens, so there is nothing to pack.")
    if whole and lengths.max() > length:
        row = int((lengths > length).argmax())
        raise DataError(
            f"Row {row} of {source.name} has {lengths[row]} tokens, so it cannot lie whole in a "
            f"row of {length}. Raise length, leave such rows out with towerfeed.subset, or drop "
            "whole=True."
        )
    if predicted not in (None, "labels", targets) and _masks_labels(source, keys):
        warn(
            f"targets=True follows {predicted!r}, so a loss on it also counts the tokens that "
            f"'labels' of {source.name} masks with -100, such as a prompt's. Pass "
            f"targets='labels' to keep that mask, or targets={predicted!r} to count all tokens."
        )
    units = source.access.runs if access.in_units else np.array([0, len(source)])
    rows = (_CACHED_RUN_ROWS if access.mapped else _RUN_ROWS)[whole := bool(whole)]
    runs = RunRule(units, rows * length, access.mapped)
    layout = lay_out(lengths, length, whole, seed, runs, source.name)
    return Packed(source, keys, predicted, layout, access)
