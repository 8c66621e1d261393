"""Findings about a training loop that does not drive the watched optimizer as it should."""

import numpy as np

from slotviz.analysis.rules.rule import Rule, named
from slotviz.core.catalog import WEIGHT
from slotviz.core.rates import SCHEDULE
from slotviz.core.series import LEARNING_RATE, SeriesKey
from slotviz.core.setup import LoopFacts
from slotviz.core.text import counted, plain

KIND = "no-updates"
_FOREIGN, _LOGGED, _SHARED = 5, 10, 10
_WATCH_IT = (
    "Pass the optimizer that really trains, or a list of them: slotviz.watch(model, optimizer)."
)


class Loop(Rule):
    """The rules for batches that update nothing, and for a counter that counts something else."""

    def series_changed(self) -> None:
        facts = self.history.setup.loop
        if told := self._why_no_updates(facts):
            self.board.post(KIND, "warning", self.history.position, [], *told)
        elif facts.is_foreign_compiled:
            message = "A compiled step with another optimizer has been run on these weights."
            self.board.post(KIND, "info", self.history.position, [], message, _WATCH_IT)
        else:
            self.board.withdraw(KIND)
        self._check_parents(facts)
        self._check_counter(facts)
        self._check_sharing(facts)

    def _why_no_updates(self, facts: LoopFacts) -> tuple[str, str] | None:
        stands = f"the watched optimizer stands at step {self.history.step:,}"
        if facts.foreign_optimizers >= _FOREIGN:
            return (
                f"The weights move while {stands}: {facts.foreign_optimizers:,} other optimizers "
                "have updated them since. Each new one starts with empty slots and a counter of 0.",
                "Create the optimizer once, before the loop.",
            )
        # A compiled step is seen only as it is traced, which may be just before the watched one's.
        is_running = max(facts.idle_losses, facts.idle_batches) >= _FOREIGN
        if facts.foreign_updates >= _FOREIGN or (facts.is_foreign_compiled and is_running):
            return (
                f"Another optimizer updates these weights while {stands}, so nothing is recorded.",
                _WATCH_IT,
            )
        # A step of the user's own may skip some batches on purpose.
        is_frozen = facts.overridden or not any(
            each.derived for each in self.history.catalog.variables
        )
        if facts.idle_batches >= (1 if is_frozen else _FOREIGN):
            return self._why_idle(facts)
        if facts.idle_losses >= _LOGGED and self.history.is_untrained:
            return (
                f"The loop has logged {facts.idle_losses:,} losses, but {stands}.",
                "Call optimizer.apply_gradients in the loop, on the optimizer that is watched.",
            )
        return None

    def _why_idle(self, facts: LoopFacts) -> tuple[str, str]:
        ran = f"Keras has run {counted(facts.idle_batches, 'training step')} with no update"
        weights = [v for v in self.history.catalog.variables if v.quantities[0].name == WEIGHT]
        if facts.overridden:
            return (
                f"{ran}: nothing is trainable. {facts.frozen_parent} itself is frozen, which "
                "overrides the layers within it that were unfrozen.",
                "Set its trainable = True, freeze only the layers that should stay, and compile "
                "again.",
            )
        if all(each.frozen for each in weights):
            return (
                f"{ran}: nothing is trainable, since "
                f"{'every layer is frozen' if weights else 'the model has no weights'}.",
                "Set trainable = True on the layers that should learn, and compile again."
                if weights
                else "Create its layers in __init__, and its weights with add_weight.",
            )
        return (
            f"{ran}: none has reached the optimizer.",
            "Call self.optimizer.apply_gradients in train_step. If layers were unfrozen after "
            "compile, compile again.",
        )

    def _check_parents(self, facts: LoopFacts) -> None:
        if not facts.overridden or facts.idle_batches or self.history.is_untrained:
            self.board.withdraw("not-training", "parent")
        elif not self.board.get("not-training", "parent"):
            message = (
                f"{named(list(facts.overridden))} would be trainable, but {facts.frozen_parent} is "
                "frozen, and that overrides the layers within it."
            )
            advice = (
                f"Set trainable = True on {facts.frozen_parent}, freeze only the layers that "
                "should stay, and compile again."
            )
            where = self.resumed_at, facts.overridden, message, advice
            self.board.post("not-training", "warning", *where, key="parent")

    def _check_counter(self, facts: LoopFacts) -> None:
        start = self.history.segments[-1].start
        rates = self.history.points(SeriesKey(LEARNING_RATE), start)["value"]
        if not (facts.stuck_counter and len(rates) and np.ptp(rates) == 0):
            self.board.withdraw("schedule", "counter")
        elif not self.board.get("schedule", "counter"):
            message = (
                f"The learning rate stays at {rates[0]:.3g}, since its schedule reads "
                f"{facts.stuck_counter}."
            )
            advice = (
                "The counter must go up at each update. Pass global_step= to minimize or, in a "
                "custom optimizer, call the base class's apply."
            )
            self.board.post("schedule", "warning", start, [], message, advice, key="counter")

    def _check_sharing(self, facts: LoopFacts) -> None:
        shares = [(count, path) for path, count in facts.shares if count >= _SHARED]
        count, path = min((each for each in shares if each[1]), default=(0, ""))
        if len(shares) < 2 or not path:
            return
        total = sum(count for _, count in facts.shares)
        has_schedule = any(cause.by == SCHEDULE for cause in self.history.rate_causes)
        message = (
            f"One optimizer updates {len(shares)} sets of variables in turn. Its counter has gone "
            f"up by {total:,} for the {count:,} updates of {path}, so its bias correction and any "
            f"schedule run {plain(total / count, 2)} times too fast there."
        )
        where = self.history.segments[-1].start, (), message, "Give each model its own optimizer."
        self.board.post("counter", "warning" if has_schedule else "info", *where)
