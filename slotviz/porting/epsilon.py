"""Saying why two rules that agree on ordinary gradients part on tiny ones.

An adaptive rule's first step has the size a·|g| / (|g| + e), or a·|g| / √(g² + e²) with epsilon
inside the root. A step on ordinary gradients gives a, and one on tiny gradients then gives e.
Comparing e with the optimizer's settings shows where its epsilon sits.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.text import plain
from slotviz.porting.gaps import WEIGHTS
from slotviz.porting.settings import Settings
from slotviz.porting.trial import START, State

_CLOSE = 0.03
_GENERAL = (
    "A gap that only tiny gradients show comes from an absolute constant, most often epsilon.",
    "Compare their epsilons, and where each adds it.",
)


class FirstSteps(NamedTuple):
    """One side's state after one step on ordinary gradients, and on the tiny ones."""

    name: str
    settings: Settings
    ordinary: State
    tiny: State


class _Placement(NamedTuple):
    """One place in which a rule can put epsilon, and what that does to the step."""

    epsilon: float
    where: str
    effect: float  # The size of gradient that it weighs as much as, at the first step.

    def __str__(self) -> str:
        return f"adds epsilon ({self.epsilon:.3g}) {self.where}"


def explain_tiny_gap(sides: Sequence[FirstSteps], gradient: Array) -> tuple[str, str]:
    """The cause and the advice. `gradient` is the first variable's tiny one."""
    ours, theirs = (_placement(side, gradient) for side in sides)
    if ours is None or theirs is None or math.isclose(ours.effect, theirs.effect, rel_tol=_CLOSE):
        return _GENERAL
    same_place = ours.where == theirs.where
    cause = (
        f"The cause is {'the size of epsilon' if same_place else 'where epsilon sits'}: "
        f"{sides[0].name} {ours}, while {sides[1].name} {theirs}. At the first step it weighs as "
        f"much as a gradient of {plain(ours.effect, 2)} in one, and of {plain(theirs.effect, 2)} "
        "in the other."
    )
    if same_place:
        return cause, "Give both the same epsilon."
    return (
        cause,
        "Both forms are in use. To match at every step, add epsilon in the same place in both.",
    )


def _placement(side: FirstSteps, gradient: Array) -> _Placement | None:
    numbers = {str(key): value for key, value in side.settings.items() if isinstance(value, float)}
    epsilons = [value for name, value in numbers.items() if "eps" in name.lower() and value > 0]
    # What the second moment is of g², after one step: all of it if corrected, else 1 − β₂.
    shares = {1.0: "the bias-corrected second moment"} | {
        1 - decay: "the second moment before any bias correction"
        for decay in numbers.values()
        if 0.5 <= decay < 1
    }
    full, small = (np.abs(state[WEIGHTS[0]] - START[0]) for state in (side.ordinary, side.tiny))
    for power, place in ((1, "to the root of"), (2, "inside the root, to")):
        with np.errstate(all="ignore"):
            measured = np.abs(gradient) * ((full / small) ** power - 1) ** (1 / power)
        for epsilon, (share, moment) in itertools.product(epsilons, shares.items()):
            effect = epsilon ** (1 / power) / math.sqrt(share)
            if np.allclose(measured, effect, rtol=_CLOSE, atol=0):
                return _Placement(epsilon, f"{place} {moment}", effect)
    return None
