"""The `skipped-steps` finding: loss scaling that has stopped finding a usable scale."""

import numpy as np

from slotviz.analysis.rules.rule import Rule
from slotviz.core.series import LOSS_SCALE, SKIPPED, SeriesKey
from slotviz.core.text import plain

KIND = "skipped-steps"
# At the start, a scale may have to come down a long way.
_STREAK, _FIRST_STREAK, _START = 8, 20, 5
_ADVICE = (
    "Those gradients were not finite at any scale: check the inputs and the loss for NaN, and "
    "compute the last layer and the loss in float32."
)


class SkippedSteps(Rule):
    """The rule for long streaks of batches that loss scaling skips."""

    def prepare(self) -> None:
        self._read_to = self._start = self.resumed_at
        self._longest, self._lowest = (0, 0), np.inf

    def series_changed(self) -> None:
        skips = self.history.points(SeriesKey(SKIPPED), self._read_to)
        if not len(skips):
            return
        scales = self.history.points(SeriesKey(LOSS_SCALE), self._read_to)["value"]
        self._read_to, streaks = int(skips["position"][-1]), skips["value"]
        limits = np.where(skips["position"] - self._start < _START, _FIRST_STREAK, _STREAK)
        is_aligned = len(scales) == len(skips)  # Either may have been pooled.
        bad = (streaks >= limits) | ((scales < 1) & (streaks > 1) if is_aligned else False)
        if not bad.any():
            return
        at = int(np.argmax(np.where(bad, streaks, -1)))
        if streaks[at] > self._longest[1]:
            self._longest = int(skips["position"][at]), int(streaks[at])
        self._lowest = min(self._lowest, float(scales.min()))
        position, streak = self._longest
        message = (
            f"Loss scaling skipped {streak:,} batches in a row at step {self.step(position)}, and "
            f"its scale has been down to {plain(self._lowest)}"
        )
        if is_zero := self._lowest < 1e-38:
            message += ", at which the next update writes NaN"
        self.board.post(
            KIND, "error" if is_zero else "warning", position, [], f"{message}.", _ADVICE
        )
