"""Power on a mel scale, as librosa and Whisper define it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from towerfeed.inputs.base.buffers import Allocate

_RUN_SAMPLES = 2**17  # of frames that are transformed at once, so that they stay in the cache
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
        self._weights = np.take_along_axis(filters * n_fft, self._bins, 1).astype(np.float32)
        self._window = (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(n_fft) / n_fft)).astype(np.float32)

    def __call__(
        self, samples: np.ndarray, length: int, frames: int, empty: Allocate
    ) -> np.ndarray:
        """[mels, frames] of `samples`, with zeros up to `length`, and reflected at both ends.

        Frame f has its centre at sample `f * hop_length`. `empty` gives scratch memory.
        """
        size, count = len(self._window), min(len(samples), length)
        if length <= size:  # It may be reflected several times.
            framed = np.pad(samples[:count], (0, max(1, length) - count))
            framed = np.pad(framed, (size // 2, size - size // 2), "reflect")
        else:
            framed, first = empty((length + size,), np.float32), size // 2
            inner = framed[first : first + length]
            inner[:count], inner[count:] = samples[:count], 0
            framed[:first], framed[first + length :] = (
                inner[first:0:-1],
                inner[-2::-1][: size - first],
            )
        windows = sliding_window_view(framed, size)[:: self._hop]
        out, run = np.empty((len(self._bins), frames), np.float32), max(16, _RUN_SAMPLES // size)
        for at in range(0, frames, run):
            self._transform(windows[at : min(at + run, frames)], out[:, at : at + run], empty)
        return out

    def _transform(self, windows: np.ndarray, out: np.ndarray, empty: Allocate) -> None:
        count, bins = len(windows), len(self._window) // 2 + 1
        weighted = np.multiply(windows, self._window, out=empty(windows.shape, np.float32))
        spectrum = empty((count, bins), np.complex64)
        # With no norm, NumPy would work in float64. The weights undo it.
        parts = np.fft.rfft(weighted, norm="ortho", out=spectrum).view(np.float32)
        np.square(parts, out=parts)
        power = np.add(parts.T[::2], parts.T[1::2], out=empty((bins, count), np.float32))
        under = empty((*self._bins.shape, count), np.float32)
        np.einsum("mb,mbf->mf", self._weights, power.take(self._bins, 0, under, "clip"), out=out)
