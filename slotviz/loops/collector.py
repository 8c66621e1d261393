"""The work done between two training calls: draining, frames, and jobs from the view."""

import contextlib
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter, thread_time
from typing import Any, Protocol

import numpy as np

from slotviz.history.frames import Frame
from slotviz.history.history import History
from slotviz.history.series import LOSS, SeriesKey, Source
from slotviz.loops import call_site
from slotviz.loops.eager_feed import EagerFeed
from slotviz.loops.feed import Feed
from slotviz.loops.halts import Halts
from slotviz.loops.journal import in_function
from slotviz.loops.ledger import Ledger, state_key
from slotviz.loops.looking import Looker
from slotviz.loops.pacing import Pacer
from slotviz.loops.planning import Fit, Outlook, outlook
from slotviz.loops.rate_watch import RateWatch
from slotviz.loops.session_feed import SessionFeed
from slotviz.optimizers.session_subject import SessionSubject
from slotviz.optimizers.subject import Inventory, Subject
from slotviz.state.catalog import VALUE, Catalog
from slotviz.state.look import Look
from slotviz.state.summary import MEAN

_log = logging.getLogger("slotviz")


class Observer(Protocol):
    """What draws findings from the collector's work."""

    @property
    def needs_frame(self) -> bool: ...
    def booked(self) -> None: ...
    def looked(self, look: Look) -> None: ...
    def planned(self, outlook: Outlook) -> None: ...
    def resumed(self) -> None: ...
    def state_was_set(self) -> None: ...


class _Work:
    """A class, since a generator's context manager would cost microseconds at every step."""

    def __init__(self, lock: threading.RLock, report: Callable[[Exception], None]) -> None:
        self._lock, self._report = lock, report
        self.threads: list[int] = []

    def __enter__(self) -> None:
        self._lock.acquire()
        self.threads.append(threading.get_ident())

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self.threads.pop()
        self._lock.release()
        if isinstance(error, Exception):
            self._report(error)
        return isinstance(error, Exception)


class Collector:
    """Variables are read only between calls, so that all of a frame comes from one step. Training
    takes no lock across a call: it sets a flag, and a job that finds the flag set is queued."""

    def __init__(self, subject: Subject, history: History, pacer: Pacer) -> None:
        self.subject, self.history, self.pacer = subject, history, pacer
        self.ledger = Ledger(history, self.path_of)
        self.feed: Feed | None = None
        self.fit_thread: int | None = None
        self.on_progress: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self._work = _Work(self._lock, self.report)
        self._depth = 0
        self._jobs: deque[Callable[[], None]] = deque()
        self._optimizer: object = None
        self._inventory = Inventory(Catalog(), {})
        self._paths: dict[Hashable, str] = {}  # All that is kept of the inventory once detached.
        self._stale = True
        self._reported: set[str] = set()
        self.looker, self.halts = Looker(subject, history), Halts(self)
        self.rates: RateWatch | None = None
        self.updates_per_call = 1  # As last seen.
        self._observer: Observer | None = None
        self._first_look: Look | None = None
        self._calling_thread: int | None = None
        self._keeps_next = self._hurried = False

    @property
    def in_fit(self) -> bool:
        return self.fit_thread is not None

    @property
    def trained(self) -> tuple[Any, ...]:
        return self._inventory.trained

    def start(self) -> None:
        with self.working():
            self.follow_optimizer()
            self.take_frame()

    def observe(self, observer: Observer) -> None:
        self._observer, look, self._first_look = observer, self._first_look, None
        with self.working():
            if look:
                observer.looked(look)

    def follow_optimizer(self) -> None:
        """Moves the hooks to the model's optimizer, if that has been replaced."""
        if self.subject.optimizer is self._optimizer:
            return
        self._stale = True
        if self.feed:
            self._drain()
        self._unhook()
        self._optimizer = self.subject.optimizer
        if root := self.subject.tree():
            subject, reason = self.subject, f"the optimizer became {root.adapter.class_name}"
            if isinstance(subject, SessionSubject):
                self.feed = SessionFeed(self, subject, root, reason)
            else:
                self.feed = EagerFeed(self, root, reason)
            self.rates = RateWatch(self, root)

    def _unhook(self) -> None:
        if self.feed:
            self.feed.close()
        if self.rates:
            self.rates.close()
        self.feed = self.rates = self._optimizer = None
        self.looker.forget()

    def close(self) -> None:
        with self._lock:
            self._unhook()
            self.halts.close()
            self.looker.release()
            self._observer = None
            self._paths, self._inventory = self._inventory.paths, Inventory(Catalog(), {})
            self.subject.release()
            self.history.status = "detached"
            self._depth, self.subject.lent_to = 0, None
            self._jobs.extend(self.on_close)
            self._run_jobs()

    def report(self, error: Exception) -> None:
        """Shows a failure inside slotviz once. A warning could be set to raise, so it is logged."""
        if (kind := type(error).__name__) not in self._reported:
            self._reported.add(kind)
            message = (
                f"slotviz hit an error, so its view of {self.history.name} may be incomplete. "
                f"Training is not affected. {kind}: {error}"
            )
            self.history.notices[f"error {kind}"] = message
            _log.warning(message)
            _log.debug("The traceback:", exc_info=error)

    def working(self) -> "_Work":
        """slotviz's own work: exclusive, invisible to its hooks, and never fatal."""
        return self._work

    def is_working(self) -> bool:
        return threading.get_ident() in self._work.threads

    def structure_changed(self) -> None:
        self._stale = True

    def enter(self, trains: bool = True) -> None:
        """A call that may update the optimizer begins. Such calls nest."""
        with self._work:
            self._depth += 1
            if self._depth > 1:
                return
            now = perf_counter()
            self.pacer.call_started(now)
            self._calling_thread = threading.get_ident()
            if not (trains and self.feed):
                return
            if self.pacer.is_resting:
                self._resume()
            if self._keeps_next:
                self._drain()
                if not self.history.frames.all:
                    self.take_frame()
                self._keeps_next = False
                self.inventory()
                self.looker.begin()
                self.pacer.worked(perf_counter() - now)

    def leave(self, trains: bool = True) -> None:
        with self.working():
            self._depth = max(0, self._depth - 1)
            if self._depth or self.feed is None:
                return
            now = perf_counter()
            self.pacer.call_ended(now)
            if trains:
                self.history.status = "training"
                self._after_call(self.feed)
            elif self.looker.began_at is not None:
                self.looker.forget()
                self._keeps_next = True
            if self._jobs or self.on_progress:
                self.serve()
            self.pacer.worked(perf_counter() - now)

    def halt_custom_loop(self) -> None:
        """After a call that has succeeded. It may wait out a pause, or raise `StopTraining`."""
        if self.halts.is_set and not (self._depth or self.in_fit or self.is_working()):
            self.halts.check()

    def is_in_call_here(self) -> bool:
        return bool(self._depth) and self._calling_thread == threading.get_ident()

    def keep_next_update(self) -> None:
        self._keeps_next = True

    def hurry(self) -> None:
        """Something is worth a look as soon as this call has ended."""
        self._hurried = True

    def pin_frame(self, is_last: bool = False) -> None:
        self.catch_up(True, is_last)
        for frame in self.history.frames.all[-1:]:
            frame.pinned = True

    def before_resuming(self) -> None:
        self._keeps_next |= self.halts.is_near(self.history.step + self.updates_per_call)

    def state_was_set(self) -> None:
        self.history.model_revision += 1
        if self._observer:
            self._observer.state_was_set()

    def plan(self, fit: Fit) -> None:
        with self.working():
            ahead = (
                outlook(self.history, line, fit)
                for line in (self.rates.lines if self.rates else ())
            )
            if found := next(filter(None, ahead), None):
                self.history.plan = found.plan
                self.history.series_revision += 1
                if self._observer:
                    self._observer.planned(found)
        self.serve()

    def serve(self) -> None:
        """Runs what has been waiting for training to be between calls."""
        with self.working():
            self._run_jobs()
            for listener in self.on_progress:
                listener()

    def between_updates(self, job: Callable[[], None]) -> None:
        """Runs `job` now if that is safe, else when the call under way has ended."""
        with self._lock:
            self._jobs.append(job)
            if not self._depth and self.subject.lent_to is None:
                with self.charged():
                    self._run_jobs()

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        """Counts work done beside training towards the cost shown."""
        started, counted_already = thread_time(), self.is_working()
        yield
        is_paused = self.history.controls and self.history.controls.halt
        if self.history.status == "training" and not (counted_already or is_paused):
            self.pacer.spent += thread_time() - started

    def catch_up(self, frame: bool = False, is_last: bool = False) -> bool:
        """Brings the history up to date. False if the variables cannot be read now."""
        with self.working():
            if self._depth or in_function() or self.history.status == "detached":
                return False
            if self.subject.is_gone or self.subject.lent_to not in (None, threading.get_ident()):
                return False
            self.follow_optimizer()
            self._drain()
            # A restore before any update clears the frames.
            if frame or not self.history.frames.all or self._needs_frame():
                self.take_frame(is_last)
            self.inventory()
            return True
        return False

    def refresh(self) -> None:
        """Looks at the model afresh: anything may have been built, frozen or loaded."""
        self._stale = True
        self.history.model_revision += self.catch_up()

    def rest(self) -> None:
        """Training has stopped for now: the last step gets its frame."""
        if self.history.status == "training" and not self._depth:
            self.pin_frame(is_last=True)
            self.history.status = "idle"
            self.pacer.rest()
            self.pacer.is_resting = True
            self.halts.rest()
            self.serve()

    def mark_epoch(self, number: int) -> None:
        with self.working():
            started = perf_counter()
            self.catch_up()
            self.history.epochs.append((self.history.position, number))
            self.pacer.worked(perf_counter() - started)

    def log(self, key: SeriesKey, value: float) -> None:
        """A user's value: for the latest update or, from a line above the update, for the next."""
        with self.working():
            if self.feed and not call_site.is_before(self.feed.site):
                self.feed.log(key, value, "logged")
            else:
                if self.feed:
                    self.feed.drain()
                self.log_at(None, key, value, "logged")
            if self.halts.is_set or (key.name == LOSS and not math.isfinite(value)):
                self.catch_up()

    def log_at(self, position: int | None, key: SeriesKey, value: float, source: Source) -> None:
        place = self.history.position if position is None else position
        self.history.extend(key, np.array([place]), np.array([value]), source)

    def inventory(self) -> Inventory:
        if self._stale and self.history.status != "detached":
            self._stale = False
            self._inventory = self.subject.inventory()
            self.history.set_catalog(self.looker.survey(self._inventory))
            self.halts.survey()
            self.history.optimizers = self._inventory.optimizers
        return self._inventory

    def take_frame(self, is_last: bool = False) -> None:
        started = perf_counter()
        try:
            self._stale = True
            self.inventory()
            self._look(True, is_last)
            self._log_scalars(self.history.frames.all[-1])
        finally:
            self.pacer.framed(perf_counter() - started)

    def _look(self, framed: bool, is_last: bool = False) -> None:
        look = self.looker.look(framed, is_last)
        self.updates_per_call = look.updates or self.updates_per_call
        if self._observer is None:
            self._first_look = look
        else:
            with self.working():
                self._observer.looked(look)

    def _drain(self) -> None:
        if self.feed:
            self.feed.drain()
            with self.working():
                if self.rates:
                    self.rates.check()
                if self._observer:
                    self._observer.booked()

    def _needs_frame(self) -> bool:
        return self._observer is not None and self._observer.needs_frame

    def _resume(self) -> None:
        """Training begins, or goes on after a rest in which anything may have been changed."""
        self._keeps_next = True
        self.pacer.resume()
        if self._observer:
            self._observer.resumed()

    def _log_scalars(self, frame: Frame) -> None:
        """The optimizer's scalars that no hook can record at every update."""
        if self.ledger.latest_update == frame.position - 1 >= self.history.segments[-1].start:
            for (path, name), quantity in frame.catalog.quantities.items():
                key = state_key(frame.catalog.by_path[path].name)
                if (
                    name == VALUE
                    and not quantity.layout.shape
                    and not self.history.reaches(key, frame.position - 1)
                ):
                    self.log_at(
                        frame.position - 1, key, frame.summary((path, name)).stats[MEAN], "applied"
                    )

    def _after_call(self, feed: Feed) -> None:
        history, pacer, began = self.history, self.pacer, self.looker.began_at
        urgent = feed.must_drain() or began is not None or self._stale or self._hurried
        if pacer.look_due():
            self._keeps_next = True
        if not (urgent or self.halts.is_set or pacer.drain_due() or pacer.frame_due(0, 0)):
            return
        with self.working():
            started, self._hurried = perf_counter(), False
            self.inventory()
            self._drain()
            history.enforce_budget()
            history.cost = pacer.cost
            pacer.drained(perf_counter() - started)
        with self.working():
            if began == history.position:  # An accumulated or skipped batch.
                self.looker.forget()
                began, self._keeps_next = None, True
            self._look_if_due(has_update=began is not None)
            step = history.step + self.updates_per_call
            self._keeps_next |= self.halts.is_near(step) or (
                pacer.every is not None and pacer.frame_due(step, history.step)
            )

    def _look_if_due(self, has_update: bool) -> None:
        spoiled = self.halts.watches_values and not self.looker.stays_finite()
        if spoiled or self._needs_frame() or self._frame_due(has_update):
            self.take_frame()
        elif has_update:
            started = perf_counter()
            self._look(framed=False)
            self.pacer.looked(2 * (perf_counter() - started))  # It took two samples.
            if self._needs_frame():
                self.take_frame()

    def _frame_due(self, has_update: bool) -> bool:
        history = self.history
        last = history.frames.all[-1] if history.frames.all else None
        if last is None or last.position < history.segments[-1].start:
            return True
        if last.position == history.position:
            return False
        due = self.pacer.frame_due(history.step, history.step_at(last.position))
        if self.pacer.every is not None:
            return due
        if last.catalog.stored != history.catalog.stored:
            return True
        self._keeps_next |= due and not has_update  # A frame waits a step, to show that update.
        return due and has_update

    def _run_jobs(self) -> None:
        while self._jobs:
            with self.working():
                self._jobs.popleft()()

    def path_of(self, label: Hashable) -> str | None:
        return (
            label if isinstance(label, str) else (self._paths or self.inventory().paths).get(label)
        )
