"""Saved positions, and what a feed must share with one to resume from it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.order import MAX_POSITION, ORDER_VERSION
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.transforms.recipe import Recipe

STATE_VERSION = 1
_VERSIONS = {"state_version": STATE_VERSION, "order_version": ORDER_VERSION}
_LONGEST_OPTION = 64  # characters; a longer value is hashed, to keep a state under 1 KB


def identity(schedule: Schedule, options: Mapping[str, Any]) -> dict[str, Any]:
    """The data and options that decide the stream. Options left at their defaults are omitted,
    so a later release can add one without refusing older states."""
    found = dict(options) | {"shuffle_bytes": schedule.shuffle_bytes}
    if schedule.shard:
        found["evaluate"], found["shuffle_bytes"] = True, None
        if schedule.shard.stop - schedule.shard.start < len(schedule.source):
            found["eval_shard rows"] = [schedule.shard.start, schedule.shard.stop]
    found = {name: value for name, value in found.items() if value}
    if plan := schedule.renderer.plan:
        recipe, default = dataclasses.asdict(plan.recipe), dataclasses.asdict(Recipe())
        found |= {name: value for name, value in recipe.items() if value != default[name]}
    for name, value in found.items():
        text = json.dumps(value)
        found[name] = json.loads(text) if len(text) <= _LONGEST_OPTION else fingerprint_of(value)
    source = schedule.source
    return {"rows": len(source), "fingerprint": source.stream_fingerprint, "options": found}


def save(schedule: Schedule, options: Mapping[str, Any]) -> dict[str, Any]:
    place = {"seed": schedule.seed, "position": schedule.position}
    return _VERSIONS | place | identity(schedule, options)


def resume(schedule: Schedule, options: Mapping[str, Any], state: Any) -> Schedule:
    """`schedule` with the seed and position of `state`, if that is a state of the same stream."""
    wrong = "This is not a state from feed.state(): {}. Pass the dict that it returned, whole."
    if not isinstance(state, Mapping):
        raise ValueError(wrong.format(f"it is a {type(state).__name__}"))
    for name, known in _VERSIONS.items():
        if name in state and integer(f"The state's {name}", state[name], 1) > known:
            raise ValueError(
                f"The state has {name} {state[name]}, and this towerfeed knows {known}. "
                "Upgrade towerfeed."
            )
    mine = save(schedule, options)
    missing = [name for name in mine if name not in state]
    if missing or not isinstance(state["options"], Mapping):
        raise ValueError(wrong.format(f"it lacks {', '.join(missing or ['options'])}"))
    place = {
        "seed": integer("The state's seed", state["seed"], None),
        "position": integer("The state's position", state["position"], 0, MAX_POSITION),
    }
    if found := differences({name: state[name] for name in mine}, mine | place, "saved", "here"):
        raise ValueError(
            f"The state is from another stream: {found}. Use the same data and options, or start "
            "a new run."
        )
    return dataclasses.replace(schedule, seed=place["seed"], position=place["position"])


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
