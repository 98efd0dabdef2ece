"""Other tools' TFRecord and ArrayRecord files, read in place."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.datasets.shards import example
from towerfeed.datasets.shards.example import DTYPES, MAX_FEATURES, Key, Parser, Survey, Values
from towerfeed.datasets.shards.example_kernels import BYTES, FLOATS, INTEGERS
from towerfeed.datasets.shards.record_files import RecordFetcher, index_records, surveys_in
from towerfeed.datasets.shards.selection import Names, Selection, convert, fill_empty
from towerfeed.datasets.shards.shards import Decode, Shards, Wanted, require_rows
from towerfeed.datasets.shards.spans import Spans
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Batch, Column
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import indexes
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.files.tfrecord import BadRecord, Payloads
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.rows.schemas import Declared
from towerfeed.inputs.sources.source import Source

SUFFIXES = (".tfrecord", ".tfrecords", ".array_record")
Found = Sequence[tuple[str, dict[Key, Survey]]]  # The path and surveys of each shard with rows.
_POINTER_BYTES = 48  # What a bytes object and its place in an array take, besides its content.


@dataclasses.dataclass(frozen=True, eq=False)
class _Feature:
    """How one column is made. With `of_steps`, it holds the number of values in each step."""

    key: Key
    kind: int
    stored: Column
    column: Column
    filler: np.ndarray | None = None
    of_steps: bool = False
    one_string: bool = False  # Its values are bytes, and no record has more than one.

    @property
    def count(self) -> int:
        """How many values every record has, if this is such a feature; else 0."""
        varies = self.key.is_list or self.stored.ragged or self.filler is not None
        return 0 if varies else math.prod(self.stored.shape)

    def rows(self, found: Values) -> Any:
        """Raises Misfit."""
        values, counts = (found.step_counts, found.steps) if self.of_steps else found[:2]
        stored, filler = self.stored, self.filler
        if filler is not None and len(filler) and self.one_string and self.column.nbytes:
            values = np.where(values == b"", filler[:1], values)  # They hold no number.
        if counts is None or (not stored.ragged and (counts == math.prod(stored.shape)).all()):
            return convert(values.reshape(-1, *stored.shape), self.column)
        rows = Ragged.from_lengths(counts, values)
        if filler is not None:
            rows = fill_empty(convert(rows, Column((None,), filler.dtype)), filler)
        return convert(convert(rows, stored), self.column)

    def remedy(self, name: str, found: Values, row: int) -> str:
        """For a row that does not fit."""
        counts = np.full(row + 1, self.count) if found.counts is None else found.counts
        values = found.values[counts[:row].sum() :][: counts[row]].tolist()
        if values in ([], [b""]):
            return f". It is empty: pass fill={{{name!r}: value}}"
        if self.one_string and self.stored.shape == self.column.shape == (None,):
            return f". Some records lack it: for raw numbers, pass fill={{{name!r}: b''}}"
        return ""


def _stored_names(surveys: dict[Key, Survey]) -> dict[str, tuple[Key, bool]]:
    """Each column that the records offer, with its key and whether it counts a list's steps."""
    names = {key.name: (key, False) for key in sorted(surveys) if not key.is_list}
    for key in sorted(key for key in surveys if key.is_list):
        name = key.name
        while name in names:
            name = f"sequence/{name}"
        names[name] = key, False
    for name, (key, _) in list(names.items()):
        if key.is_list and not surveys[key].is_even:
            while (name := f"{name}/lengths") in names:
                pass
            names[name] = key, True
    return names


def _shape(key: Key, survey: Survey, filler: np.ndarray | None) -> tuple[int | None, ...]:
    fewest, most = survey.counts
    if filler is not None:
        # One value is repeated to fill a row. Any other count is that of the rows that it fills.
        held = [survey.fewest_held, most] if most else []
        counts = held + [len(filler)] * (not most or (not fewest and len(filler) != 1))
        fewest, most = min(counts), max(counts)
    is_fixed = fewest == most > 0
    if not key.is_list:
        return (None,) if not is_fixed else () if most == 1 else (most,)
    if not survey.is_even or not survey.total:
        return (None,)
    width = survey.widths[1]
    return (most // width if is_fixed else None, *[width] * (width > 1))


def _stored_kind(key: Key, survey: Survey, found: Found) -> int | None:
    if len(survey.kinds) < 2 or not survey.total:
        return min(survey.kinds, key=survey.kinds.__getitem__, default=None)
    held = [(path, s[key].kinds) for path, s in found if key in s and s[key].total]
    places: dict[int, str] = {}
    for path, kinds in held:
        for kind, record in kinds.items():
            places.setdefault(kind, f"{example.KIND_NAMES[kind]} in record {record} of {path}")
    apart = all(len(kinds) == 1 for _, kinds in held)
    raise DataError(
        f"The records disagree: {key.name!r} holds {', but '.join(places.values())}. Leave that "
        f"feature out of keys{', or read the files apart' * apart}."
    )


def _kind_for(name: str, selection: Selection) -> int:
    """For a feature that has no value anywhere, and so no kind."""
    hint = np.asarray(selection.fill.get(name, 0.0)).dtype
    if selection.is_overridden(name):
        hint = selection.column(name, Column((None,), object)).dtype
    return BYTES if hint.kind in "OSU" else FLOATS if hint.kind == "f" else INTEGERS


def _filler(name: str, stored: Column, selection: Selection) -> np.ndarray | None:
    """`fill`'s value, which is of the stored type or else of the one that `schema` gives."""
    try:
        return selection.filler(name, stored.dtype)
    except ValueError:
        column = selection.column(name, stored)
    if column.is_text or not stored.is_text:
        return selection.filler(name, column.dtype)
    is_raw = column.shape not in ((), stored.shape)
    return text.objects([selection.as_bytes(name, column if is_raw else Column((), column.dtype))])


def _feature(
    name: str, key: Key, of_steps: bool, survey: Survey, selection: Selection, found: Found
) -> _Feature:
    kind = _stored_kind(key, survey, found) or _kind_for(name, selection)
    if of_steps:
        stored = Column((None,), np.int64)
        return _Feature(key, kind, stored, selection.column(name, stored), of_steps=True)
    filler = _filler(name, Column(_shape(key, survey, np.zeros(1)), DTYPES[kind]), selection)
    stored = Column(_shape(key, survey, filler), DTYPES[kind] if filler is None else filler.dtype)
    if filler is not None and len(filler) == 1:
        filler = np.repeat(filler, math.prod(size or 1 for size in stored.shape))
    column, one_string = selection.column(name, stored), kind == BYTES and survey.counts[1] == 1
    return _Feature(key, kind, stored, column, filler, one_string=one_string)


def _row_bytes(features: Sequence[_Feature], surveys: dict[Key, Survey], rows: int) -> int:
    """The mean size of a row in memory."""
    total = 0
    for made in features:
        survey, column = surveys[made.key], made.column
        if column.nbytes:
            total += column.nbytes * rows
        elif made.kind == BYTES and not made.of_steps:
            total += survey.size + survey.total * _POINTER_BYTES + 8 * rows * column.ragged
        else:
            total += survey.total * column.dtype.itemsize + 8 * rows
    return total // rows


def _check_alike(keys: set[Key], found: Found) -> None:
    """Shards of two data sets would otherwise pass as one whose features are often missing."""
    first_path, first = found[0]
    for path, surveys in found:
        if first and surveys and first.keys().isdisjoint(surveys) and keys - surveys.keys():
            names = [", ".join(key.name for key in list(s)[:5]) for s in (first, surveys)]
            raise DataError(
                f"The files have no feature in common: {first_path} has {names[0]}, but {path} "
                f"has {names[1]}. Pass the files of one data set, or fill= for what they lack."
            )
    always = {k: path for path, s in found for k in s.keys() & keys if s[k].counts[0]}
    for path, surveys in found:
        if lacking := sorted(always.keys() - surveys.keys()):
            warn(
                f"The files disagree: every record of {always[lacking[0]]} has "
                f"{lacking[0].name!r}, and none of {path} does, so it is empty there. If that is "
                "right, pass fill=, or leave it out of keys."
            )
            return


class Examples(Shards):
    noun = "record"

    def __init__(self, files: list[File], *choices: Any) -> None:
        found, where = indexes(files, "examples1", index_records), describe(files)
        require_rows(files, found, "records")
        surveys: dict[Key, Survey] = {}
        by_file, rows = [], 0
        for file, index in zip(files, found, strict=True):
            if index.facts["rows"]:
                by_file.append((file.path, surveys_in(index)))
                surveys = example.join_surveys(surveys, by_file[-1][1], rows)
                rows += index.facts["rows"]
            if len(surveys) > MAX_FEATURES:
                raise DataError(f"{file.path} brings the feature names to over {MAX_FEATURES}.")
        if not surveys:
            raise DataError(f"No record in {where} has a feature. Are they tf.train.Examples?")
        stored = _stored_names(surveys)
        selection = Selection(stored, where, *choices)
        self._features = {}
        for name, old in selection.names.items():
            key, of_steps = stored[old]
            made = _feature(name, key, of_steps, surveys[key], selection, by_file)
            self._features[name] = made
        chosen = list(self._features.values())
        _check_alike({made.key for made in chosen if made.filler is None}, by_file)
        for index in found:
            index.facts.pop("keys", None)  # They would be most of a pickle.
        schema = {name: made.column for name, made in self._features.items()}
        super().__init__(files, found, selection, schema, _row_bytes(chosen, surveys, rows))

    def units_in(self, shard: int, size: int) -> np.ndarray:
        index = self._indexes[shard]
        return Spans.of(index).units(size) if index.arrays else np.zeros(1, np.int64)

    def decoder(self, names: list[str]) -> Decode:
        chosen = {name: self._features[name] for name in names}
        by_key: dict[Key, _Feature] = {}
        for made in sorted(chosen.values(), key=lambda made: made.count):
            by_key.setdefault(made.key, made)
        kinds = [made.kind for made in by_key.values()]
        counts = [made.count for made in by_key.values() if made.count]
        parser, fetcher = Parser(list(by_key)), RecordFetcher(self.files, self._indexes)

        def parse(payloads: Payloads, before: int) -> Batch:
            try:
                found = dict(zip(by_key, parser.parse(payloads, kinds, counts), strict=True))
            except BadRecord as error:
                raise Misfit(before + error.record, error.cause) from None
            batch = {}
            for name, made in chosen.items():
                try:
                    batch[name] = made.rows(found[made.key])
                except Misfit as error:
                    cause = f"does not fit the schema: {made.key.name!r} {error.cause}"
                    cause += made.remedy(name, found[made.key], error.row)
                    raise Misfit(before + error.row, cause) from None
            return batch

        def decode(wanted: list[Wanted]) -> Batch:
            batches, count = [], 0
            for _, alike in itertools.groupby(wanted, fetcher.layout):
                for payloads in fetcher.fetch(list(alike)):
                    for part in parser.portions(payloads):
                        batches.append(parse(part, count))
                        count += len(part.starts)
            return join(batches)

        return decode


def from_tfrecords(
    paths: Paths,
    keys: Names = None,
    *,
    schema: Declared | None = None,
    fill: Mapping[str, Any] | None = None,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Example or SequenceExample records in TFRecord files, plain or gzip, or ArrayRecord files.

    A feature with the same count in every record has that shape, a scalar for one. Any other is
    ragged, and a missing value is an empty row. The first call reads every file, to index it.

    Args:
        paths: A file, folder, glob, brace range or list, local or any fsspec URL.
        keys: The features to read: a list, or {new name: stored name}. The default is all.
        schema: {name: a dtype, or (shape, dtype)}. With a shape, bytes are taken as raw numbers.
        fill: {name: the value for records that have none}.
    """
    paths = storage.located(paths, storage_options, download_dir, download_limit)
    return Examples(expand(paths, SUFFIXES), keys, schema, fill)
