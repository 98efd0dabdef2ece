"""Checks that workers, or a feed and a saved state, have the same stream."""

from collections.abc import Mapping, Sequence
from typing import Any


def differences(one: Mapping[str, Any], two: Mapping[str, Any], here: str, there: str) -> str:
    """What differs between two states, in words; empty if nothing does."""
    one, two = ({**state, **state["options"], "options": None} for state in (one, two))
    names = {"fingerprint": "the data's fingerprint"}
    return "; ".join(
        f"{names.get(name, name)} is {one.get(name, 'unset')} {here} "
        f"but {two.get(name, 'unset')} {there}"
        for name in {**one, **two}
        if one.get(name, ...) != two.get(name, ...)
    )


def check(descriptions: Sequence[Mapping[str, Any]], noun: str = "worker") -> None:
    """Raises unless every worker's `Outlet.describe()` is the same."""
    if any(description["seed"] is None for description in descriptions):
        raise ValueError(
            f"With seed=None each {noun} would draw its own seed. Pass one seed on every {noun}."
        )
    for number, description in enumerate(descriptions):
        if found := differences(
            descriptions[0], description, f"on {noun} 0", f"on {noun} {number}"
        ):
            raise ValueError(
                f"The {noun}s' feeds differ: {found}. Give every {noun} the same data, options "
                "and seed."
            )
