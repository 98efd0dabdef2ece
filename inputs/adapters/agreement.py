"""Checks that workers, or a feed and a saved state, have the same stream."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.cores import from_environment, torch_world
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.runtime.schedule import Slices

_DESCRIPTION_BYTES = 4096


def differences(one: Mapping[str, Any], two: Mapping[str, Any], here: str, there: str) -> str:
    """What differs between two states, in words; empty if nothing does."""
    one, two = ({**state, **state["options"], "options": None} for state in (one, two))
    names = {"fingerprint": "the data's fingerprint"}
    return "; ".join(
        f"{names.get(name, name)} is {one.get(name, 'unset')} {here} "
        f"but {two.get(name, 'unset')} {there}"
        for name in {**one, **two}
        if one.get(name, ...) != two.get(name, ...)
    )


def exchange(mine: Mapping[str, Any], gather: Callable[[np.ndarray], Any]) -> list[dict[str, Any]]:
    """Every worker's description. `gather` stacks an array of one shape from each of them."""
    rows = gather(np.frombuffer(json.dumps(mine).encode().ljust(_DESCRIPTION_BYTES), np.uint8))
    return [json.loads(row.tobytes()) for row in np.asarray(rows, np.uint8)]


def check(descriptions: Sequence[Mapping[str, Any]], noun: str = "worker") -> None:
    """Raises unless every worker's `ResolvedFeed.describe()` is the same."""
    if any(description["seed"] is None for description in descriptions):
        raise ValueError(
            f"With seed=None each {noun} would draw its own seed. Pass one seed on every {noun}."
        )
    for number, description in enumerate(descriptions):
        if found := differences(
            descriptions[0], description, f"on {noun} 0", f"on {noun} {number}"
        ):
            raise ValueError(
                f"The {noun}s' feeds differ: {found}. Give every {noun} the same data, options "
                "and seed."
            )


def check_drawn_seed(slices: Slices) -> None:
    """For a feed that drew its own seed: other processes, if there are any, drew other seeds."""
    jax, sliced = sys.modules.get("jax"), len(slices.mine) < slices.count
    in_group = torch_world() > 1 or (
        jax and jax.distributed.is_initialized() and jax.process_count() > 1
    )
    if sliced and in_group:
        raise ValueError(
            "With seed=None each rank would draw its own seed, so the slices would not be those "
            "of one step. Pass one seed on every rank."
        )
    if sliced or in_group or from_environment("WORLD_SIZE") > 1 or "TF_CONFIG" in os.environ:
        warn(
            "With seed=None each process draws its own seed. If several are to get the same "
            "steps, or slices of them, pass one seed to all."
        )
