"""One piece on disk: its rows as records of format 2, then tables that find and check them."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from towerfeed.inputs.caching.layout import Write
from towerfeed.inputs.caching.tables import Damaged, Tables, TableWriter, digest, reading
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import count_rows, kind_of
from towerfeed.inputs.columns.gather import gather_runs, ranges
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.files.files import read_joined
from towerfeed.inputs.records.codec import Codec
from towerfeed.inputs.sources.access import SINGLE_ROW_BYTES
from towerfeed.inputs.sources.source import Keys
from towerfeed.inputs.sources.spans import item_bytes

_UNIT_BYTES = 2**20  # Part of the order.
_EXTENT_BYTES = 2**17  # The most that one hash covers, so that a short span is cheap.


class Converted(NamedTuple):
    """What is stored for some rows.

    Attributes:
        kept: One bool for each of those rows, if `batch` lacks some of them.
        counts: Numbers to add up over the whole cache, such as of rows that were cut.
    """

    batch: Batch
    kept: np.ndarray | None = None
    counts: Mapping[str, int] = {}


class Format:
    """How the rows of one schema lie in a piece.

    Attributes:
        spanned: The ragged columns of numbers, with the bytes in an item. They come first in a
            record, so that their lengths say where they lie.
        measured: The columns whose rows' lengths are kept in tables.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.spanned = {
            name: item_bytes(column)
            for name, column in schema.items()
            if column.ragged and not column.is_text
        }
        self.measured = [n for n, c in schema.items() if c.ragged or (c.is_text and not c.shape)]
        self.codec = Codec({name: schema[name] for name in self.spanned} | schema, 2)


def write_piece(write: Write, form: Format, parts: Iterable[Converted]) -> None:
    """Holds one of `parts` at a time, and a few numbers a row."""
    tables: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    counts, content = collections.Counter[str](), collections.Counter[str]()
    size = 0
    for batch, kept, own in parts:
        counts.update({name: int(count) for name, count in own.items()})
        count = count_rows(batch) if kept is None else int(kept.sum())
        tables["kept"].append(np.ones(count, bool) if kept is None else kept)
        if not count:
            continue
        batch = {name: batch[name] for name in form.schema}
        for name, column in form.schema.items():
            if column.is_text and not column.ragged:
                lengths = text.lengths(batch[name])
                content[name] += int(lengths.sum())
            else:
                batch[name] = kind_of(column).declared(batch[name], column)
                content[name] += int(kind_of(column).size(batch[name]))
            if name in form.measured:
                tables[f"lengths/{name}"].append(batch[name].lengths if column.ragged else lengths)
        records, bounds, crcs = form.codec.records(batch, count)
        data, cuts = records.data, _extents(bounds, form)
        hashes = [digest(data[a:b]) for a, b in itertools.pairwise(cuts.tolist())]
        tables["hashes"].append(np.array(hashes, np.uint64))
        tables["extents"].append(cuts[1:] + size)
        tables["records"].append(bounds[1:] + size)
        tables["crcs"].append(crcs)
        write(data)
        size += len(data)
        del batch, records, data  # before the next part is computed
    writer, kept = TableWriter(write, size), np.concatenate([np.ones(0, bool), *tables["kept"]])
    starts = np.concatenate([[0], *tables["records"]])
    units = np.flatnonzero(np.diff(starts[:-1] // _UNIT_BYTES, prepend=-1))
    writer.add("records", "<i8", [starts])
    writer.add("extents", "<i8", [[0], *tables["extents"]])
    writer.add("hashes", "<u8", tables["hashes"])
    writer.add("crcs", "<u4", tables["crcs"])
    writer.add("units", "<u4", [np.diff(units, append=len(starts) - 1)])
    for name in form.measured:
        writer.add(f"lengths/{name}", "<u4", tables[f"lengths/{name}"])
    if not kept.all():
        writer.add("kept", "<u4", [np.flatnonzero(kept)])
    writer.finish({"rows": len(starts) - 1, "bytes": content, "counts": counts})


def _extents(bounds: np.ndarray, form: Format) -> np.ndarray:
    """Where to cut records for hashing. A large one's fixed part can be read alone.

    Tokens by themselves are only read in units, which is quicker with few cuts.
    """
    large = np.flatnonzero(np.diff(bounds) >= SINGLE_ROW_BYTES // 2)
    if all(column.ragged and column.dtype.kind in "iu" for column in form.schema.values()):
        large = large[:0]
    cuts = [np.arange(0, bounds[-1], _EXTENT_BYTES), bounds[-1:]]
    return np.unique(np.concatenate([*cuts, bounds[large], bounds[large] + form.codec.fixed_bytes]))


class PieceFile(Tables):
    """Reads any of a piece's rows, checked, and little else. Threads may share it."""

    def __init__(self, path: str, form: Format) -> None:
        super().__init__(path)
        self._form, self._loaded = form, dict[str, np.ndarray]()

    def _table(self, name: str) -> np.ndarray:
        if name not in self._loaded:
            self._loaded[name] = self.read(name)
        return self._loaded[name]

    def rows(self, rows: np.ndarray, keys: Keys = None) -> Batch:
        """The columns in `keys` of one or more rows."""
        codec, records = self._form.codec, self._table("records")
        names, starts = [n for n in self._form.schema if keys is None or n in keys], records[rows]
        if any(name in codec.varying for name in names):
            sizes = records[rows + 1] - starts
            batch = codec.decode_at(self._bytes(starts, sizes), offsets_of(sizes), names)
        else:
            raw = self._bytes(starts, np.full(len(rows), codec.fixed_bytes))
            batch = codec.decode_fixed(raw.reshape(len(rows), -1))
        return {name: batch[name] for name in names}

    def _bytes(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Ranges of the records, end to end. Each extent that they touch is read once."""
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if not len(starts):
            return np.zeros(0, np.uint8)
        if (starts[1:] == starts[:-1] + sizes[:-1]).all():
            starts, sizes = starts[:1], sizes.sum(keepdims=True)
        cuts = self._table("extents")
        firsts = cuts.searchsorted(starts, "right") - 1
        needed = np.unique(ranges(firsts, cuts.searchsorted(starts + sizes) - firsts))
        offsets = offsets_of(cuts[needed + 1] - cuts[needed])
        bounds = offsets.tolist()
        gaps = (np.flatnonzero(np.diff(needed) > 1) + 1).tolist()
        runs = itertools.pairwise([0, *gaps, len(needed)])
        with reading():
            raw = read_joined(
                [(self.file, cuts.item(needed[a]), bounds[b] - bounds[a]) for a, b in runs]
            )
        found = [digest(raw[a:b].data) for a, b in itertools.pairwise(bounds)]
        if found != self._table("hashes")[needed].tolist():
            raise Damaged("is damaged")
        places = offsets[needed.searchsorted(firsts)] + starts - cuts[firsts]
        if len(starts) == 1:
            return raw[places[0] : places[0] + sizes[0]]
        return gather_runs(raw, places, sizes)
