"""Following one optimizer's steps, and making a row of each."""

from typing import Any

from slotviz.core.habits import Habits
from slotviz.core.rates import CHECKPOINT
from slotviz.sources.torch import rules
from slotviz.sources.torch.gradients import Gradients
from slotviz.sources.torch.optimizers import Member
from slotviz.sources.torch.rows import Reloaded, Row
from slotviz.sources.torch.schedulers import Scheduling
from slotviz.sources.torch.switchboard import SWITCHBOARD
from slotviz.sources.torch.tensors import kept


class Follower:
    """All that the hooks remember about one optimizer."""

    def __init__(self, member: Member, gradients: Gradients) -> None:
        self.member, self.gradients = member, gradients
        gradients.parameters = member.parameters
        self.scheduling = Scheduling(member.optimizer)
        self.steps = self.empty_steps = 0
        self._counted: Row | None = None  # The latest of those steps.
        self.is_changed_unseen = False  # Whether the gradients were written to before their norms.
        self.scale: Any = None  # While a GradScaler steps it.
        self._rates: list[Any] | None = None
        self._had_far_rates = False  # Whether one of those was on a device, or missing.
        self._witness: Any = None  # A parameter, and the state that it had.
        self._witnessed: Any = None
        self._was_loaded = self._has_counted = self._is_changed = False
        self.counter = self._begin_segment()

    def _begin_segment(self) -> int | None:
        counter, optimizer = self.member.counter(), self.member.optimizer
        counter = 0 if counter is None and self._has_counted else counter
        self._began_empty = not counter and (counter == 0 or not optimizer.state)
        self.scheduling.restart(is_fresh=self._began_empty)
        self.steps = 0
        self._hold_state()
        return counter

    def _hold_state(self) -> None:
        optimizer = self.member.optimizer
        self._groups = optimizer.param_groups
        self._witness, self._witnessed = next(iter(optimizer.state.items()), (None, None))
        self._has_counted |= isinstance(self._witnessed, dict) and rules.STEP in self._witnessed

    def reloaded(self, is_in_doubt: bool = False) -> Reloaded | None:
        """Whether the state has been replaced, as a load does it, or cleared."""
        optimizer = self.member.optimizer
        was_loaded = optimizer.param_groups is not self._groups
        if was_loaded or is_in_doubt or optimizer.state.get(self._witness) is not self._witnessed:
            self._was_loaded |= was_loaded
            return Reloaded(self.member, self._begin_segment(), was_loaded)
        return None

    def scaling(self, scaler: Any, optimizer: Any) -> None:
        self.scale, gradients = kept(scaler._scale), self.gradients
        is_unscaled = scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED"
        if gradients.norms:
            gradients.norms.is_scaled = not is_unscaled
        # Unscaling writes to them too, but nobody asks for it without a use for them.
        is_changed = is_unscaled or gradients.passes.were_changed()
        self._is_changed = is_changed and not gradients.clips

    def row(self, is_skipped: bool = False) -> Row:
        """The step that is about to be applied, once its gradients are there."""
        member, gradients, passes = self.member, self.gradients, self.gradients.passes
        optimizer, skipped = member.optimizer, is_skipped
        has_gradients, were_changed = passes.stepping()
        if not is_skipped and gradients.look():
            if self.scale is None:
                self._is_changed = were_changed
            elif gradients.norms:  # A fused step is given the scale, and takes it out by itself.
                gradients.norms.is_scaled = getattr(optimizer, "grad_scale", None) is not None
        if self.scale is not None and hasattr(optimizer, "found_inf"):
            skipped = kept(optimizer.found_inf)
        # A rule of the user's own may do without them.
        if has_gradients or passes.choose_among(member.parameters()) or not member.rule:
            self.empty_steps = 0
        else:
            self.empty_steps += 1
            skipped = True if isinstance(skipped, bool) else skipped
        if self._is_changed:
            self._is_changed = False
            if SWITCHBOARD.has_missed_clipping:  # The later norms may be from before it.
                gradients.norms = None
            else:
                self.is_changed_unseen = True
        rates, author = self._read_rates()
        return Row(
            member,
            rates,
            author,
            passes.count,
            tuple(passes.losses or ()),
            passes.leftover,
            gradients.norms,
            gradients.clips,
            self.scale,
            skipped,
            gradients.is_alarming,
        )

    def _read_rates(self) -> tuple[list[Any], str]:
        """Each group's, and who has changed them."""
        rates, is_far = [], False
        for group in self.member.optimizer.param_groups:
            if type(rate := group.get("lr")) is not float:
                rate = None if rate is None else kept(rate)
                is_far |= type(rate) is not float
            rates.append(rate)
        self.scheduling.stepping()
        earlier, was_far, was_loaded = self._rates, self._had_far_rates, self._was_loaded
        self._rates, self._had_far_rates, self._was_loaded = rates, is_far, False
        if earlier is None or (is_far and any(each is None for each in rates)):
            return rates, ""
        if not (is_far or was_far) and rates[: len(earlier)] == earlier:
            return rates, ""
        return rates, CHECKPOINT if was_loaded else self.scheduling.author_of(rates, is_far)

    def stepped(self, row: Row) -> None:
        """After an interrupt it may come twice for one row."""
        self.gradients.stepped()
        self.steps, self._counted = self.steps + (row is not self._counted), row
        if self._witness is None or self.steps == 1:
            self._hold_state()

    def habits(self) -> Habits:
        return Habits(
            empty_steps=self.empty_steps,
            classes=self.gradients.passes.classes,
            began_empty=self._began_empty,
            keeps_state=bool(self._witnessed),
            scheduler=self.scheduling.facts(),
        )
