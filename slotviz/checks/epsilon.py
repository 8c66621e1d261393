"""Saying why two rules that agree on ordinary gradients part on tiny ones.

An adaptive rule's first step has the size a·|g| / (|g| + e), or a·|g| / √(g² + e²) with epsilon
inside the root. Fitting that to the step taken measures e, and comparing e with the optimizer's
settings shows where its epsilon sits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slotviz.checks.gaps import WEIGHTS
from slotviz.checks.settings import Settings
from slotviz.checks.trial import START, State
from slotviz.state.layout import Array

_GENERAL = (
    "A gap that only tiny gradients show comes from an absolute constant, most often epsilon.",
    "Compare their epsilons, and where each adds it.",
)


class Placement(NamedTuple):
    effect: float  # The size of gradient that it outweighs, at the first step.
    words: str


def explain_tiny_gap(
    sides: Sequence[tuple[str, Settings, State]], gradients: Sequence[Array]
) -> tuple[str, str]:
    """The cause and the advice. Each side has its name, settings and state after one step."""
    ours, theirs = (_placement(chosen, state, gradients[0]) for _, chosen, state in sides)
    if ours is None or theirs is None or math.isclose(ours.effect, theirs.effect, rel_tol=0.02):
        return _GENERAL
    same_place = ours.words.partition(")")[2] == theirs.words.partition(")")[2]
    cause = (
        f"The cause is {'the size of epsilon' if same_place else 'where epsilon sits'}. "
        f"{sides[0][0]} {ours.words}, so at the first step it weighs as much as a gradient of "
        f"{ours.effect:.2g}. {sides[1][0]} {theirs.words}: {theirs.effect:.2g}."
    )
    if same_place:
        return cause, "Give both the same epsilon."
    return cause, (
        "Both forms are in use, and they differ only where gradients are that small. To match, "
        "move epsilon: no other value of it does so at every step."
    )


def _placement(chosen: Settings, state: State, gradient: Array) -> Placement | None:
    numbers = {str(key): value for key, value in chosen.items() if isinstance(value, float)}
    epsilons = [value for name, value in numbers.items() if "eps" in name.lower() and value > 0]
    decays = [value for value in numbers.values() if 0.5 <= value < 1]
    steps = np.abs(state[WEIGHTS[0]] - START[0]).ravel()
    for power, where in ((1, "to the root of"), (2, "inside the root, to")):
        if not (effect := _fitted(steps, np.abs(gradient.astype(float)).ravel(), power)):
            continue
        for epsilon in epsilons:
            adds = f"adds epsilon ({epsilon:.3g}) {where}"
            if math.isclose(effect**power, epsilon, rel_tol=0.03):
                return Placement(effect, f"{adds} the bias-corrected second moment")
            for decay in decays:
                if math.isclose(
                    effect, (epsilon ** (2 / power) / (1 - decay)) ** 0.5, rel_tol=0.03
                ):
                    return Placement(effect, f"{adds} the second moment before any bias correction")
    return None


def _fitted(steps: Array, sizes: Array, power: int) -> float | None:
    """e, if the steps follow this form: then step^−p is a straight line in |g|^−p."""
    if not (np.isfinite(steps).all() and steps.all()):
        return None
    x, y = (sizes / sizes.max()) ** -power, steps**-power
    slope, offset = np.polyfit(x, y, 1)
    fits = np.allclose(slope * x + offset, y, rtol=2e-3, atol=0)
    return (
        float((slope / offset) ** (1 / power) * sizes.max())
        if fits and slope * offset > 0
        else None
    )
