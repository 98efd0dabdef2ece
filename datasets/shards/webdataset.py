"""WebDataset's tar shards, read in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.datasets.shards.selection import Names, Selection, convert
from towerfeed.datasets.shards.shards import Decode, Shards, Wanted, require_rows
from towerfeed.datasets.shards.spans import Spans, group_starts
from towerfeed.datasets.shards.tar_files import (
    BLOCK,
    KEY,
    MemberFetcher,
    Sample,
    index_tar,
    warn_of_blanks,
)
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index, indexes
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.source import Source

SUFFIXES = (".tar", ".tgz")
# Files of these kinds hold more than their numbers.
_CONTAINERS = {"npz", "pt", "pth", "pkl", "pickle", "pyd", "ten", "safetensors", "wav", "gz"}


class Samples(Shards):
    noun = "sample"

    def __init__(self, files: list[File], *choices: Any) -> None:
        found = indexes(files, "tar1", index_tar)
        warn_of_blanks(files, found)
        require_rows(files, found, "samples, which are members named <key>.<field>,")
        sizes: dict[str, int] = {}
        for index in found:
            for field, (size, _) in index.facts["fields"].items():
                sizes[field] = sizes.get(field, 0) + size
        selection = Selection(sorted(sizes), describe(files), *choices)
        schema, self._fill = {}, {}
        for name, field in selection.names.items():
            column = selection.column(name, Column((), object))
            if field == "cls" and not selection.is_overridden(name):
                column = Column((), np.int64)
            schema[name] = column
            is_raw = column.shape and not column.is_text and column.dtype != np.uint8
            if is_raw and (kind := field.rpartition(".")[2]) in _CONTAINERS:
                warn(
                    f"schema takes all the bytes of {field!r} as {column.dtype}, so a .{kind} "
                    f"file's header becomes data. Pass schema={{{name!r}: bytes}}, and decode it "
                    "with MapRows."
                )
            if name in selection.fill:
                self._fill[name] = selection.as_bytes(name, column)
            else:
                _require(field, name, files, found)
        rows = sum(index.facts["rows"] for index in found)
        each = [c.nbytes or sizes[selection.names[n]] // rows + 48 for n, c in schema.items()]
        super().__init__(files, found, selection, schema, sum(each))

    def units_in(self, shard: int, size: int) -> np.ndarray:
        index = self._indexes[shard]
        if "offsets" in index.arrays:
            return Spans.of(index).units(size)
        if not index.arrays:
            return np.zeros(1, np.int64)
        blocks = index.arrays["blocks"].reshape(index.facts["rows"], -1).sum(1, np.int64)
        return group_starts(offsets_of(blocks * BLOCK), size)[:-1]

    def decoder(self, names: list[str]) -> Decode:
        fetcher = MemberFetcher(
            self.files, self._indexes, {self._selection.names[n] for n in names}
        )

        def decode(wanted: list[Wanted]) -> Batch:
            samples = fetcher.fetch(wanted)
            return {name: self._column(name, samples) for name in names}

        return decode

    def _column(self, name: str, samples: list[Sample]) -> Any:
        field, fill = self._selection.names[name], self._fill.get(name)
        values: list[Any] = [sample.get(field, fill) for sample in samples]
        if None in values:
            raise Misfit(values.index(None), f"has no {field!r}, unlike when it was indexed")
        column = self.schema[name]
        if fill is not None and column.nbytes:  # An empty member then holds no value.
            values = [value or fill for value in values]
        try:
            return convert(text.objects(values), column)
        except Misfit as error:
            member = f"{samples[error.row][KEY].decode(errors='replace')}.{field}"
            problem = f"{error.cause}. To get its bytes, pass schema={{{name!r}: bytes}}"
            if values[error.row] is fill:
                problem = f"is filled with what {error.cause}. Give fill one value"
            elif not values[error.row]:
                problem = f"is empty. Pass fill={{{name!r}: value}}"
            raise Misfit(error.row, f"does not fit: {member} {problem}") from None


def _require(field: str, name: str, files: list[File], found: list[Index]) -> None:
    for file, index in zip(files, found, strict=True):
        lacking = index.facts["fields"].get(field, [0, index.facts["first"]])[1]
        if lacking is not None:
            raise DataError(
                f"In {file.path}, the sample {lacking!r} has no {field!r}, which other samples "
                f"have. Leave that field out of keys, or pass fill={{{name!r}: value}}."
            )


def from_webdataset(
    paths: Paths,
    keys: Names = None,
    *,
    schema: Declared | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Source:
    """The samples in tar shards, plain or gzip. A sample is a shard's members of one key.

    The member `a/22.0/1.1.png` has the key `a/22.0/1` and the field `1.png`. Each field is a bytes
    column, but `cls` is an integer; `__key__` is the key. The first call indexes every file.

    Args:
        paths: A file, folder, glob, brace range or list, local or any fsspec URL.
        keys: The fields to read: a list, or {new name: stored name}. The default is all.
        schema: {name: a dtype, for a number written as text; or (shape, dtype), for raw numbers
            or a .npy file}.
        fill: {name: the value for samples that lack the field}.
    """
    return Samples(expand(paths, SUFFIXES), keys, schema, fill)
