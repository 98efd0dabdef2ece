"""Finds a part of mix([Part, ...]) whose turns always miss some rank's slice of a step."""

import math

import numpy as np

from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.runtime.schedule import Schedule, Slices
from towerfeed.inputs.sampling.mixture_cycles import by_midpoints
from towerfeed.inputs.sampling.mixture_turns import NO_PAST, is_weighted, phases_of


def warn_of_pinned_parts(schedule: Schedule, slices: Slices) -> None:
    source, order, size = schedule.source, schedule.order, schedule.batch_size
    if len(slices.mine) == slices.count or not source.mixture_parts or is_weighted(source):
        return
    if order.span or order.sampler or size % slices.count:  # No cycle places the rows.
        return
    names, ratios = zip(*phases_of(source, NO_PAST)[0].weights, strict=True)
    owners, lanes, repeats = by_midpoints(ratios).owners, order.lanes or 1, order.repeats
    # Over the steps, one place of a step meets all of the cycle's that equal it modulo `period`.
    period = math.gcd(size // lanes, len(owners) * repeats)
    met = (schedule.positions(0, 1, np.arange(size)) // lanes % period).reshape(slices.count, -1)
    for number, name in enumerate(names):
        own, turns = np.zeros(period, bool), np.flatnonzero(owners == number)
        for again in range(min(repeats, period)):
            own[(turns * repeats + again) % period] = True
        if len(missed := np.flatnonzero(~own[met].any(1))):
            warn(
                f"This mixture's cycle pins part {name} to some of the {slices.count} ranks or "
                f"devices: number {missed[0]} never gets a row of it. mix({{name: source}}, "
                "weights) starts each cycle at another turn, so that all get every part."
            )
            return
