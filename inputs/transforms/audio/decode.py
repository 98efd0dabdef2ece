"""Turns sound files into samples."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.schema import Column, Lengths, Role
from towerfeed.inputs.media import sound
from towerfeed.inputs.media.containers import Encoded, Undecodable
from towerfeed.inputs.transforms.encoded import EncodedColumn, each_row
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class DecodeAudio(Step):
    """Decodes the files in `key` to float32 at `rate`, as a ragged column.

    Attributes:
        seconds: Takes a random clip of this length, or in evaluation the central one. The column
            is then dense, with zeros after a short sound, and `<key>_mask` marks real samples.
        mono: Takes the mean of the channels. Otherwise rows are [samples, channels], with as many
            as the first files have at most. A file with one channel repeats it.
    """

    rate: int
    seconds: float | None = None
    mono: bool = True
    key: str = "audio"

    takes_any_size = True

    def __post_init__(self) -> None:
        vars(self)["rate"] = integer("rate", self.rate, 1, sound.MAX_RATE)
        if self.mono not in (True, False):
            raise ValueError(f"mono must be True or False, not {self.mono!r}.")
        if (seconds := self.seconds) is not None:
            if not (isinstance(seconds, numbers.Real) and 1 <= seconds * self.rate <= 2**26):
                raise ValueError(f"seconds must make from 1 to 2**26 samples, and is {seconds!r}.")
            vars(self)["seconds"] = float(seconds)

    def joined(self, following: Step) -> Step | None:
        return following.after(self) if isinstance(following, TakesSound) else None

    def bind(self, context: BindContext) -> "AudioDecoding":
        return AudioDecoding(self, context)


class TakesSound(Step):
    """A step that can take each sound as it is decoded, while that is still in the cache."""

    takes_any_size = True

    def after(self, decode: DecodeAudio) -> Step:
        """One step that does both."""
        raise NotImplementedError


class AudioDecoding(Transform):
    """`name` is its column."""

    needs = Needs(all_cores=True)

    def __init__(self, step: DecodeAudio, context: BindContext) -> None:
        self._files = EncodedColumn(step, step.key, "audio", context)
        self.name, self._rate, self._mono = self._files.name, step.rate, step.mono
        self._samples = round(step.seconds * step.rate) if step.seconds else None
        self._channels = 1 if step.mono else self._most_channels(context.sample())
        shape = (self._samples, *[self._channels] * (not step.mono))
        column = Column(shape, np.float32, role=Role.AUDIO, lengths=Lengths.COMPUTED)
        self.schema = context.schema | {self.name: column}
        if self._samples:
            if (mask := f"{self.name}_mask") in context.schema:
                raise ValueError(f"DecodeAudio adds {mask!r} itself. Rename the column.")
            self.schema[mask] = Column(shape[:1], bool)

    def _most_channels(self, rows: Rows) -> int:
        def count(file: Encoded, _: float) -> int:
            try:
                return sound.decode(file, None, False, sound.Clip(1, 0))[0].shape[1]
            except Undecodable:  # It is reported when its row comes.
                return 1

        return max(map(self._files.decoder(rows, count), range(len(rows)))) if len(rows) else 1

    def _decode(self, file: Encoded, share: float) -> tuple[np.ndarray, int]:
        clip = sound.Clip(self._samples, share) if self._samples else None
        samples, start = sound.decode(file, self._rate, self._mono, clip)
        if samples.shape[1] not in (1, self._channels):
            raise Undecodable(
                f"it has {samples.shape[1]} channels, and the first files have {self._channels}. "
                "Leave out mono=False, or put such a file first."
            )
        return samples, start

    def each(self, rows: Rows, then: Callable[[np.ndarray], T]) -> tuple[Rows, list[T]]:
        """The rows that decode, and `then` of each one's [samples, channels], on its thread."""
        decoded, starts = self._files.decoder(rows, self._decode), np.full(len(rows), None)

        def make(row: int) -> T:
            samples, starts[row] = decoded(row)
            return then(samples)

        found = each_row(rows.replace({}, [self.name]), make)
        if self._samples:
            rows.note("start", starts)
        return found

    def __call__(self, rows: Rows) -> Rows:
        rows, made = self.each(rows, lambda samples: samples)
        lengths, item = np.array(list(map(len, made)), int), self.schema[self.name].shape[1:]
        if self._samples:
            out: Any = rows.work.empty((len(rows), self._samples, *item), np.float32)
            rows = rows.replace({f"{self.name}_mask": np.arange(self._samples) < lengths[:, None]})
        else:
            values = rows.work.empty((int(lengths.sum()), *item), np.float32)
            out = Ragged.from_lengths(lengths, values)
        for slot, samples in zip(out, made, strict=True):
            slot[: len(samples)], slot[len(samples) :] = samples if item else samples[:, 0], 0
        return rows.replace({self.name: out})
