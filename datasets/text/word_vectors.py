"""Word vectors in GloVe's or word2vec's text form: a word, then its numbers."""

import array
import codecs
import re
from collections.abc import Mapping
from typing import IO

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.lines import line_error, line_runs
from towerfeed.inputs.files.raw_files import RawFile

Vectors = storage.PathLike | Mapping[str, npt.ArrayLike]

MAX_TABLE_BYTES = 2**35
_FORM = "Each line must be a word and then its numbers, separated by spaces."
_UNDECODED = re.compile("[\udc80-\udcff]")
_LATIN_1_WORD = re.compile(rb"[ -~]{0,31}[\xdf-\xff]")


def _numbers(fields: list[str]) -> list[float] | None:
    try:
        return list(map(float, fields))
    except ValueError:
        return None


def _width(fields: list[str]) -> int:
    """How many numbers end a line, after its word."""
    width = 0
    while width < len(fields) - 1 and _numbers([fields[-1 - width]]):
        width += 1
    return width


def _is_cut_word(fields: list[str]) -> bool:
    """Whether a line's only fault is a word that stops inside its last character.

    word2vec's trainer cuts long words at a number of bytes.
    """
    word = fields[0].encode(errors="surrogateescape")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(word)  # It waits for a last one's rest.
    except UnicodeDecodeError:
        return False
    return not _LATIN_1_WORD.fullmatch(word) and all(map(str.isascii, fields[1:]))


def _read(stream: IO[bytes], name: str) -> tuple[dict[str, int], np.ndarray]:
    words: dict[str, int] = {}
    values, width, count, claimed = array.array("f"), 0, 0, None
    cut_lines = []
    for first, lines in line_runs(stream, name, "surrogateescape"):
        for number, line in enumerate(lines, first):
            # Not str.split(): words may hold non-breaking spaces.
            fields = list(filter(None, line.replace("\t", " ").split(" ")))
            if not fields:
                continue
            if not line.isascii() and _UNDECODED.search(line):
                if not _is_cut_word(fields):
                    remedy = "Save it as UTF-8, and word2vec's binary form as text."
                    raise line_error(name, number, "it is not UTF-8 text", remedy)
                cut_lines.append(number)
            if not width and re.fullmatch(r"[0-9]{1,12} [1-9][0-9]{0,5}", " ".join(fields)):
                claimed, width = map(int, fields)  # word2vec's header
                continue
            size = width or _width(fields)
            vector = _numbers(fields[-size:]) if 0 < size < len(fields) else None
            # "#" is also a word, but then only its vector follows.
            if fields[0].startswith("#") and (vector is None or len(fields) > size + 1):
                continue
            if vector is None or (len(fields) > size + 1 and _numbers([fields[-size - 1]])):
                cause = f"it ends in {_width(fields)} numbers" + f", not {width}" * bool(width)
                raise line_error(name, number, cause, _FORM)
            if not values:
                width = size
                values.fromlist([0.0] * width)
            count += 1
            words.setdefault(" ".join(fields[:-size]), count)
            values.fromlist(vector)
            if not -3e38 < sum(vector) < 3e38 and not np.isfinite(values[-width:]).all():
                raise line_error(name, number, "a number is not finite", "Remove the word.")
        if len(values) * values.itemsize > MAX_TABLE_BYTES:
            raise DataError(f"{name} passes the limit of 32 GiB of vectors. Keep fewer words.")
    if not count or claimed not in (None, count):
        promise = "" if claimed is None else f", but its first line says {claimed}"
        raise DataError(f"{name} holds {count} vectors{promise}. Replace it with a whole file.")
    if cut_lines:
        warn(
            f"{name} has {len(cut_lines)} words that are cut inside a UTF-8 character, the first "
            f"in line {cut_lines[0]}. No token will match them."
        )
    return words, np.frombuffer(values, np.float32).reshape(-1, width)


def vector_table(vectors: Vectors) -> tuple[dict[str, int], np.ndarray]:
    """{word: row}, and a float32 table whose row 0 is zeros. A repeated word keeps its first."""
    if not isinstance(vectors, Mapping):
        file = RawFile.at(vectors)
        with file.open() as stream:
            return _read(stream, file.name)
    shapes = {np.shape(vector) for vector in vectors.values()}
    if [len(shape) for shape in shapes] != [1] or not all(isinstance(w, str) for w in vectors):
        raise ValueError(
            f"vectors must map strings to vectors of one length, not of shapes {shapes}."
        )
    table = np.array([np.zeros(shapes.pop()), *vectors.values()], np.float32)
    return {word: row for row, word in enumerate(vectors, 1)}, table
