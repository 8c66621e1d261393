"""The `diverged` finding: a loss that has run far away from where it began."""

import math
from dataclasses import dataclass

import numpy as np

from slotviz.analysis import advice
from slotviz.analysis.outcome import Outcome, outcome_of
from slotviz.analysis.rules.rule import Rule
from slotviz.analysis.rules.spikes import rise_before
from slotviz.core.layout import Array
from slotviz.core.setup import CROSS_ENTROPIES
from slotviz.core.text import plain
from slotviz.numerics.reading import Reading

KIND = "diverged"
# Times the loss at the start. A cross-entropy is clipped at 16, and moving targets lift any loss.
_FACTOR, _ENTROPY_FACTOR, _UNSUPERVISED_FACTOR = 10, 3, 100
_EARLY, _LOOK_BACK, _STEADY_UPDATES, _RECOVERED = 5, 200, 15, 0.6
# Of the means of n squared errors, only a few in a hundred are exp(_LUCK / n) times too low.
_ENOUGH_SAMPLES, _LUCK = 16, 9.0
_SIGN = (
    "Check the sign: the optimizer minimises, so it needs the loss and not a score, and a custom "
    "step must subtract the gradient."
)


@dataclass(frozen=True)
class _Episode:
    """A divergence, in the words of its finding."""

    position: int
    message: str
    advice: str


class Divergence(Rule):
    """The rule for a loss that climbs far above its start, or falls without a bound."""

    reads_nonfinite_state = True

    def prepare(self) -> None:
        self._read_to = self.resumed_at
        self._episode: _Episode | None = None

    def series_changed(self) -> None:
        history, start = self.history, self.history.segments[-1].start
        if self._episode or history.position == self._read_to:
            return
        points = history.losses(max(start, self._read_to - _LOOK_BACK))
        self._read_to = history.position
        opening = history.losses(start)["value"][:3]
        if len(points) < 2 or not np.isfinite(opening[0]):
            return
        # A later `fit` may bring other data, with a loss of its own.
        latest = history.losses(self.resumed_at)["value"][:1]
        level = float(np.fmax.reduce([opening[0], *latest]))
        values = points["value"]
        if np.fmax.reduce(values) > _ENTROPY_FACTOR * level > 0:
            self._episode = self._climb(points, level, opening, outcome_of(history))
        elif np.fmin.reduce(values) < -1.5:
            self._episode = self._fall(values, float(opening[0]))
        if self._episode:
            self.board.needs_frame = True
            episode = self._episode
            self.board.post(KIND, "warning", episode.position, [], episode.message, episode.advice)

    def judge(self, reading: Reading) -> None:
        if episode := self._episode:
            outcome = outcome_of(self.history)
            recent, first, skill = outcome.recent, outcome.first or 0, outcome.skill
            has_recovered = recent is not None and (
                0 < recent < 0.3 * first if skill is None else skill > _RECOVERED
            )
            if has_recovered and not self.board.warns("dead-units"):
                message = f"{episode.message} It has recovered since."
                self.board.post(KIND, "info", episode.position, [], message, episode.advice)
            else:
                self.board.post(
                    KIND, "warning", episode.position, [], episode.message, episode.advice
                )

    def _climb(self, points: Array, level: float, opening: Array, now: Outcome) -> _Episode | None:
        values, positions = points["value"], points["position"]
        loss, start = now.head.loss if now.head else None, self.history.segments[-1].start
        is_entropy = loss is not None and loss.name in CROSS_ENTROPIES
        factor = _FACTOR if now.is_supervised else _UNSUPERVISED_FACTOR
        opened_at, level = level, max(level, now.baseline or 0)
        is_exploding = len(opening) == 3 and not (opening[1:] < factor * opening[:-1]).any()
        if now.baseline is None and not is_exploding:
            level = self._beyond_luck(level)
        lasting = _ENTROPY_FACTOR if is_entropy and now.is_supervised else factor
        is_high, is_lost = values > lasting * level, ~np.isfinite(values)
        is_high &= ~is_lost
        # One batch far out is a spike. Here the loss stays up, or overflows on its way.
        ahead = np.convolve(is_high | is_lost, np.ones(4))[3:]
        grew = np.r_[False, values[:-1] > 2 * level]
        stays = (ahead >= 3) | (np.r_[is_lost[1:], False] & grew)
        is_early = (positions - start < _EARLY) & (values > factor * level)
        found = np.flatnonzero(is_high & (stays | is_early))
        if not len(found):
            return None
        at = onset = int(found[0])
        calm = float(np.median(values[max(0, at - 50) : at])) if at else level
        # So early, the baseline rests on a batch or two, and would date the onset by chance.
        calm = min(calm, opened_at if positions[at] - start < _EARLY else level)
        while onset and values[onset - 1] > 1.5 * calm:
            onset -= 1
        peak = at + int(np.argmax(np.where(is_lost, 0, values)[at : at + 20]))
        before = max(0, onset - 1)
        message = (
            f"The loss climbed from {plain(values[before])} at update "
            f"{self.step(positions[before])} to {plain(values[peak])} at update "
            f"{self.step(positions[peak])}"
        )
        rate, rise = advice.peak_rate(self.history, positions[at]), self._rate_story(positions[at])
        if self._is_steady(int(positions[at]), rate):
            return _Episode(start, f"{message}, steadily, as if it were being maximised.", _SIGN)
        is_abrupt = onset == at and positions[at] - start > 2 * _EARLY and not rise
        text = advice.other_rate(self.history, rate, is_too_high=True)
        if (advice.setting(self.history, "momentum") or 0) > 0.98:
            rise += (
                f". With a momentum of {advice.setting(self.history, 'momentum'):g}, successive "
                "updates pile up"
            )
            text = f"Set momentum=0.9. {text}"
        message += rise or (f", at a learning rate of {plain(rate)}" if rate else "")
        # After an abrupt start the batch is to blame, and its spike comes first.
        position = positions[at] + 1 if is_abrupt else positions[before]
        return _Episode(int(position), f"{message}.", f"{text} {self._other_cures()}".strip())

    def _beyond_luck(self, first: float) -> float:
        """A few samples may have a tiny loss by chance. So the level is the highest loss over the
        first 16 samples, as far as luck can explain its distance from the first."""
        size = max(1, self.history.setup.step.batch_size)
        losses = self.history.losses(self.history.segments[-1].start)["value"]
        highest = np.fmax.reduce(losses[: math.ceil(_ENOUGH_SAMPLES / size)], initial=first)
        return float(min(highest, first * math.exp(_LUCK / size)))

    def _rate_story(self, position: int) -> str:
        start = self.history.segments[-1].start
        rates = self.history.points_called("learning_rate", start)
        rates = rates["value"][rates["position"] <= position]
        if len(rates) > 2 and (np.diff(rates[:3]) > 0).all() and rates.max() > 2 * rates[0]:
            return (
                f". Its warm-up took the learning rate to {plain(rates.max())} in "
                f"{rates.argmax():,} updates"
            )
        return rise_before(self, position)

    def _other_cures(self) -> str:
        if advice.clips(self.history):
            return "A longer warm-up may also help."
        return "A longer warm-up, or global_clipnorm=1, may also help."

    def _is_steady(self, position: int, rate: float | None) -> bool:
        """Too high a rate makes a loss leap, and a wrong sign makes it rise from the start."""
        start, usual = self.history.segments[-1].start, advice.usual_rate(self.history)
        values = self.history.losses(start)["value"][: position - start + 1]
        if len(values) < _STEADY_UPDATES or (rate and usual and rate > 20 * usual):
            return False
        means = [each.mean() for each in np.array_split(values, 4)]
        return bool((np.diff(means) > 0).all() and means[0] > 0.9 * values[0])

    def _fall(self, values: Array, first: float) -> _Episode | None:
        step, latest = self.history.setup.step, float(np.median(values[-5:]))
        is_custom = any(head.loss and head.loss.is_custom for head in step.heads)
        # A likelihood starts above 0, a cosine ends at -1, and a critic's score stays modest.
        is_flipped = is_custom and first < -0.5 and latest < 3 * first
        if not (is_flipped or latest < -1000 * max(1, abs(first))):
            return None
        message = (
            f"The loss has fallen from {plain(first)} to {plain(latest)}, and shows no sign of a "
            "lower limit."
        )
        return _Episode(self.history.segments[-1].start, message, _SIGN)
