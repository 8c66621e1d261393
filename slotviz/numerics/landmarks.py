"""The points of a sampled schedule that a finding may name, and finding them to the step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from slotviz.core.layout import Array

_SPENT = 0.0099  # Of the peak rate.
# A read costs more than the steps that it holds, so a gap is cut into many parts at once.
_PARTS, _MOST_ROUNDS = 16, 12  # Enough to take any gap of a 32-bit counter down to one step.


class Landmarks(NamedTuple):
    """The peak rate, and the indices from which the rates are first invalid, stay near zero, and
    stay at their last value."""

    peak: float
    invalid: int | None
    spent: int | None
    floor: int | None


def landmarks(rates: Array, earlier: Array | None = None) -> Landmarks:
    peak = np.fmax.reduce(rates if earlier is None else np.r_[rates, earlier])
    invalid = np.flatnonzero(~np.isfinite(rates) | (rates < 0))
    first_invalid = int(invalid[0]) if len(invalid) else None
    return Landmarks(peak, first_invalid, _tail(rates <= _SPENT * peak), _tail(rates == rates[-1]))


def sharpened(
    read: Callable[[Array], Array], steps: Array, earlier: Array | None = None
) -> tuple[Array, Array]:
    """Steps and their rates, with more steps wherever a landmark lay between two."""
    rates = read(steps)
    for _ in range(_MOST_ROUNDS):
        top = int(np.argmax(np.where(np.isnan(rates), -np.inf, rates)))
        marks = landmarks(rates, earlier)
        ends = (top, top + 1, marks.invalid, marks.spent, marks.floor)
        gaps = {(int(steps[end - 1]), int(steps[end])) for end in ends if end and end < len(steps)}
        cuts = {a + (b - a) * part // _PARTS for a, b in gaps for part in range(_PARTS)}
        if not (cuts := cuts.difference(a for a, _ in gaps)):
            break
        between = np.array(sorted(cuts))
        at = np.searchsorted(steps, between)
        steps, rates = np.insert(steps, at, between), np.insert(rates, at, read(between))
    return steps, rates


def _tail(holds: Array) -> int | None:
    """The index from which it holds to the end."""
    return int(np.max(np.flatnonzero(~holds), initial=-1)) + 1 if holds[-1] else None
