"""The `spike` finding: a loss or gradient far above its own recent level."""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slotviz.analysis import advice
from slotviz.analysis.outcome import outcome_of
from slotviz.analysis.rules.rule import Rule
from slotviz.core.layout import Array
from slotviz.core.series import GRAD_NORM, LEARNING_RATE, SeriesKey
from slotviz.core.text import plain
from slotviz.numerics.derived import UPDATE
from slotviz.numerics.reading import Reading, Vitals

KIND = "spike"
_LOSS_FACTOR, _GRADIENT_FACTOR, _WORSE = 20, 30, 10
# A loss is held against the highest of a window. That ends a few updates earlier, so that a
# steep climb counts too.
_WINDOW, _LAG, _FEWEST = 50, 3, 5
# One example of a rare class lifts a tiny cross-entropy a hundredfold, but not to this.
_HARMFUL_LOSS = 1.0
# A loss is steady if it has stayed within a factor of its median for so many updates.
_STEADY, _STEADY_UPDATES, _SCATTERS, _FRAMED = 2, 16, 10, 4


@dataclass
class _Spike:
    """One jump of the loss or of a gradient, and how often its like has come since."""

    position: int
    factor: float
    text: str
    is_harmful: bool
    is_exact: bool = True
    variables: list[str] = field(default_factory=list)
    quantity: str | None = None
    repeats: int = 0
    loss: float = np.inf  # Its height, if it was the loss that jumped.


class Spikes(Rule):
    """The rule for sudden jumps of the loss or of a gradient.

    A bad batch comes again in each epoch, so a like spike in one `fit` counts as a repeat.
    """

    def prepare(self) -> None:
        self._read_to = self._start = self._read_at = self.resumed_at
        self._first_level = self._highest = 0.0
        self._readings = 0
        self._latest: _Spike | None = None
        self._calm_from = 0  # Until then, a rise is still the last spike.

    def state_was_set(self) -> None:
        self._readings = 0

    def series_changed(self) -> None:
        points = self.history.losses(max(self._start, self._read_to - _WINDOW - _LAG))
        values, positions = points["value"], points["position"]
        if len(values) < 2 or positions[-1] < self._read_to:
            return
        is_new, self._read_to = positions >= self._read_to, int(positions[-1]) + 1
        # A jump gets a frame also if it is too early to be a finding. The highest of a few losses
        # says little about their scatter.
        factor = _FRAMED * max(1, _WINDOW / 4 / len(values))
        self.board.needs_frame |= bool(values[-1] > factor * np.abs(values[:-1]).max())
        if len(values) <= _FEWEST + _LAG:
            return
        # Near zero, a loss varies by any factor. That is no spike until it undoes the training.
        self._first_level = self._first_level or float(np.median(values[:_FEWEST]))
        if np.fmax.reduce(values) <= _STEADY * np.fmin.reduce(values):
            return
        padded = np.r_[np.zeros(_WINDOW + _LAG), np.abs(values)]
        recent = sliding_window_view(padded, _WINDOW).max(axis=1)[: len(values)]
        spiked = values > np.maximum(_LOSS_FACTOR * recent, self._first_level)
        for at in np.flatnonzero(is_new & (values > 1.5 * recent) & (values > _HARMFUL_LOSS)):
            spiked[at] |= self._leaves_steady_level(values[: at + 1], int(positions[at]))
        spiked[: _FEWEST + _LAG] = False
        # A later `fit` may bring other data, with a loss of its own.
        spiked &= is_new & (recent > 0) & ~np.isin(positions - self.resumed_at, range(_LAG + 1))
        # Where epochs are shorter than the window, a bad sample's last visit hides its next one.
        just_before = sliding_window_view(padded[_WINDOW + _LAG - _FEWEST :], _FEWEST).max(axis=1)
        leapt = is_new & (values > _LOSS_FACTOR * just_before[:-1])
        for at in np.flatnonzero((spiked | leapt) & np.isfinite(values)):
            if not spiked[at]:
                self._count_if_alike(int(positions[at]), values[at])
                continue
            position, factor = int(positions[at]), values[at] / recent[at]
            text = (
                f"The loss jumped to {plain(values[at])} at update {self.step(position)}, "
                f"{plain(factor)} times the highest of the updates "
                f"before{rise_before(self, position)}"
            )
            self._report(
                _Spike(position, factor, text, values[at] > _HARMFUL_LOSS, loss=values[at])
            )

    def _count_if_alike(self, position: int, loss: float) -> None:
        latest = self._latest
        if latest and self.resumed_at <= latest.position < position and loss > latest.loss / 2:
            latest.repeats += 1
            self._post(latest)

    def _leaves_steady_level(self, values: Array, position: int) -> bool:
        """Whether the last value is far outside the scatter of a loss that has hardly any."""
        history, before = self.history, values[-_STEADY_UPDATES - 1 : -1]
        fit, epochs = history.setup.fit, history.epochs
        # An epoch's last batch may hold only a sample or two, and a GAN's loss leaps by nature.
        is_last = bool(epochs and fit.batches) and (position + 1 - epochs[-1][0]) % fit.batches == 0
        if len(before) < _STEADY_UPDATES or (is_last and fit.has_short_batch):
            return False
        level, scatter = float(np.median(before)), float(np.diff(before).std())
        is_steady = before.max() < _STEADY * level and before.min() > 0
        is_far = values[-1] > max(_STEADY * level, before[-3:].max() + _SCATTERS * scatter)
        return bool(is_steady and is_far) and outcome_of(history).is_supervised

    def judge(self, reading: Reading) -> None:
        levels, trained = _levels(reading), reading.roster.trained
        highest = float(levels.max(initial=0))
        latest, first = self._latest, self._read_at
        if latest and not latest.variables and len(trained):
            shown = reading.at(trained[levels.argmax()])
            latest.variables, latest.quantity = [shown.path], _slot_of(shown)
            self._post(latest)
        if not highest or reading.position == first:
            return
        is_told = first < self._calm_from
        # A later `fit` may bring other data, whose level its first updates show.
        is_settled = first > self.resumed_at and reading.position > self.resumed_at + _LAG + 1
        if (
            self._readings >= 3
            and is_settled
            and highest > _GRADIENT_FACTOR * self._highest
            and not is_told
        ):
            top = reading.at(trained[levels.argmax()])
            first = (
                first if top.formula and top.formula.square else reading.position - reading.updates
            )
            last, factor = reading.position - 1, highest / self._highest
            text = (
                f"The {'gradient' if top.gradient else 'update'} of {top.path} jumped to "
                f"{plain(factor)} times the highest level so far, {self.span(first, last)}"
            )
            losses: Array = self.history.losses(first)["value"]
            is_harmful = not len(losses) or np.abs(losses).max() > _HARMFUL_LOSS
            where = [top.path], _slot_of(top) or UPDATE
            if top.gradient is not None or self._has_gradient_jumped(first):
                self._report(_Spike(last, factor, text, bool(is_harmful), first >= last, *where))
        self._highest, self._read_at = max(self._highest, highest), reading.position
        self._readings += 1

    def _has_gradient_jumped(self, first: int) -> bool:
        """For an update that has grown. Some optimizers grow their own step on purpose."""
        points = self.history.points(SeriesKey(GRAD_NORM), self._start)
        # A norm that is taken at only some updates may have missed the jump.
        if not len(points) or self.history.series[SeriesKey(GRAD_NORM)].source == "sampled":
            points = self.history.losses(self._start)
        is_later, values = points["position"] >= first, np.abs(points["value"])
        if is_later.all() or not is_later.any():
            return True
        return bool(values[is_later].max() > 2 * values[~is_later].max())

    def _report(self, spike: _Spike) -> None:
        latest, is_aftermath = self._latest, spike.position < self._calm_from
        self._calm_from = spike.position + _WINDOW // 5
        if latest and is_aftermath and (latest.is_harmful or not spike.is_harmful):
            return
        if (
            latest
            and (latest.position >= self.resumed_at or not spike.is_harmful)
            and spike.is_harmful <= latest.is_harmful
            and spike.factor < _WORSE * latest.factor
        ):
            latest.repeats += 1
            self._post(latest)
            if spike.is_harmful:
                self.board.needs_frame |= spike.position == self.history.position - 1
                self.board.repeat(KIND, latest.position, spike.position, spike.is_exact)
            return
        self._latest = spike
        self._post(spike)
        self.board.needs_frame = True

    def _post(self, spike: _Spike) -> None:
        again = f" ({spike.repeats:,} more like it since)" if spike.repeats else ""
        self.board.post(
            KIND,
            "warning" if spike.is_harmful else "info",
            spike.position,
            spike.variables,
            f"{spike.text}{again}.",
            self._advice(spike),
            key=spike.position,
            quantity=spike.quantity,
            is_exact=spike.is_exact,
        )

    def _advice(self, spike: _Spike) -> str:
        history = self.history
        rate = advice.peak_rate(history, spike.position)
        if rise_before(self, spike.position):
            return f"Look at the code that raised it. {advice.other_rate(history, rate, True)}"
        norms = history.points(SeriesKey(GRAD_NORM), max(self._start, spike.position - _WINDOW))
        usual = norms["value"][norms["position"] < spike.position]
        limit = f"global_clipnorm={plain(3 * np.median(usual), 1)}" if len(usual) else "clipnorm"
        cure = "" if advice.clips(history) else f", which {limit} would tame"
        return (
            f"Check the data there for outliers or wrong targets{cure}. If the data is fine, lower "
            "the learning rate."
        )


def rise_before(rule: Rule, position: int) -> str:
    """A sentence to append, if the learning rate had leapt up just before this update."""
    rates = rule.history.points(SeriesKey(LEARNING_RATE), position - _WINDOW // 5)
    rates = rates[rates["position"] <= position]
    values = rates["value"]
    for at in np.flatnonzero(values[1:] > 2 * values[:-1])[-1:]:
        return (
            f". The learning rate had risen from {plain(values[at])} to {plain(values[at + 1])} at "
            f"step {rule.step(rates['position'][at + 1])}"
        )
    return ""


def _slot_of(vitals: Vitals) -> str | None:
    return (vitals.formula.square or vitals.formula.mean or None) if vitals.formula else None


def _levels(reading: Reading) -> Array:
    """For each trained weight, the gradient's size or, for want of it, the step's at a learning
    rate of one. 0 stands for neither."""
    measured, trained = reading.measured, reading.roster.trained
    levels, is_known = measured.gradient[trained], reading.known.gradient[trained]
    if reading.updates and np.count_nonzero(is_known) < len(trained):
        rates = np.abs(reading.of_each([rate or np.inf for rate in reading.rates]))
        return np.where(is_known, levels, (measured.update / reading.updates / rates)[trained])
    return levels
