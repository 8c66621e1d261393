"""The `state-reset` finding: slots and counter that disagree on how far training is."""

from functools import partial

import numpy as np

from slotviz.analysis.rules.rule import Rule, named
from slotviz.core.formula import BIAS_CORRECTED
from slotviz.core.layout import Array
from slotviz.core.text import plain
from slotviz.numerics.reading import Reading, Vitals
from slotviz.numerics.roster import Roster

KIND = "state-reset"
_UNDER_WAY = 20
_RESTORE_BOTH = (
    "Restore the slots and the counter together, into a built optimizer, or start with a new "
    "optimizer."
)


class StateReset(Rule):
    """The rule for slots that were reset without their counter, or the reverse."""

    def prepare(self) -> None:
        # The mean of each weight's second moment at the latest reading, or 0.
        self._roster: Roster | None = None
        self._read_at, self._squares = 0, np.zeros(0)
        self._is_deliberate = False
        self._were_fresh = False  # SGD's momentum stays zero while the rate is.

    def state_was_set(self) -> None:
        self._roster, self._is_deliberate = None, True

    def judge(self, reading: Reading) -> None:
        held, measured = reading.roster.kept(_with_slots), reading.measured
        are_fresh = np.count_nonzero(measured.was_fresh[held]) == len(held)
        is_judged = len(held) and not self._is_deliberate
        if is_judged and not self._check_counter(reading, held, are_fresh):
            self._check_fall(reading, held)
        if len(held) and reading.updates:
            self._were_fresh = are_fresh and not measured.update[held].any()
        self._is_deliberate &= not reading.updates
        self._roster, self._read_at = reading.roster, reading.position
        self._squares = measured.square * reading.roster.is_trained

    def _check_counter(self, reading: Reading, held: Array, are_fresh: bool) -> bool:
        formula, names = reading.formula_at(held[0]), partial(reading.roster.paths_at, held)
        assert formula is not None
        start = reading.position - reading.updates
        count = (reading.step if formula.count is None else formula.count) - reading.updates
        if self.is_live:  # Slots also fall to zero, or stay there, when no gradient comes.
            is_fresh = are_fresh and bool(reading.measured.update[held].any())
        else:
            is_fresh = all(_is_zero(reading, each) for each in reading.each_at(held))
        if is_fresh and count >= _UNDER_WAY and not self._were_fresh:
            message = (
                "The optimizer's slots still have their initial values, but its step counter "
                f"reads {count:,}."
            )
            if formula.family in BIAS_CORRECTED:
                message += (
                    " At that count, bias correction no longer makes up for empty slots, so the "
                    "next updates are far too large."
                )
        elif formula.count == reading.updates and self._are_filled(reading, held):
            message = (
                f"The optimizer's step counter reads 0, but the slots of {named(names())} hold "
                "values from earlier training. Bias correction and any schedule start again."
            )
        else:
            return False
        self._post(start, names(), message, _RESTORE_BOTH, formula.slots[-1], True)
        return True

    def _post(
        self,
        position: int,
        variables: list[str],
        message: str,
        advice: str,
        slot: str,
        is_exact: bool,
    ) -> None:
        if self.board.get(KIND):
            self.board.repeat(KIND, None, position, is_exact)
        else:
            where = (position, variables, message, advice)
            self.board.post(KIND, "warning", *where, quantity=slot, is_exact=is_exact)

    def _are_filled(self, reading: Reading, held: Array) -> bool:
        if self.is_live:
            # Of several optimizers, the one whose counter is read may not have moved at all.
            has_one_optimizer = len({each.rate for each in reading.kinds} - {None}) < 2
            are_used = (reading.known.was_fresh > reading.measured.was_fresh)[held].all()
            return bool(are_used and (has_one_optimizer or reading.measured.update[held[0]]))
        return all(v.square and v.formula and not v.formula.initial for v in reading.each_at(held))

    def _check_fall(self, reading: Reading, held: Array) -> None:
        """A second moment cannot fall faster than its beta lets it."""
        position, last = self._read_at, reading.position - 1
        if last < position:
            return
        formulas = (kind.formula for kind in reading.kinds)
        kept = [f.beta2 ** (last + 1 - position) if f and f.is_exact else 0.0 for f in formulas]
        least = reading.roster.carried(self._roster, self._squares, 0) * reading.of_each(kept)
        has_fallen = 0.9 * least > np.maximum(reading.measured.square, 1e-30)
        if len(fallen := held[(has_fallen & reading.known.square)[held]]):
            first, names = reading.at(fallen[0]), reading.roster.paths_at(fallen)
            message = (
                f"The second moment of {named(names)} was reset {self.span(position, last)}: its "
                f"mean is {plain(reading.measured.square[fallen[0]], 2)}, where decay alone would "
                f"leave {plain(least[fallen[0]], 2)}."
            )
            advice = (
                "Look for code that assigns or reloads the optimizer's variables. " + _RESTORE_BOTH
            )
            square = first.formula.square if first.formula else ""
            self._post(last, names, message, advice, square, position >= last)


def _with_slots(roster: Roster) -> Array:
    return roster.among(roster.trained, lambda _, each: each.formula and each.formula.slots)


def _is_zero(reading: Reading, vitals: Vitals) -> bool:
    slots = vitals.formula.slots if vitals.formula else ()
    return reading.is_zero(vitals, slots)
