"""The words above each row of a figure."""

from typing import Any

import numpy as np

from towerfeed.inputs.columns.schema import Batch, Role
from towerfeed.inputs.files.stores import base_name
from towerfeed.inputs.inspect.explain import origins
from towerfeed.inputs.inspect.panels import roles_of
from towerfeed.inputs.runtime.schedule import Schedule


def printable(text: object, width: int | None = None) -> str:
    """A user's text on one line, with escapes for control characters, cut in the middle to fit."""
    text = text.decode(errors="backslashreplace") if isinstance(text, bytes) else str(text)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if width is None or len(text) <= width:
        return text
    return f"{text[: width // 3]}\N{HORIZONTAL ELLIPSIS}{text[width // 3 + 1 - width :]}"


def _labels(value: Any, classes: Any) -> list[str]:
    """A row's label, or the two largest shares of a soft one."""

    def name(number: int) -> str:
        known = classes is not None and 0 <= number < len(classes)
        return str(classes[number]) if known else str(number)

    array = np.asarray(value)
    if array.dtype.kind in "SOc" or array.ndim > 1:
        return [printable(value)] if isinstance(value, bytes) else []
    if not array.ndim:
        return [name(int(array)) if array.dtype.kind in "iu" else f"{float(array):g}"]
    shares = array.astype(float)
    if not (abs(shares - 0.5) <= 0.5).all():
        return []
    largest = [k for k in np.argsort(-shares, kind="stable")[:2].tolist() if shares[k]]
    return [name(k) + f" {shares[k]:.0%}" * bool(shares[k] < 1) for k in largest]


def captions(batch: Batch, schedule: Schedule, places: np.ndarray, width: int) -> list[str]:
    """Class, row and file, in lines of `width` characters. `batch` is those `places` of step 0."""
    roles = roles_of(batch, schedule)
    keys = [key for role in (Role.LABEL, Role.SPARE_LABEL) for key in roles if roles[key] is role]
    keys = [key for key in keys if isinstance(batch[key], np.ndarray)]
    files, classes, texts = origins(schedule, places), schedule.source.classes, []
    for row in range(len(places)):
        index = batch["index"][row] if "index" in batch else None
        lines = [] if index is None else [f"row {index}"]
        if "mask" in batch and not batch["mask"][row]:
            lines = ["masked", *lines] if row in files else ["padding"]
        elif labels := [text for key in keys for text in _labels(batch[key][row], classes)]:
            label = "+".join(labels)
            if classes is None and "%" not in label:
                labels = [f"class {label}"]
            lines = labels + lines
        if origin := files.get(row):
            lines.append(base_name(origin))
        texts.append("\n".join(printable(line, width) for line in lines))
    return texts
