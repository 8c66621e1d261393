"""The `overfitting` finding: a validation loss that does not follow the training loss down."""

from bisect import bisect_right

import numpy as np

from slotviz.analysis.outcome import Outcome, outcome_of
from slotviz.analysis.rules.rule import Rule
from slotviz.core.findings import Severity
from slotviz.core.layout import Array
from slotviz.core.series import VALIDATION_LOSS
from slotviz.core.text import plain

KIND = "overfitting"
# The rise, as a factor and as a share of a constant prediction's loss, and training's fall since.
_FACTOR, _SHARE, _FALL = 1.25, 0.12, 0.8
_SHIFT, _LAGGING = 0.45, 0.2
# A stalled one is above this share of the baseline, and so many times the training loss.
_STALLED, _GAP = 0.35, 3.5


class Overfitting(Rule):
    """The rule for a model that does well only on its training data."""

    def prepare(self) -> None:
        self._seen = 0

    def series_changed(self) -> None:
        start = self.history.segments[-1].start
        points = self.history.points_called(VALIDATION_LOSS, start)
        if len(points) == self._seen or len(points) < 3 or not np.isfinite(points["value"]).all():
            return
        self._seen, outcome, fit = len(points), outcome_of(self.history), self.history.setup.fit
        if told := self._never_followed(points["value"], outcome):
            self.board.post(KIND, "warning", start, [], *told)
        elif not fit.restores_best and (best := self._turned_at(points, outcome)) is not None:
            self._post_turn(points, best)
        elif not fit.restores_best and (told := self._stalled(points["value"], outcome)):
            self.board.post(KIND, "warning", start, [], *told)
        else:
            self.board.withdraw(KIND)

    def _never_followed(self, values: Array, outcome: Outcome) -> tuple[str, str] | None:
        setup, recent = self.history.setup, outcome.recent
        scale = outcome.baseline or outcome.first
        if recent is None or not scale or not 0 <= recent < 0.8 * scale:
            return None
        gap = (
            f"The validation loss is {plain(values[-1])}, while the training loss is "
            f"{plain(recent)}"
        )
        if setup.fit.label_shift > _SHIFT and values[-1] > max(2 * recent, 0.3 * scale):
            why = f". {100 * setup.fit.label_shift:.0f} % of the validation labels would have to "
            advice = (
                "validation_split takes the last rows as they are, and these are sorted. Shuffle x "
                "and y together before fit."
                if setup.fit.splits_off_validation
                else "Shuffle the data before you split it, and encode both sets' labels alike."
            )
            return f"{gap}{why}change for them to be spread like the training labels.", advice
        momentum = max((each.momentum for each in setup.step.layers), default=0)
        if values[-1] < 0.7 * scale or (recent > 0.6 * scale and momentum):
            return None
        if (left := momentum**outcome.updates) > _LAGGING and self.history.step == outcome.updates:
            if self.history.status == "training" and momentum**setup.fit.updates < _LAGGING:
                return None  # They will have caught up by the end.
            return (
                f"{gap}. With a momentum of {momentum:g}, the moving statistics of batch "
                "normalisation, which validation uses, still give their initial values a weight "
                f"of {100 * left:.0f} %.",
                "Use BatchNormalization(momentum=0.9), or train for more updates.",
            )
        if outcome.baseline is None or values.min() < 0.95 * scale or not outcome.is_fair:
            return None
        return (
            f"{gap}. It has never beaten the {plain(scale)} of a constant prediction, so what the "
            "model learns does not hold for the validation set.",
            "Check that both sets number their classes alike and are prepared alike, and that "
            "inputs and labels were not shuffled separately. If all that holds, the model is only "
            "memorising, and needs more data.",
        )

    def _stalled(self, values: Array, outcome: Outcome) -> tuple[str, str] | None:
        recent, baseline = outcome.recent, outcome.baseline
        if recent is None or baseline is None or values.argmin() > len(values) - 3:
            return None
        if values.min() < max(_STALLED * baseline, _GAP * recent):
            return None
        rows = self.history.setup.fit.rows
        return (
            f"The training loss is down to {plain(recent)}, but the validation loss has stalled at "
            f"{plain(values[-1])}, where a constant prediction scores {plain(baseline)}.",
            f"The model has memorised its {f'{rows:,} ' * bool(rows)}training samples, and needs "
            "more of them. Also check that both sets are prepared alike, with the same vocabulary "
            "and scaling.",
        )

    def _turned_at(self, points: Array, outcome: Outcome) -> int | None:
        values = points["value"]
        best = int(values.argmin())
        if best > len(values) - 3 or values[best] <= 0:
            return None
        # One lucky epoch is no best, and one unlucky one no rise.
        low, high = float(np.sort(values)[:2].mean()), float(values[-2:].min())
        has_risen = high > _FACTOR * low and high - low > _SHARE * (outcome.baseline or values[0])
        has_fallen = self._training(points, len(points) - 1) < _FALL * self._training(points, best)
        return best if has_risen and has_fallen else None

    def _training(self, points: Array, index: int) -> float:
        """The mean training loss between two validations."""
        first = points["position"][index - 1] + 1 if index else self.history.segments[-1].start
        losses = self.history.losses(first)
        values = losses["value"][losses["position"] <= points["position"][index]]
        return float(values.mean()) if len(values) else np.nan

    def _post_turn(self, points: Array, best: int) -> None:
        position, epochs = int(points["position"][best]), self.history.epochs
        index = bisect_right(epochs, position, key=lambda each: each[0]) - 1
        when = f"step {self.step(position)}"
        if index >= 0 and self.history.setup.fit.updates > self.history.setup.fit.batches:
            when = f"epoch {epochs[index][1] + 1:,} ({when})"
        message = (
            f"The validation loss was best at {when}, with {plain(points['value'][best])}, and has "
            f"risen to {plain(points['value'][-1])}. Meanwhile the training loss fell from "
            f"{plain(self._training(points, best))} to "
            f"{plain(self._training(points, len(points) - 1))}."
        )
        has_dropout = any(each.dropout for each in self.history.setup.step.layers)
        others = f"More data, a smaller model or {'more ' * has_dropout}dropout would delay it."
        if self.history.setup.fit.saves_best:
            advice = f"Load the best checkpoint, since the model has the last weights. {others}"
        else:
            stop = "EarlyStopping(patience=3, restore_best_weights=True)"
            advice = f"Stop there, with callbacks=[keras.callbacks.{stop}]. {others}"
        severity: Severity = "info" if self.history.setup.fit.saves_best else "warning"
        self.board.post(KIND, severity, position, [], message, advice)
