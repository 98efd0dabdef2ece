"""Reads and writes each framework's variables as NumPy arrays, and imports no framework."""

import collections
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_SEQUENCES = {"list": list, "tuple": tuple}
_TAKES = (
    "A checkpoint takes TensorFlow and Keras variables, dense PyTorch tensors, writable NumPy "
    "arrays, lists and dicts of those, and objects with state_dict() and load_state_dict(), such "
    "as a PyTorch optimizer itself."
)


@dataclasses.dataclass(frozen=True)
class SavedVariable:
    """A value that is overwritten in place. `key` is its key, if it came in a dict."""

    value: Any
    key: str | None

    @property
    def dtype(self) -> str:
        return dtype_name(self.value)

    def write(self, array: np.ndarray) -> None:
        """Takes what `to_array` gave."""
        value = self.value
        if _is_tensor(value):
            with sys.modules["torch"].no_grad():
                value.copy_(_to_tensor(array, self.dtype))
            return
        array = array.view(self.dtype) if array.dtype.kind == "V" else array.astype(self.dtype)
        if isinstance(value, np.ndarray):
            value[...] = array
        else:
            value.assign(array)


def variables_and_objects(variables: Any) -> tuple[list[SavedVariable], list[Any]]:
    """The single variables in `variables`, and the objects that load a state of their own.

    Raises:
        ValueError: Something in it could be saved but never restored.
    """
    singles, objects = [], []
    for where, key, value in _leaves(variables, "variables", None):
        if hasattr(value, "load_state_dict"):
            pack(value.state_dict(), [], f"{where}.state_dict()", convert=lambda value: value)
            objects.append(value)
        elif _is_writable(value) and _is_plain(value):
            singles.append(SavedVariable(value, key))
        else:
            raise _refusal(where, value)
    return singles, objects


def _leaves(value: Any, where: str, key: str | None) -> Iterator[tuple[str, str | None, Any]]:
    if hasattr(value, "load_state_dict") or hasattr(value, "dtype") or isinstance(value, str):
        yield where, key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, f"{where}[{name!r}]", str(name))
    elif isinstance(value, Iterable):
        for number, item in enumerate(value):
            yield from _leaves(item, f"{where}[{number}]", key)
    else:
        yield where, key, value


def _refusal(where: str, value: Any) -> ValueError:
    kind = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
    return ValueError(f"{where} ({kind}) could not be restored. {_TAKES}")


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_writable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    return _is_tensor(value) or all(hasattr(value, name) for name in ("assign", "numpy", "shape"))


def _is_plain(value: Any) -> bool:
    """Whether all of `value` is in this process, as one array of numbers."""
    if _is_tensor(value):
        torch = sys.modules["torch"]
        whole = not hasattr(value, "placements") and not torch.nn.parameter.is_lazy(value)
        return whole and value.layout == torch.strided and not (value.is_meta or value.is_quantized)
    return dtype_name(value).startswith(("bool", "int", "uint", "float", "bfloat", "complex"))


def dtype_name(value: Any) -> str:
    """The same name in every framework, such as "bfloat16"."""
    dtype = value.dtype if hasattr(value, "dtype") else value.numpy().dtype
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def to_array(value: Any) -> np.ndarray:
    """NumPy's format has no name for bfloat16 and its kin, so those become void bytes."""
    if _is_tensor(value):
        tensor = value.detach().cpu()
        try:
            return tensor.numpy(force=True)
        except TypeError:
            raw = tensor.reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
            return raw.view(f"V{tensor.element_size()}").reshape(tensor.shape)
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")


def _to_tensor(array: np.ndarray, dtype: str) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind != "V":
        return torch.from_numpy(array)
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, dtype)).reshape(array.shape)


def pack(
    state: Any, arrays: list[Any], where: str, convert: Callable[[Any], Any] = to_array
) -> Any:
    """A state dict as JSON, in which each array is its place in `arrays`, where it is added."""
    if hasattr(state, "dtype") and _is_plain(state):
        arrays.append(convert(state))
        kind = "tensor" if _is_tensor(state) else "array"
        return [kind, [len(arrays) - 1, dtype_name(state), isinstance(state, np.generic)]]
    if state is None or isinstance(state, (int, float, str)):
        return state
    if isinstance(state, Mapping):
        pairs = [
            [pack(part, arrays, f"{where}[{key!r}]", convert) for part in (key, value)]
            for key, value in state.items()
        ]
        return ["counter" if isinstance(state, collections.Counter) else "dict", pairs]
    if isinstance(state, (list, tuple)):
        items = [pack(item, arrays, f"{where}[{i}]", convert) for i, item in enumerate(state)]
        return ["list" if isinstance(state, list) else "tuple", items]
    raise _refusal(where, state)


def unpack(packed: Any, arrays: list[np.ndarray]) -> Any:
    """The state that `pack` was given. Arrays of frameworks other than PyTorch come as NumPy's."""
    if not isinstance(packed, list):
        return packed
    kind, content = packed
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unpack(item, arrays) for item in content)
    if kind in ("dict", "counter"):
        found = {unpack(key, arrays): unpack(value, arrays) for key, value in content}
        return found if kind == "dict" else collections.Counter(found)
    place, dtype, scalar = content
    if kind == "tensor":
        return _to_tensor(arrays[place], dtype)
    array = arrays[place].view(dtype)
    return array[()] if scalar else array


def load_state(target: Any, state: Any) -> None:
    """Loads `state` in a dict like `target`'s own, on which PyTorch notes layers' versions."""
    own = copy.copy(target.state_dict())
    if isinstance(own, dict):
        own.clear()
        own.update(state)
        state = own
    target.load_state_dict(state)
