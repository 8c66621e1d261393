"""A live run's parts, wired together. It is the host of a tracker, and what the API calls."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter, thread_time
from typing import TypeVar

from slotviz.core.catalog import Catalog, Key, Variable
from slotviz.core.errors import SlotvizError
from slotviz.core.events import Value
from slotviz.core.findings import Finding, News
from slotviz.core.interfaces import Source, Tracker
from slotviz.core.interrupts import all_or_nothing
from slotviz.core.layout import Array, Tensor
from slotviz.core.rates import Outlook, RatePlan
from slotviz.core.series import LOSS
from slotviz.engine.breakpoints import Breakpoints
from slotviz.engine.collector import Collector
from slotviz.engine.faults import Faults
from slotviz.engine.gate import Gate
from slotviz.engine.halting import Halting
from slotviz.engine.observer import Observer
from slotviz.engine.pacer import Pacer
from slotviz.engine.sampler import Sampler
from slotviz.engine.writer import HistoryWriter
from slotviz.history import changes
from slotviz.history.history import History
from slotviz.history.state import REWOUND, HistoryState

T = TypeVar("T")
_log = logging.getLogger("slotviz")
# Seconds between two turns for the views: if one is eager for the next, and otherwise.
_SERVE_INTERVAL, _IDLE_SERVE_INTERVAL = 0.08, 0.5
_WRITE_PATIENCE = 30.0  # The longest wait for a call to end, in seconds.


class Engine:
    """Runs a source and a tracker into a history. See `Host` for what a tracker may call.

    Each method goes through the gate itself, and keeps slotviz's own failures from its caller,
    unless it says otherwise.
    """

    def __init__(
        self,
        source: Source,
        tracker: Tracker,
        history: History,
        observer: Observer,
        pacer: Pacer,
        explain: Callable[[Exception], Exception] = lambda error: error,
    ) -> None:
        self._source, self._tracker, self._history, self.pacer = source, tracker, history, pacer
        self._faults = faults = Faults(history.state.name, self.notify, explain)
        self._gate = gate = Gate(
            self._before_call,
            self._after_call,
            self._serve_if_due,
            source.is_reachable,
            self._may_go_on,
        )
        self._writer = writer = HistoryWriter(history, observer, faults, self._tell)
        self._sampler = Sampler(source, writer)
        self._breakpoints = points = Breakpoints(self._warn)
        self._collector = Collector(tracker, self._sampler, writer, pacer, points, faults)
        self.halting = Halting(
            points, gate, writer, self._collector, faults, source.halt_refusal, self._while_paused
        )
        # Each is called between steps, and may say that it is eager for its next turn.
        self.on_progress: list[Callable[[], bool | None]] = []
        self.training_call, self.is_working = gate.training_call, gate.is_working
        self.report, self.guard = faults.report, faults.guard
        self._next_serve, self._served_at, self._is_behind = 0.0, 0.0, False
        self._draining: Future[None] | None = None

    @property
    def state(self) -> HistoryState:
        return self._history.state

    def start(self) -> None:
        self.work(lambda: self._tracker.attach(self))
        self.work(lambda: self._collector.catch_up(frame=True))

    def close(self) -> None:
        def detach() -> None:
            self._writer.apply(changes.StatusChanged("detached"))
            self._breakpoints.clear()
            self.halting.show_view = lambda: None
            self._sampler.close()
            self._source.close()

        self.end_training()
        self.work(self._tracker.close)
        self.work(detach)

    def work(self, job: Callable[[], T]) -> T | None:
        return self._gate.exclusively(lambda: self.guard(job))

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        """Runs a job between two calls. Its future holds its result, or its error."""
        return self._gate.submit(lambda: self.charged(job, perf_counter))

    def charged(self, job: Callable[[], T], clock: Callable[[], float] = thread_time) -> T:
        """Runs work beside training, and counts it towards the cost that is shown."""
        started, result = clock(), job()
        if self.state.status == "training" and not self._gate.paused:
            self.pacer.spent += clock() - started
        return result

    def notify(self, key: str, text: str | None) -> None:
        if self._writer.notify(key, text):
            self._gate.submit(self._writer.apply_notices)

    def apply(self, *made: changes.Change) -> None:
        self.work(lambda: self._writer.apply(*made))

    def catch_up(self, frame: bool = False) -> bool:
        """Brings the history up to date. False if the variables cannot be read now."""
        return self._try(lambda: self._collector.catch_up(frame))

    def refresh(self, frame: bool = False) -> None:
        def look() -> None:
            self._source.catalog(afresh=True)
            self._collector.catch_up(frame)
            self._writer.apply(changes.ModelTouched())

        self._try(look)

    def read_now(self) -> None:
        """Has the rules judge the present state, if they have not yet."""
        self._try(self._collector.read_now)

    def drain(self) -> None:
        """Takes in what the tracker has seen. It is for `work` that runs just before a step."""
        self._collector.drain()

    def drain_soon(self, then: Callable[[], None]) -> None:
        """Fetches the updates that wait in the tracker, as soon as no call is under way."""

        def drain() -> None:
            if self._is_attached:
                self.guard(self._collector.drain)
                then()

        is_waiting = self._draining is not None and not self._draining.done()
        if self.state.status == "training" and self._tracker.has_news() and not is_waiting:
            self._draining = self.submit(drain)

    def inspect(
        self,
        path: str,
        derived: str | None,
        use: Callable[[Variable, Iterator[Tensor], Tensor | None], T],
    ) -> T | None:
        """Hands `use` a variable as it is now: its weight and slots, and the derived quantity if
        one state is enough for that. None if it cannot be read now. Errors are the caller's."""
        results: list[T] = []

        def read() -> None:
            self.guard(self._collector.catch_up)
            if variable := self.state.catalog.by_path.get(path):
                computed = self._sampler.at_full_resolution(path, derived) if derived else None
                tensors = self._source.read([(path, each.name) for each in variable.quantities])
                results.append(use(variable, tensors, computed))

        if self._is_attached:
            read() if self._gate.is_in_job() else self._gate.try_between_calls(read)
        return results[0] if results else None

    def log(self, values: Sequence[Value]) -> None:
        if self.state.status == "detached":
            return
        for value in values:
            self.guard(lambda: self._tracker.log(value))  # noqa: B023
        has_failed = any(v.key.name == LOSS and not math.isfinite(v.value) for v in values)
        is_idle = self.state.status != "training" or not self.pacer.is_running(perf_counter())
        if has_failed or is_idle or self._breakpoints.is_set:
            self.catch_up()

    def write(self, prepare: Callable[[Catalog], Mapping[Key, Array]]) -> None:
        """Writes slots between two updates, and marks the timeline. It raises if that fails."""

        def write() -> None:
            if not self._is_attached:
                raise SlotvizError(
                    "The slot was not set, since the model is gone or its session is closed. "
                    "Watch one that can still be trained."
                )
            self._source.catalog(afresh=True)
            self._collector.drain()
            values = prepare(self.state.catalog)
            for path, slot in values:
                try:
                    self._source.write({(path, slot): values[path, slot]})
                except Exception as error:
                    raise SlotvizError(
                        f"Could not set {slot} of {path} ({type(error).__name__}: {error}). "
                        "Check that the model, and its session if it has one, can still be used."
                    ) from error
            self._collector.drop_sample()
            marks = [changes.Marked(f"set {slot} of {path}") for path, slot in values]
            told: list[changes.Change] = [*marks, changes.ModelTouched()]
            self._writer.observe(lambda observer: observer.state_was_set(), told)

        self.between_calls(write, "The slot was not set", "set_slot")

    def rewind(self, put_back: Callable[[], None], step: int) -> None:
        """Has the model's whole state put back to a step, which starts a segment."""

        def rewind() -> None:
            self._collector.catch_up(frame=not self.state.has_current_frame)
            segments, reason = len(self.state.segments), f"{REWOUND} {step:,}"
            all_or_nothing(put_back)
            self._collector.drop_sample()
            self._collector.drain()
            if len(self.state.segments) == segments:  # No counter has jumped.
                self._writer.apply(changes.SegmentStarted(step, reason))
            explained = changes.SegmentsExplained(segments, reason)
            told: list[changes.Change] = [explained, changes.ModelTouched()]
            self._writer.observe(lambda observer: observer.state_was_set(), told)
            self._collector.take_frame()

        self.between_calls(rewind, "The run was not rewound", "rewind")
        self.serve()

    def between_calls(self, job: Callable[[], T], undone: str, caller: str) -> T:
        """Runs a job that the user waits for, and raises its error. `undone` and `caller` word
        the error for a training step that does not end."""
        if self.is_in_call_here() or self.is_working():  # From a callback before slotviz's own.
            self._collector.is_hurried = True
            return self._gate.exclusively(job)
        future = self._gate.submit(job)
        try:
            while not wait([future], _WRITE_PATIENCE).done and future.running():
                pass
        finally:  # Also on an interrupt, or it would be run at some later step.
            is_cancelled = future.cancel()
        if is_cancelled:
            raise SlotvizError(
                f"{undone}, since the training step did not end within {_WRITE_PATIENCE:g} s. "
                f"Call {caller} from a callback, or during a pause."
            )
        return future.result()

    def note_load(self, name: str, assess: Callable[[], Sequence[Finding]]) -> None:
        """Marks a load of weights on the timeline, and adds what there is to say about it."""

        def add_findings() -> None:
            if self.state.is_untrained:  # Or else its frame shows what was trained.
                self._collector.take_frame()
            found = [replace(finding, step=self.state.step) for finding in assess()]
            self._writer.apply(changes.FindingsChanged([*self.state.findings, *found]))
            for finding in found:
                if finding.severity != "info" and finding.kind not in self.state.muted:
                    _log.warning("%s", finding)

        self.refresh()
        self.apply(changes.Marked(f"loaded {name}"))
        self.work(add_findings)
        self.serve()

    def begin_training(self) -> None:
        # The weights may have been built or loaded since the last frame.
        if self.state.is_untrained or not self.state.has_current_frame:
            self._try(self._collector.take_frame)
        self.apply(changes.StatusChanged("training"), changes.Planned(None))
        self.serve()

    def begin_epoch(self, number: int) -> None:
        with self._counted():
            self._try(lambda: self._collector.begin_epoch(number))

    def plan(self, outlook: Callable[[int, int], Outlook | None]) -> None:
        def judge() -> None:
            if found := outlook(self.state.step, self.state.position):
                self._writer.observe(lambda o: o.planned(found), [changes.Planned(found.plan)])

        with self._counted():
            if self._tracker.has_news():
                self.catch_up()
            self.work(judge)
        self.serve()

    def end_training(self) -> None:
        """Training has stopped for now, so the last step gets its frame."""
        if (self.state.status == "training" or self._is_behind) and not self._gate.is_in_call():
            with self._counted():
                self._try(lambda: self._collector.pin_frame(is_last=True))
            self._collector.went_idle()
            self.pacer.stop_clock()
            self.halting.training_ended()
            self._is_behind = False
            self.apply(changes.StatusChanged("idle"))
            self.serve()

    def show_plan(self, plan: Callable[[int], RatePlan | None]) -> None:
        with self._counted():
            if self.catch_up():
                self.work(lambda: self._writer.apply(changes.Planned(plan(self.state.position))))

    def halt_if_due(self) -> None:
        if self._breakpoints.is_set and not (self._gate.is_in_call() or self.is_working()):
            self.halting.check()

    def refuse_if_stopped(self) -> None:
        self.halting.refuse_if_stopped()

    def is_in_call_here(self) -> bool:
        return self._gate.is_in_call(here=True)

    def hurry(self) -> None:
        self._collector.is_hurried = True

    def sample_next(self) -> None:
        self._collector.samples_next = True

    def serve(self) -> None:
        self._gate.run_jobs()
        answers = [self.guard(listener) for listener in self.on_progress[:]]
        if any(answers):
            self._serve_soon()

    @property
    def _is_attached(self) -> bool:
        return self.state.status != "detached" and not self._source.is_gone

    @contextmanager
    def _counted(self) -> Iterator[None]:
        """Puts work on the budget's account. What comes before the first call is set-up."""
        started = perf_counter()
        yield
        if self.pacer.trained:
            self.pacer.worked(perf_counter() - started)

    def _try(self, job: Callable[[], object]) -> bool:
        return self._is_attached and self._gate.try_between_calls(lambda: self.guard(job))

    def _before_call(self, trains: bool) -> None:
        try:
            if (
                self._is_behind and self._is_attached
            ):  # An interrupt cut the last call's work short.
                self._collector.after_call()
            self.pacer.call_started(perf_counter())
            if trains and self._is_attached:
                self._is_behind = True
                self._collector.before_call()
        except Exception as error:
            self._collector.samples_next = False
            self.report(error)

    def _may_go_on(self) -> bool:
        """It runs at every step of `fit` in place of both its neighbours here."""
        now = perf_counter()
        if now >= self._next_serve:  # On ipykernel 6, this is how a click is heard.
            self._serve_if_due()
            return not self._gate.jobs and self._collector.skips_turn(perf_counter())
        return self._collector.skips_turn(now)

    def _after_call(self, trains: bool) -> None:
        """Most calls have nothing to do here, and each line costs every one of them."""
        try:
            now = perf_counter()
            self.pacer.call_ended(now)
            if not trains:
                self._collector.drop_sample()
            elif self._history.state.status != "detached":
                if self._history.state.status != "training":
                    self._writer.apply(changes.StatusChanged("training"))
                    self._next_serve = 0
                if self._collector.count_call():
                    self._collector.after_call()
                    self._serve_soon()
                self.pacer.worked(perf_counter() - now)
        except Exception as error:
            self.report(error)
        self._is_behind = False

    def _serve_if_due(self) -> None:
        if (now := perf_counter()) >= self._next_serve:
            self._served_at, self._next_serve = now, now + _IDLE_SERVE_INTERVAL
            self.serve()
            self.pacer.worked(perf_counter() - now)

    def _serve_soon(self) -> None:
        self._next_serve = min(self._next_serve, self._served_at + _SERVE_INTERVAL)

    def _while_paused(self) -> None:
        self.pacer.stop_clock()
        self.serve()

    def _warn(self, key: str, text: str) -> None:
        if key not in self.state.notices:
            self.notify(key, text)
            _log.warning(text)

    def _tell(self, news: News) -> None:
        self._breakpoints.found(news)
        finding = news.finding
        is_grave = finding.severity == "error" or (finding.severity != "info" and not finding.cause)
        if is_grave and not news.is_repeat and self.halting.view == "none":
            _log.warning("%s: %s", self.state.name, finding)
