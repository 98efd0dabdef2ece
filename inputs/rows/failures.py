"""A row's failure is found by its place in a run, and named by whoever asked for the run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, SupportsInt, TypeVar

from towerfeed.inputs.base.errors import DataError, GeneratorError

T = TypeVar("T")


class Misfit(DataError):
    """Row number `row` of those given does not fit its column. `cause` follows the row's name."""

    def __init__(self, row: SupportsInt, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = int(row), cause


class CallError(Exception):
    """The user's code raised `__cause__`. The arguments are the row's number, and that as text."""


def call(row: int, function: Callable[..., T], *arguments: Any) -> T:
    """Runs the user's code for row number `row`."""
    try:
        return function(*arguments)
    except Exception as error:
        raise CallError(row, repr(error)) from error


@contextlib.contextmanager
def naming(name_of: Callable[[int], str]) -> Iterator[None]:
    """Turns either failure into the error that users see, which starts with `name_of(row)`."""
    try:
        yield
    except Misfit as error:
        raise DataError(f"{name_of(error.row)} {error.cause}") from error.__cause__
    except CallError as error:
        row, raised = error.args
        raise GeneratorError(f"{name_of(row)} raised {raised}") from error.__cause__
