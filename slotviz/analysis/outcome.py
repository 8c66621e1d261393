"""How well the latest segment of a run has learned, as far as its series and samples tell."""

import math
from dataclasses import dataclass

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.series import LEARNING_RATE, VALIDATION_LOSS
from slotviz.core.setup import CATEGORICAL, SPARSE, Head
from slotviz.core.text import plain
from slotviz.history.state import HistoryState

# In updates. A long plan is judged after a third of it, and a finished `fit` sooner than others.
FAIR, _FAIR_AT_MOST, _FAIR_AT_THE_END, _FAIR_EPOCHS, LONG_FIT = 100, 2000, 40, 15, 32
_STUCK, _POOR, _FLAT = 0.05, 0.5, 0.9


@dataclass(frozen=True)
class Outcome:
    """The loss at the start and lately, beside that of a constant prediction.

    `head` is the output that does worst against its `baseline`, and `loss` is its own, without any
    penalty. Where `is_supervised` is false the targets may move, as a GAN's and a DQN's do, and
    then a loss that does not fall is no fault.
    """

    updates: int
    is_fair: bool
    is_supervised: bool
    first: float | None
    opening: float | None  # The first loss or, if that is higher, the mean of the first few.
    recent: float | None
    head: Head | None
    loss: float | None
    baseline: float | None
    is_constant: bool  # Whether the model gives one output for every input.
    has_levelled: bool  # Whether the loss has stopped falling.
    generalises: bool  # Whether the validation loss has clearly beaten the baseline.

    @property
    def skill(self) -> float | None:
        """The share of a constant prediction's loss that the model saves."""
        return 1 - self.loss / self.baseline if self.loss is not None and self.baseline else None

    @property
    def is_stuck(self) -> bool:
        if self.skill is None:
            return self.is_fair and (self.is_constant or self._keeps(_FLAT))
        return self.is_fair and self.skill < _STUCK and not self.generalises

    def is_poor(self, skill: float = _POOR) -> bool:
        if self.skill is None:
            return self.is_fair and (self.is_constant or self._keeps(1 - min(skill, _POOR)))
        return self.is_fair and self.skill < skill

    def sentence(self) -> str:
        """What the loss has done, to follow "so" or to stand alone."""
        after = f"after {self.updates:,} updates"
        if self.skill is not None and self.head:
            is_whole = abs((self.recent or math.inf) - (self.loss or 0)) < 0.1 * (self.loss or 0)
            whose = "the loss" if is_whole else f"the loss of {self.head.name} alone"
            how = "no better than" if self.skill < _STUCK else "not far below"
            text = (
                f"{after} {whose} is about {plain(self.loss or 0)}, {how} the "
                f"{plain(self.baseline or 0)} of a constant prediction"
            )
        elif self.skill is not None:
            text = (
                f"{after} the loss is about {plain(self.loss or 0)}, no better than the "
                f"{plain(self.baseline or 0)} of an even guess"
            )
        elif self.opening is not None and self.recent is not None:
            text = f"{after} the loss has gone from {plain(self.opening)} to {plain(self.recent)}"
        else:
            return f"{after} the model gives the same output for every input"
        return text + ", and the model gives the same output for every input" * self.is_constant

    def _keeps(self, share: float) -> bool:
        first, recent = self.opening, self.recent
        if first is None or recent is None or first <= 0:
            return False
        return recent > share * first


def outcome_of(history: HistoryState, is_last: bool = False) -> Outcome:
    start, setup = history.segments[-1].start, history.setup
    losses, updates = history.losses(start)["value"], history.position - start
    first = float(losses[0]) if len(losses) else None
    recent = _mean(losses[-max(10, min(200, len(losses) // 10)) :])
    heads = setup.step.heads
    scored = [h for h in heads if h.baseline and h.now is not None and math.isfinite(h.now)]
    head = max(scored, key=lambda each: (each.now or 0) / (each.baseline or 1), default=None)
    loss, baseline = (head.now, head.baseline) if head else (None, None)
    if len(heads) == 1 and loss is not None and recent is not None and recent >= 0:
        # The series is fresher and over more samples, but higher by any penalty. Close to the
        # baseline, only a measure on the same samples can be compared with it.
        loss = recent if recent < min(1.1 * loss, 0.88 * (baseline or 0)) else loss
    validation = history.points_called(VALIDATION_LOSS, start)["value"]
    is_classifier = any(h.loss and h.loss.name in (CATEGORICAL, SPARSE) for h in scored)
    if classes := setup.loop.habits and setup.loop.habits.classes:
        is_classifier = True
        if _stays_at_chance(first, recent, math.log(classes)):
            loss, baseline = recent, math.log(classes)
    is_alone = sum(key.name.split("/")[0] == LEARNING_RATE for key in history.series) <= 1
    return Outcome(
        updates,
        _is_fair(history, updates, is_last),
        is_classifier or (setup.fit.updates >= LONG_FIT and is_alone),
        first,
        None if first is None else max(first, min(3 * first, _mean(losses[:5]) or first)),
        recent,
        head,
        loss,
        baseline,
        setup.step.batch_size > 1 and any(map(_is_constant, heads)),
        _has_levelled(losses),
        bool(baseline and len(heads) <= 1 and (validation[-3:] < 0.97 * baseline).sum() == 3),
    )


def _mean(values: Array) -> float | None:
    return float(values.mean()) if len(values) and np.isfinite(values).all() else None


def _stays_at_chance(first: float | None, recent: float | None, chance: float) -> bool:
    """The loop may have scaled the loss, so `chance` counts only if the loss also began near it."""
    return 0.95 * chance < (first or 0) < 1.3 * chance and 0.97 < (recent or 0) / chance < 1.05


def _has_levelled(losses: Array) -> bool:
    earlier, later = (_mean(each) for each in np.array_split(losses, 4)[2:])
    return earlier is not None and later is not None and later > 0.96 * earlier


def _is_constant(head: Head) -> bool:
    outputs = head.outputs
    size = max(abs(outputs.low), abs(outputs.high))
    has_one_label = head.labels is not None and head.labels.variation == 0
    return not (outputs.nonfinite or has_one_label) and outputs.variation <= 1e-4 * size


def _is_fair(history: HistoryState, updates: int, is_last: bool) -> bool:
    start = history.segments[-1].start
    rates = history.points_called(LEARNING_RATE, start)["value"]
    if len(rates) and rates[-1] > 1.05 * rates[: max(1, int(0.8 * len(rates)))].max():
        return False  # It is still warming up.
    if is_last:
        epochs = sum(position >= start for position, _ in history.epochs[-_FAIR_EPOCHS:])
        return updates >= _FAIR_AT_THE_END or min(epochs, updates) >= _FAIR_EPOCHS
    planned = history.setup.fit.updates if history.status == "training" else 0
    return updates >= max(FAIR, min(_FAIR_AT_MOST, planned // 3))
