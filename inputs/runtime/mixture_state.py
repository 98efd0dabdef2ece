"""What a state holds of a mixture, and how a run goes on from it with another."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.seeds import MAX_POSITION
from towerfeed.inputs.runtime.consumed import shown
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.sampling.mixture import history_of, order_of
from towerfeed.inputs.sampling.mixture_turns import (
    NO_PAST,
    Name,
    PartHistory,
    Past,
    Phase,
    Turns,
    first_drawn,
    is_weighted,
    names_of,
    phases_of,
)
from towerfeed.inputs.sampling.opening import open_drawn
from towerfeed.inputs.sampling.stream import Order
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.mixture import MAX_CYCLE
from towerfeed.inputs.sources.mixture_weights import TOTAL
from towerfeed.inputs.sources.source import MixturePart

MIXTURE_VERSION = 1


class Saved(NamedTuple):
    """A mixture in a state.

    Attributes:
        names: Its parts, in order. `past.parts` has these and the dropped ones.
        phases: Those that have begun, from `past.start` on.
    """

    names: list[Name]
    past: Past
    phases: tuple[Phase, ...]


class Comparison(NamedTuple):
    """A saved mixture beside a feed's.

    Attributes:
        past: What the feed goes on from, unless the data differs or there is an obstacle.
        data, mixture: What differs in these, in words; empty if nothing does.
        obstacle: Why the feed cannot go on with its own mixture, and what to do instead.
    """

    past: Past
    data: str = ""
    mixture: str = ""
    obstacle: str = ""


def _fingerprint(part: MixturePart, history: PartHistory, order: Order) -> str:
    """Of the part's rows, and of what else decides their order."""
    source = part.source
    if not len(source):
        return ""
    identity = open_drawn(source, order_of(history, order)).identity
    return fingerprint_of(source.stream_fingerprint, len(source), identity)[:16]


def _histories(schedule: Schedule, past: Past) -> dict[Name, PartHistory]:
    """Of the feed's own parts, with the fingerprints that they have here."""
    source, found = schedule.source, {}
    for name, part in zip(names_of(source), source.mixture_parts, strict=True):
        history = history_of(name, part, past)
        found[name] = history._replace(fingerprint=_fingerprint(part, history, schedule.order))
    return found


def _horizon(schedule: Schedule, pool: int) -> int:
    """The position up to which the rows are decided: the next, or the end of its pool."""
    return schedule.position + -schedule.position % (pool * schedule.order.repeats or 1)


def _begun(phases: Sequence[Phase], position: int) -> tuple[Phase, ...]:
    return tuple(phase for phase in phases if phase.start < position)


def save(schedule: Schedule, pool: int) -> dict[str, Any]:
    """As JSON. `pool` is the stream's."""
    past = schedule.order.restored or NO_PAST
    own = _histories(schedule, past)

    def part(name: Name, history: PartHistory) -> dict[str, Any]:
        least = min(history.counts, default=0)
        more = [count - least for count in history.counts]  # Lanes are only a few rows apart.
        fields = history._asdict() | {"counts": least, "more": more if any(more) else None}
        return {"name": name} | {key: value for key, value in fields.items() if value}

    def phase(each: Phase) -> dict[str, Any]:
        weights = dict(each.weights)
        found = {"start": each.start, "weights": [weights.get(name, 0) for name in own]}
        return found | ({"fixed": list(weights)} if each.fixed else {})

    begun = _begun(phases_of(schedule.source, past), _horizon(schedule, pool))
    return {
        "version": MIXTURE_VERSION,
        "since": past.since,
        "start": past.start,
        "pool": pool,
        "parts": [part(*named) for named in own.items()],
        "dropped": [part(name, history) for name, history in past.parts.items() if name not in own],
        "phases": [phase(each) for each in begun],
    }


def describe(schedule: Schedule, pool: int) -> dict[str, str]:
    """What workers must agree on, which includes the weights to come. It is of a fixed size."""
    past = schedule.order.restored or NO_PAST
    found = {
        "parts": list(_histories(schedule, past).items()),
        "weights": phases_of(schedule.source, past),
        "last change": [past.since, past.start, pool],
    }
    return {f"the hash of the mixture's {key}": fingerprint_of(v)[:16] for key, v in found.items()}


def load(saved: Mapping[str, Any], schedule: Schedule) -> Saved:
    """What `save` gave for `schedule`'s options and position. Anything else raises."""
    lanes = schedule.order.lanes or 1

    def whole(fields: Mapping[str, Any], key: str) -> int:
        return integer(key, fields.get(key, 0), 0, MAX_POSITION)

    def part(fields: Mapping[str, Any]) -> tuple[Name, PartHistory]:
        least, more = whole(fields, "counts"), fields.get("more", [0] * lanes)
        counts = tuple(least + integer("more", n, 0, MAX_POSITION - least) for n in more)
        if len(counts) != lanes:
            raise ValueError(f"it has counts for {len(counts)} lanes")
        return fields["name"], PartHistory(
            str(fields.get("fingerprint", "")),
            str(fields["seed"]),
            whole(fields, "epoch_length"),
            whole(fields, "rows"),
            counts if any(counts) else (),
        )

    def phase(fields: Mapping[str, Any]) -> Phase:
        weights = {n: integer("a weight", w) for n, w in zip(own, fields["weights"], strict=True)}
        fixed = "fixed" in fields
        integer("a phase's weights in all", sum(weights.values()), 1, MAX_CYCLE if fixed else TOTAL)
        names = fields["fixed"] if fixed else sorted(name for name in own if weights[name])
        return Phase(whole(fields, "start"), tuple((n, weights[n]) for n in names), fixed)

    own = dict(map(part, saved["parts"]))
    phases = tuple(map(phase, saved["phases"]))
    since, start, pool = (whole({key: saved[key]}, key) for key in ("since", "start", "pool"))
    starts = [each.start for each in phases]
    if not own or starts != sorted(starts) or (schedule.position > since and not phases):
        raise ValueError("its parts or phases are incomplete")
    parts = own | dict(map(part, saved["dropped"]))
    return Saved(list(own), Past(parts, since, start, _begun(phases, since), pool), phases)


def compare(saved: Saved, schedule: Schedule) -> Comparison:
    """`schedule` has the saved seed and position, and the options of the saved order."""
    was_weighted, names = isinstance(saved.names[0], str), names_of(schedule.source)
    if not is_weighted(schedule.source):
        return _compare_fixed(saved, schedule, was_weighted)
    change = "" if was_weighted else "it was mix([Part, ...]), whose parts match by place"
    if not was_weighted:
        saved = _renamed(saved, dict(enumerate(names)))
    own, known = _histories(schedule, saved.past), saved.past.parts
    for name in names:
        if name in known and known[name].fingerprint != own[name].fingerprint:
            hint = "Other rows need a new name" if was_weighted else "Parts match by place"
            return Comparison(saved.past, f"part {name!r} is not the one that was saved. {hint}")
    phases, horizon = phases_of(schedule.source, saved.past), _horizon(schedule, saved.past.pool)
    change = change or _other_parts(saved.names, names)
    if not change and _begun(phases, horizon) == saved.phases:
        return Comparison(saved.past)
    # Weights that differ only later in the pool under way agree on the past, and wait for its end.
    change = change or _other_weights(saved.phases, phases, schedule.position)
    past = _changed(saved, schedule, horizon)
    if needed := [name for phase in past.held for name, _ in phase.weights if name not in own]:
        obstacle = (
            f"Grouping has sorted rows of part {needed[0]!r} into the steps up to position "
            f"{horizon}. Keep that part until then, with a weight of 0"
        )
        return Comparison(past, "", change, obstacle)
    # A part that was left behind by place has no name, so it is known again by its rows.
    nameless = {h.fingerprint: name for name, h in past.parts.items() if isinstance(name, int)}
    parts = dict(past.parts)
    for name in names:
        if name not in parts and own[name].fingerprint in nameless:
            parts[name] = parts.pop(nameless.pop(own[name].fingerprint))
    return Comparison(dataclasses.replace(past, parts=parts), "", change)


def _compare_fixed(saved: Saved, schedule: Schedule, was_weighted: bool) -> Comparison:
    """For mix([Part, ...]), whose whole fingerprint says whether it differs."""
    if was_weighted:
        obstacle = "Go on with mix({name: source}, weights)"
        return Comparison(NO_PAST, "", "it had named parts, and here it has none", obstacle)
    for name, history in _histories(schedule, NO_PAST).items():
        if saved.past.parts.get(name, history).fingerprint != history.fingerprint:
            return Comparison(NO_PAST, f"part {name} is not the one that was saved")
    obstacle = "mix([Part, ...]) cannot change during a run, but mix({name: source}, weights) can"
    return Comparison(NO_PAST, "", "it has other parts, ratios, usage or constants", obstacle)


def _renamed(saved: Saved, names: Mapping[Name, Name]) -> Saved:
    parts = {names.get(name, name): history for name, history in saved.past.parts.items()}
    phases = tuple(
        phase._replace(weights=tuple((names.get(n, n), weight) for n, weight in phase.weights))
        for phase in saved.phases
    )
    return Saved(list(parts), dataclasses.replace(saved.past, parts=parts), phases)


def _other_parts(saved: Sequence[Name], here: Sequence[Name]) -> str:
    for verb, one, other in (("added", here, set(saved)), ("dropped", saved, set(here))):
        if found := [name for name in one if name not in other]:
            more = f" and {len(found) - 1} more were" if len(found) > 1 else " was"
            return f"part {found[0]!r}{more} {verb}"
    return "" if saved == here else "its parts are in another order"


def _other_weights(saved: Sequence[Phase], here: Sequence[Phase], position: int) -> str:
    if not (odd := set(_begun(saved, position)) ^ set(_begun(here, position))):
        return ""
    start = min(phase.start for phase in odd)
    was, now = (dict(_begun(phases, start + 1)[-1].weights) for phases in (saved, here))
    return f"from position {start}, the weights are {was!r:.200} saved but {now!r:.200} here"


def _changed(saved: Saved, schedule: Schedule, horizon: int) -> Past:
    """The past of a run whose mixture changes at `horizon`."""
    past, order = saved.past, schedule.order
    if not saved.phases:  # No row has come since the last change.
        return past
    turns, lanes = Turns(saved.names, saved.phases, past, order), order.lanes or 1
    if horizon == schedule.position:
        # A row that has had only some of its repeats counts as drawn. The next takes the others.
        held, start = saved.phases[:0], horizon // lanes // order.repeats * lanes
        counts = turns.counts(first_drawn(horizon, order))
    else:
        first = turns.phase_at(horizon // order.repeats - past.pool)
        held, start = saved.phases[first:], turns.starts[first]
        counts = turns.running(first).earlier
    rows = shown(saved.names, turns, past, order, horizon).tolist()
    parts = {
        name: past.parts[name]._replace(rows=total, counts=tuple(own) if any(own) else ())
        for name, total, own in zip(saved.names, rows, counts.tolist(), strict=True)
    }
    return Past({**past.parts, **parts}, horizon, start, held, past.pool)
