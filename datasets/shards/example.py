"""tf.train.Example and SequenceExample records as arrays, without TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards import example_kernels as kernels
from towerfeed.datasets.shards.example_kernels import BYTES, COUNT, FACTS, KIND, STEPS
from towerfeed.inputs.files.tfrecord import BadRecord, Payloads

MAX_FEATURES = 4096
DTYPES = {BYTES: np.dtype(object), kernels.FLOATS: np.dtype("f4"), kernels.INTEGERS: np.dtype("i8")}
KIND_NAMES = {BYTES: "bytes", kernels.FLOATS: "floats", kernels.INTEGERS: "integers"}
_CELLS = 2**18  # Keys times records that are measured at once.
_NONE = 2**62


class Key(NamedTuple):
    """A feature's name, and whether it is one of a SequenceExample's feature lists."""

    name: str
    is_list: bool


class Values(NamedTuple):
    """One key's values in some records, end to end.

    `counts` and `steps` hold a number for each record, and `step_counts` one for each step of a
    feature list.
    """

    values: np.ndarray
    counts: Any = None
    steps: Any = None
    step_counts: Any = None


@dataclasses.dataclass
class Survey:
    """What some records hold under one key. Pairs are the least and the most in any record.

    Attributes:
        kinds: For each kind of value met, the first record that has it. Empty lists count only
            if all are empty.
        widths: The least and the most values in a step.
        fewest_held: The least count of any record that has values.
        total, size: The number of values, and the bytes that they are stored in.
    """

    kinds: dict[int, int]
    counts: tuple[int, int]
    widths: tuple[int, int]
    fewest_held: int
    total: int
    size: int

    @property
    def is_even(self) -> bool:
        return self.widths[0] >= self.widths[1]

    def joined(self, later: Survey, offset: int) -> Survey:
        """With that of other records, whose numbers start at `offset`."""
        kinds = {kind: offset + at for kind, at in later.kinds.items()}
        if bool(self.total) == bool(later.total):
            kinds |= self.kinds
        elif self.total:
            kinds = self.kinds
        pairs = [(self.counts, later.counts), (self.widths, later.widths)]
        counts, widths = ((min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs)
        fewest, total = min(self.fewest_held, later.fewest_held), self.total + later.total
        return Survey(kinds, counts, widths, fewest, total, self.size + later.size)


ABSENT = Survey({}, (0, 0), (_NONE, 0), _NONE, 0, 0)


def join_surveys(
    earlier: dict[Key, Survey], later: dict[Key, Survey], offset: int
) -> dict[Key, Survey]:
    """The surveys of `offset` records and of at least one more."""
    if not offset:
        return later
    return {k: earlier.get(k, ABSENT).joined(later.get(k, ABSENT), offset) for k in earlier | later}


def _run(kernel: kernels.Compiled, *arguments: int | np.ndarray) -> None:
    if fault := kernel.call(*arguments):
        raise BadRecord(fault - 1, "is not a tf.train.Example or SequenceExample")


def _contiguous(payloads: Payloads) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    data, starts, sizes = (np.ascontiguousarray(array) for array in payloads)
    return data, starts, sizes, len(starts)


class Parser:
    """Reads the given keys of records, and skips the others."""

    def __init__(self, keys: Sequence[Key]) -> None:
        names = [key.name.encode(errors="surrogateescape") for key in keys]
        self._names = text = Payloads.of(names)  # The table points into it.
        groups = np.array([1 + key.is_list for key in keys], np.int64)
        self._table = np.stack([text.starts + text.data.ctypes.data, text.sizes, groups], 1)
        self.keys = list(keys)

    def portions(self, payloads: Payloads) -> list[Payloads]:
        """Runs short enough that many keys and many records do not make a huge table."""
        step = _CELLS // max(1, len(self.keys))
        return [payloads.pick(slice(at, at + step)) for at in range(0, len(payloads.starts), step)]

    def measure(self, payloads: Payloads, keys: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Where each key lies in each record, and the first `keys` rows of the table of facts."""
        known, count = len(self.keys), len(payloads.starts)
        spans = np.zeros((known, count, 2), np.int64)
        facts = np.empty((known if keys is None else keys, FACTS, count), np.int64)
        table = self._table
        _run(kernels.locate(False), *_contiguous(payloads), table, np.array([known]), 0, spans)
        if len(facts):
            _run(kernels.values(False), table, len(facts), count, spans, facts)
        return spans, facts

    def parse(
        self, payloads: Payloads, kinds: Sequence[int], counts: Sequence[int] = ()
    ) -> list[Values]:
        """Each key's values, which must be of its kind. Bytes are an object array.

        `counts` is for the last keys, which are features with so many values in every record.
        That spares counting them, and their Values have None for all but `values`.
        """
        known, count, varying = len(self.keys), len(payloads.starts), len(kinds) - len(counts)
        spans, facts = self.measure(payloads, varying)
        sizes = [[*pair, 0] for pair in facts[:, COUNT : STEPS + 1].sum(2).tolist()]
        sizes += [[each * count, 0, each] for each in counts]
        found, outs = list[Values](), list[int]()
        for number, (kind, (total, steps, each)) in enumerate(zip(kinds, sizes, strict=True)):
            out = np.empty((total, 2), np.int64) if kind == BYTES else np.empty(total, DTYPES[kind])
            if each:
                found.append(Values(out))
                outs += out.ctypes.data, total, 0, 0, kind, each
            else:
                lengths = np.empty(steps * self.keys[number].is_list, np.int64)
                found.append(Values(out, facts[number, COUNT], facts[number, STEPS], lengths))
                outs += out.ctypes.data, total, lengths.ctypes.data, len(lengths), kind, 0
        table = np.array(outs, np.int64)
        if fault := kernels.values(True).call(self._table, known, count, spans, table):
            raise BadRecord(fault - 1, "is not a tf.train.Example, or not the one that was indexed")
        return [
            values._replace(values=_objects(values.values)) if kind == BYTES else values
            for values, kind in zip(found, kinds, strict=True)
        ]


def _objects(spans: np.ndarray) -> np.ndarray:
    out = np.empty(len(spans), object)
    kernels.objects().call(spans, len(spans), out)  # ctypes raises the MemoryError, if one is set.
    return out


def keys_in(payloads: Payloads) -> list[Key]:
    """The keys that any record has, as they first appear."""
    table, known = np.empty((MAX_FEATURES + 1, 3), np.int64), np.zeros(1, np.int64)
    data, starts, sizes, count = _contiguous(payloads)
    _run(kernels.locate(True), data, starts, sizes, count, table, known, len(table), 0)
    table[:, 0] -= data.ctypes.data
    return [
        Key(data[at : at + size].tobytes().decode(errors="surrogateescape"), group == 2)
        for at, size, group in table[: known[0]].tolist()
    ]


class Surveyor:
    """Surveys a file's records, a run at a time. Errors count records from the first run."""

    def __init__(self) -> None:
        self.count = 0
        self.surveys: dict[Key, Survey] = {}

    def add(self, payloads: Payloads) -> None:
        try:
            parser = Parser(keys_in(payloads))
            if len(self.surveys.keys() | set(parser.keys)) > MAX_FEATURES:
                raise BadRecord(0, f"and those near it bring over {MAX_FEATURES} feature names")
            for part in parser.portions(payloads):
                found = map(_survey, *parser.measure(part))
                later = dict(zip(parser.keys, found, strict=True))
                self.surveys = join_surveys(self.surveys, later, self.count)
                self.count += len(part.starts)
        except BadRecord as error:
            raise BadRecord(self.count + error.record, error.cause) from None


def _survey(spans: np.ndarray, facts: np.ndarray) -> Survey:
    low, high, counts = facts.min(1).tolist(), facts.max(1).tolist(), facts[COUNT]
    kinds = np.where(counts > 0, facts[KIND], 0) if low[COUNT] < 1 <= high[COUNT] else facts[KIND]
    possible = range(max(1, low[KIND]), high[KIND] + 1)
    return Survey(
        kinds={kind: int(np.argmax(kinds == kind)) for kind in possible if kind in kinds},
        counts=(low[COUNT], high[COUNT]),
        widths=(low[kernels.FEWEST], high[kernels.MOST]),
        fewest_held=low[COUNT] or int(counts[counts > 0].min(initial=_NONE)),
        total=int(counts.sum()),
        size=int((spans[:, 1] - spans[:, 0]).sum()),
    )
