"""A row's failure is found by its place in a run, and named by whoever asked for the run."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, SupportsInt, TypeVar

from towerfeed.inputs.base.errors import DataError, GeneratorError

T = TypeVar("T")


class Misfit(DataError):
    """Row number `row` of those given does not fit its column. `cause` follows the row's name."""

    def __init__(self, row: SupportsInt, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = int(row), cause


class Undecodable(Misfit):
    """The row's picture is damaged: a fault of the data, where other Misfits are the code's."""


class CallError(Exception):
    """The user's code raised `__cause__` on row number `row`. `raised` is that as text."""

    def __init__(self, row: int, raised: str) -> None:
        super().__init__(row, raised)
        self.row, self.raised = row, raised


def call(row: int, function: Callable[..., T], *arguments: Any) -> T:
    """Runs the user's code for row number `row`."""
    try:
        return function(*arguments)
    except Exception as error:
        raise CallError(row, repr(error)) from error


def function_name(function: object) -> str:
    """What messages call a user's function. A lambda has only its place."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    if code and name == "<lambda>":
        return f"at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return str(name)


def named(
    error: Misfit | CallError, name_of: Callable[[int], str], cause: BaseException | None
) -> Exception:
    """The error that users see for either failure, which starts with `name_of(row)`."""
    seen = (
        DataError(f"{name_of(error.row)} {error.cause}")
        if isinstance(error, Misfit)
        else GeneratorError(f"{name_of(error.row)} raised {error.raised}")
    )
    seen.__cause__ = cause
    return seen


@contextlib.contextmanager
def naming(name_of: Callable[[int], str]) -> Iterator[None]:
    """Raises either failure as `named` does."""
    try:
        yield
    except (Misfit, CallError) as error:
        raise named(error, name_of, error.__cause__) from error.__cause__
