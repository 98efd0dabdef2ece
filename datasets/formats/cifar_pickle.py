"""CIFAR-10's Python 2 pickles, read without running anything that they name.

The few globals that a batch may name are mapped to inert stand-ins, so not even NumPy is called
with a file's arguments.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from towerfeed.datasets.formats.header import REPLACE
from towerfeed.inputs.base.errors import DataError

MAX_BYTES = 2**31


class _Inert:
    """Remembers how the pickle would have built an object."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.numeric", "_frombuffer"),  # These two appear once Python 3 has saved it again.
    ("_codecs", "encode"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("._core.", ".core."), name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which was not run")
        return lambda *arguments: _Inert(*arguments)


def _plain(value: Any) -> Any:
    """Bytes for anything that Python 2 called a str."""
    if isinstance(value, _Inert):
        value = value.arguments[0]
    return value.encode("latin1") if isinstance(value, str) else value


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, _Inert):
        return np.array([item if type(item) is int else None for item in value])
    if value.state:
        _, shape, dtype, fortran, data = value.state
    else:
        data, dtype, shape, order = value.arguments
        fortran = order == "F"
    code = _plain(dtype.state[1]) + _plain(dtype.arguments[0])
    if code not in (b"|u1", b"<i4", b"<i8"):
        raise ValueError("an array is not of bytes or integers")
    return np.frombuffer(_plain(data), code.decode()).reshape(shape, order="F" if fortran else "C")


def read_batch(data: bytes, name: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images [n, 3, 32, 32] and integer labels [n]."""
    try:
        # The C unpickler allocates whatever a length or a memo index claims, so look first.
        for code, argument, _ in pickletools.genops(data):
            if code.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
                raise ValueError("it claims more than it holds")
        loaded = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        batch = {_plain(key): value for key, value in loaded.items()}
        images, labels = _array(batch[b"data"]), _array(batch[b"labels"])
        if images.dtype != np.uint8 or images.shape[1:] != (3072,) or labels.dtype.kind not in "iu":
            raise ValueError("its rows are not 3072 bytes with integer labels")
        if labels.shape != images.shape[:1]:
            raise ValueError(f"it has {len(images)} images but {len(labels)} labels")
    except Exception as error:  # Unpickling bad bytes can raise almost anything.
        raise DataError(
            f"{name} is not a whole CIFAR-10 batch ({type(error).__name__}: {error}). {REPLACE}"
        ) from error
    return images.reshape(-1, 3, 32, 32), labels
