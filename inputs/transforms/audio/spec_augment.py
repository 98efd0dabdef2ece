"""Masks bands and stretches of time in features."""

import dataclasses

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Lengths, Role, describe
from towerfeed.inputs.transforms.audio.log_mel import KEY
from towerfeed.inputs.transforms.draws import Draws, below
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Step, Transform


@dataclasses.dataclass(frozen=True)
class SpecAugment(Step):
    """Zeroes some runs of bands and of frames in `features`. Evaluation skips it.

    Each run is from 0 up to its width long. Of Whisper's features, only the sound's own frames are
    drawn among.
    """

    freq_masks: int
    freq_width: int
    time_masks: int
    time_width: int

    takes_any_size = True

    def __post_init__(self) -> None:
        for name, value in dict(vars(self)).items():
            vars(self)[name] = integer(name, value, 0, 1024 if "masks" in name else 2**24)

    def bind(self, context: BindContext) -> Transform | None:
        masking = _Masking(self, context)
        return None if context.evaluate else masking


class _Masking(Transform):
    def __init__(self, step: SpecAugment, context: BindContext) -> None:
        schema, key = context.schema, context.target.key  # Its Compose may name the sound.
        name = key if key and key in schema else column_with(schema, Role.SPECTROGRAM) or KEY
        if name not in schema or len(schema[name].shape) != 2 or schema[name].dtype.kind != "f":
            raise ValueError(
                f"SpecAugment takes floats with two axes from {name!r}, and there are "
                f"{describe(schema)}. Put LogMel first, or use Compose(steps, key=...)."
            )
        if schema[name].lengths is Lengths.PADDED:
            raise ValueError(f"{name!r} is padded already. Put PadSequences after SpecAugment.")
        self.schema, self._name, self._step, self._seen = schema, name, step, context.seen.copy()
        context.seen[type(step).__name__] += 1

    def __call__(self, rows: Rows) -> Rows:
        step, ragged = self._step, self.schema[self._name].ragged
        features = [own if ragged else own.T for own in rows[self._name]]
        frames, bands = np.array([own.shape for own in features]).T
        if not ragged:
            frames = np.minimum(frames, rows.lengths.get(self._name, frames))
        count = 2 * (step.freq_masks + step.time_masks)
        draws = (
            Draws(rows, self._seen, "", rows.positions).draw(step, count).reshape(len(rows), -1, 2)
        )
        across = _runs(draws[:, : step.freq_masks], step.freq_width, bands)
        along = _runs(draws[:, step.freq_masks :], step.time_width, frames)
        for own, length, freq, time in zip(features, frames.tolist(), across, along, strict=True):
            for start, width in freq:
                own[:length, start : start + width] = 0
            for start, width in time:
                own[start : start + width] = 0
        rows.note("freq_masks", across)
        rows.note("time_masks", along)
        return rows


def _runs(draws: np.ndarray, width: int, sizes: np.ndarray) -> list[list[list[int]]]:
    """Each row's [start, width] pairs."""
    widths = below(draws[..., 0], np.minimum(width, sizes)[:, None] + 1)
    return np.stack([below(draws[..., 1], sizes[:, None] - widths + 1), widths], 2).tolist()
