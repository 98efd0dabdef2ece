"""WebDataset's tar shards, read in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.datasets.shards.selection import Names, Selection, convert
from towerfeed.datasets.shards.shards import Decode, Shards, Wanted, require_rows
from towerfeed.datasets.shards.spans import Spans, group_starts
from towerfeed.datasets.shards.tar_fields import (
    Field,
    Values,
    as_array,
    column_of,
    fields_of,
    missing_value,
)
from towerfeed.datasets.shards.tar_files import (
    BLOCK,
    KEY,
    MemberFetcher,
    index_tar,
    warn_of_blanks,
)
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import Index, indexes
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.rows.collecting import collect
from towerfeed.inputs.rows.failures import Misfit, naming
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.source import Source

SUFFIXES = (".tar", ".tgz")
# Files of these kinds hold more than their numbers.
_CONTAINERS = {"npz", "pt", "pth", "pkl", "pickle", "pyd", "ten", "safetensors", "wav", "gz"}
_SAMPLED_SHARDS, _SAMPLED_ROWS = 4, 64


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
        keys = choices[0]
        named = (
            keys.values()
            if isinstance(keys, Mapping)
            else [keys]
            if isinstance(keys, str)
            else keys
        )
        stored = dict.fromkeys([*sorted(sizes), *(n for n in named or () if fields_of(n, sizes))])
        selection = Selection(stored, describe(files), *choices)
        self._fields = {name: fields_of(key, sizes) for name, key in selection.names.items()}
        inner = [name for name, fields in self._fields.items() if any(f.path for f in fields)]
        sample = _sample(files, found, {name: self._fields[name] for name in inner})
        schema, self._fill, self._inner = {}, dict[str, Any](), inner
        for name in self._fields:
            if name in inner:
                schema[name] = self._inner_column(name, selection, sample[name], files)
            else:
                schema[name] = self._member_column(name, selection, files, found)
        rows = sum(index.facts["rows"] for index in found)
        each = [
            column.nbytes or sum(sizes[field.member] for field in self._fields[name]) // rows + 48
            for name, column in schema.items()
        ]
        super().__init__(files, found, selection, schema, sum(each))

    def _member_column(
        self, name: str, selection: Selection, files: list[File], found: list[Index]
    ) -> Column:
        members = [field.member for field in self._fields[name]]
        column = selection.column(name, Column((), object))
        if members == ["cls"] and not selection.is_overridden(name):
            column = Column((), np.int64)
        is_raw = column.shape and not column.is_text and column.dtype != np.uint8
        if is_raw and (kind := members[0].rpartition(".")[2]) in _CONTAINERS:
            warn(
                f"schema takes all the bytes of {members[0]!r} as {column.dtype}, so a .{kind} "
                f"file's header becomes data. Pass schema={{{name!r}: bytes}}, and decode it "
                "with MapRows."
            )
        if name in selection.fill:
            self._fill[name] = selection.as_bytes(name, column)
        elif len(members) == 1:
            _require(members[0], name, files, found)
        return column

    def _inner_column(
        self, name: str, selection: Selection, values: list[Any], files: list[File]
    ) -> Column:
        """Of a value in a JSON member, judged by the `values` of some samples."""
        given = [value for value in values if value is not None] or [selection.fill.get(name)]
        if given == [None] and not selection.is_overridden(name):
            raise DataError(
                f"None of the first samples of {describe(files)} has {selection.names[name]!r}. "
                f"Check the name. If few samples have it, pass fill={{{name!r}: value}}."
            )
        column = selection.column(name, column_of(name, given))
        self._fill[name] = selection.fill.get(name, missing_value(column))
        return column

    def units_in(self, shard: int, size: int) -> np.ndarray:
        index = self._indexes[shard]
        if "offsets" in index.arrays:
            return Spans.of(index).units(size)
        if not index.arrays:
            return np.zeros(1, np.int64)
        blocks = index.arrays["blocks"].reshape(index.facts["rows"], -1).sum(1, np.int64)
        return group_starts(offsets_of(blocks * BLOCK), size)[:-1]

    def decoder(self, names: list[str]) -> Decode:
        members = {field.member for name in names for field in self._fields[name]}
        fetcher = MemberFetcher(self.files, self._indexes, members)

        def decode(wanted: list[Wanted]) -> Batch:
            values = Values(fetcher.fetch(wanted))
            return {name: self._column(name, values) for name in names}

        return decode

    def _column(self, name: str, found: Values) -> Any:
        field, fill, samples = self._selection.names[name], self._fill.get(name), found.samples
        values: Any = [fill if value is None else value for value in found.of(self._fields[name])]
        for row in (row for row, value in enumerate(values) if value is None):
            key = samples[row][KEY].decode(errors="replace")
            raise Misfit(row, f"({key}) has no {field!r}. Pass fill={{{name!r}: value}}")
        column = self.schema[name]
        if name in self._inner:
            rows = ({name: value} for value in values)
            return collect(rows, len(values), {name: column}, as_array)[name]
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


def _sample(
    files: list[File], found: list[Index], fields: dict[str, list[Field]]
) -> dict[str, list[Any]]:
    """The values of `fields` in the first samples of a few shards. They are stream data."""
    filled = [shard for shard, index in enumerate(found) if index.facts["rows"]]
    members = {field.member for own in fields.values() for field in own}

    def read(shard: int) -> list[list[Any]]:
        rows = np.arange(min(found[shard].facts["rows"], _SAMPLED_ROWS))
        values = Values(MemberFetcher(files, found, members).fetch([Wanted(shard, rows)]))
        with naming(lambda row: f"In {files[shard].path}, sample {row}"):
            return [values.of(own) for own in fields.values()]

    parts = concurrently(read, filled[:: -(-len(filled) // _SAMPLED_SHARDS)] if fields else [])
    return {name: [v for part in parts for v in part[at]] for at, name in enumerate(fields)}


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
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """The samples in tar shards, plain or gzip. A sample is a shard's members of one key.

    The member `a/22.0/1.1.png` has the key `a/22.0/1` and the field `1.png`. Each field is a bytes
    column, but `cls` is an integer; `__key__` is the key. The first call indexes every file.

    Args:
        paths: A file, folder, glob, brace range or list, local or any fsspec URL.
        keys: The fields to read: a list, or {new name: stored name}. The default is all.
            "jpg;png" is the first of these that a sample has, and "json/width" a value in its JSON.
        schema: {name: a dtype, for a number written as text; or (shape, dtype), for raw numbers
            or a .npy file}.
        fill: {name: the value for samples that lack the field}.
    """
    paths = storage.located(paths, storage_options, download_dir, download_limit)
    return Samples(expand(paths, SUFFIXES), keys, schema, fill)
