"""Saved positions, and what a feed must share with one to resume from it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from towerfeed.inputs.adapters.agreement import differences
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.seeds import MAX_POSITION, ORDER_VERSION
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sources.derived import Derived
from towerfeed.inputs.sources.fingerprint import fingerprint_of

STATE_VERSION = 1
_VERSIONS = {"state_version": STATE_VERSION, "order_version": ORDER_VERSION}
_LONGEST_OPTION = 64  # characters; a longer value is hashed, to keep a state under 1 KB


def options_of(schedule: Schedule, of_stream: Mapping[str, Any]) -> dict[str, Any]:
    """The options that decide the stream. Those left at their defaults are omitted, so a later
    release can add one without refusing older states."""
    order, span = schedule.order, schedule.order.span
    found = {"shuffle_bytes": order.shuffle_bytes, "lanes": order.lanes, **of_stream}
    if span:
        found["evaluate"], found["shuffle_bytes"] = True, None
        if span.rows < len(schedule.source):
            found["eval_shard rows"] = [span.start, span.stop]
    found = {name: value for name, value in found.items() if value} | schedule.chain.identity
    for name, value in found.items():
        text = json.dumps(value)
        found[name] = json.loads(text) if len(text) <= _LONGEST_OPTION else fingerprint_of(value)
    return found


def save(schedule: Schedule, options: Mapping[str, Any]) -> dict[str, Any]:
    return _VERSIONS | {
        "seed": schedule.order.seed,
        "position": schedule.position,
        "rows": len(schedule.source),
        "fingerprint": schedule.source.stream_fingerprint,
        "options": json.loads(json.dumps(options)),
    }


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
    seed = integer("The state's seed", state["seed"], None)
    position = integer("The state's position", state["position"], 0, MAX_POSITION)
    mine |= {"seed": seed, "position": position}
    lost_ratios = _saved_without_ratios(schedule, state)
    if lost_ratios:
        mine["fingerprint"] = state["fingerprint"]
    if found := differences({name: state[name] for name in mine}, mine, "saved", "here"):
        raise ValueError(
            f"The state is from another stream: {found}. Use the same data and options, or start "
            "a new run."
        )
    if lost_ratios and not schedule.evaluate:
        warn(
            "This state is from a release in which a filtered mixture lost its ratios. The feed "
            "goes on from the same position with the right ratios, so the rows that follow differ "
            "from that release's."
        )
    order = dataclasses.replace(schedule.order, seed=seed)
    return dataclasses.replace(schedule, order=order, position=position)


def _saved_without_ratios(schedule: Schedule, state: Mapping[str, Any]) -> bool:
    """Such a state knows a source derived from a mixture by its rows alone."""
    source = schedule.source
    if not source.access.mixed or not isinstance(source, Derived) or state["rows"] != len(source):
        return False
    return source.stream_fingerprint != state["fingerprint"] == source.fingerprint
