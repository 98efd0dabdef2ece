"""Pairs of images from different classes, computed from the row number."""

import contextlib
import functools

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.seeds import below, derive_key, hash64
from towerfeed.inputs.columns.schema import Take
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import source_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source

_PARTNER_KEY = derive_key("pairs", "partners")


class Pairs(Source):
    """Row `j * N + i` is image `i` and, as `spare_image`, its partner number `j`."""

    def __init__(self, singles: Source, num_pairs: int) -> None:
        if not singles.access.fits:
            raise DataError(f"Pairs are drawn in memory, and {singles.name} is over 2 GiB.")
        columns = {name: singles.schema[name] for name in ("image", "label")}
        spares = {f"spare_{name}": column for name, column in columns.items()}
        super().__init__(
            f"pairs of {singles.name}",
            columns | spares,
            len(singles) * num_pairs,
            Access(How.COMPUTED),
        )
        self.singles = singles.in_memory()
        labels = self.singles.read_columns(["label"])["label"]
        self._by_class = np.argsort(labels, kind="stable")
        self._before = labels[self._by_class].searchsorted(labels)
        self._alike = labels[self._by_class].searchsorted(labels, "right") - self._before
        if self._alike[0] == len(singles):
            raise DataError(
                f"A pair needs two classes, and every row of {singles.name} is of class "
                f"{labels[0]}. Use more of the data."
            )

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        first = rows % len(self.singles)
        alike = self._alike[first]
        others = (len(self.singles) - alike).view(np.uint64)
        place = below(hash64(_PARTNER_KEY, rows.view(np.uint64)), others).view(np.int64)
        place += alike * (place >= self._before[first])
        one, two = self.singles.take(first), self.singles.take(self._by_class[place])
        return {
            "image": one["image"],
            "label": one["label"],
            "spare_image": two["image"],
            "spare_label": two["label"],
        }

    def reader(self, keys: Keys) -> Reader:
        return contextlib.nullcontext(
            lambda rows: {name: take.values() for name, take in self.take(rows).items()}
        )

    def content_key(self) -> str:
        return source_key(self, self.singles.content_key())

    @functools.cached_property
    def stream_fingerprint(self) -> str:
        return fingerprint_of("pairs", self.singles.fingerprint, len(self))
