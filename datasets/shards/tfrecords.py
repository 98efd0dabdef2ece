"""Other tools' TFRecord and ArrayRecord files, read in place."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from towerfeed.datasets.shards import features
from towerfeed.datasets.shards.example import MAX_FEATURES, Key, Parser, Survey, join_surveys
from towerfeed.datasets.shards.record_files import RecordFetcher, index_records, surveys_in
from towerfeed.datasets.shards.selection import Misfit, Names, Selection
from towerfeed.datasets.shards.shards import Decode, Shards, Wanted, require_rows
from towerfeed.datasets.shards.spans import Spans
from towerfeed.datasets.shards.tfrecord import BadRecord, Payloads
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import indexes
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.sources.source import Source

SUFFIXES = (".tfrecord", ".tfrecords", ".array_record")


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
                surveys = join_surveys(surveys, by_file[-1][1], rows)
                rows += index.facts["rows"]
            if len(surveys) > MAX_FEATURES:
                raise DataError(f"{file.path} brings the feature names to over {MAX_FEATURES}.")
        if not surveys:
            raise DataError(f"No record in {where} has a feature. Are they tf.train.Examples?")
        stored = features.stored_names(surveys)
        selection = Selection(stored, where, *choices)
        self._features = {}
        for name, old in selection.names.items():
            key, of_steps = stored[old]
            made = features.feature(name, key, of_steps, surveys[key], selection, by_file)
            self._features[name] = made
        chosen = list(self._features.values())
        features.check_alike({made.key for made in chosen if made.filler is None}, by_file)
        for index in found:
            index.facts.pop("keys", None)  # They would be most of a pickle.
        schema = {name: made.column for name, made in self._features.items()}
        super().__init__(files, found, selection, schema, features.row_bytes(chosen, surveys, rows))

    def units_in(self, shard: int, size: int) -> np.ndarray:
        index = self._indexes[shard]
        return Spans.of(index).units(size) if index.arrays else np.zeros(1, np.int64)

    def decoder(self, names: list[str]) -> Decode:
        chosen = {name: self._features[name] for name in names}
        by_key: dict[Key, features.Feature] = {}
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
    schema: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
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
    return Examples(expand(paths, SUFFIXES), keys, schema, fill)
