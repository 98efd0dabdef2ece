"""What a name in `from_webdataset`'s `keys` means: "jpg;png", "json/caption", or a mix of both."""

import json
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from towerfeed.datasets.shards.tar_files import KEY, Sample
from towerfeed.inputs.columns import text
from towerfeed.inputs.columns.schema import Column, Role
from towerfeed.inputs.rows.failures import Misfit
from towerfeed.inputs.rows.schemas import guess_column

JSON_TEXT = Column((), object, role=Role.JSON)


class Field(NamedTuple):
    """A member of a sample or, with a `path`, a value in the JSON that it holds."""

    member: str
    path: str = ""


def fields_of(name: object, stored: Container[str]) -> list[Field]:
    """The alternatives that `name` gives, of those whose members are `stored`."""
    if not isinstance(name, str) or name in stored:
        return [Field(name)] if isinstance(name, str) else []
    if ";" not in name and "/" not in name:
        return []
    parts = (part.strip().partition("/") for part in name.split(";"))
    fields = (Field(member.lower(), path) for member, _, path in parts)
    return [field for field in fields if field.member in stored]


def _at(value: Any, path: str) -> Any:
    if not isinstance(value, dict):
        return None
    first, _, rest = path.partition("/")
    return value[path] if path in value else _at(value.get(first), rest)


class Values:
    """Finds fields in some samples, and parses each JSON member once."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples, self._parsed = samples, dict[tuple[int, str], Any]()

    def of(self, fields: Sequence[Field]) -> list[Any]:
        """Each sample's first of `fields` that is there and not null; else None."""
        found: list[Any] = [None] * len(self.samples)
        for member, path in fields:
            for row, sample in enumerate(self.samples):
                if found[row] is None and member in sample:
                    found[row] = _at(self._json(row, member), path) if path else sample[member]
        return found

    def _json(self, row: int, member: str) -> Any:
        if (row, member) not in self._parsed:
            try:
                self._parsed[row, member] = json.loads(self.samples[row][member])
            except (ValueError, RecursionError) as error:
                name = f"{self.samples[row][KEY].decode(errors='replace')}.{member}"
                raise Misfit(row, f"holds {name}, which is not JSON ({error})") from None
        return self._parsed[row, member]


def as_array(name: str, value: Any, column: Column) -> np.ndarray:
    """A JSON value, for `collect`. Raises ValueError."""
    if column.role is Role.JSON and not isinstance(value, bytes):
        value = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    if (words := text.encoded(value)) is not None:
        return words
    if (numbers := np.asarray(value)).dtype.kind not in "biuf":
        raise ValueError(f"For the JSON text of {name!r}, read its whole member")
    return numbers


def column_of(name: str, values: list[Any]) -> Column:
    """The column for JSON values such as these. Any list may differ in length from the next."""
    try:
        arrays = [as_array(name, v, Column((), object)) for v in values if v is not None]
        found = guess_column(name, arrays)
    except ValueError:
        return JSON_TEXT
    return Column((None, *found.shape[1:]) if found.shape else (), found.dtype)


def missing_value(column: Column) -> Any:
    """What stands for a null unasked, if anything does."""
    return math.nan if column.dtype.kind == "f" and not column.shape else None
