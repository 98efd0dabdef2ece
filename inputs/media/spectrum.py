"""Power on a mel scale, as librosa and Whisper define it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_RUN_SAMPLES = 2**16  # of frames that are transformed at once, so that they stay in the cache
_KNEE_HERTZ, _KNEE_MELS, _MELS_A_NEPER = 1000, 15, 27 / np.log(6.4)


def _filters(rate: int, n_fft: int, n_mels: int) -> np.ndarray:
    """[mels, bins]: triangles of equal area, on Slaney's scale, which is linear up to a knee."""
    top = rate / 2 / _KNEE_HERTZ
    mels = np.linspace(
        0, _KNEE_MELS * min(top, 1) + _MELS_A_NEPER * np.log(max(top, 1)), n_mels + 2
    )
    growth = np.exp(np.maximum(0, mels - _KNEE_MELS) / _MELS_A_NEPER)
    edges = (_KNEE_HERTZ * np.minimum(mels / _KNEE_MELS, 1) * growth)[:, None]
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(n_fft, 1 / rate)
    sides = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return sides.clip(0) * 2 / (high - low)


class MelSpectrum:
    """It keeps only the bins under each triangle.

    A product of matrices would go through BLAS, whose threads and rounding depend on the machine.

    Attributes:
        empty: How many triangles have no bin under them.
    """

    def __init__(self, rate: int, n_fft: int, hop_length: int, n_mels: int) -> None:
        filters, self._hop = _filters(rate, n_fft, n_mels), hop_length
        widths = np.count_nonzero(filters, 1)
        width, self.empty = max(1, widths.max()), int((widths == 0).sum())
        firsts = (filters > 0).argmax(1).clip(0, filters.shape[1] - width)
        self._bins = firsts[:, None] + np.arange(width)
        self._weights = np.take_along_axis(filters, self._bins, 1).astype(np.float32)
        self._window = (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(n_fft) / n_fft)).astype(np.float32)

    def __call__(self, samples: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, [mels, frames]. Frame f has its centre at sample `f * hop_length`."""
        size = len(self._window)
        ends = size // 2, size - size // 2
        framed = np.pad(samples, ends, "reflect" if len(samples) else "constant")
        frames = sliding_window_view(framed, size)[:: self._hop][: out.shape[1]]
        for at in range(0, len(frames), run := max(16, _RUN_SAMPLES // size)):
            parts = np.fft.rfft(frames[at : at + run] * self._window).view(np.float32)
            np.square(parts, out=parts)
            power = np.add(parts.T[::2], parts.T[1::2], order="C")
            out[:, at : at + run] = np.einsum("mb,mbf->mf", self._weights, power[self._bins])
