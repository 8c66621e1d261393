"""The `not-learning` finding, and the search for the root cause of a run that suffers."""

import numpy as np

from slotviz.analysis import advice
from slotviz.analysis.board import ROOT
from slotviz.analysis.first_weights import FirstWeights
from slotviz.analysis.outcome import FAIR, Outcome, outcome_of
from slotviz.analysis.rules.nonfinite import bad_data
from slotviz.analysis.rules.rule import Rule, median
from slotviz.analysis.suspects import lineup
from slotviz.analysis.suspects.case import Case, Cause
from slotviz.core.layout import Array
from slotviz.numerics.reading import Reading
from slotviz.numerics.roster import Roster
from slotviz.numerics.summary import RMS

KIND = "not-learning"
_HUGE_LOSS = 1e4
_SEARCHES = 8  # For a cause, while a run that is doing well doubles its length.
_SYMPTOMS = ("dead-units", "step-size", "vanishing", "skipped-steps", "epsilon")
# Findings that are a cause in themselves, so that no vaguer one is looked for.
_CAUSES = (
    *("loss-setup", "no-updates", "schedule", "lr-mismatch", "clipping", "precision", "epsilon"),
    *("weight-decay", "state-reset", "not-training", "spike"),
)


class Learning(Rule):
    """The rule for a model that does no better than a constant. It runs last, and names the
    likeliest reason for whatever the other rules have found."""

    reads_nonfinite_state = True

    def prepare(self) -> None:
        self._weights = FirstWeights(())
        # The first size of each of this roster's weights, or 0.
        self._first: tuple[FirstWeights, Roster, Array] | None = None
        self._steps: tuple[float, float] | None = None
        self._shrinkage, self._fair_at = 1.0, -1
        self._idle: tuple[str, ...] = ()
        self._posted: Cause | None = None
        self._cleared: tuple[object, int] = None, 0  # When no cause was last found, and until when.

    def judge(self, reading: Reading) -> None:
        history, board = self.history, self.board
        if history.is_untrained or not self._weights.stats:  # A load may have replaced them.
            self._weights = FirstWeights.of(history)
        if history.is_untrained:
            return
        self._measure(reading)
        # What was fair at the end of one `fit` stays so when the next begins.
        outcome = outcome_of(history, reading.is_last or self._fair_at >= 0)
        self._fair_at = reading.position if outcome.is_fair else -1
        blew_up = board.warns("diverged") or (board.warns("nonfinite") and self._has_grown())
        if board.warns("nonfinite") and (bad_data(history) or not blew_up):
            return  # A NaN out of the blue has its own cause, and spoils all later evidence.
        is_ailing = any(board.warns(kind, leaving_out=ROOT) for kind in _SYMPTOMS)
        case = Case(
            history,
            outcome,
            self._weights,
            blew_up,
            is_ailing,
            self._steps,
            self._shrinkage,
            self._idle,
        )
        cause = None if self._is_still_clear(case, reading) else self._find_cause(case)
        if self._posted and (cause is None or cause.kind != self._posted.kind):
            board.withdraw(self._posted.kind, ROOT)
        self._posted = cause
        if cause:
            message = f"{cause.fact}.{self._consequence(case, cause)}"
            where = history.segments[-1].start, cause.variables, message, cause.advice
            board.post(cause.kind, cause.severity, *where, key=ROOT)
        is_told = cause is not None and cause.severity != "info"
        if self._is_failing(outcome) and not is_told:
            earlier = board.get(KIND)
            position = earlier._evidence.position if earlier and earlier._evidence else None
            message = f"The model is not learning: {outcome.sentence()}."
            board.post(
                KIND, "warning", position or reading.position, [], message, self._advice(case)
            )
        else:
            board.withdraw(KIND)

    def _is_still_clear(self, case: Case, reading: Reading) -> bool:
        """Whether a frame can do without the search for a cause, which takes longer than all else
        in it: the run is doing well, and a search with the same facts has lately found none."""
        facts = case.history.setup, case.idle_statistics, self.board.standing()
        is_well = self._posted is None and not (case.suffers(0.85) or case.is_ailing)
        is_routine = reading.is_framed and reading.updates and not reading.is_last
        if (
            is_well
            and is_routine
            and facts == self._cleared[0]
            and reading.position < self._cleared[1]
        ):
            return True
        self._cleared = facts, reading.position + case.outcome.updates // _SEARCHES
        return False

    def _has_grown(self) -> bool:
        losses = self.history.losses(self.history.segments[-1].start)["value"]
        finite = np.abs(losses[np.isfinite(losses)])
        return len(finite) > 0 and bool(finite[-1] > min(_HUGE_LOSS, 10 * finite[0]))

    def _measure(self, reading: Reading) -> None:
        roster, measured = reading.roster, reading.measured
        if (
            self._first is None
            or self._first[0] is not self._weights
            or self._first[1] is not roster
        ):
            sizes = {variable.path: float(stats[RMS]) for variable, stats in self._weights.stats}
            self._first = self._weights, roster, np.array([sizes.get(p, 0) for p in roster.paths])
        first = self._first[2]
        layers = roster.matrices[np.logical_and(first, reading.is_finite)[roster.matrices]]
        self._shrinkage = median((measured.size / first)[layers]) if len(layers) else 1
        moving = roster.kept(_moving_variances)
        self._idle = tuple(roster.paths_at(moving[measured.size[moving] == 1]))
        if len(layers := layers[reading.known.update[layers]]):
            step = median((measured.update / first)[layers]) / reading.updates
            self._steps = max(step, self._steps[0] if self._steps else 0), step

    def _find_cause(self, case: Case) -> Cause | None:
        board = self.board
        is_explained = any(
            board.warns(kind, leaving_out=ROOT) for kind in _CAUSES if kind != "not-training"
        )
        is_explained |= any(board.get("not-training", key) for key in ("lacking", "parent"))
        is_misfit = board.warns("loss-setup", leaving_out=ROOT) or board.warns("no-updates")
        looked_for = (
            lineup.BESIDE_A_MISFIT
            if is_misfit
            else (*lineup.PLAIN, *(() if is_explained else lineup.OTHERS))
        )
        found = [each for suspect in looked_for if (each := suspect(case))]
        found = [each for each in found if each.kind not in self.history.muted]
        cause = min(found, key=lambda each: each.severity == "info", default=None)
        if cause is None or is_misfit:
            return cause and cause._replace(severity="info")
        return None if any(board.warns(kind, ROOT) for kind in cause.same_as) else cause

    def _consequence(self, case: Case, cause: Cause) -> str:
        if case.blew_up and cause.severity != "info":
            return " That is the likely reason why the loss blew up."
        if not case.outcome.is_poor():
            return ""
        sentence = case.outcome.sentence()
        return f" {sentence[0].upper()}{sentence[1:]}."

    def _is_failing(self, outcome: Outcome) -> bool:
        if outcome.recent is None and outcome.first is not None:
            return False  # The loss is not finite, which is another finding.
        if not outcome.is_stuck:
            return False
        if outcome.is_constant:
            return True
        if (
            outcome.skill is None
        ):  # With no baseline, only a model that has never learned is judged.
            first, recent = outcome.opening or 0, outcome.recent or 0
            is_flat = self._weights.stats and self._weights.are_fresh and recent > 0.97 * first
            return bool(outcome.is_supervised and is_flat and outcome.updates >= FAIR)
        has_moved = outcome.first and outcome.recent and outcome.recent < 0.97 * outcome.first
        return outcome.is_supervised and (outcome.updates >= FAIR or not has_moved)

    def _advice(self, case: Case) -> str:
        if case.outcome.is_constant or case.is_ailing:
            return (
                "Something between the inputs and the outputs lets nothing through. Look for dead "
                "or saturated units, and for a layer that pools or normalises the signal away."
            )
        if case.blew_up or self.board.warns("spike"):
            return (
                "The jump in the loss may have spoilt the weights. Mend what caused it, and go on "
                "from a state before it."
            )
        check = (
            "Check that inputs and labels were not shuffled separately, and that the inputs hold "
            "what the labels depend on."
        )
        if case.layers and not case.hidden:
            check += " With no hidden layer, the model can only learn a linear rule."
        if self._steps and self._steps[1] * case.outcome.updates > 0.1:
            return f"The weights do move, so the labels may not be predictable. {check}"
        rate = advice.peak_rate(self.history)
        return f"{advice.other_rate(self.history, rate, is_too_high=False)} {check}"


def _moving_variances(roster: Roster) -> Array:
    return np.flatnonzero(roster.where(lambda v, _: v.name == "moving_variance" and not v.frozen))
