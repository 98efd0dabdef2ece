"""What the steps that decode sounds and videos share."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.local_files import unread
from towerfeed.inputs.columns.schema import describe
from towerfeed.inputs.media.containers import Encoded, Undecodable
from towerfeed.inputs.transforms.draws import Draws
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Step

T = TypeVar("T")
_CENTRE = 0.5 - 2**-40  # Of two central places, the earlier.


class EncodedColumn:
    """The column of files that a step decodes: its `key`, or if that is `usual`, its Compose's."""

    def __init__(self, step: Step, key: str, usual: str, context: BindContext) -> None:
        schema, kind = context.schema, type(step).__name__
        roles = [n for n, c in schema.items() if c.role and c.role.name.lower() == usual]
        if key == usual:
            key = context.target.key or (usual if usual in schema or not roles else roles[0])
        if key not in schema or schema[key].shape or not schema[key].is_text:
            raise ValueError(
                f"{kind} takes a file's bytes from the column {key!r}, and there are "
                f"{describe(schema)}. Say which holds the files, with {kind}(..., key=...)."
            )
        self.name, self._step, self._usual, self._central = key, step, usual, context.evaluate
        self._seen = context.seen.copy()
        context.seen[kind] += 1

    def decoder(self, rows: Rows, decode: Callable[[Encoded, float], T]) -> Callable[[int], T]:
        """A function of a row, for any thread, that raises a DataError which names the file.

        `decode` also gets the share, below 1, of the way through its starts at which a clip begins.
        """
        files, shares = unread(rows.parts(self.name)), np.full(len(rows), _CENTRE)
        if not self._central:
            shares = Draws(rows, self._seen, "", rows.positions).draw(self._step, 1)[:, 0]

        def decoded(row: int) -> T:
            try:
                return decode(files[row], float(shares[row]))
            except Undecodable as error:
                raise Unusable(
                    f"{rows.describe(row)} is not usable {self._usual}: {error}"
                ) from None

        return decoded


class Unusable(DataError):
    """A row's file is at fault, so on_error="mask" may mask it. A missing file is not masked."""


def each_row(rows: Rows, make: Callable[[int], T]) -> tuple[Rows, list[T]]:
    """`make(row)` on all cores. Gives the rows that are not Unusable, and their results."""
    made, errors = dict[int, T](), dict[int, Exception]()

    def run(row: int, _: int) -> None:
        try:
            made[row] = make(row)
        except Unusable as error:
            errors[row] = error.with_traceback(None)

    rows.work.spread(run, len(rows))
    return rows.without_failed(errors), [made[row] for row in sorted(made)]
