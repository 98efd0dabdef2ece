"""What a uint8 pixel becomes in the output: itself, or a normalised float."""

import dataclasses

import numpy as np

FLOATS = ("float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Levels:
    """`(x / 255 - mean) / std`, with one number for all channels or one for each.

    It is computed as `x * gain + offset`, rounded to float32 after each operation and then to
    the output's type, so it is the same on every CPU.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def terms(self, channels: int) -> np.ndarray:
        """float32 [2, channels]: the gains and the offsets."""
        mean, std = (np.broadcast_to(np.float64(v), channels) for v in (self.mean, self.std))
        return np.array([1 / (255 * std), 0 - mean / std], np.float32)

    def apply(self, pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """uint8 [..., channels] normalised in NumPy, to the same bits as `render` gives."""
        gain, offset = self.terms(pixels.shape[-1])
        return (pixels.astype(np.float32) * gain + offset).astype(dtype)
