"""Windows of word vectors round each token, built when a batch needs them."""

import array
import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from towerfeed.datasets.formats.raw_files import RawFile
from towerfeed.datasets.text import tokens
from towerfeed.datasets.text import vectors as vector_files
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.columns.schema import Batch, Column, Take
from towerfeed.inputs.files import storage
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source

MAX_CONTEXT = 1024
MAX_TOKENS = 2**33


class TokenWindows(Source):
    """Holds 5 bytes a token (6 with over 256 classes), and the table of vectors.

    Attributes:
        classes: The label names; `label` indexes them.
        unknown_share: The share of tokens that have no vector.
    """

    def __init__(
        self,
        name: str,
        runs: Iterable[tokens.Run],
        table: np.ndarray,
        classes: list[str],
        context: int,
    ) -> None:
        # array.array grows in place, where joining NumPy arrays would need twice the memory.
        # A code is twice the token's row in the table, plus 1 if it starts a document.
        codes = array.array("I", [0] * context)
        labels, known = array.array("B" if len(classes) <= 256 else "H"), 0
        for run in runs:
            for store, values in ((codes, 2 * run.ids + run.starts), (labels, run.labels)):
                store.frombytes(values.astype(store.typecode).tobytes())
            known += int(np.count_nonzero(run.ids))
            if len(labels) > MAX_TOKENS:
                raise DataError(
                    f"{name} passes the limit of {MAX_TOKENS} tokens. Split it, and mix."
                )
        if not labels:
            raise DataError(f"{name} has no tokens. Write a token, a tab and a label on each line.")
        codes.fromlist([0] * context)
        self._codes = np.frombuffer(codes, codes.typecode)
        self._labels = np.frombuffer(labels, labels.typecode)
        self._table, self._context = table, context
        self.classes = classes
        self.unknown_share = 1 - known / len(labels)
        width = (2 * context + 1) * table.shape[1]
        schema = {"features": Column((width,), np.float32), "label": Column((), np.int32)}
        super().__init__(name, schema, len(labels), Access(How.COMPUTED))

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        codes = sliding_window_view(self._codes, 2 * self._context + 1)[rows]
        documents = np.cumsum(codes & 1, 1, np.uint32)
        ids = (codes >> 1) * (documents == documents[:, self._context, None])
        return {"features": Take(self._table, ids), "label": Take(self._labels, rows)}

    def reader(self, keys: Keys) -> Reader:
        def read(rows: np.ndarray) -> Batch:
            windows = self._table[self.take(rows)["features"].rows]
            return {
                "features": windows.reshape(len(rows), -1),
                "label": self._labels[rows].astype(np.int32),
            }

        return contextlib.nullcontext(read)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint_of("tokens", self._context, self._table, self._codes, self._labels)


def _table(vectors: storage.PathLike | Mapping[str, Any]) -> tuple[dict[str, int], np.ndarray]:
    if not isinstance(vectors, Mapping):
        file = RawFile.at(vectors)
        with file.open() as stream:
            return vector_files.read(stream, file.name)
    shapes = {np.shape(vector) for vector in vectors.values()}
    if [len(shape) for shape in shapes] != [1] or not all(isinstance(w, str) for w in vectors):
        raise ValueError(
            f"vectors must map strings to vectors of one length, not of shapes {shapes}."
        )
    table = np.array([np.zeros(shapes.pop()), *vectors.values()], np.float32)
    return {word: row for row, word in enumerate(vectors, 1)}, table


def from_tokens(
    path: storage.PathLike,
    vectors: storage.PathLike | Mapping[str, Any],
    classes: Sequence[str],
    context: int = 3,
) -> TokenWindows:
    """`features`, the vectors of each token and `context` more on each side, and `label`.

    Args:
        path: Lines of token, tab, label. A blank line ends a document.
        vectors: A GloVe or word2vec text file, or {word: vector}. Case matters. Unknown
            words, and places past a document's edge, are zeros.
        classes: Every label in the file.
    """
    context = integer("context", context, 0, MAX_CONTEXT)
    names = [] if isinstance(classes, (str, set)) else [str(name) for name in classes]
    if not 0 < len(set(names)) == len(names) <= tokens.MAX_CLASSES:
        raise ValueError(f"classes must be a list of 1 to {tokens.MAX_CLASSES} different labels.")
    file = RawFile.at(path)
    words, table = _table(vectors)
    with file.open() as stream:
        source = TokenWindows(
            file.name, tokens.read(stream, file.name, words, names), table, names, context
        )
    report = log.warning if source.unknown_share else log.info
    report(
        "%.1f%% of the %d tokens in %s are unknown words.",
        100 * source.unknown_share,
        len(source),
        file.name,
    )
    return source
