"""The columns that a user's function makes of those that it is given."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from towerfeed.inputs.columns.roles import OBJECT_ROLES, shape_wanted
from towerfeed.inputs.columns.schema import Column, Lengths, Role, Schema, check_schema
from towerfeed.inputs.transforms.rows import Rows

_MEDIA_ROLES = Role.AUDIO, Role.SPECTROGRAM, Role.VIDEO


def learn(
    given: Schema, sample: Rows, step: str, guess: Callable[[Schema, Rows], Schema]
) -> Schema:
    """The output columns, with `index`. `guess` runs the function on rows of a fixed width.

    After PadSequences without `length`, it is also run on wider rows, to see which results follow.
    """
    made = guess(at_width(given, given, sample), sample)
    # Steps pass these on, though no source may hold them.
    exempt = [n for n, c in made.items() if c.any_size or c.dtype.name == "bfloat16"]
    check_schema(made | dict.fromkeys(exempt, Column((), np.uint8)))
    made = {name: _computed(column, given.get(name)) for name, column in made.items()}
    if any(column.padded for column in given.values()):
        wide = _widened(given, sample)
        made = _following(
            given, sample, wide, step, made, guess(at_width(given, given, wide), wide)
        )
    return made | {"index": given["index"]}


def _computed(column: Column, old: Column | None) -> Column:
    if old and old.ragged and column.ragged and old.is_text == column.is_text:
        column = dataclasses.replace(column, role=old.role, padding=old.padding)
    if old and old.role in OBJECT_ROLES:
        mirror = old.mirror if column.shape[-2:-1] == old.shape[-2:-1] else None
        own: Any = {"box_format": old.box_format, "picture": old.picture, "mirror": mirror}
        column = dataclasses.replace(column, role=old.role, **own)
        if shape_wanted(column):  # The function has made something else of it.
            column = dataclasses.replace(column, role=None)
    elif old and old.role is Role.IMAGE and (column.is_text or len(column.shape) > 1):
        column = dataclasses.replace(column, role=Role.IMAGE)
    elif old and old.role in _MEDIA_ROLES and len(column.shape) == len(old.shape):
        column = dataclasses.replace(column, role=old.role)
    if column.any_size and not column.layout and column.shape[1:] == (None, None):
        column = dataclasses.replace(column, layout="CHW" if column.shape[0] else None)
    return dataclasses.replace(column, lengths=Lengths.COMPUTED, width=None)


def at_width(schema: Schema, given: Schema, rows: Rows) -> Schema:
    """`schema`, with the widths that the padded columns of `given` have in these rows."""
    if not len(rows):
        return schema
    widths = {c.width: rows[name].shape[1] for name, c in given.items() if c.padded}
    return {
        name: dataclasses.replace(c, shape=(widths[c.width], *c.shape[1:])) if c.padded else c
        for name, c in schema.items()
    }


def _widened(given: Schema, rows: Rows) -> Rows:
    """With more padding, so that each of PadSequences' widths becomes a new and different one."""
    widths, columns = dict[Any, int](), {}
    for name, column in given.items() if len(rows) else ():
        if rule := column.width if column.padded else None:
            old = rows[name].shape[1]
            least = max([old, *widths.values()])
            width = widths.setdefault(rule, (least // rule.multiple + 1) * rule.multiple)
            fill = b"" if column.is_text else column.padding
            more = np.full((len(rows), width - old, *column.shape[1:]), fill, rows[name].dtype)
            columns[name] = np.hstack([more, rows[name]] if rule.left else [rows[name], more])
    return rows.replace(columns)


def _following(
    given: Schema, narrow: Rows, wide: Rows, step: str, made: Schema, wider: Schema
) -> Schema:
    """`made`, in which the columns that are as wide as a padded one are padded as that is."""
    rules = {name: c.width for name, c in given.items() if c.padded and c.width and len(narrow)}
    seen = {(narrow[name].shape[1], wide[name].shape[1]): rule for name, rule in rules.items()}
    refusal = f"Give PadSequences a `length`, or put it after {step}."
    if any(rule.computed for rule in rules.values()):
        raise ValueError(
            f"{step} would see widths that only computing reveals, which differ by rank. {refusal}"
        )
    padded = {}
    for name, column in made.items():
        shape = wider.get(name, column).shape
        if shape != column.shape:
            rule = seen.get((*column.shape[:1], *shape[:1]))
            if rule is None or shape[1:] != column.shape[1:]:
                raise ValueError(
                    f"The function of {step} gives a {name!r} whose shape changes with the width "
                    f"of a step, in another way than by having that width first. {refusal}"
                )
            padded[name] = dataclasses.replace(
                column, shape=(None, *shape[1:]), lengths=Lengths.PADDED, width=rule
            )
    if not padded:
        raise ValueError(f"The function of {step} returns none of the padded columns. {refusal}")
    return made | padded
