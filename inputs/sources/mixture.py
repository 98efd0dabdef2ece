"""Mixtures of sources in exact ratios."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.layouts import stored_layout
from towerfeed.inputs.columns.schema import Batch, Column, Schema, SparseRows, Take
from towerfeed.inputs.sampling.streams import Order, Piece, Stream, open_stream
from towerfeed.inputs.sources.arrays import as_array
from towerfeed.inputs.sources.derived import share
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import PartedSource, Read, Source, as_source

MAX_CYCLE = 2**22


@dataclasses.dataclass(frozen=True)
class Part:
    """One source of a mixture.

    Attributes:
        ratio: Its rows in each cycle of the mixture.
        main: Whether the mixture's epoch ends when this part's does.
        usage: The share of its rows in each of its epochs, drawn anew every time.
        constants: Further columns, with one value for all of its rows.
    """

    source: Any
    ratio: int = 1
    main: bool = True
    usage: float = 1.0
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", as_source(self.source))
        object.__setattr__(
            self, "ratio", integer("ratio (for 0.1 to 0.9, use 1 and 9)", self.ratio, 1)
        )
        if not isinstance(self.usage, numbers.Real) or not 0 < self.usage <= 1:
            raise ValueError(f"usage must be above 0 and at most 1, not {self.usage!r}.")
        if not self.epoch_length:
            raise ValueError(
                f"usage={self.usage} leaves none of the {len(self.source)} rows of "
                f"{self.source.name}. Raise it, or leave the part out."
            )

    @property
    def epoch_length(self) -> int:
        return share(len(self.source), float(self.usage))


def _constants(part: Part, number: int) -> Batch:
    """One-row tables for a part's constant columns."""
    tables = {"part": np.array([number], np.int32)}
    for name, value in [*part.constants.items(), ("part", None)]:
        if name in part.source.schema or (name == "part" and name in part.constants):
            raise ValueError(
                f"Part {number} would have two columns called {name!r}. Rename its own, or, if it "
                "is a mixture, list its parts here instead."
            )
        if name != "part":
            typed = isinstance(value, (np.ndarray, np.generic))
            table = as_array(name, [value])
            tables[name] = table if typed or table.dtype != float else table.astype(np.float32)
    return tables


def _common_schema(schemas: Sequence[Schema]) -> Schema:
    common = dict(schemas[0])
    for number, schema in enumerate(schemas):
        if schema.keys() != common.keys():
            raise ValueError(
                f"Part {number} has the keys {sorted(schema)} but part 0 has {sorted(common)}. "
                "Give the parts the same keys; `constants` can supply a missing one."
            )
        for name, column in schema.items():
            first = common[name]
            forms = {(c.shape, c.sparse, stored_layout(c)) for c in (first, column)}
            kinds = {first.dtype.kind, column.dtype.kind}
            dtype = np.promote_types(first.dtype, column.dtype)
            # Widening is safe. Bytes beside floats, say, are probably on different scales.
            if len(forms) > 1 or (len(kinds) > 1 and not kinds | {dtype.kind} <= {"i", "u"}):
                raise ValueError(
                    f"{name!r} is {column} in part {number} but {first} before it. Give every "
                    "part the same shape and kind of value."
                )
            common[name] = dataclasses.replace(first, dtype=dtype)
    return common


class Mixture(PartedSource):
    """As a source, each part's rows in turn. A training feed interleaves them instead."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = tuple(parts)
        self.constants = [_constants(part, number) for number, part in enumerate(parts)]
        schemas = [
            part.source.schema | {n: Column(t.shape[1:], t.dtype) for n, t in constants.items()}
            for part, constants in zip(parts, self.constants, strict=True)
        ]
        super().__init__("a mixture", _common_schema(schemas), [len(p.source) for p in parts])
        divisor = math.gcd(*(part.ratio for part in parts))
        self.ratios = [part.ratio // divisor for part in parts]
        if sum(self.ratios) > MAX_CYCLE:
            raise ValueError(f"The ratios add up to more than {MAX_CYCLE}. Round them.")

    @contextlib.contextmanager
    def open_part(self, part: int) -> Iterator[Read]:
        def complete(rows: np.ndarray) -> Batch:
            batch = read(rows) | {
                n: t.repeat(len(rows), 0) for n, t in self.constants[part].items()
            }
            return {
                name: batch[name]
                if isinstance(batch[name], SparseRows)
                else batch[name].astype(column.dtype, copy=False)
                for name, column in self.schema.items()
            }

        with self.parts[part].source.open() as read:
            yield complete

    @property
    def threads(self) -> int:
        return min(part.source.threads for part in self.parts)

    @property
    def row_bytes(self) -> int:
        return max(super().row_bytes, *(part.source.row_bytes for part in self.parts))

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        constants = [
            item for tables in self.constants for n in sorted(tables) for item in (n, tables[n])
        ]
        parts = [[p.source.stream_fingerprint, p.epoch_length] for p in self.parts]
        return fingerprint_of(parts, self.ratios, *constants)


def mix(parts: Sequence[Part]) -> Source:
    """A source whose feed takes rows from the parts in one fixed, evenly interleaved cycle.

    Batches carry the parts' keys and `part`, the part's number; `index` is the row in that part.
    """
    if not isinstance(parts, Sequence) or not parts or not all(isinstance(p, Part) for p in parts):
        raise ValueError("mix takes a list of parts, such as [Part(a, ratio=1), Part(b, ratio=9)].")
    if not any(part.main for part in parts):
        raise ValueError("No part is main, so an epoch would never end. Set main=True on one.")
    return Mixture(parts)


class _MixedStream:
    def __init__(self, mixture: Mixture, order: Order) -> None:
        self._mixture, self._training = mixture, order.seed is not None
        self._streams = [
            open_stream(
                part.source,
                Order(f"{order.seed}/part/{number}", order.shuffle_bytes, part.epoch_length)
                if self._training
                else order,
            )
            for number, part in enumerate(mixture.parts)
        ]
        self.reach = min(stream.reach for stream in self._streams)
        # Turn j of a part with ratio r falls at time (j + 1/2) / r; ties go to the earlier part.
        times = np.concatenate([(np.arange(ratio) + 0.5) / ratio for ratio in mixture.ratios])
        places = np.argsort(np.argsort(times, kind="stable"))
        self._places = np.split(places, np.cumsum(mixture.ratios)[:-1])
        self._owner, self._turn = np.empty_like(places), np.empty_like(places)
        for number, own in enumerate(self._places):
            self._owner[own], self._turn[own] = number, np.arange(len(own))
        self.epoch_length = min(
            self._position(number, part.epoch_length - 1) + 1
            for number, part in enumerate(mixture.parts)
            if part.main
        )

    def _position(self, number: int, row: int) -> int:
        """Where in the mixture a part's position `row` falls."""
        cycle, turn = divmod(row, self._mixture.ratios[number])
        return cycle * len(self._owner) + int(self._places[number][turn])

    def pieces(self, positions: np.ndarray, slots: np.ndarray) -> Iterator[Piece]:
        starts = self._mixture.part_starts
        if self._training:
            cycle = positions // len(self._owner)
            place = positions - cycle * len(self._owner)
            owner = self._owner[place]
        else:
            owner = starts.searchsorted(positions, "right") - 1
        for number, stream in enumerate(self._streams):
            own = np.flatnonzero(owner == number)
            if not len(own):
                continue
            if self._training:
                inner = cycle[own] * self._mixture.ratios[number] + self._turn[place[own]]
            else:
                inner = positions[own] - starts[number]
            for piece in stream.pieces(inner, slots[own]):
                first = np.zeros(len(piece.slots), np.int64)
                constants = {n: Take(t, first) for n, t in self._mixture.constants[number].items()}
                yield piece._replace(takes=piece.takes | constants)


@open_stream.register
def _open_mixed_stream(mixture: Mixture, order: Order) -> Stream:
    return _MixedStream(mixture, order)
