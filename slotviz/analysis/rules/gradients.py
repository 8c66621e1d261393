"""Gradients too small for the depth, for epsilon or for the number format."""

import numpy as np

from slotviz.analysis.rules.rule import Rule, Streak, named, paths
from slotviz.core.formula import resolution, rounded
from slotviz.core.layout import Array
from slotviz.core.text import plain
from slotviz.numerics.derived import EPSILON, UPDATE
from slotviz.numerics.reading import Reading, Vitals
from slotviz.numerics.roster import Roster, is_embedding

_DECADES, _FEWEST_LAYERS, _CORRELATION = 4, 4, 0.9
_SWAMPED, _DRAG, _TINY_LOSS = 0.9, 0.25, 0.05
# Zero-initialised branches get their first gradients a few updates late.
_READINGS = 3


class Vanishing(Rule):
    """The rule for gradients that shrink steadily on their way to the first layers."""

    def prepare(self) -> None:
        self._streak = Streak()

    def judge(self, reading: Reading) -> None:
        if self.board.get("vanishing") or (self.is_live and not reading.updates):
            return
        layers, measured, known = reading.roster.kept(_layers), reading.measured, reading.known
        remembered = bool(np.count_nonzero((known.square & known.gradient)[layers]))
        sizes = (measured.gradient if remembered else measured.update)[layers]
        reached = sizes.nonzero()[0]
        logs = np.log10(sizes[reached]).tolist()
        steep = len(logs) >= _FEWEST_LAYERS and max(logs[-2:]) - min(logs[:2]) >= _DECADES
        steady = steep and np.corrcoef(logs, range(len(logs)))[0, 1] > _CORRELATION
        if self._streak.add(reading, bool(steady)) >= (_READINGS if self.is_live else 1):
            live = reading.each_at(layers[reached])
            what, formula = "gradient" if remembered else "update", live[0].formula
            message = (
                f"The {what} shrinks {plain(10 ** (logs[-1] - logs[0]), 1)}-fold from the last "
                f"layers to the first, from {plain(10 ** logs[-1], 2)} in {live[-1].path} to "
                f"{plain(10 ** logs[0], 2)} in {live[0].path}{self.since(self._streak.start)}."
            )
            where = (self._streak.start, paths(live[:-1]), message, self._advice())
            quantity = formula.square if formula and remembered else UPDATE
            self.board.post("vanishing", "warning", *where, quantity=quantity)

    def _advice(self) -> str:
        layers = self.history.setup.step.layers[:-1]
        squashing = [
            each for each in layers if each.activation in ("sigmoid", "hard_sigmoid", "tanh")
        ]
        if len(squashing) > 1:
            return (
                f"The early layers hardly learn, since {len(squashing)} hidden layers end in "
                f'{squashing[0].activation}. Use activation="relu" there.'
            )
        others = "" if layers else "ReLU-like activations, "
        return (
            f"The early layers hardly learn. Use {others}normalisation or residual connections, "
            "and check the initialisers."
        )


class Epsilon(Rule):
    """The rule for an epsilon that outweighs the gradient from the start.

    A run that has been healthy and then falls below epsilon has converged.
    """

    def prepare(self) -> None:
        self._streak = Streak()

    def judge(self, reading: Reading) -> None:
        if self._streak.was_broken or self.board.get("epsilon"):
            return
        layers = reading.roster.matrices[reading.known.swamped[reading.roster.matrices]]
        if not len(layers) or (self.is_live and not reading.updates):
            return
        sizes = reading.roster.sizes[layers]
        share = float(np.average(reading.measured.swamped[layers], weights=sizes))
        lost = float(np.average(reading.measured.lost[layers], weights=sizes))
        is_dragging = lost > _DRAG and self._is_under_root_of_a_tiny_loss(reading.at(layers[0]))
        length = self._streak.add(reading, share >= _SWAMPED or is_dragging)
        if length >= (_READINGS + 1 if self.is_live else 1):
            measured = reading.each_at(layers)
            measured.sort(key=lambda each: -(each.swamped or 0))
            worst = measured[0]
            formula = worst.formula
            assert formula is not None
            gradient = f" ({plain(worst.gradient, 2)} in {worst.path})" if worst.gradient else ""
            message = (
                f"Epsilon ({formula.epsilon:.3g}) outweighs the gradient's size{gradient} in "
                f"{100 * share:.0f} % of the elements that have a "
                f"gradient{self.since(self._streak.start)}, so it cuts their updates by more than "
                "half."
            )
            if share < _SWAMPED:
                message = (
                    f"Epsilon ({formula.epsilon:.3g}) is close to the gradient's size{gradient}, "
                    f"and takes {100 * lost:.0f} % off a typical "
                    f"step{self.since(self._streak.start)}."
                )
            advice = "Lower epsilon, or scale the loss up if it is tiny."
            if formula.inside:
                advice += (
                    " This optimizer adds it under the square root, so it acts as "
                    f"{plain(formula.epsilon**0.5, 1)}."
                )
            where = (self._streak.start, paths(measured), message, advice)
            quantity = EPSILON if self.is_live and formula.is_exact else formula.square
            self.board.post("epsilon", "warning", *where, quantity=quantity)

    def _is_under_root_of_a_tiny_loss(self, vitals: Vitals) -> bool:
        """Under the root, epsilon takes a part of many healthy steps too."""
        first = self.history.losses(self.history.segments[-1].start)["value"][:3]
        is_inside = vitals.formula is not None and vitals.formula.inside
        return is_inside and len(first) > 0 and bool(abs(first).max() < _TINY_LOSS)


class Precision(Rule):
    """The rule for optimizer state that a 16-bit type cannot hold."""

    reads_nonfinite_state = True

    def judge(self, reading: Reading) -> None:
        narrow = reading.roster.kept(_narrow)
        is_early = self.is_live and not reading.updates
        if not len(narrow) or self.board.get("precision") or is_early:
            return
        # Those of one kind and type fare alike.
        alike = reading.each_at(reading.roster.kept(_one_of_each_narrow_kind))
        suspects = reading.each_at(narrow) if any(map(_changed_by_cast, alike)) else []
        changed = [(each, text) for each in suspects if (text := _changed_by_cast(each))]
        underflown = reading.each_at(narrow[reading.measured.underflown[narrow] > 0])
        lost = sorted(underflown, key=lambda each: -each.underflown)
        position = reading.position - reading.updates
        if changed:
            hit, position = [each for each, _ in changed], min(position, self.resumed_at)
            message = f"In {hit[0].dtype}, the type of {named(paths(hit))}, {changed[0][1]}."
        elif hit := lost:
            message = (
                f"The second moment has underflowed to 0 in {hit[0].dtype} where the first has "
                f"not, in {hit[0].underflown:,} of the elements read from {hit[0].path}"
                f"{f' at step {reading.step:,}' if self.is_live else ''}. "
                "Their steps are divided by epsilon alone."
            )
        else:
            return
        advice = (
            'Keep the variables in float32: use the policy "mixed_float16" or "mixed_bfloat16".'
        )
        square = hit[0].formula.square if hit[0].formula else ""
        where = (position, paths(hit), message, advice)
        self.board.post("precision", "warning", *where, quantity=square or None)


def _layers(roster: Roster) -> Array:
    return roster.among(roster.matrices, lambda variable, _: not is_embedding(variable))


def _narrow(roster: Roster) -> Array:
    return roster.among(
        roster.trained, lambda v, t: t.formula and resolution(v.quantities[0].dtype) > 1e-4
    )


def _one_of_each_narrow_kind(roster: Roster) -> Array:
    narrow, variables = roster.kept(_narrow).tolist(), roster.variables
    kinds = {(roster.kinds[i], variables[i].quantities[0].dtype): i for i in narrow}
    return np.array(list(kinds.values()), np.intp)


def _changed_by_cast(vitals: Vitals) -> str:
    formula = vitals.formula
    assert formula is not None
    for moment, beta in (("second", formula.beta2), ("first", formula.beta1)):
        cast = rounded(beta, vitals.dtype)
        if 0 < beta < 1 and abs(cast - beta) > (1 - beta) / 2:
            return f"the {moment} moment's decay of {beta:.6g} rounds to {cast:.6g}"
    if formula.epsilon and not rounded(formula.epsilon, vitals.dtype):
        return f"epsilon ({formula.epsilon:.3g}) rounds to 0"
    return ""
