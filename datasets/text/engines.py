"""A definition's ids for many texts: from a faster engine where one suits it, in bounded memory."""

import itertools
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerfeed.datasets.text.kinds import can_be_cut, suits_fastokens
from towerfeed.datasets.text.tokenizer import Definition, Serialized
from towerfeed.inputs.base.threads import Lock, check_cancelled
from towerfeed.inputs.columns.gather import copy_runs
from towerfeed.inputs.columns.ragged import RAGGED, Ragged, offsets_of
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.sources.packing.warming import compile_packing

# tokenizers takes about 100 bytes for each character in a call. All of these count characters.
MAX_UNCUT = 2**26
_PART, _CALL, _FAST_CALL = 2**16, 2**18, 2**22
_EXCERPT, _SAMPLED_ONE_IN = 2**10, 256
_LONG_S = "'\u017f"
_CUT, _UNUSUAL = re.compile(r" (?<=[^\W\d_] )(?=[A-Za-z])"), re.compile(r"[^\n -~]")


class EnginesDiffer(Exception):
    """The faster engine did not give the definition's ids, so none of its work is to be trusted."""


class Engine:
    """Calling it gives `tokenizer(text)` for each text. It pickles, and threads share it."""

    def __init__(self, definition: Definition, fast: bool) -> None:
        self._definition, self._cuts = definition, can_be_cut(definition)
        self._untried, self._lock, self._callers = fast, Lock(), itertools.count()
        self._arguments = definition, fast
        self._fast: Fastokens | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, self._arguments

    def __call__(self, texts: list[str]) -> Ragged:
        """Raises Misfit or EnginesDiffer."""
        if self._untried and next(self._callers) == 1:  # The first is loading, without the GIL.
            compile_packing()
        with self._lock:
            if self._untried:
                self._fast, self._untried = load_fastokens(self._definition), False
        cut = [list(_parts(text)) if self._cuts else [text] for text in texts]
        parts = [part for own in cut for part in own]
        firsts = offsets_of([len(own) for own in cut])
        around = self._definition.around if self._cuts or self._fast else None
        try:
            ids = self._encode(parts, special=around is None)
        except Misfit as error:
            raise Misfit(firsts.searchsorted(error.row, "right") - 1, error.cause) from None
        return wrapped(Ragged(ids.values, ids.offsets[firsts]), *(around or ([], [])))

    def _encode(self, texts: list[str], special: bool) -> Ragged:
        sizes, found = np.fromiter(map(len, texts), np.int64, len(texts)), []
        for row in np.flatnonzero(sizes > MAX_UNCUT):
            raise Misfit(
                row,
                f"finds {sizes[row]} characters that this tokenizer must take at once, and the "
                f"limit is {MAX_UNCUT}. Split the document, or filter it out.",
            )
        calls = offsets_of(sizes)[:-1] // (_FAST_CALL if self._fast else _CALL)
        starts = np.flatnonzero(np.diff(calls, prepend=-1)).tolist()
        for first, stop in itertools.pairwise([*starts, len(texts)]):
            check_cancelled()
            found.append(self._call(texts[first:stop], special, first))
        return found[0] if len(found) == 1 else RAGGED.join(found)

    def _call(self, texts: list[str], special: bool, first: int) -> Ragged:
        """Halves `texts` until it has found those that an engine refuses."""
        if self._fast and (ids := self._fast(texts)) is not None:
            return ids
        if not self._fast or len(texts) == 1:
            try:
                return ragged(self._definition.encode(texts, special))
            except Exception as error:  # tokenizers has no class for its errors.
                if len(texts) == 1:
                    raise Misfit(first, f"has text that the tokenizer refuses: {error}") from None
        half = len(texts) // 2
        halves = (texts[:half], special, first), (texts[half:], special, first + half)
        return RAGGED.join(list(itertools.starmap(self._call, halves)))


def _parts(text: str) -> Iterator[str]:
    start = 0
    while cut := _CUT.search(text, start + _PART):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def ragged(rows: list[list[int]]) -> Ragged:
    lengths = [len(row) for row in rows]
    values = np.fromiter(itertools.chain.from_iterable(rows), np.int32, sum(lengths))
    return Ragged.from_lengths(lengths, values)


def wrapped(
    rows: Ragged, before: list[int], after: list[int], where: np.ndarray | bool = True
) -> Ragged:
    """`rows`, with ids put around all of them, or around those that `where` marks."""
    if not before and not after:
        return rows
    marked = np.broadcast_to(where, len(rows))
    offsets = offsets_of(rows.lengths + marked * len(before + after))
    values, starts, stops = np.empty(offsets[-1], np.int32), offsets[:-1], offsets[1:]
    copy_runs(values, starts + marked * len(before), rows.values, rows.offsets[:-1], rows.lengths)
    values[starts[marked, None] + np.arange(len(before))] = before
    values[stops[marked, None] + np.arange(-len(after), 0)] = after
    return Ragged(values, offsets)


class Fastokens:
    """Calling it gives the ids with nothing around them, and checks a sample of them."""

    def __init__(self, definition: Serialized, tokenizer: Any) -> None:
        self._definition, self._tokenizer = definition, tokenizer

    def unchecked(self, texts: list[str]) -> Ragged:
        """Raises ValueError if it refuses any, as for a byte that the vocabulary lacks."""
        if any(_LONG_S in text for text in texts):
            raise ValueError("Only tokenizers takes a long s for an s, where case is ignored.")
        split = self._definition.split_special
        values, offsets = self._tokenizer.encode_batch_flat(texts, False, split)
        return Ragged(np.frombuffer(values, "<i4"), np.frombuffer(offsets, "<i8"))

    def __call__(self, texts: list[str]) -> Ragged | None:
        """None if it refuses any of them."""
        rows, excerpts = _sample(texts)
        try:
            found = self.unchecked(texts + excerpts)
        except ValueError:
            return None
        sample = [texts[row] for row in rows] + excerpts
        places = [*rows, *range(len(texts), len(found))]
        defined = self._definition.encode(sample, False)
        for text, place, ids in zip(sample, places, defined, strict=True):
            if found[place].tolist() != ids:
                raise EnginesDiffer(f"fastokens gave other ids for {text[:100]!r}")
        return found[: len(texts)]


def _sample(texts: list[str]) -> tuple[list[int], list[str]]:
    """The places of some short texts, and excerpts of some long ones. The same in every run."""
    size = sum(map(len, texts))
    left, draws = max(2 * _EXCERPT, size // _SAMPLED_ONE_IN), random.Random(size)
    rows, excerpts = [], []
    for row in draws.sample(range(len(texts)), len(texts)):
        if len(text := texts[row]) <= _EXCERPT:
            rows.append(row)
        else:
            start = draws.randrange(len(text) - _EXCERPT)
            if unusual := _UNUSUAL.search(text, start, start + _PART):  # Engines differ on these.
                start = max(0, unusual.start() - _EXCERPT // 2)
            excerpts.append(text[start : start + _EXCERPT])
        if (left := left - min(len(text), _EXCERPT)) <= 0:
            break
    return rows, excerpts


def load_fastokens(definition: Definition) -> Fastokens | None:
    """None if it does not suit the tokenizer, refuses it, or is not installed."""
    if not (isinstance(definition, Serialized) and suits_fastokens(definition)):
        return None
    try:
        import fastokens

        tokenizer = fastokens.Tokenizer.from_json_str(definition.bare_text())
    except (ImportError, ValueError):
        return None
    return Fastokens(definition, tokenizer)
