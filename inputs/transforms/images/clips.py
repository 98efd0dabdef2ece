"""Image steps on clips. A clip's frames are rows at one position, so they share every draw."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.batches import join
from towerfeed.inputs.columns.schema import Batch, Column, Role
from towerfeed.inputs.transforms.encoded import Unusable, each_row
from towerfeed.inputs.transforms.rows import Rows, Work
from towerfeed.inputs.transforms.transform import BindContext, Needs, Transform

_NO_FOLLOWERS = Role.AUDIO, Role.SPECTROGRAM, Role.VIDEO


def is_clip(column: Column) -> bool:
    """Whether a row is a fixed number of pictures."""
    return len(column.shape) == 4 and column.shape[0] is not None and not column.is_text


def frame_of(column: Column) -> Column:
    """One picture of a clip. Any other column stays as it is."""
    if not is_clip(column):
        return column
    return dataclasses.replace(column, shape=column.shape[1:], role=Role.IMAGE)


class _OneThread:
    """A feed's Work, for one of its threads. Errors come back to that thread's row."""

    threads = 1

    def __init__(self, work: Work) -> None:
        self.key, self.empty, self.describe = work.key, work.empty, work.describe

    def spread(self, function: Callable[[int, int], object], count: int, grain: int = 1) -> None:
        for start in range(0, count, grain):
            function(start, min(start + grain, count))

    def reject(self, error: Exception) -> None:
        raise Unusable(str(error)) if isinstance(error, DataError) else error


class OnFrames(Transform):
    """Runs what `bind` makes for one picture on each clip in `name`, and so makes `clips`.

    Boxes, points and masks are the whole clip's, and follow it.
    """

    needs = Needs(all_cores=True)

    def __init__(
        self,
        context: BindContext,
        name: str,
        clips: Collection[str],
        bind: Callable[[BindContext], Transform],
    ) -> None:
        schema, self._name, self._clips = context.schema, name, clips
        if context.target.images:
            raise ValueError(f"`images` cannot follow the clip {name!r}. Take them out of Compose.")
        given = {
            other: column
            for other, column in schema.items()
            if other in context.target.followers
            or (column.shape and column.role not in (Role.IMAGE, *_NO_FOLLOWERS))
        }
        self._others = list(given.keys() - {name})
        given[name] = frame_of(schema[name])
        aimed = context.target._replace(key=name)
        self._inner = bind(dataclasses.replace(context, schema=given, target=aimed, stored={}))
        made = {n: c for n, c in self._inner.schema.items() if n in clips or c is not given.get(n)}
        for clip in clips:
            shape = schema[name].shape[0], *made[clip].shape
            made[clip] = dataclasses.replace(made[clip], shape=shape, role=Role.VIDEO)
        self._made, self._gone = made, [name, *(given.keys() - self._inner.schema.keys())]
        if taken := sorted(made.keys() & schema.keys() - given.keys()):
            raise ValueError(f"There is already a column {taken[0]!r}. Give the view another name.")
        self.schema = {n: c for n, c in schema.items() if n in made or n not in self._gone} | made

    def __call__(self, rows: Rows) -> Rows:
        return self.run(rows, rows[self._name].__getitem__)

    def run(self, rows: Rows, frames: Callable[[int], np.ndarray]) -> Rows:
        """`frames(row)` is called on the thread that then transforms them."""
        work: Any = _OneThread(rows.work)
        others = {name: rows[name] for name in self._others}

        def transformed(row: int, pictures: Any, notes: Any) -> Rows:
            same = np.full(len(pictures), row)
            columns = {name: values[same] for name, values in others.items()}
            columns[self._name] = pictures
            return self._inner(Rows(columns, rows.positions[same], rows.stored[same], work, notes))

        def make(row: int) -> Batch:
            pictures = frames(row)
            if rows.notes is not None:
                transformed(row, pictures[:1].copy(), rows.notes)
            made = transformed(row, pictures, None)
            return {n: made[n] if n in self._clips else made[n][:1] for n in self._made}

        kept, made = each_row(rows.replace({}, self._gone), make)
        if not made:
            return kept
        batch = join([{n: v for n, v in own.items() if n not in self._clips} for own in made])
        for name in self._clips:
            clips, column = [own[name] for own in made], self._made[name]
            if column.any_size:
                batch[name] = np.fromiter(map(np.stack, clips), object, len(clips))
            else:
                batch[name] = np.stack(
                    clips, out=rows.work.empty((len(clips), *column.shape), column.dtype)
                )
        return kept.replace(batch)
