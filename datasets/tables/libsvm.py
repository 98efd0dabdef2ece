"""LibSVM text: `label [qid:N] index:value ... [# comment]`."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.columns.sparse import SparseRows
from towerfeed.inputs.files.lines import line_error, line_runs, quoted

MAX_FEATURES = 10**15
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
class Parser:
    name: str
    num_features: int
    zero_based: bool
    multilabel: bool

    def batches(self, stream: IO[bytes]) -> Iterator[tuple[Batch, list[int]]]:
        """Runs of rows, each with its line numbers.

        A run has `features`, `label` (float64, or SparseRows if multilabel) and `qid`, a list with
        None where a row has none.
        """
        for first, lines in line_runs(stream, self.name):
            numbers, rows = [], []
            for number, line in enumerate(lines, first):
                line = line.partition("#")[0]
                if match := _LINE.fullmatch(line):
                    if line and not line.isspace():
                        numbers.append(number)
                        rows.append(match.groups())
                else:
                    raise self._malformed(number, line)
            if rows:
                labels, qids, pairs = zip(*rows, strict=True)
                yield (
                    {
                        "features": self._features(pairs, numbers),
                        "label": self._labels(labels, numbers),
                        "qid": [qid and int(qid) for qid in qids],
                    },
                    numbers,
                )

    def _malformed(self, number: int, line: str) -> DataError:
        match = _LINE.match(line)
        rest = line[match.end() if match else 0 :].split()
        return line_error(self.name, number, f"{quoted(rest[0])} is out of place", _FORM)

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
            raise line_error(
                self.name, numbers[0], str(error).partition(" at row")[0], _FORM
            ) from error

    def _features(self, pairs: tuple[str, ...], numbers: list[int]) -> SparseRows:
        entries = self._convert(pairs, numbers, _ENTRY)
        lengths = np.array([text.count(":") for text in pairs])
        rows = np.repeat(np.arange(len(pairs)), lengths)
        indices, values = entries["index"], entries["value"]
        refuse = functools.partial(self._refuse, np.array(numbers), rows, indices)
        base = 0 if self.zero_based else 1
        refuse(indices < base, "is below 1", "If indices count from 0, pass zero_based=True.")
        refuse(
            indices >= self.num_features + base,
            f"is past the last feature, {self.num_features + base - 1}",
            "Raise num_features, or check zero_based.",
        )
        too_large = np.isfinite(values) & (np.abs(values) > _LARGEST)
        refuse(too_large, "has a value too large for float32", "Scale it down.")
        same_row = np.append(rows[1:] == rows[:-1], False)[: len(rows)]
        if (same_row[:-1] & (indices[1:] <= indices[:-1])).any():
            order = np.lexsort((indices, rows))
            indices[:], values = indices[order], values[order]
            repeated = same_row & (indices == np.roll(indices, -1))
            refuse(repeated, "is repeated", "Keep one value for it.")
        return SparseRows.from_lengths(lengths, indices - base, values.astype(np.float32))

    def _refuse(
        self,
        numbers: np.ndarray,
        rows: np.ndarray,
        indices: np.ndarray,
        wrong: np.ndarray,
        cause: str,
        remedy: str,
    ) -> None:
        if wrong.any():
            at = wrong.argmax()
            raise line_error(self.name, numbers[rows[at]], f"index {indices[at]} {cause}", remedy)

    def _labels(
        self, labels: tuple[str | None, ...], numbers: list[int]
    ) -> np.ndarray | SparseRows:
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
        return SparseRows.from_lengths(
            lengths, flat.astype(np.int64), np.ones(len(flat), np.float32)
        )


def narrowed(labels: np.ndarray) -> np.ndarray:
    """Labels as float32, unless that would do more to one than round its fraction.

    20240101 would become another whole number, and 1e-50 would become 0.
    """
    single, size = labels.astype(np.float32), np.abs(labels)
    at_risk = ((size > 2**24) & (size < 2**64)) | (size < np.finfo(np.float32).tiny)
    return labels if (at_risk & (single != labels)).any() else single
