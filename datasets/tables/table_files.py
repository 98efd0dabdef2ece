"""What Parquet, Arrow, CSV and JSON files have in common: pieces read as record batches."""

import contextlib
import copy
import functools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.shards.shards import (
    Decode,
    ForwardReader,
    Shards,
    Wanted,
    counted_from,
    require_rows,
    split_rows,
)
from towerfeed.datasets.tables.arrow_leaves import Leaf, class_names, pa, take
from towerfeed.datasets.tables.column_plan import ColumnPlan, EmptyIn, TableLeaves
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index, indexes
from towerfeed.inputs.files.signatures import unreadable
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

Batches = Callable[[int, int, dict[str, Leaf]], Iterator[Any]]

_UNSUPPORTED = (pa.ArrowNotImplementedError, pa.ArrowCapacityError)
# Older versions say the last of a null in Parquet's lists of a fixed size.
_UNSUPPORTED_WORDS = re.compile("not (yet )?(implemented|supported)|all lists to be of size", re.I)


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
        if isinstance(error, _UNSUPPORTED) or _UNSUPPORTED_WORDS.search(said):
            raise DataError(
                f"{file.path} holds something that pyarrow {pa.__version__} cannot read ({said}). "
                "Upgrade pyarrow, or write the file again without it."
            ) from error
        if "Frame requires too much memory" in said:
            raise DataError(
                f"{file.path} was compressed with a window of over 128 MiB. Unpack it first, with "
                "zstd -d --long=31."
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

    def narrowed(self, keys: Sequence[str]) -> Source:
        groups = tuple(f"{key}/" for key in keys if key not in self.schema)
        if not all(key in self.schema or self._has_group(key) for key in keys):
            return self
        names = sorted(name for name in self.schema if name in keys or name.startswith(groups))
        other = copy.copy(self)
        other.classes, other.sequential = None, False
        TableFiles.__init__(other, self.files, self._indexes, self._plan.only(names))
        other.options = other.chosen_options()
        other.fingerprint = fingerprint_of(other.fingerprint, other.options)
        return other

    def _has_group(self, key: str) -> bool:
        return any(name.startswith(f"{key}/") for name in self.schema)

    def chosen_options(self) -> object:
        """`options`, without those of columns that are not in the schema."""
        return self.options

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
        self._huge, self.sequential = self._huge or self.files[shard].path, True
        counts = -(-lengths // self._unit_rows)
        runs = zip(starts.tolist(), lengths.tolist(), counts.tolist(), strict=False)
        return np.concatenate([at + np.arange(n) * length // n for at, length, n in runs if n])

    def decoder(self, names: list[str]) -> Decode:
        return self._decoder_by(self._plan, names)

    def _decoder_by(self, plan: ColumnPlan, names: list[str]) -> Decode:
        cursor, batches = ForwardReader(), self.batches()

        def counted(shard: int, piece: int, leaves: dict[str, Leaf]) -> Iterator[tuple[int, Any]]:
            first, stop = self._indexes[shard].arrays["starts"][piece : piece + 2].tolist()
            for batch in batches(shard, piece, leaves):
                if (first := first + len(batch)) > stop:
                    break
                yield len(batch), batch
            raise unreadable(self.files[shard], "has other rows than it says", self.kind)

        def picked(shard: int, rows: Any, leaves: dict[str, Leaf]) -> Iterator[tuple[Any, int]]:
            """Record batches of just the ascending `rows`, and their lengths."""
            for piece, own in split_rows(self._indexes[shard].arrays["starts"], rows, True):
                for batch, at in cursor.pick((shard, piece), own, counted(shard, piece, leaves)):
                    low, high = at.item(0), at.item(-1) + 1
                    part = take(batch.slice(low, high - low), counted_from(low, at))
                    if plan.lends and high - low == len(at) < len(batch):
                        part = pa.concat_batches([part])  # A slice would keep the whole batch.
                    yield part, len(at)

        def decode(wanted: list[Wanted]) -> Batch:
            parts, done = [], 0
            for shard, rows in wanted:
                leaves = plan.leaves(names, shard)
                with _naming_errors(self.files[shard], self.kind):
                    for batch, count in (
                        picked(shard, rows, leaves) if leaves else [(None, len(rows))]
                    ):
                        try:
                            parts.append(plan.decode(names, leaves, batch, count, shard))
                        except Misfit as error:
                            raise Misfit(done + error.row, error.cause) from None
                        done += count
            return join(parts)

        return decode
