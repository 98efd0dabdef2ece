"""The global generators of `random`, `numpy.random` and `torch`, which libraries draw from."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def _torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed(number: int) -> None:
    """Seeds all three from 64 bits. docs/reference/photo-draws.md restates it."""
    random.seed(number)
    # torch takes the low half, from which NumPy would give the very same numbers.
    np.random.seed(number >> 32)
    if generator := _torch():
        generator.manual_seed(number)


def seeded(number: int, work: Callable[[], T]) -> T:
    """`work()` after `seed(number)`. It is run once more if it imported anything.

    torch cannot be seeded before it is imported, and any import may draw or seed.
    """
    modules = len(sys.modules)
    seed(number)
    try:
        result = work()
        if len(sys.modules) == modules:
            return result
    except Exception:
        if len(sys.modules) == modules:
            raise
    seed(number)
    return work()


def used_by(work: Callable[[], T]) -> tuple[T, list[str]]:
    """`work()`, and the modules whose generators it drew from or seeded. Use it in `preserved`."""
    seed(0)  # Work that seeds them itself may have left them as it will again.
    before, result = _states(), work()
    return result, [name for name, state in _states().items() if state != before.get(name)]


def _states() -> dict[str, object]:
    """Values that change with each draw, by the module's name."""
    numpy: Any = np.random.get_state(legacy=False)
    found: dict[str, object] = {"random": random.getstate()}
    found["numpy.random"] = [np.asarray(value).tolist() for value in numpy["state"].values()]
    if generator := _torch():
        found["torch"] = generator.get_state().numpy().tobytes()
    return found


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leaves the generators as it found them, for the program that draws from them."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    torch = generator.get_state() if (generator := _torch()) else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            generator.set_state(torch)
        elif generator := _torch():
            generator.seed()  # as its import did
