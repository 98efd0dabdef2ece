"""Sparse rows from LibSVM files."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from towerfeed.datasets.formats.raw_files import RawFile
from towerfeed.datasets.tables import libsvm
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.lines import line_error
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.source import Keys, Reader, Source
from towerfeed.inputs.sources.table import Table

MAX_ENTRIES = 2**32
MAX_LABELS = 2**24


class _MultiHot(Source):
    """Labels stay sparse until a batch needs them."""

    def __init__(self, table: Table) -> None:
        label = Column(table.schema["label"].shape, np.float32)
        access = Access(How.COMPUTED, table.row_bytes + label.nbytes)
        super().__init__(table.name, table.schema | {"label": label}, len(table), access)
        self._table = table

    def reader(self, keys: Keys) -> Reader:
        return contextlib.nullcontext(self._read)

    def _read(self, rows: np.ndarray) -> Batch:
        batch = self._table.read(rows)
        hot = np.zeros((len(rows), *self.schema["label"].shape), np.float32)
        hot[batch["label"].rows, batch["label"].columns] = 1
        return batch | {"label": hot}


def from_libsvm(
    paths: storage.PathLike | Sequence[storage.PathLike],
    num_features: int,
    zero_based: bool = False,
    multilabel: bool = False,
    *,
    num_labels: int | None = None,
) -> Source:
    """`features` (sparse float32), `label` (float32) and, if the files have it, `qid` (int64).

    Indices count from 1 in the file unless `zero_based`, and always from 0 in a batch. With
    `multilabel`, `label` is multi-hot over `num_labels`: by default, up to the highest one seen.
    `label` is float64 if float32 would change one by more than rounding a fraction.
    """
    num_features = integer("num_features", num_features, 1, libsvm.MAX_FEATURES)
    if not isinstance(zero_based, (bool, np.bool_)):
        raise ValueError(
            f"zero_based must be True or False, not {zero_based!r}: it is never guessed."
        )
    limit = MAX_LABELS if num_labels is None else integer("num_labels", num_labels, 1, MAX_LABELS)
    files = [
        RawFile.at(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)
    ]
    runs: list[Batch] = []
    entries, ranked = 0, None
    for file in files:
        parser, before = libsvm.Parser(file.name, num_features, zero_based, multilabel), len(runs)
        with file.open() as stream:
            for run, lines in parser.batches(stream):
                qids = run.pop("qid")
                ranked = qids[0] is not None if ranked is None else ranked
                if odd := [
                    n for n, qid in zip(lines, qids, strict=True) if (qid is None) == ranked
                ]:
                    raise line_error(
                        file.name,
                        odd[0],
                        "some rows have a qid and some do not",
                        "Give all one, or none.",
                    )
                if multilabel and (high := run["label"].columns >= limit).any():
                    line = lines[run["label"].rows[high.argmax()]]
                    raise line_error(
                        file.name, line, f"a label is {limit} or more", "Raise num_labels."
                    )
                runs.append(run | {"qid": np.array(qids, np.int64)} if ranked else run)
                if (entries := entries + len(run["features"].values)) > MAX_ENTRIES:
                    raise DataError(
                        f"{file.name} passes the limit of {MAX_ENTRIES} values. Use fewer rows."
                    )
        if len(runs) == before:
            raise DataError(f"{file.name} has no rows. Leave it out.")
    if not runs:
        raise ValueError("paths is empty. Pass at least one file.")
    columns = join(runs)
    if not multilabel:
        columns["label"] = libsvm.narrowed(columns["label"])
    schema: Schema = {
        "features": Column((num_features,), np.float32, sparse=True),
        "label": Column((), np.float32 if multilabel else columns["label"].dtype),
    }
    if ranked:
        schema["qid"] = Column((), np.int64)
    if not multilabel:
        return Table(columns, schema, files[0].name)
    width = num_labels or int(columns["label"].columns.max(initial=0)) + 1
    return _MultiHot(
        Table(columns, schema | {"label": Column((width,), np.float32, sparse=True)}, files[0].name)
    )
