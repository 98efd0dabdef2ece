"""The rows that transforms work on, and what the runtime lends them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from towerfeed.inputs.columns.batches import kind_of
from towerfeed.inputs.columns.schema import Batch, Column, Placed, Take

T = TypeVar("T")


class Work(Protocol):
    """One iterator's threads, buffers and seed.

    Attributes:
        lanes: Position p is in lane `p % lanes`. Each of a feed's `repeats` counts as a lane,
            since partners share one. It is 1 for a feed with neither.
        threads: The fewest runs in which to `spread` a step, so that all cores have work.
    """

    lanes: int
    threads: int

    def key(self, *purpose: object) -> int:
        """A 64-bit key for `hash64`, from the feed's seed and a purpose."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An aligned array with stale content, from buffers that are used again."""

    def spread(self, function: Callable[[int, int], object], count: int, grain: int = 1) -> None:
        """Calls `function(start, stop)` on runs that cover range(count), on all cores."""

    def keep(self, owner: object, open_it: Callable[[], contextlib.AbstractContextManager[T]]) -> T:
        """A resource that is entered once for `owner`, and left when the iterator ends.

        Leaving must be quick, and may happen on any thread.
        """

    def describe(self, stored: int) -> str:
        """What messages call a row of the source: its file, where it has one."""

    def reject(self, error: Exception) -> None:
        """Raises `error`, or with on_error="mask" warns and returns."""


class StepPlan(Protocol):
    """Finds numbers that all ranks share, such as a step's size, without decoding any image.

    Attributes:
        image: The source's column of encoded images whose sizes it takes, if any.
        keys: The source's other columns that it reads.
        sides: The entries of `Rows.longest` that it finds.
        place: Its step's place in the recipe. It finds earlier plans' entries in `rows.longest`.
    """

    @property
    def image(self) -> str | None: ...
    @property
    def keys(self) -> Sequence[str]: ...
    @property
    def sides(self) -> Sequence[str]: ...
    @property
    def place(self) -> int: ...

    def __call__(self, rows: Rows, sizes: np.ndarray) -> Sequence[int]:
        """From the rows of a global step whose headers can be read, if any, and their `sizes`."""


class Unread(NamedTuple):
    """A column whose rows still lie in their tables."""

    column: Column
    parts: Sequence[Placed]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Real rows, at least one, in no particular order. Padding is added after all transforms.

    Attributes:
        positions: Each row's int64 position in the stream. Every draw follows from it.
        stored: Each row's number in the feed's source.
        notes: For `feed.explain`, {position: {name: draw}}; otherwise None.
        longest: For each column in `Needs.longest`, its greatest length in the whole global step;
            and what each of `Needs.plans` has found.
        lengths: For each column in a `Width.computed`, each row's length before it was padded.
    """

    columns: dict[str, Any]
    positions: np.ndarray
    stored: np.ndarray
    work: Work
    notes: dict[int, dict[str, Any]] | None = None
    longest: Mapping[str, int] = dataclasses.field(default_factory=dict)
    lengths: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, name: str) -> Any:
        """A column's values, which the caller may change in place. Bytes are objects."""
        values = self.columns[name]
        if isinstance(values, Unread):
            values = kind_of(values.column).assemble(*values, self.work.empty)
            self.columns[name] = values
        return values

    def parts(self, name: str) -> Sequence[Placed]:
        """A column where it lies, for a kernel that can spare the copy. It must not be changed."""
        values, slots = self.columns[name], np.arange(len(self))
        return values.parts if isinstance(values, Unread) else [(Take(values, slots), slots)]

    def describe(self, row: int | np.integer) -> str:
        """What messages call one of these rows."""
        return self.work.describe(self.stored[row])

    def batch(self) -> Batch:
        return {name: self[name] for name in self.columns}

    def replace(self, columns: Mapping[str, Any], without: Sequence[str] = ()) -> Rows:
        """These rows without some columns, and with others added or replaced."""
        kept = {name: values for name, values in self.columns.items() if name not in without}
        return dataclasses.replace(self, columns=kept | dict(columns))

    def select(self, rows: np.ndarray) -> Rows:
        columns = {name: values[rows] for name, values in self.batch().items()}
        lengths = {name: values[rows] for name, values in self.lengths.items()}
        positions, stored = self.positions[rows], self.stored[rows]
        return Rows(columns, positions, stored, self.work, self.notes, self.longest, lengths)

    def without_failed(self, errors: Mapping[int, Exception]) -> Rows:
        """Raises the first row's error or, with on_error="mask", leaves those rows out.

        A transform may return no rows; then none that follows it runs.
        """
        for row in sorted(errors):
            self.work.reject(errors[row])
        return self.select(np.delete(np.arange(len(self)), list(errors))) if errors else self

    def partners(self) -> np.ndarray:
        """For each row, the row that it mixes with, or itself if that one is masked."""
        wanted, order = partner_positions(self.positions, self.work.lanes), self.positions.argsort()
        found = order[self.positions.searchsorted(wanted, sorter=order).clip(0, len(self) - 1)]
        return np.where(self.positions[found] == wanted, found, np.arange(len(self)))

    def note(self, name: str, draws: Any) -> None:
        """Records a draw of each row for `feed.explain`. Rows whose draw is None are left out.

        A name that a row already has becomes `name_2`, then `name_3`.
        """
        if self.notes is not None:
            values = draws.tolist() if isinstance(draws, np.ndarray) else draws
            for position, value in zip(self.positions.tolist(), values, strict=True):
                if value is not None:
                    noted = self.notes.setdefault(position, {})
                    names = [name, *(f"{name}_{n + 2}" for n in range(len(noted)))]
                    noted[next(n for n in names if n not in noted)] = value


def partner_positions(positions: np.ndarray, lanes: int) -> np.ndarray:
    """Positions 2k and 2k + 1 of a lane are partners."""
    return (positions // lanes ^ 1) * lanes + positions % lanes
