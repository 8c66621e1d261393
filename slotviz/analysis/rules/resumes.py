"""The `state-reset` finding for state that was lost between two stretches of training."""

import numpy as np

from slotviz.analysis import advice
from slotviz.analysis.first_weights import FirstWeights
from slotviz.analysis.outcome import outcome_of
from slotviz.analysis.rules.rule import Rule
from slotviz.core.catalog import WEIGHT
from slotviz.core.series import LEARNING_RATE, SeriesKey
from slotviz.core.text import plain
from slotviz.history.state import HistoryState
from slotviz.numerics.reading import Reading

KIND = "state-reset"
_REPLACEMENTS, _UPDATES, _JUMP = 2, 30, 3
_SAVE_IT_ALL = (
    "To resume, save and load the whole model, which keeps the optimizer and its rate: "
    'model.save("model.keras").'
)


class Resumes(Rule):
    """The rule for an optimizer that starts afresh on weights that were trained before."""

    def prepare(self) -> None:
        self._has_counted = self._has_looked = False

    def judge(self, reading: Reading) -> None:
        history, start = self.history, self.history.segments[-1].start
        if history.is_untrained:
            return
        if not self._has_counted:
            self._has_counted = True
            self._check_rate(start) if history.step_at(start) else self._check_replacements(start)
        if history.step_at(start):
            return
        if not self._has_looked:
            self._has_looked = self._check_jump(start) or reading.position - start > _UPDATES

    def _check_rate(self, start: int) -> None:
        """The counter has come back from a checkpoint, so the rate should have too."""
        history, step = self.history, self.history.step_at(start)
        rates = history.points(SeriesKey(LEARNING_RATE))
        steps = history.locate(rates["position"])[0]
        # Within one job, a load or a rewind has a finding of its own, or is meant.
        latest = rates["position"][rates["position"] < start][-1:]
        if not any(text == "resumed" and (at > latest).all() for at, text in history.markers):
            return
        earlier = rates["value"][(rates["position"] < start) & (abs(steps - step + 0.5) < 1)]
        now = rates["value"][rates["position"] >= start][:1]
        if len(earlier) and len(now) and now[0] > _JUMP * earlier.max() > 0:
            message = (
                f"Training resumed from step {step:,} at a learning rate of {plain(now[0])}, but "
                f"the rate had been {plain(earlier.max())} at that step."
            )
            text = (
                "Unless that is meant, restore the rate too, and pass initial_epoch= to fit if a "
                "callback sets it."
            )
            self.board.post(KIND, "warning", start, [], message, text, key="rate")

    def _check_replacements(self, start: int) -> None:
        history, count = self.history, 0
        starts = [each.start for each in history.segments if _has_updates(history, each.start)]
        slots = _slots_after(history, start)
        for earlier, later in zip(starts[-2::-1], starts[::-1], strict=False):
            is_alike = slots[1] and _slots_after(history, earlier) == slots
            if not (is_alike and history.step_at(later) == 0 and _goes_on(history, earlier, later)):
                break
            count += 1
        if count >= _REPLACEMENTS:
            message = (
                f"A new {slots[0]} has replaced the last one {count:,} times, on the same "
                "variables. Each time its slots and its counter are lost."
            )
            text = (
                "Compile once. To change the rate between two calls of fit, assign "
                "model.optimizer.learning_rate."
            )
            self.board.post(KIND, "warning", start, [], message, text, key="replaced")
        elif (
            count
            and (start, "resumed") in history.markers
            and not FirstWeights.of(history).are_fresh
        ):
            message = (
                f"The job was resumed on trained weights, but {slots[0]} starts again at step 0, "
                "with none of its slots."
            )
            self.board.post(KIND, "warning", start, [], message, _SAVE_IT_ALL, key="replaced")

    def _check_jump(self, start: int) -> bool:
        history = self.history
        points = history.losses(start)[:_UPDATES]
        if (
            len(points) < 3
            or FirstWeights.of(history).are_fresh
            or self.board.get(KIND, "replaced")
        ):
            return False
        values, outcome = points["value"], outcome_of(history)
        peak, first = int(np.argmax(values)), float(values[0])
        # Small batches differ much from each other, so the jump must stand out and must last.
        is_noisy = outcome.baseline is not None and values[peak] < 0.2 * outcome.baseline
        is_loop = not history.setup.fit.updates  # Its targets may move, as a DQN's do.
        factor = 10 if is_loop or (is_noisy and history.setup.fit.batches > 1) else _JUMP
        beside = np.sort(values[max(1, peak - 2) : peak + 3])[-2]
        was_good = outcome.baseline is None or first < 0.5 * outcome.baseline
        if not (0 < factor * first < values[peak] and beside > 2 * first and was_good):
            return False
        if values[peak] < 2 * _highest_before(history, start):
            return False
        loads = [text for at, text in history.markers if at <= start and text.startswith("loaded ")]
        origin = (
            f"after {loads[-1].replace('loaded', 'the load of', 1)}"
            if loads
            else "on trained weights"
        )
        rate = advice.peak_rate(history, int(points["position"][peak]))
        earlier = history.points_called(LEARNING_RATE, 0)
        earlier = earlier["value"][earlier["position"] < start][-1:]
        message = (
            f"The loss jumped from {plain(first)} to {plain(values[peak])} by update "
            f"{self.step(points['position'][peak])}, as a new optimizer started {origin}. It has "
            "none of the earlier slots, and its counter began at 0"
        )
        if rate:
            was = f", where training had ended at {plain(earlier[0])}" if len(earlier) else ""
            message += f" with a learning rate of {rate:.3g}{was}"
        is_lowered = rate and len(earlier) and rate <= 0.11 * earlier[0]
        lower = "begin with a warm-up" if is_lowered else "start at a rate some ten times lower"
        text = f"{_SAVE_IT_ALL} To fine-tune, {lower}."
        self.board.post(KIND, "warning", start, [], f"{message}.", text, key="jump")
        return True


def _highest_before(history: HistoryState, start: int) -> float:
    """Of the last losses with the earlier optimizer, which show how much batches differ anyway."""
    points = history.losses(history.segments[-2].start) if len(history.segments) > 1 else None
    values = np.zeros(0) if points is None else points["value"][points["position"] < start]
    return float(np.fmax.reduce(values[len(values) * 3 // 4 :][-_UPDATES:], initial=0))


def _has_updates(history: HistoryState, start: int) -> bool:
    ends = [each.start - 1 for each in history.segments if each.start > start]
    return min([*ends, history.position]) > start


def _slots_after(history: HistoryState, start: int) -> tuple[str, frozenset[tuple[str, str]]]:
    """The optimizer and its slots, once the segment that begins there has had an update."""
    frame = next((each for each in history.frames.all if each.position > start), None)
    catalog = frame.catalog if frame else history.catalog
    slots = (key for key in catalog.stored if key[1] != WEIGHT and (key[0], WEIGHT) in catalog.rows)
    return catalog.title, frozenset(slots)


def _goes_on(history: HistoryState, earlier: int, later: int) -> bool:
    """Whether the weights were kept. Cross-validation starts each fold where the last one began."""
    points = history.losses(earlier)
    before = points["value"][points["position"] < later]
    after = points["value"][points["position"] >= later][:3]
    if not (len(before) and len(after)):
        return True
    return bool(after.mean() < 0.8 * before[:3].mean() or after.mean() < 1.5 * before[-5:].mean())
