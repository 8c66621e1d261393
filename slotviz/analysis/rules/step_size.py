"""The `step-size` finding: updates that stay far too large, or too small, for the weights."""

import numpy as np

from slotviz.analysis.advice import longer_warm_up, other_rate, usual_rate
from slotviz.analysis.rules.rule import Rule, Streak, median
from slotviz.core.rates import SCHEDULE, USER_CODE
from slotviz.core.series import GRAD_NORM, SeriesKey
from slotviz.core.text import plain
from slotviz.numerics.derived import RATIO
from slotviz.numerics.reading import Reading
from slotviz.numerics.roster import Roster

KIND = "step-size"
# Shares of the weights' rms. The first updates of a healthy run are its largest.
_LARGE_EARLY, _LARGE, _EARLY, _SMALL = 0.5, 0.1, 100, 1e-6
_READINGS = 3


class StepSize(Rule):
    """The rule for updates that stay far too large or too small."""

    def prepare(self) -> None:
        self._roster: Roster | None = None
        self._first_sizes = np.zeros(0)  # NaN until a weight's first update is seen.
        self._large, self._small = Streak(), Streak()
        self._rate: float | None = None

    def judge(self, reading: Reading) -> None:
        if not reading.updates:
            return
        roster, measured, early = reading.roster, reading.measured, reading.step < _EARLY
        layers = roster.matrices[reading.known.update[roster.matrices]]
        # Huge steps inflate the weights, which would then hide them.
        firsts = roster.carried(self._roster, self._first_sizes, np.nan).copy()
        unseen = layers[np.isnan(firsts[layers])]
        firsts[unseen] = measured.size_before[unseen]
        self._roster, self._first_sizes = roster, firsts
        layers = layers[np.logical_and(firsts, measured.size_before)[layers]]
        if not len(layers):
            return
        shares = (measured.update / (firsts if early else measured.size_before))[layers]
        ranks = (-shares).argsort(kind="stable")
        order = layers[ranks]
        # Of several optimizers, the one whose steps are largest.
        rates = (reading.rates[kind] for kind in dict.fromkeys(roster.kinds[order].tolist()))
        rate = next((each for each in rates if each is not None), None)
        at_rate = "" if rate is None else f" at a learning rate of {rate:.3g}"
        usual = f"{at_rate}. About 0.001 times its size is usual."

        typical = median(shares) / reading.updates
        is_large = typical > (_LARGE_EARLY if early else _LARGE)
        is_large = is_large and not (early and self._is_on_its_way(reading))
        if self._large.add(reading, is_large) >= _READINGS and not self.board.get(KIND, "large"):
            message = (
                f"Updates are too large{self.since(self._large.start)}: each one changes a typical "
                f"layer by {plain(typical, 2)} times its {'first ' * early}size{usual}"
            )
            advice = other_rate(self.history, rate, is_too_high=True) + longer_warm_up(self.history)
            self._post("large", self._large, roster.paths_at(order), message, advice)

        largest = float(shares[ranks[0]])
        if self._is_stuck(reading, largest, rate) and not self.board.get(KIND, "small"):
            how = f"by more than {plain(largest, 2)} of its size{usual}" if largest else "at all."
            message = (
                f"Updates are too small{self.since(self._small.start)}: none changes a layer {how}"
            )
            advice = self._advice_for_small(rate)
            self._post("small", self._small, roster.paths_at(order), message, advice)

    def _advice_for_small(self, rate: float | None) -> str:
        norms = self.history.points(SeriesKey(GRAD_NORM), self._small.start)["value"]
        if len(norms) and not norms.any():
            return (
                "The gradient is exactly 0, so no learning rate would help. Look for an output "
                "that is constant or saturated, and for rounding, argmax or a cast in the loss."
            )
        usual = usual_rate(self.history)
        if len(norms) and rate and usual and rate >= usual / 10:
            return (
                f"The rate is usual, but the gradient's norm is only {plain(norms[-1], 2)}. Check "
                "the scale of the loss, and look for saturated units."
            )
        return other_rate(self.history, rate, is_too_high=False)

    def _is_on_its_way(self, reading: Reading) -> bool:
        """Plain steps towards far targets are large too, but do not lift the loss."""
        if not all(
            v.formula and v.formula.family in ("sgd", "momentum") for v in reading.matrices()
        ):
            return False
        losses = self.history.losses(self.history.segments[-1].start)["value"]
        if len(losses):
            return bool(losses.max() < 2 * losses[0])
        return any((each.update or 0) < _LARGE_EARLY * each.size for each in reading.matrices())

    def _is_stuck(self, reading: Reading, largest: float, rate: float | None) -> bool:
        """Small steps are right in a warm-up, and after a decay or convergence. So they count only
        from the start of training, or of a `fit` that begins at a far lower rate."""
        before, self._rate = self._rate, rate
        was_cut = rate is not None and before is not None and rate < before / 100
        if was_cut and reading.position - reading.updates == self.resumed_at:
            self._small = Streak()
        is_first_stretch = not self._small.was_broken and self._small.start >= self.resumed_at
        if not self._small.add(reading, largest < _SMALL) and is_first_stretch:
            self.board.withdraw(KIND, "small")  # It was a warm-up in stairs.
        is_rising = rate is not None and before is not None and rate > before
        is_excused = is_rising or self._small.was_broken or self._may_be_meant(rate)
        return self._small.length >= _READINGS and not is_excused

    def _may_be_meant(self, rate: float | None) -> bool:
        history, start = self.history, self.history.segments[-1].start
        if history.step_at(self._small.start) and (rate is None or rate > _SMALL):
            return True  # It was trained before, and may have converged.
        if history.plan and rate is not None and history.plan.values.max() > 10 * rate:
            return history.position <= history.plan.positions[history.plan.values.argmax()]
        # A callback's warm-up goes by epochs.
        is_set = rate == 0 or any(
            cause.by not in (USER_CODE, SCHEDULE) for cause in history.rate_causes
        )
        return is_set and sum(position >= start for position, _ in history.epochs) == 1

    def _post(self, key: str, streak: Streak, paths: list[str], message: str, advice: str) -> None:
        self.board.post(
            KIND, "warning", streak.start, paths, message, advice, key=key, quantity=RATIO
        )
