"""Signs in a file's last tokens that it is unfinished, or opened with the wrong dtype or eos.

Any bytes can be tokens, so these make only warnings.
"""

import numpy as np

from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.signatures import ZEROS

_SAMPLE_BYTES = 2**14
_ZERO_BYTES = 4096  # The least that a file system leaves unwritten.
_ENOUGH_TOKENS = 256  # Among fewer, a pattern may be chance.
_LARGEST_ID = 2**22  # The largest vocabularies have about a quarter of that.
_IGNORED = -100  # PyTorch's label for no loss


def doubt_of(file: File, dtype: np.dtype, offset: int, eos: int | None, bare: bool) -> str | None:
    """A warning for tokens that start at byte `offset`. A `bare` file does not say their type."""
    sample = file.read(max(offset, file.size - _SAMPLE_BYTES))
    if sample.endswith(bytes(_ZERO_BYTES)):
        return (
            f"{file.path} ends in {_ZERO_BYTES} or more zero bytes, {ZEROS}. They are read as "
            "tokens. Unless they are padding, fetch or write it again."
        )
    tokens = np.frombuffer(sample, dtype)
    if bare and (cause := _wrong_type(tokens, eos)):
        return f"{file.path} is read as {dtype}, but {cause[0]}. Check dtype: it may be {cause[1]}."
    if eos is None or len(tokens) < _ENOUGH_TOKENS or (last := int(tokens[-1])) == eos:
        return None
    # Tokenizers that add their end token last give it the highest id.
    if last == tokens.max() > _ENOUGH_TOKENS and last in tokens[:-1]:
        return f"{file.path} ends in its highest token, {last}, and not in eos={eos}. Check eos."
    return None


def _wrong_type(tokens: np.ndarray, eos: int | None) -> tuple[str, str] | None:
    """What is odd about them, and the type that would explain it."""
    bits = 8 * tokens.itemsize
    if (tokens < _IGNORED).any() and bits < 32:
        return f"has the token {tokens.min()}", f"uint{bits}"
    # Two ids that are read as one make a number past any vocabulary.
    if 4 * np.count_nonzero((tokens > _LARGEST_ID) | (tokens < _IGNORED)) > len(tokens):
        halves = tokens.view(f"<u{tokens.itemsize // 2}")
        narrower = _wrong_type(halves, eos) if bits == 64 else None
        return f"has the token {tokens.max()}", narrower[1] if narrower else f"uint{bits // 2}"
    # An id that is read as two gives its low half, and then its far smaller high half.
    pairs = tokens[: len(tokens) // 2 * 2].reshape(-1, 2)
    low, high = pairs[(pairs != eos).all(1) if eos else slice(None)].T.astype(np.float64)
    falls = np.count_nonzero(low > high) > 4 * np.count_nonzero(low < high)
    if bits < 64 and 2 * len(low) >= _ENOUGH_TOKENS and falls and low.sum() > 3 * high.sum():
        wider = _wrong_type(pairs.view(f"<u{2 * tokens.itemsize}").ravel(), eos)
        return "every second token is far smaller", wider[1] if wider else f"uint{2 * bits}"
    return None
