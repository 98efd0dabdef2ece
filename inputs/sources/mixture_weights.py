"""A weighted mixture's `weights`, checked and rounded. docs/reference/mixtures.md restates this."""

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.seeds import MAX_POSITION

TOTAL = 10_000  # Part of the order. It is also the most parts, since none is rounded to 0.
MAX_PHASES = 10_000
MAX_WEIGHTS = 2**22  # parts times phases

Weights = Mapping[str, float] | Mapping[int, Mapping[str, float]]


def phases_of(names: Sequence[str], weights: Any) -> dict[int, dict[str, int]]:
    """{first position: {name: whole weight}}, by ascending position."""
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError(
            f"weights must be {{name: number}}, such as {{{names[0]!r}: 0.9, ...}}, or "
            f"{{first position: {{name: number}}}}, not {weights!r:.100}."
        )
    if not all(isinstance(phase, Mapping) for phase in weights.values()):
        weights = {0: weights}
    if len(names) > TOTAL or len(weights) > min(MAX_PHASES, MAX_WEIGHTS // len(names)):
        raise ValueError(
            f"This mixture has {len(names)} parts and {len(weights)} phases. The limits are "
            f"{TOTAL} parts, {MAX_PHASES} phases and {MAX_WEIGHTS} weights in all. Join some "
            "parts with concat, or change the weights less often."
        )
    phases = {
        integer("A phase's first position", start, 0, MAX_POSITION): phase
        for start, phase in weights.items()
    }
    if 0 not in phases:
        raise ValueError(f"weights begin at position {min(phases)}. Give some for position 0.")
    return {start: _rounded(_exact(names, phases[start], start)) for start in sorted(phases)}


def _exact(names: Sequence[str], weights: Mapping[Any, Any], start: int) -> dict[str, int]:
    """Whole numbers in the proportions that are written: 0.1 is one tenth."""
    where, known = f"The weights from position {start}" if start else "The weights", set(names)
    if unknown := [name for name in weights if name not in known]:
        raise ValueError(
            f"{where} name {unknown[0]!r}, which is not a part. Use the names {names!r:.300}."
        )
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"{where} lack {missing[0]!r}. Give every part one, which may be 0.")
    for name, weight in weights.items():
        real = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not real or not 0 <= weight < math.inf:
            raise ValueError(f"{where} give {name!r} {weight!r}. Use a finite number of 0 or more.")
    if not any(weights.values()):
        raise ValueError(f"{where} are all 0, so no row could come. Make one positive.")
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    return {name: int(weight * scale) for name, weight in exact.items()}


def _rounded(weights: dict[str, int]) -> dict[str, int]:
    """By largest remainder. Parts that would get 0 get 1, and the others share the rest anew."""
    rounded, left = dict.fromkeys(weights, 0), TOTAL
    names = sorted(name for name in weights if weights[name])
    while True:
        total = sum(weights[name] for name in names)
        shares = {name: weights[name] * left // total for name in names}
        by_remainder = sorted(names, key=lambda name: -(weights[name] * left % total))
        for name in by_remainder[: left - sum(shares.values())]:
            shares[name] += 1
        rounded |= {name: share or 1 for name, share in shares.items()}
        if all(shares.values()):
            return rounded
        names = [name for name in names if shares[name]]
        left -= len(shares) - len(names)
