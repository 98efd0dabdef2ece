"""Saves variables and a feed's position together, in one file."""

import io
import json
import os
import zipfile
from typing import Any

import numpy as np

from towerfeed.inputs.adapters.torch.loader import Loader
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.state import Allow, allowed
from towerfeed.inputs.training import variables as values
from towerfeed.inputs.training.variables import SavedVariable

CHECKPOINT_VERSION = 1


class Checkpoint:
    """`checkpoint.npz` in a local folder. Each save replaces it atomically.

    Creating one resumes from that file, if it exists: `variables` get their saved values.

    Args:
        variables: What to save, already built, in the same order on every run: TensorFlow and
            Keras variables, PyTorch tensors, NumPy arrays, objects with `state_dict` and
            `load_state_dict`, and lists and dicts of those. Anything else is refused at once.
        allow: What may differ from the saved run, as in `Feed.restore`. It also applies to the
            loaders of `feed.torch()` among `variables`.

    Attributes:
        feed: The feed to train on. Its step 0 is the first example not yet seen.
        step: The steps taken before this run.
    """

    def __init__(
        self,
        folder: storage.PathLike,
        feed: Feed,
        variables: object,
        *,
        allow: Allow = (),
        _optional: object = (),
    ) -> None:
        self._allow = sorted(allowed(allow))
        self._folder = storage.normalise(folder, "checkpoint_dir")
        if storage.is_url(self._folder):
            raise ValueError(f"checkpoint_dir must be a local folder, not {self._folder}.")
        if os.path.isfile(self._folder):
            raise ValueError(f"checkpoint_dir must be a folder, and {self._folder} is a file.")
        self.path = os.path.join(self._folder, "checkpoint.npz")
        self.feed, self.step = feed, 0
        self._required, self._objects = values.variables_and_objects(variables)
        # A file may lack all of the optional ones, as those of an earlier `fit` do.
        self._variables = self._required + values.variables_and_objects(_optional)[0]
        if os.path.exists(self.path):
            about, arrays = self._read()
            try:
                self.feed, self.step = feed.restore(about["feed"], allow), about["step"]
            except ValueError as error:
                raise DataError(f"{self.path}: {error}") from error
            self._assign(about, arrays)

    def save(self, steps_done: int | None = None, *, step: int | None = None) -> None:
        """Saves the variables as they are now. Give one of the two counts.

        Args:
            steps_done: The steps taken from `self.feed`, that is, since this restart.
            step: The steps taken since the start of training, over all restarts.
        """
        if (steps_done is None) == (step is None):
            raise ValueError(
                "Call save(step=n), where n counts from the start of training, or save(n), where "
                "it counts from this restart."
            )
        if step is not None:
            steps_done = integer("step", step, self.step) - self.step
        steps_done = integer("steps_done", steps_done)
        arrays = [values.to_array(variable.value) for variable in self._variables]
        about = {
            "checkpoint_version": CHECKPOINT_VERSION,
            "step": self.step + steps_done,
            "feed": self.feed.state(steps_done),
            "slots": [[variable.key, variable.dtype] for variable in self._variables],
            "objects": [values.pack(o.state_dict(), arrays, "state_dict()") for o in self._objects],
            "arrays": len(arrays),
        }
        try:
            with storage.sole_writer(self._folder), storage.write_atomically(self.path) as file:
                np.savez(file, *arrays, about=json.dumps(about))
        except OSError as error:
            reason = f"{error.strerror or error}, so this checkpoint was not saved"
            raise OSError(error.errno, reason, self.path) from error

    def reload(self) -> None:
        """Gives the variables their saved values again. `feed` and `step` stay as they are."""
        self._assign(*self._read())

    def _read(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        with open(self.path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    about = json.loads(_member(archive, "about").item())
                    version = about["checkpoint_version"]
                    if version <= CHECKPOINT_VERSION:
                        about |= {"step": integer("step", about["step"]), "feed": about["feed"]}
                        count = about.get("arrays", len(archive.namelist()) - 1)
                        return about, [_member(archive, f"arr_{i}") for i in range(count)]
            except MemoryError:
                raise
            except Exception as error:  # What zipfile raises depends on which bit is wrong.
                raise DataError(
                    f"{self.path} is damaged ({error}). Restore it, or use another checkpoint "
                    "folder to start afresh."
                ) from error
        raise DataError(f"{self.path} has version {version}. Upgrade towerfeed.")

    def _assign(self, about: dict[str, Any], arrays: list[np.ndarray]) -> None:
        notes, states = about.get("slots", [[None, None]] * len(arrays)), about.get("objects", [])
        variables = self._required if len(notes) == len(self._required) else self._variables
        if (len(notes), len(states)) != (len(variables), len(self._objects)):
            raise self._mismatch(
                f"it holds {len(notes)} variables and {len(states)} state dicts, and here are "
                f"{len(variables)} and {len(self._objects)}"
            )
        for at, (variable, array, note) in enumerate(zip(variables, arrays, notes, strict=False)):
            if found := _difference(variable, array, *note):
                raise self._mismatch(f"variable {variable.key or at} {found}")
        for target, state in zip(self._objects, states, strict=True):
            try:
                if isinstance(target, Loader):
                    target.load_state_dict(values.unpack(state, arrays), self._allow)
                else:
                    values.load_state(target, values.unpack(state, arrays))
            except (KeyError, RuntimeError, TypeError, ValueError) as error:
                raise self._mismatch(f"{type(target).__name__} says {error!r}") from error
        for variable, array in zip(variables, arrays, strict=False):
            variable.write(array)

    def _mismatch(self, cause: str) -> DataError:
        return DataError(
            f"{self.path} does not fit: {cause}. Build the same model and optimizer first, or use "
            "another checkpoint folder."
        )


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading it whole checks its CRC before a damaged header can be believed.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _difference(variable: SavedVariable, array: np.ndarray, key: Any, dtype: Any) -> str:
    """Why `array`, saved under `key` as `dtype` if those are known, cannot go into `variable`."""
    if key and variable.key and key != variable.key:
        return f"stands where {key} was saved"
    if array.shape != tuple(variable.value.shape):
        return f"was saved with shape {array.shape} but has {tuple(variable.value.shape)}"
    if array.dtype.kind == "V":  # Raw bytes, which only the same type can take.
        own = values.to_array(variable.value).dtype == array.dtype
        fits = own and dtype in (None, variable.dtype)
    else:
        fits = array.dtype.kind in "biu" or not variable.dtype.startswith(("bool", "int", "uint"))
    return "" if fits else f"was saved as {dtype or array.dtype} but is {variable.dtype}"
