"""Sparse rows from LibSVM text: `label [qid:N] index:value ... [# comment]`."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch, Column, Schema
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.lines import line_error, line_runs, quoted
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import source_key
from towerfeed.inputs.sources.source import Keys, Reader, Source, Table

MAX_FEATURES = 10**15
MAX_ENTRIES = 2**32
MAX_LABELS = 2**24
_NUMBER = r"[-+.0-9eEnNaAiIfF]++"  # NumPy then has the last word.
_PAIR = rf"[0-9]++:{_NUMBER}"
_LINE = re.compile(
    rf"\s*+(?:([-+.,0-9eE]++)(?:\s++|$))?(?:(?i:qid):(-?[0-9]{{1,18}})(?:\s++|$))?"
    rf"((?:{_PAIR}(?:\s++|$))*+)"
)
_ENTRY = np.dtype([("index", np.int64), ("value", np.float64)])
_LARGEST = float(np.finfo(np.float32).max)
_FORM = "Each line must read `label [qid:N] index:value ...`."


@dataclasses.dataclass(frozen=True)
class _Parser:
    name: str
    num_features: int
    zero_based: bool
    multilabel: bool
    num_labels: int

    def batches(self, stream: IO[bytes], ranked: bool | None) -> Iterator[Batch]:
        """Runs of `features`, `label` (float64, or SparseRows if multilabel) and perhaps `qid`.

        `ranked` is whether earlier rows have a qid, or None if there are none.
        """
        for first, lines in line_runs(stream, self.name):
            numbers, rows = [], []
            for number, line in enumerate(lines, first):
                line = line.partition("#")[0]
                if not (match := _LINE.fullmatch(line)):
                    word = quoted(_LINE.sub("", line, 1).split()[0])
                    raise line_error(self.name, number, f"{word} is out of place", _FORM)
                if line and not line.isspace():
                    numbers.append(number)
                    rows.append(match.groups())
            if not rows:
                continue
            labels, qids, pairs = zip(*rows, strict=True)
            run: Batch = {"features": self._features(pairs, numbers)}
            run["label"] = self._labels(labels, numbers)
            ranked = qids[0] is not None if ranked is None else ranked
            if odd := [n for n, qid in zip(numbers, qids, strict=True) if (qid is None) == ranked]:
                cause = "some rows have a qid and some do not"
                raise line_error(self.name, odd[0], cause, "Give all one, or none.")
            yield run | {"qid": np.array(list(map(int, qids)), np.int64)} if ranked else run

    def _convert(self, texts: Sequence[str], numbers: list[int], dtype: np.dtype) -> np.ndarray:
        """An entry for each word of the texts."""
        words = " ".join(texts).split()
        if not words:
            return np.zeros(0, dtype)
        try:
            return np.loadtxt(words, dtype, comments=None, delimiter=":", ndmin=1)
        except ValueError as error:
            if len(texts) > 1:  # Again line by line, to name the line.
                for text, number in zip(texts, numbers, strict=True):
                    self._convert([text], [number], dtype)
            cause = str(error).partition(" at row")[0]
            raise line_error(self.name, numbers[0], cause, _FORM) from error

    def _features(self, pairs: tuple[str, ...], numbers: list[int]) -> SparseRows:
        entries = self._convert(pairs, numbers, _ENTRY)
        lengths = np.array([text.count(":") for text in pairs])
        rows = np.repeat(np.arange(len(pairs)), lengths)
        indices, values = entries["index"], entries["value"]

        def refuse(wrong: np.ndarray, cause: str, remedy: str) -> None:
            if wrong.any():
                line, index = numbers[rows[wrong.argmax()]], indices[wrong.argmax()]
                raise line_error(self.name, line, f"index {index} {cause}", remedy)

        base = 0 if self.zero_based else 1
        refuse(indices < base, "is below 1", "If indices count from 0, pass zero_based=True.")
        last, remedy = self.num_features + base - 1, "Raise num_features, or check zero_based."
        refuse(indices > last, f"is past the last feature, {last}", remedy)
        too_large = np.isfinite(values) & (np.abs(values) > _LARGEST)
        refuse(too_large, "has a value too large for float32", "Scale it down.")
        same_row = np.append(rows[1:] == rows[:-1], False)[: len(rows)]
        if (same_row[:-1] & (indices[1:] <= indices[:-1])).any():
            order = np.lexsort((indices, rows))
            indices[:], values = indices[order], values[order]
            repeated = same_row & (indices == np.roll(indices, -1))
            refuse(repeated, "is repeated", "Keep one value for it.")
        return SparseRows.from_lengths(lengths, indices - base, values.astype(np.float32))

    def _labels(self, labels: tuple[str | None, ...], numbers: list[int]) -> Any:
        form = r"([0-9]{1,9}(\.0*)?(,(?=[0-9])|$))*" if self.multilabel else r"[^,]+"
        for text in dict.fromkeys(labels):
            if not re.fullmatch(form, text or ""):
                cause = f"the label is {quoted(text)}" if text else "it has no label"
                remedy = (
                    "Write labels as whole numbers from 0, such as 1,3."
                    if self.multilabel
                    else "Write one number, with a decimal point; for lists pass multilabel=True."
                )
                raise line_error(self.name, numbers[labels.index(text)], cause, remedy)
        texts = [text.replace(",", " ") if text else "" for text in labels]
        flat = self._convert(texts, numbers, np.dtype(np.float64))
        if not self.multilabel:
            if (huge := np.abs(flat) > _LARGEST).any():
                cause = "the label is too large for float32"
                raise line_error(self.name, numbers[huge.argmax()], cause, "Scale it down.")
            for at in np.flatnonzero(np.abs(flat) >= 2**53):
                digits = texts[at].lstrip("+-0")
                if digits.isdigit() and int(digits) != abs(int(flat[at])):
                    cause = f"the label {texts[at]} has more digits than float64 holds"
                    raise line_error(self.name, numbers[at], cause, "Number the labels from 0.")
            return flat
        lengths = [len(text.split()) for text in texts]
        hot = SparseRows.from_lengths(lengths, flat.astype(np.int64), np.ones(len(flat), "f4"))
        if (high := hot.columns >= self.num_labels).any():
            line, cause = numbers[hot.rows[high.argmax()]], f"a label is {self.num_labels} or more"
            remedy = "Raise num_labels." if self.num_labels < MAX_LABELS else "Number them from 0."
            raise line_error(self.name, line, cause, remedy)
        return hot


def _narrowed(labels: np.ndarray) -> np.ndarray:
    """Labels as float32, unless that would do more to one than round its fraction.

    20240101 would become another whole number, and 1e-50 would become 0.
    """
    single, size = labels.astype(np.float32), np.abs(labels)
    at_risk = ((size > 2**24) & (size < 2**64)) | (size < np.finfo(np.float32).tiny)
    return labels if (at_risk & (single != labels)).any() else single


class _MultiHot(Source):
    """Labels stay sparse until a batch needs them."""

    def __init__(self, table: Table) -> None:
        label = Column(table.schema["label"].shape, np.float32)
        access = Access(How.COMPUTED, table.row_bytes + label.nbytes)
        super().__init__(table.name, table.schema | {"label": label}, len(table), access)
        self._table = table

    def content_key(self) -> str:
        return source_key(self, self._table.content_key())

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
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """`features` (sparse float32), `label` (float32) and, if the files have it, `qid` (int64).

    Indices count from 1 in the file unless `zero_based`, and always from 0 in a batch. With
    `multilabel`, `label` is multi-hot over `num_labels`: by default, up to the highest one seen.
    `label` is float64 if float32 would change one by more than rounding a fraction.
    """
    num_features = integer("num_features", num_features, 1, MAX_FEATURES)
    if not isinstance(zero_based, (bool, np.bool_)):
        raise ValueError(
            f"zero_based must be True or False, not {zero_based!r}: it is never guessed."
        )
    limit = MAX_LABELS if num_labels is None else integer("num_labels", num_labels, 1, MAX_LABELS)
    paths = storage.located(paths, storage_options, download_dir, download_limit)
    files = list(map(RawFile.at, [paths] if isinstance(paths, (str, os.PathLike)) else paths))
    runs, entries = list[Batch](), 0
    for file in files:
        parser, before = _Parser(file.name, num_features, zero_based, multilabel, limit), len(runs)
        with file.open() as stream:
            for run in parser.batches(stream, "qid" in runs[0] if runs else None):
                runs.append(run)
                if (entries := entries + len(run["features"].values)) > MAX_ENTRIES:
                    raise DataError(
                        f"{file.name} passes the limit of {MAX_ENTRIES} values. Use fewer rows."
                    )
        if len(runs) == before:
            raise DataError(f"{file.name} has no rows. Leave it out.")
    if not runs:
        raise ValueError("paths is empty. Pass at least one file.")
    columns = join(runs)
    schema: Schema = {"features": Column((num_features,), np.float32, sparse=True)}
    if multilabel:
        width = num_labels or int(columns["label"].columns.max(initial=0)) + 1
        schema["label"] = Column((width,), np.float32, sparse=True)
    else:
        columns["label"] = _narrowed(columns["label"])
        schema["label"] = Column((), columns["label"].dtype)
    if "qid" in columns:
        schema["qid"] = Column((), np.int64)
    table = Table(columns, schema, files[0].name)
    return _MultiHot(table) if multilabel else table
