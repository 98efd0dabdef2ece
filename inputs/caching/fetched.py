"""Units of a remote cache, held in memory for as long as spans are taken from them."""

from collections.abc import Callable, Sequence

import numpy as np

from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.columns.ragged import offsets_of
from towerfeed.inputs.columns.schema import Batch
from towerfeed.inputs.files.stores import concurrently
from towerfeed.inputs.native.search import search
from towerfeed.inputs.sources.spans import Spans, SpansByKey

MAX_HELD = 2048  # units, of about 1 MiB
_IDLE_TURNS = 8  # A unit goes once each could have been asked for so often, and it was not.


class FetchedUnits:
    """`units` has the first row of each, then the length. Threads may share it."""

    def __init__(self, units: np.ndarray) -> None:
        self._units, self._lock, self._asked = units, Lock(), 0
        self._held: dict[int, tuple[int, Batch]] = {}  # by when each was last asked for

    def spans(
        self,
        keys: Sequence[str],
        rows: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        read: Callable[[np.ndarray], Batch],
    ) -> SpansByKey:
        """`Source.spans`. `read` gives a unit's rows."""
        units, found = search(self._units, rows), SpansByKey()
        batches = self._batches(np.unique(units).tolist(), len(rows), read)
        places = list(zip(units.tolist(), (rows - self._units[units]).tolist(), strict=True))
        for key in keys:
            whole = [batches[unit][key][row] for unit, row in places]
            cut = [r[a:b] for r, a, b in zip(whole, starts.tolist(), stops.tolist(), strict=True)]
            firsts, lengths = offsets_of(list(map(len, cut)))[:-1], np.array(list(map(len, whole)))
            found[key] = [Spans(np.concatenate(cut), firsts, lengths, np.arange(len(rows)))]
        return found

    def _batches(
        self, units: list[int], spans: int, read: Callable[[np.ndarray], Batch]
    ) -> dict[int, Batch]:
        with self._lock:  # Other threads mostly want the same units, and would fetch them too.
            held, new = self._held, [unit for unit in units if unit not in self._held]
            fetched = concurrently(lambda unit: read(np.arange(*self._units[unit:][:2])), new)
            batches = {unit: held.pop(unit)[1] for unit in units if unit in held}
            batches |= zip(new, fetched, strict=True)
            self._asked += spans
            held |= {unit: (self._asked, batch) for unit, batch in batches.items()}
            for unit, (last, _) in list(held.items()):
                if len(held) <= MAX_HELD and self._asked - last <= _IDLE_TURNS * (
                    len(held) + spans
                ):
                    break
                del held[unit]
        return batches
