"""The `weight-decay` finding."""

import re

import numpy as np

from slotviz.analysis.advice import setting
from slotviz.analysis.rules.rule import Rule, Streak, median, paths
from slotviz.core.text import plain
from slotviz.numerics.derived import UPDATE
from slotviz.numerics.reading import Reading, Vitals

KIND = "weight-decay"
# At a healthy run's balance, the two parts can be equal.
_FACTOR, _READINGS = 1.5, 2
_MODEST = 0.02


class WeightDecay(Rule):
    """The rule for decay that outweighs the gradient, and for exclusions that match nothing."""

    def prepare(self) -> None:
        self._streak = Streak()

    def judge(self, reading: Reading) -> None:
        if reading.updates:
            self._weigh(reading)
            self._check_exclusions(reading)

    def _weigh(self, reading: Reading) -> None:
        layers, measured = reading.roster.matrices, reading.measured
        decayed = layers[np.logical_and(reading.known.decayed, measured.update)[layers]]
        if not len(decayed):
            return
        # Below this, what is left of the update is the weights' rounding.
        learned = np.maximum(measured.learned, 1e-6 * measured.size)
        factor = median((measured.decayed / learned)[decayed])
        if self._streak.add(reading, factor > _FACTOR) >= _READINGS and not self.board.get(KIND):
            first, names = reading.at(decayed[0]), reading.roster.paths_at(decayed)
            decay = first.formula.decay if first.formula else setting(self.history, "weight_decay")
            share = (first.decayed or 0) / (first.size_before or 1) / reading.updates
            share = decay * (first.rate or 0) if first.formula and decay else share
            given = f"with weight_decay={decay:.3g}, " if decay else ""
            message = (
                f"Weight decay outweighs the gradient {plain(factor)} to 1 in a typical layer's "
                f"update{self.since(self._streak.start)}: {given}"
                f"each update takes {100 * share:.3g} % off the weights."
            )
            where = (self._streak.start, names, message, self._advice(reading, first))
            self.board.post(KIND, "warning", *where, quantity=UPDATE)

    def _advice(self, reading: Reading, first: Vitals) -> str:
        if first.formula is None:
            return (
                "Lower the decay, or any penalty on the weights. Check that the update rule "
                "multiplies it by the learning rate."
            )
        if first.formula.decay > _MODEST:
            return "Lower weight_decay. It is multiplied by the learning rate; 0.01 is usual."
        has_frozen = any(each.frozen for each in reading.roster.variables)
        return (
            "That decay is modest, so the gradients are too small. Check that these layers' inputs "
            "are not near "
            f"zero{', as behind an untrained frozen base' * has_frozen}."
        )

    def _check_exclusions(self, reading: Reading) -> None:
        idle = [pattern for pattern, matches in reading.exclusions if not matches]
        if not idle or self.board.get(KIND, "exclusions"):
            return
        meant = [
            each
            for each in reading.trained()
            if each.formula is None or each.formula.decay
            if any(re.search(pattern, each.path, re.IGNORECASE) for pattern in idle)
        ]
        message = (
            f"The weight decay exclusion {', '.join(map(repr, idle))} matches no variable's name"
        )
        message += f", so {meant[0].path} is decayed after all." if meant else "."
        advice = (
            "Keras 3 matches only the variable's own name, such as 'bias' or 'gamma', and not its "
            "layer's. Use such a name, or pass the variables as var_list."
        )
        # A stock list may name parts that this model does not have.
        is_harmless = not meant and len(idle) < len(reading.exclusions)
        where = (reading.position - reading.updates, paths(meant), message, advice)
        self.board.post(KIND, "info" if is_harmless else "warning", *where, key="exclusions")
