"""Turns samples into log-mel features."""

import dataclasses
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Column, Lengths, Role, describe
from towerfeed.inputs.media.sound import MAX_RATE
from towerfeed.inputs.media.spectrum import MelSpectrum
from towerfeed.inputs.transforms.audio.decode import DecodeAudio, TakesSound
from towerfeed.inputs.transforms.encoded import each_row
from towerfeed.inputs.transforms.rows import Rows, Work
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

KEY = "features"
_FLOOR = np.float32(1e-10)
_WHISPER_FRAMES, _WHISPER_DECADES = 3000, 8


@dataclasses.dataclass(frozen=True)
class LogMel(TakesSound):
    """Replaces `audio`, at `rate`, with ragged float32 `features`, [1 + samples // hop, n_mels].

    They are the natural logarithm of librosa's mel power, with reflected ends and a floor of 1e-10.
    It decodes files that no step has.
    """

    rate: int
    n_fft: int
    hop_length: int
    n_mels: int

    def __post_init__(self) -> None:
        limits = {"rate": MAX_RATE, "n_fft": 2**15, "hop_length": 2**20, "n_mels": 1024}
        vars(self).update({n: integer(n, getattr(self, n), 1, most) for n, most in limits.items()})

    @staticmethod
    def whisper(n_mels: int = 80) -> "LogMel":
        """Whisper's input, [n_mels, 3000], of the first 30 seconds at 16 kHz. Its v3 takes 128."""
        return WhisperLogMel(16_000, 400, 160, n_mels)

    def after(self, decode: DecodeAudio) -> Step:
        if decode.rate != self.rate:
            raise ValueError(
                f"DecodeAudio gives {decode.rate} samples a second, and LogMel takes {self.rate}. "
                "Give both the same rate."
            )
        return _DecodeThen(decode, self)

    def bind(self, context: BindContext, decode: DecodeAudio | None = None) -> Transform:
        return _Features(self, context, decode, (None, self.n_mels))


class WhisperLogMel(LogMel):
    def bind(self, context: BindContext, decode: DecodeAudio | None = None) -> Transform:
        return _WhisperFeatures(self, context, decode, (self.n_mels, _WHISPER_FRAMES))


@dataclasses.dataclass(frozen=True)
class _DecodeThen(Step):
    decode: DecodeAudio
    features: LogMel

    takes_any_size = True

    def bind(self, context: BindContext) -> Transform:
        return self.features.bind(context, self.decode)


class _Features(Transform):
    needs = Needs(all_cores=True)

    def __init__(
        self, step: LogMel, context: BindContext, decode: DecodeAudio | None, shape: Any
    ) -> None:
        schema, self._step = context.schema, step
        name = context.target.key or column_with(schema, Role.AUDIO) or "audio"
        if not decode and name in schema and schema[name].is_text:
            decode = DecodeAudio(step.rate, key=name)
        self._decoding = decode.bind(context) if decode else None
        if self._decoding:
            schema, name = self._decoding.schema, self._decoding.name
        if name not in schema or len(schema[name].shape) != 1 or schema[name].dtype.kind != "f":
            raise ValueError(
                f"LogMel takes one channel of floats, or files, from {name!r}, and there are "
                f"{describe(schema)}. Choose another column with Compose(steps, key=...)."
            )
        if schema[name].lengths is Lengths.PADDED:
            raise ValueError(f"{name!r} is padded already. Put PadSequences after LogMel.")
        if KEY in schema and name != KEY:
            raise ValueError(f"LogMel adds {KEY!r} itself. Rename the column, with source.select.")
        self._spectrum = MelSpectrum(*dataclasses.astuple(step))
        if self._spectrum.empty:
            warn(
                f"{self._spectrum.empty} of LogMel's bands are empty. Lower n_mels, or raise n_fft."
            )
        self._gone = [key for key in (name, f"{name}_mask") if key in schema]
        column = Column(shape, np.float32, role=Role.SPECTROGRAM, lengths=Lengths.COMPUTED)
        self.schema = {n: c for n, c in schema.items() if n not in self._gone} | {KEY: column}

    def __call__(self, rows: Rows) -> Rows:
        def measured(samples: np.ndarray) -> tuple[np.ndarray, int]:
            return self._levels(samples.ravel(), work), 1 + len(samples) // self._step.hop_length

        work = rows.work
        if self._decoding:
            rows, made = self._decoding.each(rows, measured)
        else:
            sounds = list(rows[self._gone[0]])
            for mask in self._gone[1:]:
                sounds = [own[:n] for own, n in zip(sounds, rows[mask].sum(1), strict=True)]
            rows, made = each_row(rows, lambda row: measured(np.asarray(sounds[row], np.float32)))
        if not made:
            return rows
        levels, frames = [own for own, _ in made], np.array([count for _, count in made])
        rows = rows.replace({KEY: self._joined(rows, levels, frames)}, self._gone)
        return dataclasses.replace(rows, lengths={**rows.lengths, KEY: frames})

    def _levels(self, samples: np.ndarray, work: Work) -> np.ndarray:
        frames = 1 + len(samples) // self._step.hop_length
        power = self._spectrum(samples, len(samples), frames, work.empty)
        return np.log(np.maximum(power, _FLOOR, out=power), out=power)

    def _joined(self, rows: Rows, levels: list[np.ndarray], frames: np.ndarray) -> Any:
        values = rows.work.empty((int(frames.sum()), self._step.n_mels), np.float32)
        return Ragged.from_lengths(frames, np.concatenate([own.T for own in levels], out=values))


class _WhisperFeatures(_Features):
    """Whisper pads with silence to 30 seconds. The first frame of only that stands for the rest."""

    _warned = False

    def _levels(self, samples: np.ndarray, work: Work) -> np.ndarray:
        size, hop = self._step.n_fft, self._step.hop_length
        frames = min(_WHISPER_FRAMES, (len(samples) + size // 2) // hop + 2)
        length = min(_WHISPER_FRAMES * hop, frames * hop + size)
        levels = self._spectrum(samples, length, frames, work.empty)
        np.log10(np.maximum(levels, _FLOOR, out=levels), out=levels)
        np.maximum(levels, levels.max() - _WHISPER_DECADES, out=levels)
        return np.add(np.divide(levels, 4, out=levels), 1, out=levels)

    def _joined(self, rows: Rows, levels: list[np.ndarray], frames: np.ndarray) -> Any:
        if frames.max() > _WHISPER_FRAMES + 1 and not self._warned:
            self._warned = True
            warn(
                f"{rows.describe(frames.argmax())} is longer than the 30 seconds that Whisper "
                "takes, so it loses its end, as may others. Leave such sounds out, or cut them."
            )
        out = rows.work.empty((len(rows), *self.schema[KEY].shape), np.float32)

        def write(start: int, stop: int) -> None:
            for slot, own in zip(out[start:stop], levels[start:stop], strict=True):
                slot[:, : own.shape[1]], slot[:, own.shape[1] :] = own, own[0, -1]

        rows.work.spread(write, len(rows), -(-len(rows) // rows.work.threads))
        return out
