"""Saves variables and a feed's position together, in one file."""

import json
import os
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base import storage
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.feed import Feed

CHECKPOINT_VERSION = 1


class Checkpoint:
    """`checkpoint.npz` in a local folder. Each save replaces it atomically.

    Creating one resumes from that file, if it exists: `variables` get their saved values.

    Args:
        variables: TensorFlow or Keras variables, already built, in the same order on every run.

    Attributes:
        feed: The feed to train on. Its step 0 is the first example not yet seen.
        step: The steps taken before this run.
    """

    def __init__(self, folder: storage.PathLike, feed: Feed, variables: Sequence[Any]) -> None:
        self._folder = storage.normalise(folder, "checkpoint_dir")
        if storage.is_url(self._folder):
            raise ValueError(f"checkpoint_dir must be a local folder, not {self._folder}.")
        self.path = os.path.join(self._folder, "checkpoint.npz")
        self.feed, self.step, self._variables = feed, 0, list(variables)
        if os.path.exists(self.path):
            self._resume()

    def save(self, steps_done: int) -> None:
        """Saves the variables as they are after `steps_done` steps of `self.feed`."""
        about = {
            "checkpoint_version": CHECKPOINT_VERSION,
            "step": self.step + int(steps_done),
            "feed": self.feed.state(steps_done),
        }
        arrays = [np.asarray(variable.numpy()) for variable in self._variables]
        # NumPy's format has no name for bfloat16 and its kin, so those are stored as bytes.
        arrays = [a.view(f"V{a.itemsize}") if a.dtype.kind == "V" else a for a in arrays]
        with storage.sole_writer(self._folder), storage.write_atomically(self.path) as file:
            np.savez(file, *arrays, about=json.dumps(about))

    def _resume(self) -> None:
        remedy = "Restore it, or use another checkpoint folder to start afresh."
        try:
            with open(self.path, "rb") as file, np.load(file, allow_pickle=False) as saved:
                about = json.loads(saved["about"].item())
                version, step, state = about["checkpoint_version"], about["step"], about["feed"]
                arrays = [saved[f"arr_{i}"] for i in range(len(saved.files) - 1)]
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"{self.path} is damaged ({error}). {remedy}") from error
        if version > CHECKPOINT_VERSION:
            raise DataError(f"{self.path} has version {version}. Upgrade towerfeed.")
        if [array.shape for array in arrays] != [tuple(v.shape) for v in self._variables]:
            raise DataError(
                f"{self.path} holds {len(arrays)} variables whose shapes are not those of these "
                f"{len(self._variables)}. Build the same model and optimizer first, or use "
                "another checkpoint folder."
            )
        try:
            self.feed, self.step = self.feed.restore(state), step
        except ValueError as error:
            raise DataError(f"{self.path}: {error}") from error
        for variable, array in zip(self._variables, arrays, strict=True):
            variable.assign(
                array.view(variable.numpy().dtype) if array.dtype.kind == "V" else array
            )
