"""The `spike` finding: a loss or gradient far above its own recent level."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slotviz.analysis.rules.rule import Rule
from slotviz.history.series import LEARNING_RATE, SeriesKey
from slotviz.state.derived import UPDATE
from slotviz.state.look import Look, Vitals

KIND = "spike"
_LOSS_FACTOR, _GRADIENT_FACTOR = 20, 30
# A loss is held against the highest of a window. That ends a few updates earlier, so that a
# steep climb counts too.
_WINDOW, _LAG, _FEWEST = 50, 3, 5
_ADVICE = (
    "Check the data there for outliers or wrong targets, which clipnorm would tame; if it is "
    "sound, lower the learning rate."
)


class Spikes(Rule):
    def prepare(self) -> None:
        self._read_to = self.resumed_at
        self._start = self.resumed_at
        self._first_level = 0.0
        self._loss: tuple[int, str] | None = None
        self._levels: dict[str, float] = {}
        self._highest, self._looks, self._looked_at = 0.0, 0, self.resumed_at
        self._is_placed = False

    def booked(self) -> None:
        if self._loss or self._is_placed:
            return
        points = self.history.losses(max(self._start, self._read_to - _WINDOW - _LAG))
        values, positions = points["value"], points["position"]
        if len(values) <= _FEWEST + _LAG:
            return
        # Near zero, a loss varies by any factor. That is no spike until it undoes the training.
        self._first_level = self._first_level or float(np.median(values[:_FEWEST]))
        is_new, self._read_to = positions >= self._read_to, int(positions[-1]) + 1
        if not np.fmax.reduce(values) > max(
            self._first_level, _LOSS_FACTOR * np.fmin.reduce(values)
        ):
            return
        padded = np.r_[np.zeros(_WINDOW + _LAG), np.abs(values)]
        recent = sliding_window_view(padded, _WINDOW).max(axis=1)[: len(values)]
        spiked = (
            np.isfinite(values) & (values > _LOSS_FACTOR * recent) & (values > self._first_level)
        )
        spiked[: _FEWEST + _LAG] = False
        # A later `fit` may bring other data, with a loss of its own.
        spiked &= is_new & (recent > 0) & ~np.isin(positions - self.resumed_at, range(_LAG + 1))
        if spiked.any():
            at = int(np.argmax(spiked))
            text = (
                f"The loss jumped to {values[at]:.3g} at update {self.step(positions[at])}, "
                f"{values[at] / recent[at]:.3g} times the highest of the updates before."
            )
            text += self._rise_before(int(positions[at]))
            self._loss = int(positions[at]), text
            self.board.post(KIND, "warning", self._loss[0], [], text, _ADVICE)
            self.board.needs_frame = True

    def _rise_before(self, position: int) -> str:
        rates = self.history.points(SeriesKey(LEARNING_RATE), position - _WINDOW // 5)
        rates = rates[rates["position"] <= position]
        values = rates["value"]
        for at in np.flatnonzero(values[1:] > 2 * values[:-1])[-1:]:
            return (
                f" The learning rate had risen from {values[at]:.3g} to {values[at + 1]:.3g} at "
                f"step {self.step(rates['position'][at + 1])}."
            )
        return ""

    def state_was_set(self) -> None:
        self._looks = 0

    def resumed(self) -> None:
        super().resumed()
        self._looks = 0

    def looked(self, look: Look) -> None:
        measured = [(each, level) for each in look.trained() if (level := _level(each, look))]
        if self._is_placed or not (self._loss or (measured and look.position > self._looked_at)):
            return
        top, highest = max(measured, key=lambda pair: pair[1], default=(None, 0.0))
        if self._loss:
            self._place(self._loss[0], self._loss[1], top or next(look.trained(), None), True)
        elif top and self._looks >= 3 and highest > _GRADIENT_FACTOR * self._highest:
            is_remembered = bool(top.formula and top.formula.square)
            first = self._looked_at if is_remembered else look.position - look.updates
            text = (
                f"The {'gradient' if top.gradient else 'update'} of {top.path} jumped to "
                f"{highest / self._highest:.3g} times the highest level so far, "
                f"{self.span(first, look.position - 1)}."
            )
            self._place(look.position - 1, text, top, first >= look.position - 1)
        self._highest, self._looked_at = max(self._highest, highest), look.position
        self._looks += 1

    def _place(self, position: int, text: str, top: Vitals | None, is_exact: bool) -> None:
        self._is_placed, formula = True, top.formula if top else None
        quantity = (formula.square or formula.mean) if formula else ""
        variables = [top.path] if top else []
        self.board.post(
            *(KIND, "warning", position, variables, text, _ADVICE),
            quantity=quantity or (UPDATE if not self._loss else None),
            is_exact=is_exact,
        )


def _level(vitals: Vitals, look: Look) -> float | None:
    """The gradient's size or, for want of it, the step's at a learning rate of one."""
    if vitals.gradient is not None or not (vitals.update and vitals.rate):
        return vitals.gradient
    return vitals.update / look.updates / abs(vitals.rate)
