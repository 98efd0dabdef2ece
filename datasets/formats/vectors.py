"""Word vectors in GloVe's or word2vec's text form: a word, then its numbers."""

import array
import re
from typing import IO

import numpy as np

from towerfeed.datasets.formats.text import line_error, line_runs
from towerfeed.inputs.base.errors import DataError

MAX_TABLE_BYTES = 2**35
_FORM = "Each line must be a word and then its numbers, separated by spaces."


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


def read(stream: IO[bytes], name: str) -> tuple[dict[str, int], np.ndarray]:
    """{word: row}, and a float32 table whose row 0 is zeros. A repeated word keeps its first."""
    words: dict[str, int] = {}
    values, width, count, claimed = array.array("f"), 0, 0, None
    for first, lines in line_runs(stream, name):
        for number, line in enumerate(lines, first):
            # Not str.split(): words may hold non-breaking spaces.
            fields = list(filter(None, line.replace("\t", " ").split(" ")))
            if not fields:
                continue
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
            if not -3e38 < sum(vector) < 3e38:
                raise line_error(name, number, "a number is not finite", "Remove the word.")
        if len(values) * values.itemsize > MAX_TABLE_BYTES:
            raise DataError(f"{name} passes the limit of 32 GiB of vectors. Keep fewer words.")
    if not count or claimed not in (None, count):
        promise = "" if claimed is None else f", but its first line says {claimed}"
        raise DataError(f"{name} holds {count} vectors{promise}. Replace it with a whole file.")
    return words, np.frombuffer(values, np.float32).reshape(-1, width)
