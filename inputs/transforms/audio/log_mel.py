"""Turns samples into log-mel features."""

import dataclasses

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Column, Lengths, Role, describe
from towerfeed.inputs.media.sound import MAX_RATE
from towerfeed.inputs.media.spectrum import MelSpectrum
from towerfeed.inputs.transforms.audio.decode import AudioDecoding, DecodeAudio
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform

KEY = "features"
_FLOOR = np.float32(1e-10)
_WHISPER_FRAMES, _WHISPER_DECADES = 3000, 8


@dataclasses.dataclass(frozen=True)
class LogMel(Step):
    """Replaces `audio`, at `rate`, with ragged float32 `features`, [1 + samples // hop, n_mels].

    They are the natural logarithm of librosa's mel power, with reflected ends and a floor of 1e-10.
    It decodes files that no step has.
    """

    rate: int
    n_fft: int
    hop_length: int
    n_mels: int

    takes_any_size = True

    def __post_init__(self) -> None:
        limits = {"rate": MAX_RATE, "n_fft": 2**15, "hop_length": 2**20, "n_mels": 1024}
        vars(self).update({n: integer(n, getattr(self, n), 1, most) for n, most in limits.items()})

    @staticmethod
    def whisper(n_mels: int = 80) -> "LogMel":
        """Whisper's input, [n_mels, 3000], of the first 30 seconds at 16 kHz. Its v3 takes 128."""
        return WhisperLogMel(16_000, 400, 160, n_mels)

    def bind(self, context: BindContext) -> Transform:
        return _Features(self, context, Column((None, self.n_mels), np.float32))


class WhisperLogMel(LogMel):
    def bind(self, context: BindContext) -> Transform:
        return _WhisperFeatures(self, context, Column((self.n_mels, _WHISPER_FRAMES), np.float32))


class _Features(Transform):
    needs = Needs(all_cores=True)

    def __init__(self, step: LogMel, context: BindContext, column: Column) -> None:
        schema, self._step, self._decoding = context.schema, step, list[AudioDecoding]()
        name = self._name = context.target.key or column_with(schema, Role.AUDIO) or "audio"
        if name in schema and schema[name].is_text:
            self._decoding.append(DecodeAudio(step.rate, key=name).bind(context))
            schema = self._decoding[0].schema
        if name not in schema or len(schema[name].shape) != 1 or schema[name].dtype.kind != "f":
            raise ValueError(
                f"LogMel takes one channel of floats, or files, from {name!r}, and there are "
                f"{describe(schema)}. Choose another column with Compose(steps, key=...)."
            )
        if schema[name].lengths is Lengths.PADDED:
            raise ValueError(f"{name!r} is padded already. Put PadSequences after LogMel.")
        self._check_rate(context)
        if KEY in schema and name != KEY:
            raise ValueError(f"LogMel adds {KEY!r} itself. Rename the column, with source.select.")
        self._spectrum = MelSpectrum(*dataclasses.astuple(step))
        if self._spectrum.empty:
            warn(
                f"{self._spectrum.empty} of LogMel's bands are empty. Lower n_mels, or raise n_fft."
            )
        self._gone = [key for key in (name, f"{name}_mask") if key in schema]
        column = dataclasses.replace(column, role=Role.SPECTROGRAM, lengths=Lengths.COMPUTED)
        self.schema = {n: c for n, c in schema.items() if n not in self._gone} | {KEY: column}

    def _check_rate(self, context: BindContext) -> None:
        """A function in between may have resampled."""
        for last in context.before[-1:]:
            rate = last.rate if isinstance(last, AudioDecoding) and last.name == self._name else 0
            if rate and rate != self._step.rate:
                raise ValueError(
                    f"DecodeAudio gives {rate} samples a second, and LogMel takes "
                    f"{self._step.rate}. Give both the same rate."
                )

    def __call__(self, rows: Rows) -> Rows:
        for decoding in self._decoding:
            if not len(rows := decoding(rows)):
                return rows
        sounds = [np.asarray(samples, np.float32) for samples in rows[self._name]]
        for mask in self._gone[1:]:
            sounds = [own[:count] for own, count in zip(sounds, rows[mask].sum(1), strict=True)]
        frames = np.array([1 + len(own) // self._step.hop_length for own in sounds])
        out = self._empty(rows, frames)
        rows.work.spread(lambda row, _: self._write(sounds[row], out[row]), len(rows))
        rows = rows.replace({KEY: out}, self._gone)
        return dataclasses.replace(rows, lengths={**rows.lengths, KEY: frames})

    def _empty(self, rows: Rows, frames: np.ndarray) -> Ragged | np.ndarray:
        values = rows.work.empty((int(frames.sum()), self._step.n_mels), np.float32)
        return Ragged.from_lengths(frames, values)

    def _write(self, samples: np.ndarray, out: np.ndarray) -> None:
        self._spectrum(samples, out.T)
        np.log(np.maximum(out, _FLOOR, out=out), out=out)


class _WhisperFeatures(_Features):
    """Whisper pads with silence to 30 seconds. Frames of only that need no transform."""

    _warned = False

    def _empty(self, rows: Rows, frames: np.ndarray) -> np.ndarray:
        if frames.max() > _WHISPER_FRAMES + 1 and not self._warned:
            self._warned = True
            warn(
                f"{rows.describe(frames.argmax())} is longer than the 30 seconds that Whisper "
                "takes, so it loses its end, as may others. Leave such sounds out, or cut them."
            )
        return rows.work.empty((len(rows), *self.schema[KEY].shape), np.float32)

    def _write(self, samples: np.ndarray, out: np.ndarray) -> None:
        size, hop = self._step.n_fft, self._step.hop_length
        count = min(_WHISPER_FRAMES, (len(samples) + size // 2) // hop + 1)
        padded = np.zeros(min(_WHISPER_FRAMES * hop, count * hop + size), np.float32)
        padded[: len(samples)] = samples[: len(padded)]
        self._spectrum(padded, levels := np.empty((len(out), count), np.float32))
        np.log10(np.maximum(levels, _FLOOR, out=levels), out=levels)
        least = max(levels.max() - _WHISPER_DECADES, np.log10(_FLOOR))
        out[:, :count], out[:, count:] = np.maximum(levels, least) / 4 + 1, least / 4 + 1
