"""The `skipped-steps` finding: loss scaling that has stopped finding a usable scale."""

import numpy as np

from slotviz.analysis.rules.rule import Rule
from slotviz.history.series import LOSS_SCALE, SKIPPED, SeriesKey

KIND = "skipped-steps"
# At the start, a scale may have to come down a long way.
_STREAK, _FIRST_STREAK, _START = 8, 20, 5
_ADVICE = (
    "The gradients are not finite at any scale. Check the inputs and the loss for NaN, and "
    "compute the last layer and the loss in float32."
)


class SkippedSteps(Rule):
    def prepare(self) -> None:
        self._read_to = self._start = self.resumed_at
        self._worst = 0.0

    def booked(self) -> None:
        skips = self.history.points(SeriesKey(SKIPPED), self._read_to)
        if not len(skips):
            return
        scales = self.history.points(SeriesKey(LOSS_SCALE), self._read_to)["value"]
        self._read_to, streaks = int(skips["position"][-1]), skips["value"]
        limits = np.where(skips["position"] - self._start < _START, _FIRST_STREAK, _STREAK)
        is_aligned = len(scales) == len(skips)  # Either may have been pooled.
        bad = (streaks >= limits) | ((scales < 1) & (streaks > 1) if is_aligned else False)
        at = int(np.argmax(np.where(bad, streaks, -1)))
        if not bad[at] or streaks[at] <= self._worst:
            return
        self._worst, position = streaks[at], int(skips["position"][at])
        scale = scales[at if is_aligned else -1]
        message = (
            f"Loss scaling skipped {streaks[at]:,.0f} batches in a row at step "
            f"{self.step(position)}, and its scale fell to {scale:.3g}."
        )
        if scale < 1e-38:
            message += " From a scale of 0, the next update writes NaN."
        self.board.post(
            KIND, "error" if scale < 1e-38 else "warning", position, [], message, _ADVICE
        )
