"""Labelled tokens: a token, a tab and a label on each line. A blank line ends a document."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np

from towerfeed.inputs.files.lines import line_error, line_runs, quoted

MAX_CLASSES = 2**15
_BLANK, _COMMENT, _WRONG = -1, -2, -3
_REMEMBERED_LINES = 2**18


class Run(NamedTuple):
    """`ids` are 0 for unknown words. `starts` marks the first token of each document."""

    ids: np.ndarray
    labels: np.ndarray
    starts: np.ndarray


def _composed(word: str) -> str:
    """One spelling for an accent, which macOS may store as a letter of its own."""
    return unicodedata.normalize("NFC", word)


class _Codes(dict[str, int]):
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


def read(
    stream: IO[bytes], name: str, words: Mapping[str, int], classes: Sequence[str]
) -> Iterator[Run]:
    known, ended = _Codes(words, classes), True
    for first, lines in line_runs(stream, name):
        codes = np.fromiter(map(known.__getitem__, lines), np.int64, len(lines))
        if (codes == _WRONG).any():
            at = int((codes == _WRONG).argmax())
            raise line_error(
                name,
                first + at,
                f"{quoted(lines[at])} is not a token, a tab and one of {list(classes)[:20]}",
                "Correct the line, or `classes`.",
            )
        codes = codes[codes != _COMMENT]
        after_blank = np.append(ended, codes == _BLANK)
        starts, ended = after_blank[:-1][codes >= 0], after_blank[-1]
        codes = codes[codes >= 0]
        yield Run(codes // MAX_CLASSES, codes % MAX_CLASSES, starts)
