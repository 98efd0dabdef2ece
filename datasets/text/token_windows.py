"""Windows of word vectors round each token, built when a batch needs them."""

import array
import contextlib
import functools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from towerfeed.datasets.text.word_vectors import Vectors, vector_table
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.columns.schema import Batch, Column, Take
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.lines import line_error, line_runs, quoted
from towerfeed.inputs.files.raw_files import RawFile
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import source_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source

MAX_CONTEXT = 1024
MAX_TOKENS = 2**33
MAX_CLASSES = 2**15
_BLANK, _COMMENT, _WRONG = -1, -2, -3
_REMEMBERED_LINES = 2**18


class _Tokens(NamedTuple):
    """`ids` are 0 for unknown words. `starts` marks the first token of each document."""

    ids: np.ndarray
    labels: np.ndarray
    starts: np.ndarray


def _composed(word: str) -> str:
    """One spelling for an accent, which macOS may store as a letter of its own."""
    return unicodedata.normalize("NFC", word)


class _LineCodes(dict[str, int]):
    """line -> id * MAX_CLASSES + label. Most lines recur, so each is parsed only once."""

    def __init__(self, words: Mapping[str, int], classes: Sequence[str]) -> None:
        self._words = words
        self._composed = {_composed(word): row for word, row in reversed(list(words.items()))}
        self._classes = {name: number for number, name in enumerate(classes)}
        self._folded = {name.casefold(): name for name in classes}
        if len(self._folded) < len(classes):  # Case tells two of them apart.
            self._folded.clear()

    def __missing__(self, line: str) -> int:
        text = line.rstrip(" \t")
        cut = text.rfind("\t") if "\t" in text else text.rfind(" ")
        token, label = text[: max(0, cut)].strip(" \t"), text[cut + 1 :].lstrip(" ")
        label = self._folded.get(label.casefold(), label)
        if not text:
            code = _BLANK
        elif (
            text.lstrip().startswith("#")
            and "\t" not in text
            and (label not in self._classes or " " in token)
        ):
            code = _COMMENT  # "#" is also a token, but then only its label follows.
        elif (
            cut < 0
            or label not in self._classes
            or "\t" in token
            or (" " in token and "\t" not in text)
        ):
            code = _WRONG
        else:
            # The very spelling comes first: the angstrom sign composes to the letter Å.
            row = self._words.get(token) or self._composed.get(_composed(token), 0)
            code = row * MAX_CLASSES + self._classes[label]
        if len(self) >= _REMEMBERED_LINES:
            self.clear()
        self[line] = code
        return code


def _read_tokens(
    stream: IO[bytes], name: str, words: Mapping[str, int], classes: Sequence[str]
) -> Iterator[_Tokens]:
    """From lines of a token, a tab and a label. A blank line ends a document."""
    known, ended = _LineCodes(words, classes), True
    for first, lines in line_runs(stream, name):
        codes = np.fromiter(map(known.__getitem__, lines), np.int64, len(lines))
        if (codes == _WRONG).any():
            at = int((codes == _WRONG).argmax())
            cause = f"{quoted(lines[at])} is not a token, a tab and one of {list(classes)[:20]}"
            raise line_error(name, first + at, cause, "Correct the line, or `classes`.")
        codes = codes[codes != _COMMENT]
        after_blank = np.append(ended, codes == _BLANK)
        starts, ended = after_blank[:-1][codes >= 0], after_blank[-1]
        codes = codes[codes >= 0]
        yield _Tokens(codes // MAX_CLASSES, codes % MAX_CLASSES, starts)


class TokenWindows(Source):
    """Holds 5 bytes a token (6 with over 256 classes), and the table of vectors.

    Attributes:
        classes: The label names; `label` indexes them.
        unknown_share: The share of tokens that have no vector.
    """

    def __init__(
        self,
        name: str,
        runs: Iterable[_Tokens],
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

    def content_key(self) -> str:
        return source_key(self, self._context, self._table, self._codes, self._labels)

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint_of("tokens", self._context, self._table, self._codes, self._labels)


def from_tokens(
    path: storage.PathLike,
    vectors: Vectors,
    classes: Sequence[str],
    context: int = 3,
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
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
    if not 0 < len(set(names)) == len(names) <= MAX_CLASSES:
        raise ValueError(f"classes must be a list of 1 to {MAX_CLASSES} different labels.")
    options = storage_options, download_dir, download_limit
    file = RawFile.at(storage.located(path, *options))
    vectors = vectors if isinstance(vectors, Mapping) else storage.located(vectors, *options)
    words, table = vector_table(vectors)
    with file.open() as stream:
        runs = _read_tokens(stream, file.name, words, names)
        source = TokenWindows(file.name, runs, table, names, context)
    report, share = log.warning if source.unknown_share else log.info, 100 * source.unknown_share
    report("%.1f%% of the %d tokens in %s are unknown words.", share, len(source), file.name)
    return source
