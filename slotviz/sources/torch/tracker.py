"""The tracker of a PyTorch loop. It listens to the switchboard, and notes a row for each step."""

import statistics
from collections import deque
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import Any

from slotviz.core.events import Event, Value
from slotviz.core.habits import Habits
from slotviz.core.interfaces import Host
from slotviz.core.layout import Array
from slotviz.core.series import SeriesKey
from slotviz.core.setup import LoopFacts
from slotviz.sources import call_site
from slotviz.sources.outbox import Outbox
from slotviz.sources.torch import taps
from slotviz.sources.torch.follower import Follower
from slotviz.sources.torch.norms import NormMeter
from slotviz.sources.torch.plans import plan_of
from slotviz.sources.torch.roster import Roster
from slotviz.sources.torch.rounds import Rounds
from slotviz.sources.torch.rows import Item, Noted, Reloaded, Row
from slotviz.sources.torch.scribe import Scribe
from slotviz.sources.torch.source import TorchSource
from slotviz.sources.torch.switchboard import SWITCHBOARD
from slotviz.sources.torch.tensors import is_capturing, kept
from slotviz.sources.torch.turns import Turn

_MOST_WAITING, _IDLE_CHECK = 4096, 10
_MOST_SHARING = 64  # Steps in one turn. Only between two does the engine ask `must_drain`.
_CHANGED_UNSEEN = (
    "Your loop changes the gradients between backward and the step, in another way than by an "
    "uncompiled clip_grad_norm_. So the gradient norms are those after your own clipping or other "
    "change."
)


class TorchTracker:
    """The `Tracker` of a `TorchSource`, and a `Listener` of the switchboard.

    A real step leaves the caches cold, so each call that an ordinary one makes here costs some
    microseconds. That is why conditions stand before calls, and not within them.
    """

    host: Host
    roster: Roster
    rounds: Rounds

    def __init__(self, source: TorchSource, gradients: bool, every: int | None) -> None:
        """`gradients` and `every` are the options of `watch`."""
        self.source, self._wants_norms, self._is_dense = source, gradients, every == 1
        self._outbox: Outbox[Item] = Outbox()
        self._scribe = Scribe(source.known_path, self._is_dense)
        self._offered = self._scribe
        # Of the step that is under way, or that was cut short.
        self._stepping: Follower | None = None
        self._turn: Turn | None = None
        self._row: Row | None = None
        self._noted: list[Noted] = []
        self._resting: Turn | None = None
        self._scaled: list[Follower] = []  # Those that a GradScaler has yet to step.
        self._site: call_site.Site = {}
        self._wants_site = self._awaits_step = self._is_urgent = False
        self._halts_late = self._was_alarming = self._has_begun = False
        self._planned_for: object = None
        self._plan_checked_for: object = None
        self._coverage: tuple[object, Habits] = None, Habits()
        self._spent, self._costs = 0.0, deque[float](maxlen=31)

    def attach(self, host: Host) -> None:
        self.host, self.rounds = host, Rounds(host)
        self.roster = Roster(self.source.subject, self._meter, self._outbox.put)
        list(taps.take_shelved())  # They are from before this run.
        SWITCHBOARD.join(self)

    def report(self, error: Exception) -> None:
        self.host.report(error)

    def notify(self, key: str, text: str) -> None:
        self.host.notify(key, text)

    def _meter(self) -> NormMeter | None:
        return NormMeter(self._is_dense) if self._wants_norms else None

    def close(self) -> None:
        SWITCHBOARD.leave(self)
        self.roster.close()
        self._stepping = self._turn = self._resting = self._row = None
        self._scaled, self._noted, self._planned_for = [], [], None
        self._scribe = self._offered = self._scribe.copy([])
        self._outbox, self._coverage = Outbox(), (None, Habits())

    @property
    def is_in_step(self) -> bool:
        return (turn := self._turn) is not None and turn.is_running()

    @property
    def is_updating(self) -> bool:
        return self._row is not None and self.is_in_step

    def backward_begins(self) -> None:
        if self._row is not None:
            self._keep_interrupted_update()
        if self._halts_late:
            self.host.halt_if_due()
        started = perf_counter()
        for gradients in self.roster.gradients:
            gradients.passes.begins()
            if gradients.passes.discarded == _IDLE_CHECK:  # No step comes to ask for a drain.
                self.host.catch_up()
        self._spent += perf_counter() - started

    def backward_ended(self, loss: Any) -> None:
        started, self._awaits_step = perf_counter(), True
        for gradients in self.roster.gradients:
            if gradients.passes.ended(loss) and gradients.has_looked:
                gradients.forget()
        self._spent += perf_counter() - started

    def clipping(self, parameters: list[Any], limit: float, norm: Any) -> None:
        started = perf_counter()
        for gradients in self.roster.gradients:
            gradients.clipping(parameters, limit, norm)
        self._spent += perf_counter() - started

    def scaled_step_begins(self, scaler: Any, optimizer: Any) -> None:
        self._keep_interrupted_update()
        for follower in self.roster.followers.values():
            follower.scale = None  # An error may have ended the last call.
        if scaler.is_enabled():
            self._scaled = self.roster.meet(optimizer)
            for follower in self._scaled:
                follower.scaling(scaler, optimizer)

    def scaled_step_ended(self) -> None:
        scaled, self._scaled, self._awaits_step = self._scaled, [], False
        for follower in scaled:
            if follower.scale is not None:  # The scaler has not called its step.
                with self.host.training_call():
                    self._look_for_reload(follower)
                    self._add(follower, follower.row(is_skipped=True))

    def step_begins(self, optimizer: Any, frame: FrameType, has_closure: bool) -> None:
        if self._turn is not None:
            if self.is_in_step:  # A subclass calls its base's step, or a closure steps another.
                return
            self._keep_interrupted_update()
        started, self._awaits_step = perf_counter(), False
        SWITCHBOARD.cleared.clear()  # No pass may have come since the last step.
        follower = self.roster.followers.get(id(optimizer)) or self._meet(optimizer)
        if follower is None:
            return
        if self._halts_late and (has_closure or not follower.gradients.passes.count):
            self.host.halt_if_due()
            started = perf_counter()
        if reloaded := follower.reloaded(self._stepping is not None):
            self._take_reload(reloaded)
        if self._wants_site or not follower.steps:
            self._site = call_site.here()
        if not self._has_begun:  # The weights may have been loaded meanwhile.
            self._has_begun = True
            self.host.begin_training()
        if len(self.roster.followers) > 1:
            self.rounds.step_begins(id(optimizer), set(self.roster.followers))
        turn, self._resting, self._turn = self._resting, None, None
        self._row, self._noted = None if has_closure else follower.row(), []
        self._spent += perf_counter() - started
        if turn is not None and turn.resume(frame, started):
            self._stepping, self._turn = follower, turn
        else:
            turn = Turn(self.host, frame)
            self._stepping, self._turn = follower, turn
            turn.begin()

    def _meet(self, optimizer: Any) -> Follower | None:
        self.roster.meet(optimizer)
        follower = self.roster.followers.get(id(optimizer))
        if follower is None and self.roster.foreign_updates == _IDLE_CHECK:
            self.host.catch_up()
        return follower

    def closure_ended(self, optimizer: Any) -> None:
        """Only its first call is at the weights that the update starts from."""
        follower, started, self._awaits_step = self._stepping, perf_counter(), False
        if follower and self._row is None and follower.member.optimizer is optimizer:
            self._row = follower.row()
        self._spent += perf_counter() - started

    def step_ended(self, optimizer: Any, frame: FrameType) -> None:
        follower, turn, started = self._stepping, self._turn, perf_counter()
        if follower is None or turn is None or turn.frame is not frame:
            return
        scheduling, is_alone = follower.scheduling, len(self.roster.followers) == 1
        scheduler, may_rest = scheduling.scheduler(), False
        # A stop here would leave a scaler or a scheduler half a step behind the optimizer.
        self._halts_late = follower.scale is not None or scheduler is not None
        self._row = row = self._row or follower.row()
        self._add(follower, row)
        try:
            if taps.shelved:
                self._take_compiled_taps()
            if self._noted:
                self._add_noted()
            self._costs.append(self._spent + perf_counter() - started)
            may_rest = is_alone and not self._is_urgent and follower.steps % _MOST_SHARING > 0
        finally:
            self._stepping = self._turn = self._row = None
            self._spent = 0.0
            if may_rest and turn.rest(started):
                self._resting = turn
            else:
                turn.end()
        era = follower.steps.bit_length()
        basis = id(scheduler), scheduling.pace, scheduling.is_alone, row.author, era
        if self._resting is None:
            self.rounds.step_ended()
        if basis != self._plan_checked_for:
            self._plan(follower, row)
            self._plan_checked_for = basis
        if self._resting is None:  # With a breakpoint, no turn rests.
            if not self._halts_late:
                self.host.halt_if_due()
        elif follower.gradients.passes.were_dropped and len(SWITCHBOARD.listeners) == 1:
            SWITCHBOARD.cleared += follower.gradients.passes.witnesses

    def _keep_interrupted_update(self) -> None:
        """Whatever comes next finishes the notes on a step that has updated and then failed."""
        follower, turn, row = self._stepping, self._turn, self._row
        if follower and turn and row and turn.was_cut_short_after_update():
            self._add(follower, row)
            self._add_noted()
            self._stepping = self._turn = self._row = None

    def _add_noted(self) -> None:
        for index, each in enumerate(self._noted):
            self._outbox.put(each, (self._row, index))

    def _add(self, follower: Follower, row: Row) -> None:
        """It is harmless to repeat."""
        self._outbox.put(row, row)
        self._is_urgent |= row.is_alarming and not self._was_alarming
        self._was_alarming, follower.scale = row.is_alarming, None
        self.roster.foreign_updates = self.roster.foreign_optimizers = 0
        follower.stepped(row)

    def _look_for_reload(self, follower: Follower) -> None:
        if reloaded := follower.reloaded():
            self._take_reload(reloaded)

    def _take_reload(self, reloaded: Reloaded) -> None:
        self._outbox.put(reloaded)
        self._is_urgent = True

    def _plan(self, follower: Follower, row: Row) -> None:
        """Makes the plan again whenever the run has doubled, or what it rests on has changed."""
        scheduling, scheduler = follower.scheduling, follower.scheduling.scheduler()
        if (scheduler is None and self._planned_for is None) or len(self.roster.followers) > 1:
            return
        is_overruled = bool(row.author) and row.author != type(scheduler).__name__
        pace = scheduling.pace if scheduler and scheduling.is_alone and not is_overruled else 0.0
        basis = pace and (id(scheduler), pace, follower.steps.bit_length())
        if basis != (self._planned_for or 0.0):
            self._planned_for, line = basis or None, follower.member.rate_key(0).name
            facts = scheduling.idle, pace, 3 * follower.steps
            self.host.show_plan(lambda at: plan_of(scheduler, line, at, *facts) if pace else None)

    def note(self, key: SeriesKey, value: Any) -> None:
        """It is for the step that is under way, or else for the latest or the next. That depends
        on where the running line stands, and on whether a backward pass is waiting for its step."""
        self._wants_site = True
        if self.is_in_step:
            self._noted.append(Noted(key, value, False))
        else:
            self._keep_interrupted_update()
            self._outbox.put(
                Noted(key, value, self._awaits_step or call_site.is_before(self._site))
            )

    def log(self, value: Value) -> None:
        if value.source == "logged":
            self.note(value.key, value.value)
        else:  # The engine's own, which marks this moment.
            self._outbox.put(value)

    def tap(self, name: str, variable: str | int | None, value: Any) -> None:
        """`variable` is a path, or the identity of a parameter."""
        path = self.source.known_path(variable) if isinstance(variable, int) else variable
        if (path or variable is None) and not is_capturing():
            self.note(SeriesKey(name, path, "tap"), kept(value))

    def may_take_tap(self, name: str) -> bool:
        """For one that no update and no `run=` assigns to a run."""
        if len(SWITCHBOARD.listeners) > 1:
            self.notify(
                f"tap {name}",
                f"The tap {name!r} is outside any update while several runs are attached, so it is "
                "not recorded. Name the run that it belongs to with slotviz.tap(..., run=run), in "
                "uncompiled code.",
            )
        return len(SWITCHBOARD.listeners) == 1

    def _take_compiled_taps(self) -> None:
        for name, variable, value in taps.take_shelved():
            taps.require_scalar(name, value)
            if variable is not None or self.may_take_tap(name):
                self.tap(name, variable, value)

    def halt_if_tidy(self) -> None:
        if not (self._halts_late or self._awaits_step):
            self.host.halt_if_due()

    def drain(self) -> list[Event]:
        self._keep_interrupted_update()
        followers, self._is_urgent = list(self.roster.followers.values()), False
        for follower in () if self._stepping else followers:
            self._look_for_reload(follower)
        self.source.catalog()
        items = self._outbox.offer()
        self._offered = scribe = self._scribe.copy([each.member for each in followers])
        events = list(scribe.events(items))
        if self._coverage[0] != (key := (self.source.inventory, self._has_begun)):
            self._coverage = key, self.roster.coverage(self.source.inventory)
        if self._wants_norms and any(each.is_changed_unseen for each in followers):
            self.notify("gradients", _CHANGED_UNSEEN)
        schedulers = ((each.member, each.scheduling.scheduler()) for each in followers)
        self.source.rate_authors = {member: type(s).__name__ for member, s in schedulers if s}
        return [*events, self._facts(followers, scribe)]

    def _facts(self, followers: list[Follower], scribe: Scribe) -> LoopFacts:
        each_one = [each.habits() for each in followers]
        habits = next((e for e in each_one if e.scheduler), each_one[0] if each_one else Habits())
        habits = replace(
            habits,
            uncleared=max((each.uncleared for each in scribe.tallies.values()), default=0),
            empty_steps=max((each.empty_steps for each in each_one), default=0),
            unused_passes=min((e.passes.discarded for e in self.roster.gradients), default=0),
            replaced=self._coverage[1].replaced,
            shares_nothing=self._coverage[1].shares_nothing,
        )
        limits = (each.gradients.clip_limit for each in followers)
        return LoopFacts(
            clipping=tuple(("max_norm", each) for each in limits if each is not None),
            foreign_updates=self.roster.foreign_updates,
            foreign_optimizers=self.roster.foreign_optimizers,
            habits=habits,
        )

    def acknowledge(self) -> None:
        self._scribe = self._offered
        self._outbox.acknowledge()

    def must_drain(self) -> bool:
        return self._is_urgent or len(self._outbox) >= _MOST_WAITING

    def has_news(self) -> bool:
        return bool(self._outbox)

    def reported_rates(self, line: str, steps: Array) -> Array | None:
        return None

    def call_cost(self) -> float:
        return statistics.median_low(self._costs) if len(self._costs) > 8 else 0.0
