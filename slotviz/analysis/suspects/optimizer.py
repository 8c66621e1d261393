"""Causes that lie in the optimizer: its learning rate and its momentum."""

import numpy as np

from slotviz.analysis import advice
from slotviz.analysis.suspects.case import Case, Cause
from slotviz.core.rates import SCHEDULE, authors
from slotviz.core.series import GRAD_NORM, LEARNING_RATE, SeriesKey
from slotviz.core.text import plain


def far_too_high_rate(case: Case) -> Cause | None:
    return _high_rate(case) if (case.rate_against_usual() or 0) >= 40 and case.suffers() else None


def high_rate(case: Case) -> Cause | None:
    is_high = (case.rate_against_usual() or 0) >= 8 and case.steps and case.steps[0] > 0.1
    is_high = is_high or (case.steps and case.steps[0] > 1 and case.outcome.is_stuck)
    return _high_rate(case) if is_high and case.suffers(0.1) else None


def _high_rate(case: Case) -> Cause:
    rate, name = advice.peak_rate(case.history), advice.optimizer_name(case.history)
    usual = advice.usual_rate(case.history)
    fact = "The learning rate is too high"
    rates = case.history.points(SeriesKey(LEARNING_RATE), case.history.segments[-1].start)
    verb = "reached" if len(rates) and np.ptp(rates["value"]) else "is"
    if rate and usual:
        fact += f": it {verb} {rate:.3g}, where {usual:g} is usual for {name}"
    if case.steps:
        fact += (
            f". One update has changed a typical layer by {plain(case.steps[0], 2)} times its size"
        )
    text = advice.other_rate(case.history, rate, is_too_high=True)
    text += advice.longer_warm_up(case.history)
    return Cause("step-size", fact, text, same_as=("step-size", "diverged"))


def far_too_low_rate(case: Case) -> Cause | None:
    ratio = case.rate_against_usual()
    is_low = ratio is not None and 0 < ratio <= 0.02 and case.has_hardly_moved(0.3)
    return _low_rate(case) if is_low and case.outcome.is_poor() else None


def low_rate(case: Case) -> Cause | None:
    outcome = case.outcome
    is_slow = outcome.is_stuck or (outcome.is_poor(0.25) and outcome.skill is not None)
    is_slow = is_slow and outcome.is_supervised and outcome.updates >= 100
    return _low_rate(case) if is_slow and case.has_hardly_moved(0.1) else None


def _low_rate(case: Case) -> Cause:
    rate, usual = advice.peak_rate(case.history), advice.usual_rate(case.history)
    name, step = advice.optimizer_name(case.history), case.steps[1] if case.steps else 0
    fact = (
        f"The learning rate{f' of {rate:.3g}' if rate else ''} is too low for a run of this "
        f"length: an update changes a typical layer by {plain(step, 1)} of its size"
    )
    text = advice.other_rate(case.history, rate, is_too_high=False)
    if name in advice.PLAIN_OPTIMIZERS and rate and usual and rate >= usual / 2:
        text += " Or use Adam, or train for longer."
    return Cause("step-size", fact, text, same_as=("step-size",))


def spent_rate(case: Case) -> Cause | None:
    history, outcome = case.history, case.outcome
    points = history.points_called(LEARNING_RATE, history.segments[-1].start)
    rates = points["value"]
    alive = np.flatnonzero(rates > rates.max(initial=0) / 50)
    if not len(alive) or alive[-1] > 0.4 * len(rates) or not outcome.is_poor(0.8):
        return None
    end = points["position"][alive[-1] + 1 :][:1]
    by = next(iter(authors(history.rate_causes, LEARNING_RATE, end - 1, end)), "")
    fact = (
        f"The learning rate ran out early: {f'{by} took it' if by else 'it went'} from "
        f"{rates.max():.3g} to {rates[alive[-1] + 1]:.3g} by step {history.step_at(end[0]):,}, and "
        f"it is now {rates[-1]:.3g}"
    )
    text = "Let it decay more slowly. A schedule counts steps, and not epochs."
    if by not in ("", SCHEDULE):
        text = f"Check what {by} watches, and by how much it cuts the rate each time."
    return Cause("schedule", fact, text)


def uncleared_gradients(case: Case) -> Cause | None:
    """Their sum grows at every update, long before the loss does."""
    history, start = case.history, case.history.segments[-1].start
    norms = history.points(SeriesKey(GRAD_NORM), start)["value"][:8]
    losses = history.losses(start)["value"][:8]
    if min(len(norms), len(losses)) < 8 or history.epochs or not case.suffers():
        return None
    is_summed = (np.diff(norms) > 0).all() and 2.5 < norms[-1] / norms[0] < 10
    if not is_summed or losses.max() > 1.2 * losses[0]:
        return None
    fact = (
        f"The gradient's norm grew at each of the first updates, from {plain(norms[0])} to "
        f"{plain(norms[-1])}, as it does where gradients are added up and never cleared"
    )
    return Cause("step-size", fact, "Set the accumulated gradients to zero after each update.")


def heavy_momentum(case: Case) -> Cause | None:
    values = ((name, advice.setting(case.history, name) or 0) for name in ("momentum", "beta_1"))
    name, value = max(values, key=lambda each: each[1])
    if value < 0.985 or not case.suffers(0.6):
        return None
    fact = f"With {name}={value:g}, old gradients hardly fade, so the weights overshoot and swing"
    return Cause("step-size", fact, f"Use {name}=0.9.")
