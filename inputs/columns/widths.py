"""The length, or the height and width, of a column that is padded step by step."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Width:
    """The longest row of some columns, rounded up to a `multiple`, and no less than `least`.

    Attributes:
        stored: Columns of the source, or planned sides of images, which count with their longest
            row in the global step.
        computed: Columns whose lengths only computing reveals. They count with their longest real
            row among those that this process gives of the step.
        left: Padding comes first in a row.
        factor: How many times each of `stored` counts.
    """

    least: int = 0
    multiple: int = 1
    stored: tuple[str, ...] = ()
    computed: tuple[str, ...] = ()
    left: bool = False
    factor: int = 1

    @property
    def varies(self) -> bool:
        return bool(self.stored or self.computed)

    def of(self, longest: Mapping[str, int], lengths: Iterable[int]) -> int:
        """From the `longest` row of each stored column, and `lengths` that must also fit."""
        if not self.varies:
            return self.least
        most = max([1, *lengths, *(self.factor * longest[name] for name in self.stored)])
        return max(self.least, -(-most // self.multiple) * self.multiple)

    def cut(self, values: np.ndarray, width: int) -> np.ndarray:
        """Padded rows, without the padding beyond `width`."""
        return np.ascontiguousarray(values[:, -width:] if self.left else values[:, :width])


@dataclasses.dataclass(frozen=True)
class Sides:
    """The height and width of a step's images, which lie along a row's `axis` and the next.

    Attributes:
        usual: A size that the sample had, by which to judge memory.
    """

    axis: int
    height: Width
    width: Width
    usual: tuple[int, ...]

    def of(self, longest: Mapping[str, int], sizes: np.ndarray) -> tuple[int, int]:
        """As `Width.of`, with `sizes`, [n, 2], that must also fit if they are computed."""
        height, width = (
            rule.of(longest, own if rule.computed else ())
            for rule, own in zip((self.height, self.width), sizes.T.tolist(), strict=True)
        )
        return height, width

    def shape(self, shape: tuple[Any, ...], size: Iterable[int | None]) -> tuple[Any, ...]:
        """A row's `shape`, at this `size`."""
        return *shape[: self.axis], *size, *shape[self.axis + 2 :]
