"""What grouping sorts by: one number for each row of a source."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.local_files import unread
from towerfeed.inputs.columns.roles import media_role
from towerfeed.inputs.columns.schema import Role, Schema, Take, describe
from towerfeed.inputs.media import sound
from towerfeed.inputs.pictures import batch, picture
from towerfeed.inputs.sources import facts
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source


class Measure(NamedTuple):
    """A number for each row, what a saved state holds of them, and any images' `header_sizes`."""

    values: np.ndarray
    identity: dict[str, str]
    sizes: np.ndarray | None = None


def by_length(source: Source, key: object) -> Measure:
    """For `group_by_length`: a ragged column's lengths, or the bytes in each row of text."""
    if isinstance(key, str) and (column := source.schema.get(key)):
        if column.ragged or (column.is_text and not column.shape):
            lengths = source.fact(facts.lengths(source.schema, [key]))
            return Measure(lengths, {"group_by_length": key})
        if _is_even(source.schema, key):
            return Measure(np.zeros(len(source), np.uint32), {"group_by_length": key})
    raise ValueError(
        f"group_by_length must name a column whose rows vary in length, not {key!r}. The "
        f"source has {describe(source.schema)}."
    )


def by_value(source: Source, by: str | npt.ArrayLike, evaluate: bool) -> Measure:
    """For `group_by`: an array, or a column of numbers, of sequences or of encoded files."""
    if not isinstance(by, str):
        values = _checked(source, np.array(by))
        return Measure(values, {"group_by": fingerprint_of(values.astype(np.float64))[:16]})
    column = source.schema.get(by)
    if column and (column.ragged or (evaluate and _is_even(source.schema, by))):
        return by_length(source, by)  # It is the same stream, so either's state serves.
    if column is None or column.shape or not (column.is_text or column.dtype.kind in "biuf"):
        raise ValueError(
            "group_by must name a ragged column, or one with a number, an encoded image or an "
            f"encoded sound in each row, not {by!r}. The source has {describe(source.schema)}."
        )
    if column.is_text:
        return _from_headers(source, by)
    values = source.fact(facts.values(source.schema, by))
    return Measure(_checked(source, values), {"group_by": by})


def _is_even(schema: Schema, key: str) -> bool:
    """A short set's sequences may all happen to have one length, as PadSequences also allows."""
    column = schema[key]
    return len(column.shape) == 1 and not (column.sparse or any(c.ragged for c in schema.values()))


def _checked(source: Source, values: np.ndarray) -> np.ndarray:
    if values.shape != (len(source),) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"group_by must be the name of one column, or hold one number for each of the "
            f"{len(source)} rows, not {values.dtype} {list(values.shape)}."
        )
    if values.dtype.kind == "f" and len(wrong := np.flatnonzero(np.isnan(values))):
        raise ValueError(
            f"group_by is NaN for row {wrong[0]} of {source.name}, which cannot be sorted. Pass "
            "an array with a number for every row, such as np.nan_to_num(values)."
        )
    return values


def header_sizes(files: np.ndarray) -> np.ndarray:
    """Each upright image's `height << 32 | width`, or 0 if its header cannot be read."""
    sizes, failures = batch.sizes(files.tolist())
    sizes[list(failures)] = 0
    return sizes[:, 0] << 32 | sizes[:, 1]


def unpacked(sizes: np.ndarray) -> np.ndarray:
    """`header_sizes` as [rows, 2]."""
    return np.stack(np.divmod(sizes, 2**32), 1)


def sizes_fact(key: str, recorded: bool = True) -> facts.Fact:
    """`header_sizes` of a column. With `recorded`, a source may answer from its annotations."""
    name = "sizes" if recorded else "header_sizes"
    return facts.Fact(name, "1", [key], lambda t, _: header_sizes(t[key].values()), np.int64)


def _durations(key: str) -> facts.Fact:
    def compute(takes: dict[str, Take], _: object) -> np.ndarray:
        take = takes[key]
        slots = np.arange(len(take.table if take.rows is None else take.rows))
        return np.array([sound.duration(file) for file in unread([(take, slots)])], np.float32)

    return facts.Fact("durations", "1", [key], compute, np.float32)


def _from_headers(source: Source, key: str) -> Measure:
    """Aspects, which are upright width over height, or durations. An unreadable header gives 0.

    Damage is no error here: the step that decodes the file raises, or masks its row.
    """
    first, role = None, source.schema[key].role
    if role not in (Role.AUDIO, Role.VIDEO):
        with source.open([key]) as read:
            role = media_role(first := read(np.arange(min(len(source), picture.SAMPLED_ROWS)))[key])
    if picture.holds_pictures(first):
        what, sizes = "aspects", source.fact(sizes_fact(key))
        values = (sizes % 2**32 / np.maximum(1, sizes >> 32)).astype(np.float32)
    # MP4 and WebM also serve for sound alone.
    elif role and ((values := source.fact(_durations(key))).any() or role is Role.AUDIO):
        what, sizes = "durations", None
    else:
        raise ValueError(
            f"group_by={key!r} names bytes, but the first rows of {source.name} hold no image or "
            "sound of a known format. To group by the number of bytes, pass "
            f"group_by_length={key!r}."
        )
    if len(unknown := np.flatnonzero(values == 0)):
        place = source.origin(int(unknown[0])) or source.name
        row = f"{place} (row {source.index(unknown[:1])[0]})"
        warn(
            f"group_by={key!r} cannot read the {what} of {len(unknown)} of "
            f"{len(source)} rows from their headers, first in {row}, so these sort first. If they "
            "are not damaged, pass group_by one number a row."
        )
    return Measure(values, {"group_by": key}, sizes)
