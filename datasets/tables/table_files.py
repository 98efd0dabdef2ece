"""What Parquet, Arrow and CSV files have in common: pieces that are read as record batches."""

import contextlib
import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.shards.shards import Decode, Shards, Wanted, require_rows
from towerfeed.datasets.tables.arrow_leaves import Leaf, class_names, pa, take
from towerfeed.datasets.tables.column_plan import ColumnPlan, EmptyIn, TableLeaves
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index, indexes
from towerfeed.inputs.files.signatures import unreadable
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.sources.fingerprint import fingerprint_of

Batches = Callable[[int, int, dict[str, Leaf]], Iterator[Any]]

_UNSUPPORTED = (pa.ArrowNotImplementedError, pa.ArrowCapacityError)


@contextlib.contextmanager
def _naming_errors(file: File, kind: str) -> Iterator[None]:
    """Turns what Arrow or gzip raises on a bad file into an error that names it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, EOFError, zlib.error) as error:
        # Arrow also raises OSError for bad content. Failures to read name their file.
        if isinstance(error, (DataError, MemoryError)) or file.path in str(error):
            raise
        file.check()
        said, name = str(error).strip()[:200], kind if kind.isupper() else kind.title()
        if isinstance(error, _UNSUPPORTED) or re.search(
            "not (yet )?(implemented|supported)", said, re.I
        ):
            raise DataError(
                f"{file.path} holds something that pyarrow {pa.__version__} cannot read ({said}). "
                "Write the file again without it."
            ) from error
        cause = f"is cut short, damaged or not {name} data ({said})"
        raise unreadable(file, cause, kind) from error


def table_index(lengths: Sequence[int], size: int, facts: Any, **arrays: np.ndarray) -> Index:
    """The index of a file whose pieces have these numbers of rows."""
    starts = offsets_of(lengths)
    common = {"rows": int(starts[-1]), "bytes": size, "single": False}
    return Index(common | facts, {"starts": starts, **arrays})


def _indexes(
    files: list[File], kind: str, version: str, build: Callable[[File], Index]
) -> list[Index]:
    """`indexes` of one `version`, for files of a `kind` that Arrow reads."""

    def named(file: File) -> Index:
        with _naming_errors(file, kind):
            return build(file) if file.size else table_index([], 0, {})

    return indexes(files, version, named)


def indexed(files: list[File], *how: Any) -> tuple[list[File], list[Index]]:
    """The files that have rows, and what `_indexes` gives for them."""
    found = _indexes(files, *how)
    require_rows(files, found, "rows")
    if empty := [file.path for file in files if not file.size]:
        warn(f"{empty[0]} has no bytes (a failed download?), so it is read as an empty shard.")
    filled = [number for number, index in enumerate(found) if index.facts["rows"]]
    return [files[number] for number in filled], [found[number] for number in filled]


def column_indexes(
    files: list[File], kind: str, what: str, name: str, build: Callable[[str, File], Index]
) -> list[Index]:
    """A column has indexes of its own for what takes reading it, so that others are not read."""
    version = f"{kind}1-{what}-{fingerprint_of(name)[:16]}"
    return _indexes(files, kind, version, functools.partial(build, name))


def empty_in(files: list[File], kind: str, values: Callable[[File, str], Iterator[Any]]) -> EmptyIn:
    """For a format that can give a leaf's `values` in a file. They are read up to the first."""

    def build(name: str, file: File) -> Index:
        return Index({"empty": all(part.null_count == len(part) for part in values(file, name))})

    def ask(name: str, shards: list[int]) -> list[bool]:
        found = column_indexes([files[number] for number in shards], kind, "empty", name, build)
        return [index.facts["empty"] for index in found]

    return ask


def stored_leaves(files: list[File], found: list[Index]) -> list[TableLeaves]:
    """Takes the fact "leaves" from each index. It is JSON text, so equal ones are parsed once."""
    parse = functools.cache(lambda text: {k: Leaf(*leaf) for k, leaf in json.loads(text).items()})
    pairs = zip(files, found, strict=True)
    return [TableLeaves(file.path, parse(index.facts.pop("leaves"))) for file, index in pairs]


class TableFiles(Shards):
    """A subclass defines `batches`. A piece, such as a row group, is a unit unless it is huge."""

    kind = ""
    if_huge = ""
    unit_bytes = 2**29  # The most in a unit, once decoded. It is part of the order.

    def __init__(self, files: list[File], found: list[Index], plan: ColumnPlan) -> None:
        self._plan = plan
        self._row_bytes = max(1, plan.row_bytes(sum(index.facts["rows"] for index in found)))
        self._unit_rows, self._huge = max(1, self.unit_bytes // self._row_bytes), ""
        super().__init__(files, found, plan.selection, plan.schema, self._row_bytes)
        if self._huge and self.if_huge:
            warn(f"{self._huge} {self.if_huge}")
        if plan.labelled:
            self.classes = class_names(self.arrow_schema(plan.labelled[0]))[plan.labelled[1]]

    def arrow_schema(self, shard: int) -> Any:
        """Needed only of a format whose leaves may have class names."""
        raise NotImplementedError

    def batches(self) -> Batches:
        """A function for one thread: the record batches of a shard's piece, with those leaves.

        Only `len` and `slice` are asked of a batch, and only until the next is taken.
        """
        raise NotImplementedError

    def whole_runs(self, shard: int) -> np.ndarray:
        """The first row of each run that can only be read from its start, then the shard's rows."""
        return self._indexes[shard].arrays["starts"]

    def units_in(self, shard: int, size: int) -> np.ndarray:
        starts = self.whole_runs(shard)
        lengths = starts[1:] - starts[:-1]
        if lengths.max() <= self._unit_rows:
            return starts[:-1][lengths > 0]
        self._huge = self._huge or self.files[shard].path
        counts = -(-lengths // self._unit_rows)
        runs = zip(starts.tolist(), lengths.tolist(), counts.tolist(), strict=False)
        return np.concatenate([at + np.arange(n) * length // n for at, length, n in runs if n])

    def decoder(self, names: list[str]) -> Decode:
        cursor = _BatchCursor(self.batches())

        def decode(wanted: list[Wanted]) -> Batch:
            parts, done = [], 0
            for shard, rows in wanted:
                leaves = self._plan.leaves(names, shard)
                with _naming_errors(self.files[shard], self.kind):
                    for batch, count in self._picked(cursor, shard, rows, leaves):
                        try:
                            parts.append(self._plan.decode(names, leaves, batch, count))
                        except Misfit as error:
                            raise Misfit(done + error.row, error.cause) from None
                        done += count
            return join(parts)

        return decode

    def _picked(
        self, cursor: "_BatchCursor", shard: int, rows: np.ndarray, leaves: dict[str, Leaf]
    ) -> Iterator[tuple[Any, int]]:
        """Record batches of just the ascending `rows`, and their lengths."""
        if not leaves:
            yield None, len(rows)
            return
        starts = self._indexes[shard].arrays["starts"]
        while len(rows):
            check_cancelled()
            piece = int(starts.searchsorted(rows[0], "right")) - 1
            first, batch = cursor.at(shard, piece, int(rows[0] - starts[piece]), leaves)
            first += int(starts[piece])
            if batch is None or first + len(batch) > starts[piece + 1]:
                raise unreadable(self.files[shard], "has other rows than it says", self.kind)
            count = int(rows.searchsorted(first + len(batch)))
            low, high = int(rows[0]) - first, int(rows[count - 1]) - first + 1
            yield take(batch.slice(low, high - low), rows[:count] - rows[0]), count
            rows = rows[count:]


class _BatchCursor:
    """A place in a piece. Reading on from there decodes nothing twice."""

    def __init__(self, batches: Batches) -> None:
        self._open, self._piece, self._first = batches, (-1, -1), 0
        self._rest: Iterator[Any] = iter(())
        self._batch: Any = ()

    def at(self, shard: int, piece: int, row: int, leaves: dict[str, Leaf]) -> tuple[int, Any]:
        """The batch that holds a row, or None, after the number of its own first row."""
        same, self._piece = self._piece == (shard, piece), (-1, -1)  # It is lost if reading fails.
        if not same or row < self._first:
            self._first, self._batch = 0, ()
            self._rest = itertools.chain(self._open(shard, piece, leaves), [None])
        while self._first + len(self._batch) <= row:
            check_cancelled()
            self._first += len(self._batch)
            self._batch = next(self._rest)
            if self._batch is None:
                return 0, None
        self._piece = shard, piece
        return self._first, self._batch
