"""Columns that are named by a pattern, such as "I*"."""

import fnmatch
import re
from collections.abc import Collection


def _natural(name: str) -> tuple[list[str | int], str]:
    parts = re.split("([0-9]+)", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def matching(key: str, names: Collection[str]) -> list[str]:
    """The name that `key` is, or else those that it matches as a glob, with I2 before I10.

    That order decides where `Stack` and `Hash` put a column, so it never changes.
    """
    if key in names:
        return [key]
    return sorted((name for name in names if fnmatch.fnmatchcase(name, key)), key=_natural)
