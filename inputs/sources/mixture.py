"""Mixtures of sources, by ratios or by weights. sampling/mixture.py interleaves them."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.columns.values import as_array, column_of
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.concat import Joined, common_schema
from towerfeed.inputs.sources.derived import Extended
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.mixture_weights import Weights, phases_of
from towerfeed.inputs.sources.parted import read_in_groups
from towerfeed.inputs.sources.source import MixturePart, Source
from towerfeed.inputs.sources.subset import Subset, share
from towerfeed.inputs.sources.user_source import SourceLike, as_source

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

    source: SourceLike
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


class Mixture(Joined):
    """As a source, each part's rows in turn. A training feed interleaves them instead."""

    def __init__(self, parts: Sequence[MixturePart]) -> None:
        starts = offsets_of([len(part.source) for part in parts]).tolist()
        self.mixture_parts = mixed = tuple(
            dataclasses.replace(part, rows=range(*starts[number : number + 2]))
            for number, part in enumerate(parts)
        )
        schema = common_schema(
            [p.source.schema | {n: column_of(t) for n, t in p.constants.items()} for p in mixed],
            "part",
        )
        sizes = [sum(c.nbytes for c in schema.values()), *(p.source.row_bytes for p in mixed)]
        threads = min(part.source.access.threads for part in mixed)
        super().__init__(
            [Extended(part.source, schema, part.constants) for part in mixed],
            "a mixture",
            Access(How.PARTS, max(sizes), threads=threads),
        )

    def index(self, rows: np.ndarray) -> np.ndarray:
        def in_part(part: int, own: np.ndarray) -> Batch:
            return {"index": self.made_from[part].index(own - self.part_starts[part])}

        return read_in_groups(self.part_starts, rows, in_part)["index"]

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        """It leaves weights out: a state holds those of the past, and the others may change."""
        constants: list[Any] = []
        for part in self.mixture_parts:
            for name, table in sorted(part.constants.items()):
                constants += [name, *kind_of(column := column_of(table)).hashed(table, column)]
        parts = [
            [part.source.stream_fingerprint, share(len(part.source), part.usage)]
            for part in self.mixture_parts
        ]
        terms = [part.name or part.ratio for part in self.mixture_parts]
        return fingerprint_of(parts, terms, *constants)


def with_parts(mixture: Source, change: Callable[[Source], Source]) -> Source:
    """A mixture of `change(source)` for each part that has rows, on the same terms."""
    changed = {part: change(part.source) for part in mixture.mixture_parts if len(part.source)}
    empty = Subset(next(iter(changed.values())), np.arange(0))
    parts = []
    for number, part in enumerate(mixture.mixture_parts):
        source, constants = changed.get(part, empty), part.constants
        if "part" in mixture.schema and "part" not in source.schema:
            constants = {"part": np.array([number], np.int32)} | constants
        parts.append(dataclasses.replace(part, source=source, constants=constants))
    return Mixture(parts)


def _mixed(part: Part, number: int, ratio: int = 1) -> MixturePart:
    source, constants = as_source(part.source), _constants(part, number)
    if any(inner.name for inner in source.mixture_parts):  # No state would hold its weights.
        raise ValueError(f"Part {number} is a weighted mixture. List its parts here instead.")
    return MixturePart(source, range(0), constants, ratio, part.main, float(part.usage))


def _by_ratios(parts: Sequence[Part]) -> list[MixturePart]:
    if not any(part.main for part in parts):
        raise ValueError("No part is main, so an epoch would never end. Set main=True on one.")
    divisor = math.gcd(*(part.ratio for part in parts))
    if sum(part.ratio for part in parts) > MAX_CYCLE * divisor:
        raise ValueError(f"The ratios add up to more than {MAX_CYCLE}. Round them.")
    return [_mixed(part, number, part.ratio // divisor) for number, part in enumerate(parts)]


def _by_weights(sources: Mapping[str, SourceLike], weights: Any) -> list[MixturePart]:
    for name, source in sources.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"Name each part with a string, such as 'web', not {name!r}.")
        if isinstance(source, Part):
            raise ValueError(f"{name!r} is a Part. Give its source, and its ratio in `weights`.")
    phases, parts = phases_of(list(sources), weights), []
    for number, (name, given) in enumerate(sources.items()):
        if not len(source := as_source(given)):
            raise ValueError(f"The part {name!r} has no rows. Leave it out.")
        own = tuple((start, phase[name]) for start, phase in phases.items())
        parts.append(dataclasses.replace(_mixed(Part(source), number), name=name, phases=own))
    return parts


def mix(parts: Mapping[str, SourceLike] | Sequence[Part], weights: Weights | None = None) -> Source:
    """A source whose feed takes rows from several in turn, evenly interleaved.

    Batches carry the parts' keys and `part`, the part's number; `index` is the row in that part.

    Args:
        parts: {name: source}, or a list of Parts, which take turns in one fixed cycle.
        weights: For named parts, {name: number}, or {first position: {name: number}}.
    """
    if isinstance(parts, Mapping) and parts:
        return Mixture(_by_weights(parts, weights))
    listed = isinstance(parts, Sequence) and parts and all(isinstance(p, Part) for p in parts)
    if not listed or weights is not None:
        raise ValueError(
            "mix takes named sources and their weights, such as mix({'a': a, 'b': b}, {'a': 0.1, "
            "'b': 0.9}), or only a list of parts, such as [Part(a, ratio=1), Part(b, ratio=9)]."
        )
    return Mixture(_by_ratios(cast(Sequence[Part], parts)))
