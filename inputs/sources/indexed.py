"""A source of anything with `len` and `[i]`, such as a PyTorch or Hugging Face dataset."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import Lock
from towerfeed.inputs.columns.batches import mean_row_bytes
from towerfeed.inputs.columns.schema import Batch, Schema, check_schema
from towerfeed.inputs.rows import items
from towerfeed.inputs.rows.collecting import collect
from towerfeed.inputs.rows.failures import Misfit, call, naming
from towerfeed.inputs.rows.processes import MAX_WORKERS, ProcessPool
from towerfeed.inputs.rows.schemas import Declared, guess_schema
from towerfeed.inputs.sources import hdf5
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.fingerprint import fingerprint_of, schema_parts
from towerfeed.inputs.sources.source import Keys, Reader, Source

_SAMPLED_ROWS = 32
_AT_ONCE = 64  # items asked of `__getitems__`
_PICTURES = "schema={name: bytes} takes PIL images, and uint8 arrays in HWC order, of any size."


class Indexable(Protocol):
    def __getitem__(self, row: int, /) -> object: ...


@dataclasses.dataclass(frozen=True)
class _Items:
    """The user's dataset. It is what a process is sent."""

    data: Any
    keys: items.Names
    schema: Schema

    def get(self, rows: list[int]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(rows), _AT_ONCE):
            run, found = rows[start : start + _AT_ONCE], None
            if _has_batches(self.data):
                with contextlib.suppress(Exception):  # One by one, the error can name its row.
                    found = self.data.__getitems__(run)
            found = found if isinstance(found, list) and len(found) == len(run) else None
            for at, row in enumerate(run, start):
                item = found[at - start] if found else call(at, operator.getitem, self.data, row)
                try:
                    yield items.named(item, self.keys)
                except ValueError as error:
                    raise Misfit(at, f"{error}.") from None

    def collect(self, found: Iterable[dict[str, Any]], count: int, names: list[str]) -> Batch:
        schema, others = {name: self.schema[name] for name in names}, self.schema.keys() - names
        rows = ({name: v for name, v in row.items() if name not in others} for row in found)
        return collect(rows, count, schema, items.array_of, _PICTURES)

    def __call__(self, rows: list[int], names: list[str]) -> Batch:
        return self.collect(self.get(rows), len(rows), names)


def _has_batches(data: Any) -> bool:
    """A subclass that changes only `[i]` would be bypassed by the `__getitems__` it inherits."""
    owner = next((c for c in type(data).__mro__ if {"__getitem__", "__getitems__"} & {*vars(c)}), 0)
    return bool(owner) and "__getitems__" in vars(owner)


def _classes(data: Any, keys: items.Names) -> list[str] | None:
    """Hugging Face's or torchvision's names, also through a Subset."""
    stored = keys.get("label") if isinstance(keys, Mapping) else "label"
    features = getattr(data, "features", None)
    feature = features.get(stored) if isinstance(features, Mapping) else None
    names = getattr(feature, "names", getattr(data, "classes", None))
    if names is None and hasattr(data, "indices") and hasattr(data, "dataset"):
        return _classes(data.dataset, keys)
    return list(map(str, names)) if isinstance(names, (list, tuple)) else None


class Indexed(Source):
    def __init__(
        self, data: Any, keys: items.Names, given: Declared | None, processes: int, threads: int
    ) -> None:
        name, length = type(data).__name__, len(data)
        if not length:
            raise DataError(f"This {name} is empty, so its columns cannot be known.")
        rows = np.unique(np.linspace(0, length - 1, _SAMPLED_ROWS, dtype=np.int64)).tolist()
        with naming(lambda at: f"{name}[{rows[at]}]"):
            sample = list(_Items(data, keys, {}).get(rows))
            schema = check_schema(guess_schema(sample, given, name, items.column_of_items))
            self._items = _Items(data, keys, schema)
            size = mean_row_bytes(self._items.collect(sample, len(rows), list(schema)), schema)
        super().__init__(name, schema, length, Access(How.ROWS, size, threads=processes or threads))
        self._pool = ProcessPool(self._items, processes, f"This {name}") if processes else None
        self._lock = Lock() if threads == 1 else contextlib.nullcontext()
        self.classes = _classes(data, keys)
        self.fingerprint = fingerprint_of(schema_parts(schema), length)

    @property
    def pools(self) -> frozenset[ProcessPool]:
        return frozenset([self._pool] if self._pool else [])

    def reader(self, keys: Keys) -> Reader:
        names = [name for name in self.schema if keys is None or name in keys]

        def read(rows: np.ndarray) -> Batch:
            with naming(lambda at: f"{self.name}[{rows[at]}]"):
                if self._pool and self._pool.held:
                    return self._pool(rows.tolist(), names)
                with self._lock:
                    return self._items(rows.tolist(), names)

        return contextlib.nullcontext(read)

    def origin(self, row: int) -> str | None:
        """torchvision's folders list their files as `samples`."""
        samples = getattr(self._items.data, "samples", None)
        entry = samples[row] if isinstance(samples, list) and len(samples) == len(self) else None
        return entry[0] if isinstance(entry, tuple) and isinstance(entry[0], str) else None


def from_dataset(
    data: Indexable,
    keys: items.Names | str = None,
    processes: int = 0,
    *,
    threads: int = 1,
    schema: Declared | None = None,
) -> Source:
    """The items of anything with `len` and `[i]`, read anew each epoch, in any order.

    It is known by its length and schema: the order of its rows is promised, not their values.
    Those may be numbers, text, lists, arrays, PyTorch tensors or PIL images.

    Args:
        keys: Names for a tuple's values, with None for those to leave out. For dicts: the keys to
            read, or {new name: key}.
        processes: How many processes read. Each gets a pickled copy of `data`.
        threads: How many threads read instead. Over 1, `[i]` must be safe to call at once.
        schema: {name: a dtype, or (shape, dtype)}, where a sample of 32 items would mislead.
    """
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise ValueError(
            f"from_dataset needs len() and [i], which a {type(data).__name__} lacks. For a "
            "DataLoader, pass its .dataset; for an iterable, use towerfeed.from_generator."
        )
    if isinstance(data, (str, bytes)) or hasattr(data, "iloc"):
        raise ValueError("For a path, use towerfeed.from_path; for a DataFrame, from_arrow.")
    if isinstance(data, Mapping) and 0 not in data:
        raise ValueError(
            f"This dict has the keys {list(data)[:8]}. If they are splits, pass one of them. If "
            "they are columns, use towerfeed.from_arrays."
        )
    hdf5.checked_parts(data)
    processes = integer("processes", processes, 0, MAX_WORKERS)
    if integer("threads", threads, 1, MAX_WORKERS) > 1 and processes:
        raise ValueError("Pass either processes or threads, not both.")
    keys = [keys] if isinstance(keys, str) else keys
    if keys is not None and len(names := [key for key in keys if key]) != len(set(names)):
        raise ValueError(f"keys has a name twice: {keys}.")
    return Indexed(data, keys, schema, processes, threads)
