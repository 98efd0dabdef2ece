"""Steps that hold others, and draw which of them each row gets."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.transforms.chain import steps_of
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.form import Form
from towerfeed.inputs.transforms.images.job import Draws
from towerfeed.inputs.transforms.images.mixing import CutMix, MixUp, bind_mixing
from towerfeed.inputs.transforms.images.step import ImageStep, Series
from towerfeed.inputs.transforms.transform import Setting, Target, Transform


class _Chance(ImageStep):
    transforms: Any

    def _ways(self) -> Sequence[Series]:
        """All that may happen to a row."""
        raise NotImplementedError

    def _series(self, steps: Any) -> Series:
        name, found = type(self).__name__, []
        for step, target in (pair for one in steps_of(steps) for pair in one.unpacked(Target())):
            if target != Target():
                raise ValueError(f"Put the Compose with `key` or `masks` round {name}, not in it.")
            if not isinstance(step, ImageStep):
                raise ValueError(
                    f"{name} holds only image steps, and {type(step).__name__} is none. Put it "
                    "outside. A function in MapRows can draw for itself, from its `rng`."
                )
            found.append(step)
        return Series(tuple(found))

    def _check(self) -> None:
        inner = [step for step in self.walk() if not isinstance(step, _Chance)]
        if not inner:
            raise ValueError(f"{type(self).__name__} needs at least one step.")
        if len({isinstance(step, (MixUp, CutMix)) for step in inner}) > 1:
            raise ValueError(
                f"MixUp and CutMix draw for pairs of rows, so they cannot share a "
                f"{type(self).__name__} with other steps. Give them one of their own."
            )

    @property
    def takes_any_size(self) -> bool:
        return all(way.takes_any_size for way in self._ways())

    def walk(self) -> Iterator[ImageStep]:
        yield self
        for way in self._ways():
            yield from way.walk()

    def after(self, form: Form) -> Form:
        forms = [way.after(form) for way in self._ways()]
        if any(after.dtype != form.dtype for after in forms):
            raise ValueError(f"Every row needs Normalize. Put it after {type(self).__name__}.")
        alike = len({after.size for after in forms}) == 1
        return dataclasses.replace(
            form,
            size=forms[0].size if alike else None,
            moved=any(after.moved for after in forms),
            by_chance=not alike or any(after.by_chance for after in forms),
        )

    def bind(self, setting: Setting) -> Transform | None:
        return super().bind(setting) if self.takes_any_size else bind_mixing(self, setting)


@dataclasses.dataclass(frozen=True)
class RandomApply(_Chance):
    """Takes a share `p` of the rows through all of `transforms`."""

    transforms: Any
    p: float = 0.5

    def __post_init__(self) -> None:
        p = arguments.number("p", self.p, 0, 1)
        arguments.store(self, transforms=self._series(self.transforms).steps, p=p)
        self._check()

    def _ways(self) -> Sequence[Series]:
        return Series(self.transforms), Series(())

    def plan(self, job: Draws, on: np.ndarray) -> None:
        applied = job.draw(self, 1)[:, 0] < self.p
        job.note("apply", on, lambda: applied)
        Series(self.transforms).plan(job, on & applied)


@dataclasses.dataclass(frozen=True)
class RandomChoice(_Chance):
    """Takes each row through one of `transforms`, drawn in proportion to the weights `p`."""

    transforms: Any
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, (list, tuple)):
            raise ValueError(f"RandomChoice takes a list of steps, not {self.transforms!r}.")
        arguments.store(self, transforms=tuple(self._series(s).steps for s in self.transforms))
        self._check()
        count = len(self.transforms)
        p = arguments.floats("p", [1] * count if self.p is None else self.p, 0)
        if len(p) != count or not sum(p):
            raise ValueError(f"p must be {count} weights, not all of them 0, but is {self.p!r}.")
        arguments.store(self, p=p)

    def _ways(self) -> Sequence[Series]:
        return [Series(steps) for steps in self.transforms]

    def plan(self, job: Draws, on: np.ndarray) -> None:
        ends = np.cumsum(self.p or ())
        choices = (ends / ends[-1]).searchsorted(job.draw(self, 1)[:, 0], "right")
        job.note("choice", on, lambda: choices)
        for choice, way in enumerate(self._ways()):
            way.plan(job, on & (choices == choice))
