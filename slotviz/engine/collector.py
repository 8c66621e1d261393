"""Deciding, between two training calls, whether to drain and to take a reading or a frame."""

import itertools
from time import perf_counter

from slotviz.core.events import Bookmark
from slotviz.core.interfaces import Tracker
from slotviz.engine.breakpoints import Breakpoints
from slotviz.engine.faults import Faults
from slotviz.engine.pacer import Pacer, collections_postponed
from slotviz.engine.sampler import Sampler
from slotviz.engine.summarising import summarise
from slotviz.engine.writer import HistoryWriter
from slotviz.history.changes import BudgetEnforced, CostMeasured, EpochBegan, FramesSpared
from slotviz.history.frames import Frame

_QUICK, _EPOCH = "quick frame", "epoch"
# So many set-ups get their early readings whatever they cost. Later ones wait for the budget.
_FIRST_SET_UPS = 4


class Collector:
    """Collects what is due around each call. Its methods run inside the gate."""

    def __init__(
        self,
        tracker: Tracker,
        sampler: Sampler,
        writer: HistoryWriter,
        pacer: Pacer,
        breakpoints: Breakpoints,
        faults: Faults,
    ) -> None:
        self._tracker, self._sampler, self._writer = tracker, sampler, writer
        self._pacer, self._breakpoints, self._guard = pacer, breakpoints, faults.guard
        self.updates_per_call = 1  # As last seen.
        self.samples_next = False  # Whether to sample the state before the next call.
        self.is_hurried = False  # Whether to drain as soon as this call has ended.
        self._calls: int | None = None  # With the present set-up. None while training is idle.
        self._left_off: tuple[object, int] = None, 0  # The set-up and count when it last ended.
        self._read_at: int | None = None
        self._set_ups, self._reads_early = 0, True
        self._is_sampled = self._is_suspect = False
        self._quick: dict[int, Frame] = {}  # By their bookmarks' numbers, until the next drain.
        self._numbers = itertools.count()

    def drain(self) -> None:
        writer, started = self._writer, perf_counter()
        marks = self._guard(lambda: writer.drain(self._tracker)) or ()
        quick, self._quick = self._quick, {}
        places = {number: at for name, number, at in marks if name == _QUICK}
        self._sampler.commit_quick(
            [(places[n], frame) for n, frame in quick.items() if n in places]
        )
        writer.apply(*(EpochBegan(n, at) for name, n, at in marks if name == _EPOCH))
        self._sampler.survey()
        writer.apply_notices()
        self._pacer.drained(perf_counter() - started)

    def catch_up(self, frame: bool = False, is_last: bool = False) -> None:
        self.drain()
        # A restore before any update clears the frames.
        if frame or not self._writer.state.frames.all or self._writer.observer.needs_frame:
            self.take_frame(is_last)

    def take_frame(self, is_last: bool = False) -> None:
        started = perf_counter()
        try:
            collections_postponed(lambda: self._take_reading(True, is_last))
        finally:
            self._pacer.framed(perf_counter() - started)

    def pin_frame(self, is_last: bool = False) -> None:
        self.catch_up(True, is_last)
        self._writer.apply(FramesSpared(pinned=[self._writer.state.position]))

    def read_now(self) -> None:
        """For a user who asks for the findings, since a custom loop gives no word of its end."""
        self.catch_up()
        if self._read_at != self._writer.state.position:
            self._take_reading(is_framed=False)
            if self._writer.observer.needs_frame or not self._sampler.stays_finite():
                self.take_frame()

    def begin_epoch(self, number: int) -> None:
        if self._calls is None or self._pacer.drain_due():
            self.catch_up()
            self._writer.apply(EpochBegan(number))
        else:  # Epochs may be too short to pay for a drain each.
            self._tracker.log(Bookmark.of(_EPOCH, number))

    def went_idle(self) -> None:
        self._left_off = self._set_up(), self._calls or 0
        self._calls = None

    def drop_sample(self) -> None:
        """The call was no update, or more than the update has changed the state."""
        if self._sampler.began_at is not None:
            self.samples_next = True
            self._sampler.forget()

    def before_call(self) -> None:
        if self._calls is None or self.samples_next:
            started = perf_counter()
            if self._calls is None:
                self._resume()
            else:
                self.drain()
            self._is_sampled = self.samples_next
            if self.samples_next:
                if not self._writer.state.frames.all:
                    self.take_frame()
                self._sampler.begin()
                self.samples_next = False
            self._pacer.worked(perf_counter() - started)
        else:
            self._is_sampled = False

    def _resume(self) -> None:
        """Anything may have been changed since the last call, so the next gets a reading whatever
        it costs. Without that one, a reset of the momentum would go unseen."""
        self._guard(self.drain)
        self._writer.observe(lambda observer: observer.resumed())
        set_up, calls = self._left_off
        if set_up != self._set_up():
            self._set_ups, calls = self._set_ups + 1, 0
            self._reads_early = self._set_ups <= _FIRST_SET_UPS or not self._pacer.is_in_debt
        self._calls, self.samples_next = calls, True

    def skips_turn(self, now: float) -> bool:
        """Counts a call after which nothing has to be done, and says whether this is one."""
        calls = (self._calls or 0) + 1
        is_wanted = self._is_sampled or self.samples_next or calls & (calls + 1) == 0
        if (
            is_wanted
            or self.is_hurried
            or self._breakpoints.is_set
            or not self._pacer.call_passed(now)
        ):
            return False
        self._calls = calls
        return True

    def count_call(self) -> bool:
        """Whether `after_call` has anything to do."""
        pacer = self._pacer
        calls = self._calls = (self._calls or 0) + 1
        # Most faults show early, so calls 1, 2, 4, 8 … get a reading.
        self.samples_next |= calls & (calls + 1) == 0 and self._reads_early
        is_urgent = self._tracker.must_drain() or self.is_hurried or self._breakpoints.is_set
        if pacer.every is not None and pacer.quick_frame_due():
            self._check_values()
        if is_urgent or self._sampler.began_at is not None or pacer.drain_due():
            return True
        self.samples_next |= pacer.frame_due(0, 0)  # It waits a step, to show that update.
        return not self.samples_next and pacer.quick_frame_due() and not self._take_quick_frame()

    def after_call(self) -> None:
        pacer = self._pacer
        self.is_hurried = False
        self.drain()
        pacer.call_cost = self._tracker.call_cost()
        self._writer.apply(BudgetEnforced(), CostMeasured(pacer.cost))
        if self._sampler.began_at == self._writer.state.position:  # Accumulated, or skipped.
            self.drop_sample()
        try:
            self._read_if_due(has_update=self._sampler.began_at is not None)
        except Exception:  # Or the sample would make every later call try again.
            self._sampler.forget()
            raise
        self.look_ahead()

    def look_ahead(self) -> None:
        """A frame can show an update only if the state before it was sampled."""
        now, pacer = self._writer.state.step, self._pacer
        then = now + self.updates_per_call
        is_due = pacer.every is not None and pacer.frame_due(then, now)
        self.samples_next |= is_due or self._breakpoints.is_near(then)

    def _set_up(self) -> object:
        """While this stays the same, another `fit` only goes on with the last."""
        state = self._writer.state
        events = len(state.segments), len(state.markers)
        return events, state.optimizers, state.catalog_revision, state.setup.fit.rows

    def _read_if_due(self, has_update: bool) -> None:
        checks = has_update or self._breakpoints.watches_values or self._is_suspect
        self._is_suspect = False
        is_due = self._writer.observer.needs_frame or self._frame_due(has_update)
        if is_due or (checks and not self._sampler.stays_finite()):
            self.take_frame()
        elif has_update:
            started = perf_counter()
            self._take_reading(is_framed=False)
            self._pacer.took_reading(3 * (perf_counter() - started))  # With its sample and drains.
            if self._writer.observer.needs_frame:
                self.take_frame()

    def _check_values(self) -> None:
        """It stands in for quick frames where the user has chosen the frames' steps."""
        started = perf_counter()
        try:
            self._is_suspect = not self._sampler.stays_finite()
        finally:
            self._pacer.took_quick_frame(perf_counter() - started)

    def _take_quick_frame(self) -> bool:
        """It needs no drain, and no rule sees it. False if it has found a value that they must."""
        started = perf_counter()
        try:
            if frame := self._sampler.quick_frame():
                self._tracker.log(Bookmark.of(_QUICK, number := next(self._numbers)))
                self._quick[number] = frame
        finally:
            self._pacer.took_quick_frame(perf_counter() - started)
        self._is_suspect = frame is None
        return frame is not None

    def _frame_due(self, has_update: bool) -> bool:
        state = self._writer.state
        last = state.frames.all[-1] if state.frames.all else None
        if last is None or last.position < state.segments[-1].start:
            return True
        if last.position == state.position:
            return False
        due = self._pacer.frame_due(state.step, state.step_at(last.position))
        if self._pacer.every is not None:
            return due
        if last.catalog.stored != state.catalog.stored:
            return True
        if has_update and self._pacer.claim_early_frame(self._calls or 0):
            return True
        self.samples_next |= due and not has_update  # It waits a step, to show that update.
        return due and has_update

    def _take_reading(self, is_framed: bool, is_last: bool = False) -> None:
        if is_framed:
            self._sampler.survey(afresh=True)
        done = summarise(self._sampler.capture(is_framed, is_last))
        self._sampler.commit(done)
        self._read_at = done.reading.position
        self.updates_per_call = done.reading.updates or self.updates_per_call
