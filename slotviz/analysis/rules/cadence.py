"""The `schedule` finding for a scheduler that is stepped too often, or too seldom.

A PyTorch loop does not say how long its epochs are, or how many it has. So the evidence is the
scheduler's own length, beside how far it has come.
"""

from slotviz.analysis.rules.rule import Rule
from slotviz.core.findings import Severity
from slotviz.core.habits import SchedulerFacts
from slotviz.core.series import LEARNING_RATE, SeriesKey
from slotviz.core.text import counted, plain

KIND, KEY = "schedule", "cadence"
# Few runs have more epochs than the first, and hardly any has as many as the second.
_MANY_EPOCHS, _TOO_MANY_EPOCHS = 300, 1000
_SPENT, _FEWEST, _SELDOM, _IDLE = 2e-4, 20, 4, 50
Verdict = tuple[Severity, str, str]


class Cadence(Rule):
    """The rule for a scheduler that is stepped per batch but counts epochs, or the reverse."""

    def series_changed(self) -> None:
        habits = self.history.setup.loop.habits
        if habits is None or (scheduler := habits.scheduler) is None:
            return
        is_often = 0 < scheduler.updates_per_step <= 1
        if is_often and self.board.get(KIND, KEY):
            return
        if verdict := self._too_often(scheduler) if is_often else _too_seldom(scheduler):
            start = self.history.segments[-1].start
            self.board.post(KIND, verdict[0], start, [], *verdict[1:], key=KEY)
        elif scheduler.updates_per_step:
            self.board.withdraw(KIND, KEY)

    def _too_often(self, scheduler: SchedulerFacts) -> Verdict | None:
        name, count, length = scheduler.name, scheduler.count, scheduler.length
        if not scheduler.ends_lower or count < _FEWEST:
            return None
        how = "at every update" if scheduler.updates_per_step == 1 else "several times an update"
        advice = (
            "If it counts epochs, call scheduler.step() once after each epoch. Or give its lengths "
            "as numbers of updates."
        )
        if length is not None:
            # Training goes on past a last milestone, but not for ten times as long.
            factor = 10 if scheduler.length_name == "last milestone" else 2
            if length > _TOO_MANY_EPOCHS or count <= factor * length:
                return None
            message = (
                f"{name} is stepped {how}, and has made {count:,} steps, though its "
                f"{scheduler.length_name} is {length:,}."
            )
            return "warning", message, advice
        if (
            count > _TOO_MANY_EPOCHS
            and self.history.step - self.history.step_at(self._start) < count
        ):
            return None
        points = self.history.points(SeriesKey(LEARNING_RATE), self._start)[:_TOO_MANY_EPOCHS]
        rates = points["value"]
        spent = points[rates < _SPENT * rates.max(initial=0)][:1]
        if not len(spent):
            return None
        message = (
            f"{name} is stepped {how}, and had taken the learning rate from {rates.max():.3g} to "
            f"{plain(spent['value'][0])} by update {self.step(spent['position'][0])}."
        )
        return "warning", message, advice

    @property
    def _start(self) -> int:
        return self.history.segments[-1].start


def _too_seldom(scheduler: SchedulerFacts) -> Verdict | None:
    name, length, pace = scheduler.name, scheduler.length or 0, scheduler.updates_per_step
    advice = "If its length counts batches, call scheduler.step() after each optimizer.step()."
    is_long = length >= (_MANY_EPOCHS if scheduler.counts_batches else _TOO_MANY_EPOCHS)
    if pace >= _SELDOM:
        # A length of epochs × batches is a multiple of an epoch's updates.
        is_multiple = length >= 2 * pace and length % pace == 0
        message = (
            f"{name} is stepped once in {counted(round(pace), 'update')}, but its "
            f"{scheduler.length_name} is {length:,}. At that pace it needs "
            f"{counted(round(length * pace), 'update')}."
        )
        is_sure = is_long or (is_multiple and scheduler.counts_batches)
        return (
            ("warning" if is_sure else "info", message, advice) if is_long or is_multiple else None
        )
    is_unmoved = scheduler.count == scheduler.count_at_start and scheduler.idle >= _IDLE
    if is_unmoved and is_long:
        message = (
            f"{name} has not been stepped in {scheduler.idle:,} updates, though its "
            f"{scheduler.length_name} is {length:,}. So the learning rate stays where it began."
        )
        return "warning", message, advice
    return None
