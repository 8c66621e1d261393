"""The `schedule` finding: a schedule that does not suit the `fit` that is about to run."""

from typing import NamedTuple

import numpy as np

from slotviz.analysis.board import Board
from slotviz.core.findings import Severity
from slotviz.core.rates import Outlook
from slotviz.core.text import counted, plain
from slotviz.numerics.landmarks import landmarks

KIND = "schedule"
# Shares of the planned updates, and of the peak rate.
_SPENT_FOR, _FLOOR_BY, _FLAT, _UNDECAYED = 0.65, 0.1, 0.01, 0.95
_CHECK_LENGTHS = "Check that its lengths, which count steps, fit the length of this run."


class _Verdict(NamedTuple):
    """One way in which a schedule does not suit its run."""

    severity: Severity
    point: int  # Of the plan.
    message: str
    advice: str


def judge_plan(board: Board, outlook: Outlook) -> None:
    """Only the first misfit is told, and each kind of misfit once."""
    judge = _Judge(outlook, board.history.step)
    checks = (
        *(judge.invalid, judge.restarted, judge.spent, judge.floor),
        *(judge.warming, judge.flat, judge.late),
    )
    with np.errstate(all="ignore"):
        verdicts = ((check.__name__, check()) for check in checks)
        key, verdict = next((each for each in verdicts if each[1]), ("", None))
    earlier = board.get(KIND, key)
    if verdict and (earlier is None or earlier.severity == "info" != verdict.severity):
        position = int(outlook.plan.positions[verdict.point])
        board.post(KIND, verdict.severity, position, [], verdict.message, verdict.advice, key=key)


class _Judge:
    """The checks of a plan. Each method looks for one kind of misfit."""

    def __init__(self, outlook: Outlook, step: int) -> None:
        self._outlook, self._step = outlook, step
        self._name, self._fit, self._rates = outlook.source, outlook.fit, outlook.plan.values
        self._done = outlook.plan.positions - outlook.plan.positions[0]
        self._updates, epochs = int(self._done[-1]) + 1, self._fit.epochs - self._fit.epoch
        self._planned = (
            f"the planned {counted(self._updates, 'update')} ({counted(epochs, 'epoch')})"
        )
        self._marks = landmarks(self._rates, outlook.earlier)
        self._peak = self._marks.peak
        self._later_peak = np.fmax.reduce(outlook.later, initial=0)
        # One epoch may be one of many calls, and early stopping plans more than it runs.
        self._is_whole_run = epochs > 1 and not self._fit.may_stop_early
        self._severity: Severity = "warning" if self._is_whole_run else "info"
        self._is_start = step <= 2 * self._fit.batches * (self._fit.epoch > self._fit.first_epoch)

    def invalid(self) -> _Verdict | None:
        if (point := self._marks.invalid) is not None:
            message = f"{self._name} gives a learning rate of {self._at(point)}."
            return _Verdict("error", point, message, "Keep it finite and at or above 0 throughout.")
        return None

    def restarted(self) -> _Verdict | None:
        fit, outlook = self._fit, self._outlook
        expected = fit.epoch * fit.batches // outlook.accumulation
        varies = np.ptp(np.r_[self._rates, outlook.later]) > 0
        if not (
            outlook.follows_counter and fit.first_epoch and self._step < expected / 2 and varies
        ):
            return None
        message = (
            f"fit resumes at initial_epoch={fit.first_epoch}, which would be step {expected:,}, "
            f"but the optimizer's counter reads {self._step:,}. So {self._name} starts from there."
        )
        advice = "Restore the optimizer with the weights, or assign optimizer.iterations."
        return _Verdict("warning", 0, message, advice)

    def spent(self) -> _Verdict | None:
        if not self._rates.any() and (self._peak or not self._later_peak):
            message = f"{self._name} gives a learning rate of 0 for all of {self._planned}."
            # A callback's first epoch may be the start of a warm-up.
            severity: Severity = "warning" if self._outlook.follows_counter else self._severity
            return _Verdict(severity, 0, message, self._advice())
        point = self._marks.spent
        if point is None or not self._peak or self._share(point) > _SPENT_FOR:
            return None
        message = (
            f"{self._name} is down from {self._peak:.3g} to {self._at(point)}, and stays that low "
            f"for {100 - 100 * self._done[point] / self._updates:.0f} % of {self._planned}."
        )
        severity = "info" if self._fit.may_stop_early else "warning"
        return _Verdict(severity, point, message, self._advice())

    def floor(self) -> _Verdict | None:
        rates, point = self._rates, self._marks.floor
        if not point or rates[-1] >= rates[:point].max() or self._share(point) > _FLOOR_BY:
            return None
        if (self._outlook.later < rates[-1]).any():
            return None  # It is only a stair.
        message = (
            f"{self._name} reaches its floor of {self._at(point)}, after "
            f"{plain(100 * self._done[point] / self._updates, 2)} % of {self._planned}."
        )
        return _Verdict(self._severity, point, message, self._advice())

    def warming(self) -> _Verdict | None:
        rates = self._rates
        if not self._is_start or (np.diff(rates) < 0).any() or rates[-1] >= self._later_peak / 2:
            return None
        message = (
            f"{self._name} is still warming up at the end of {self._planned}: it reaches "
            f"{rates[-1]:.3g} of {self._later_peak:.3g}."
        )
        return _Verdict(self._severity, len(rates) - 1, message, _CHECK_LENGTHS)

    def flat(self) -> _Verdict | None:
        ever = np.ptp(np.r_[self._rates, self._outlook.later])
        if not (self._is_start and np.ptp(self._rates) < _FLAT * self._peak < ever):
            return None
        message = (
            f"{self._name} is flat at {self._rates[0]:.3g} over {self._planned}, and changes only "
            "later."
        )
        return _Verdict(self._severity, 0, message, _CHECK_LENGTHS)

    def late(self) -> _Verdict | None:
        rates, later = self._rates, self._outlook.later
        decays = len(later) and later.min() < self._peak / 2
        if not (self._is_start and decays and 0 < _UNDECAYED * self._peak < rates[-1] < self._peak):
            return None
        message = (
            f"{self._name} is still at {100 * rates[-1] / self._peak:.0f} % of its peak at the end "
            f"of {self._planned}, and decays only after that."
        )
        advice = f"Set its length to that of the run, as with decay_steps={self._updates}."
        return _Verdict(self._severity, len(rates) - 1, message, advice)

    def _at(self, point: int) -> str:
        return f"{self._rates[point]:.3g} at step {self._step + self._done[point]:,}"

    def _share(self, point: int) -> float:
        """Of all training up to the plan's end, since a resumed run may well be nearly done."""
        return (self._step + self._done[point]) / (self._step + self._updates)

    def _advice(self) -> str:
        if not self._outlook.follows_counter:
            return "Check the function against the number of epochs."
        if (each := self._outlook.accumulation) > 1:
            return f"With accumulation a schedule counts batches: multiply its lengths by {each}."
        return "A schedule counts steps, not epochs: set its lengths from steps per epoch × epochs."
