"""The `schedule` finding: a schedule that does not suit the `fit` that is about to run."""

import numpy as np

from slotviz.analysis.board import Board
from slotviz.loops.planning import Outlook
from slotviz.state.findings import Severity
from slotviz.state.text import counted

KIND = "schedule"
# Shares of the peak rate, and of the planned updates.
_SPENT, _SPENT_FOR, _FLOOR_BY, _FLAT = 0.01, 0.5, 0.1, 0.01
Verdict = tuple[str, Severity, int, str, str]  # A key, and the index of the update concerned.


def judge_plan(board: Board, outlook: Outlook) -> None:
    with np.errstate(all="ignore"):
        verdict = (
            _invalid(outlook)
            or _restarted(outlook, board.history.step)
            or _misfit(outlook, board.history.step)
        )
    if verdict and not (verdict[1] == "info" and board.get(KIND, verdict[0])):
        key, severity, index, message, advice = verdict
        position = int(outlook.plan.positions[index])
        message = message.replace("{step}", f"{board.history.step_at(position):,}")
        earlier = board.get(KIND, key)
        if earlier is None or earlier.severity == "info":
            board.post(KIND, severity, position, [], message, advice, key=key)


def _invalid(outlook: Outlook) -> Verdict | None:
    values = outlook.plan.values
    bad = ~np.isfinite(values) | (values < 0)
    if not bad.any():
        return None
    index = int(np.argmax(bad))
    message = f"{outlook.source} gives a learning rate of {values[index]:.3g} at step {{step}}."
    advice = "Keep it finite and at or above 0 over the whole run, from step 0 on."
    return "invalid", "error", index, message, advice


def _restarted(outlook: Outlook, step: int) -> Verdict | None:
    fit = outlook.fit
    expected = fit.epoch * fit.batches // outlook.accumulation
    varies = np.ptp(np.r_[outlook.plan.values, outlook.later]) > 0
    if not (outlook.follows_counter and fit.first_epoch and step < expected / 2 and varies):
        return None
    message = (
        f"fit resumes at initial_epoch={fit.first_epoch}, which would be step {expected:,}, but "
        f"the optimizer's counter reads {step:,}. So {outlook.source} starts again from there."
    )
    advice = "Restore the optimizer with the weights, or assign optimizer.iterations."
    return "restarted", "warning", 0, message, advice


def _misfit(outlook: Outlook, step: int) -> Verdict | None:
    values, fit, name = outlook.plan.values, outlook.fit, outlook.source
    done = outlook.plan.positions - outlook.plan.positions[0]
    updates, peak = int(done[-1]) + 1, float(np.nanmax(np.r_[values, outlook.earlier]))
    planned = f"{counted(updates, 'update')} ({counted(fit.epochs - fit.epoch, 'epoch')})"
    advice = "A schedule counts steps, not epochs: set its lengths from steps per epoch × epochs."
    if outlook.accumulation > 1 and outlook.follows_counter:
        advice = (
            f"With accumulation the schedule counts batches, {outlook.accumulation} for each "
            "update: multiply its lengths by that."
        )
    elif not outlook.follows_counter:
        advice = "Check the function against the number of epochs."
    # One epoch may be one of many calls, and early stopping plans more epochs than it runs.
    is_whole_run = fit.epochs - fit.epoch > 1 and not outlook.may_stop_early
    later_peak = np.nanmax(outlook.later, initial=0)

    spent = _tail(values <= _SPENT * peak)
    if not (peak or later_peak) or (
        peak and spent is not None and done[spent] <= _SPENT_FOR * updates
    ):
        spent = spent or 0
        if done[spent] or step == 0 or is_whole_run or not values.any():
            message = (
                f"{name} is down to {values[spent]:.3g} from a peak of {peak:.3g} at step "
                f"{{step}}, and no higher for {100 - 100 * done[spent] / updates:.0f} % of the "
                f"planned {planned}."
            )
            if not peak:
                message = f"{name} gives a learning rate of 0 for all of the planned {planned}."
            return (
                "spent",
                "info" if outlook.may_stop_early and done[spent] else "warning",
                spent,
                message,
                advice,
            )
    floor = _tail(values == values[-1])
    if floor and values[-1] < values[:floor].max() and done[floor] <= _FLOOR_BY * updates:
        is_last_stair = not len(outlook.later) or outlook.later.min() >= values[-1]
        if is_last_stair:
            message = (
                f"{name} reaches its floor of {values[-1]:.3g} at step {{step}}, after "
                f"{100 * done[floor] / updates:.2g} % of the planned {planned}."
            )
            return (
                "floor",
                "warning" if is_whole_run and not step else "info",
                floor,
                message,
                advice,
            )
    severity: Severity = "warning" if is_whole_run and not step else "info"
    advice = "Check its lengths, which count steps, against this plan."
    if (np.diff(values) >= 0).all() and values[-1] < later_peak / 2:
        message = (
            f"{name} is still warming up at the end of the planned {planned}: it reaches "
            f"{values[-1]:.3g} of {later_peak:.3g}."
        )
        return "warm-up", severity, len(values) - 1, message, advice
    if (
        np.ptp(values) < _FLAT * peak
        and len(outlook.later)
        and np.ptp(outlook.later) > _FLAT * peak
        and not step
    ):
        message = (
            f"{name} is flat at {values[0]:.3g} over the planned {planned}; it changes only later."
        )
        return "flat", severity, 0, message, advice
    return None


def _tail(holds: np.ndarray) -> int | None:
    """The index from which it holds to the end."""
    return int(np.max(np.flatnonzero(~holds), initial=-1)) + 1 if holds[-1] else None
