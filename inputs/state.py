"""Saved positions, and what a feed must share with one to resume from it."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from towerfeed.inputs.adapters.agreement import differences
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.seeds import MAX_POSITION, ORDER_VERSION
from towerfeed.inputs.runtime import mixture_state
from towerfeed.inputs.runtime.mixture_state import Comparison
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.mixture_turns import NO_PAST, is_weighted, names_of
from towerfeed.inputs.sources.derived import Derived
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.transforms.small.recipe import Recipe

Allow = str | Sequence[str]

STATE_VERSION = 1
_VERSIONS = {"state_version": STATE_VERSION, "order_version": ORDER_VERSION}
_LONGEST_OPTION = 64  # characters; a longer value is hashed, to keep a state under 1 KB
_MAY_DIFFER = ("recipe", "mixture")
# A state names a lone Recipe's options one by one, beside what `load` says of its data set.
_OF_RECIPE = {"recipe", *(field.name for field in dataclasses.fields(Recipe))}
_OF_DATA = {"dataset", "split", "validate", "shuffled", "num_targets", "num_pairs"}
_NO_STATE = "This is not a state from feed.state(): {}. Pass the dict that it returned, whole."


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


def _common(schedule: Schedule, options: Mapping[str, Any]) -> dict[str, Any]:
    """What every state holds."""
    return _VERSIONS | {
        "seed": schedule.order.seed,
        "position": schedule.position,
        "rows": len(schedule.source),
        "fingerprint": schedule.source.stream_fingerprint,
        "options": json.loads(json.dumps(options)),
    }


def _is_weighted(schedule: Schedule) -> bool:
    return is_weighted(schedule.source) and not schedule.evaluate


def save(schedule: Schedule, options: Mapping[str, Any], pool: int) -> dict[str, Any]:
    """`pool` is the stream's. A state of mix([Part, ...]) lists its parts once it was restored."""
    state = _common(schedule, options)
    if _is_weighted(schedule) or schedule.order.restored:
        state["mixture"] = mixture_state.save(schedule, pool)
    return state


def describe(schedule: Schedule, options: Mapping[str, Any], pool: int) -> dict[str, Any]:
    """What decides the stream from here on, for workers to compare."""
    more = mixture_state.describe(schedule, pool) if _is_weighted(schedule) else {}
    return _common(schedule, options) | more


def allowed(allow: Allow) -> frozenset[str]:
    names = [allow] if isinstance(allow, str) else allow
    if not isinstance(names, Collection) or not all(name in _MAY_DIFFER for name in names):
        raise ValueError(f'allow takes "recipe", "mixture" or a list of them, not {allow!r}.')
    return frozenset(names)


def resume(schedule: Schedule, options: Mapping[str, Any], state: Any, allow: Allow) -> Schedule:
    """`schedule` from where `state` was saved, if no more differs than `allow` names."""
    permitted, mine = allowed(allow), _common(schedule, options)
    _check_form(state, mine)
    seed = integer("The state's seed", state["seed"], None)
    position = integer("The state's position", state["position"], 0, MAX_POSITION)
    order = dataclasses.replace(schedule.order, seed=seed, restored=None)
    schedule = dataclasses.replace(schedule, order=order, position=position)
    lost_ratios = _saved_without_ratios(schedule, state)
    if lost_ratios:
        mine["fingerprint"] = state["fingerprint"]
    saved, here = _by_kind(state), _by_kind(mine)
    if _is_weighted(schedule):  # Its parts' fingerprints cover this.
        saved["order"]["options"].pop("parts' order", None)
    found = {kind: differences(saved[kind], here[kind], "saved", "here") for kind in saved}
    mixture = _compare_mixtures(schedule, state, found)
    found |= {"data": mixture.data, "mixture": mixture.mixture}
    _refuse({kind: text for kind, text in found.items() if text}, permitted, mixture.obstacle)
    if lost_ratios and not schedule.evaluate:
        warn(
            "This state is from a release in which a filtered mixture lost its ratios. The feed "
            "goes on from the same position with the right ratios, so the rows that follow differ "
            "from that release's."
        )
    if schedule.source.mixture_parts and not schedule.evaluate:
        order = dataclasses.replace(order, restored=mixture.past)
    return dataclasses.replace(schedule, order=order)


def _check_form(state: Any, mine: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(_NO_STATE.format(f"it is a {type(state).__name__}"))
    versions = [(name, state.get(name, known), known) for name, known in _VERSIONS.items()]
    if isinstance(mixture := state.get("mixture"), Mapping):
        versions.append(("mixture version", mixture.get("version"), mixture_state.MIXTURE_VERSION))
    for name, version, known in versions:
        if integer(f"The state's {name}", version, 1) > known:
            raise ValueError(
                f"The state has {name} {version}, and this towerfeed knows {known}. "
                "Upgrade towerfeed."
            )
    missing = [name for name in mine if name not in state]
    if missing or not isinstance(state["options"], Mapping):
        raise ValueError(_NO_STATE.format(f"it lacks {', '.join(missing or ['options'])}"))


def _by_kind(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The state, split into three that `differences` can compare."""
    found: dict[str, dict[str, Any]] = {k: {"options": {}} for k in ("data", "order", "recipe")}
    found["data"] |= {"rows": state["rows"], "fingerprint": state["fingerprint"]}
    for name, value in state["options"].items():
        kind = "recipe" if name in _OF_RECIPE else "data" if name in _OF_DATA else "order"
        found[kind]["options"][name] = value
    return found


def _compare_mixtures(
    schedule: Schedule, state: Mapping[str, Any], found: Mapping[str, str]
) -> Comparison:
    """`found` is what differs in the rest of the state. This says how much of it is the data."""
    source, data, weighted = schedule.source, found["data"], _is_weighted(schedule)
    if not source.mixture_parts or schedule.evaluate or not (data or weighted):
        return Comparison(NO_PAST, data)
    if "mixture" not in state:
        if weighted and not found["order"]:
            obstacle = (
                "If it was saved from mix([Part, ...]), restore it on that mixture and save "
                "again. That state lists the parts, which can then change"
            )
            return Comparison(NO_PAST, "", "the state lists no parts", obstacle)
        return Comparison(NO_PAST, f"{data} (that covers a mixture's ratios too)" if data else "")
    if found["order"]:  # Parts cannot be compared under other options.
        return Comparison(NO_PAST)
    try:
        saved = mixture_state.load(state["mixture"], schedule)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(_NO_STATE.format(f"its mixture is damaged ({error})")) from error
    comparison = mixture_state.compare(saved, schedule)
    # With the same parts, the whole must match too. Other parts change its rows and fingerprint.
    same_parts = weighted and saved.names == names_of(source)
    return comparison._replace(data=comparison.data or data) if same_parts else comparison


def _refuse(found: Mapping[str, str], permitted: frozenset[str], obstacle: str) -> None:
    """Raises unless all that was `found` may differ. It names `allow` only if that would do."""
    stuck = found.keys() - set(_MAY_DIFFER) | ({"mixture"} if obstacle else set())
    if not (refused := [kind for kind in found if kind in stuck or kind not in permitted]):
        return
    if obstacle:
        remedy = obstacle
    elif stuck:
        remedy = "Use the same data and options, or start a new run"
    else:
        value = f'"{refused[0]}"' if len(found) == 1 else '("recipe", "mixture")'
        remedy = f"Use the same {' and '.join(refused)}, or to change on purpose pass allow={value}"
    causes = " ".join(f"The {kind} differs: {found[kind]}." for kind in refused)
    raise ValueError(f"The state is from another stream. {causes} {remedy}.")


def _saved_without_ratios(schedule: Schedule, state: Mapping[str, Any]) -> bool:
    """Such a state knows a source derived from a mixture by its rows alone."""
    source = schedule.source
    if is_weighted(source) or "mixture" in state:
        return False
    if not source.access.mixed or not isinstance(source, Derived) or state["rows"] != len(source):
        return False
    return source.stream_fingerprint != state["fingerprint"] == source.fingerprint
