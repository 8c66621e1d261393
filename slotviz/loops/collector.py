"""The work done between two training calls: draining, frames, and jobs from the view."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter, thread_time

import numpy as np

from slotviz.history.frames import Frame, tile_cells
from slotviz.history.history import History
from slotviz.history.series import STEP_SIZE, SeriesKey, Source
from slotviz.loops import call_site
from slotviz.loops.eager_feed import EagerFeed
from slotviz.loops.feed import Feed
from slotviz.loops.journal import in_function
from slotviz.loops.ledger import Ledger, state_key
from slotviz.loops.pacing import Pacer
from slotviz.loops.session_feed import SessionFeed
from slotviz.loops.step_size import StepMeasure
from slotviz.optimizers.session_subject import SessionSubject
from slotviz.optimizers.subject import Inventory, Subject
from slotviz.state.catalog import VALUE, Catalog
from slotviz.state.summary import MEAN, summarize

_log = logging.getLogger("slotviz")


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
        self._measure: StepMeasure | None = None
        self._measure_next = False
        self._reported: set[str] = set()

    @property
    def in_fit(self) -> bool:
        return self.fit_thread is not None

    def start(self) -> None:
        with self.working():
            self.follow_optimizer()
            self.take_frame()

    def follow_optimizer(self) -> None:
        """Moves the hooks to the model's optimizer, if that has been replaced."""
        if self.subject.optimizer is self._optimizer:
            return
        self._stale = True
        if self.feed:
            self.feed.drain()
            self.feed.close()
        self.feed, self._optimizer, self._measure = None, self.subject.optimizer, None
        if root := self.subject.tree():
            subject, reason = self.subject, f"the optimizer became {root.adapter.class_name}"
            if isinstance(subject, SessionSubject):
                self.feed = SessionFeed(self, subject, root, reason)
            else:
                self.feed = EagerFeed(self, root, reason)

    def close(self) -> None:
        with self._lock:
            if self.feed:
                self.feed.close()
            self.feed, self._optimizer, self._measure = None, None, None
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
            if self._measure_next and trains and self.feed:
                self.feed.drain()
                if not self.history.frames.all:
                    self.take_frame()
                self._measure_next = False
                trained = self.inventory().trained
                self._measure = StepMeasure(self.subject, trained, self.history.position)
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
            elif self._measure:
                self._measure, self._measure_next = None, True
            if self._jobs or self.on_progress:
                self.serve()
            self.pacer.worked(perf_counter() - now)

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
        if self.history.status == "training" and not counted_already:
            self.pacer.spent += thread_time() - started

    def catch_up(self, frame: bool = False) -> bool:
        """Brings the history up to date. False if the variables cannot be read now."""
        with self.working():
            if self._depth or in_function() or self.history.status == "detached":
                return False
            if self.subject.is_gone or self.subject.lent_to not in (None, threading.get_ident()):
                return False
            self.follow_optimizer()
            if self.feed:
                self.feed.drain()
            if frame or not self.history.frames.all:  # A restore before any update clears them.
                self.take_frame()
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
            self.catch_up(frame=True)
            for frame in self.history.frames.all[-1:]:
                frame.pinned = True
            self.history.status = "idle"
            self.pacer.rest()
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
                return
            if self.feed:
                self.feed.drain()
            self.log_at(None, key, value, "logged")

    def log_at(self, position: int | None, key: SeriesKey, value: float, source: Source) -> None:
        place = self.history.position if position is None else position
        self.history.extend(key, np.array([place]), np.array([value]), source)

    def inventory(self) -> Inventory:
        if self._stale and self.history.status != "detached":
            self._stale = False
            self._inventory = self.subject.inventory()
            self.history.set_catalog(self._inventory.catalog)
            self.history.optimizers = self._inventory.optimizers
        return self._inventory

    def take_frame(self) -> None:
        started = perf_counter()
        try:
            self._stale = True
            variables, catalog = self.inventory().variables, self.history.catalog
            cells = tile_cells(self.history.memory, len(variables))
            tensors = self.subject.read([variables[key] for key in catalog.quantities])
            summaries = [
                summarize(next(tensors), quantity.layout, cells)
                for quantity in catalog.quantities.values()
            ]
            self.history.add_frame(Frame.of(self.history.position, catalog, summaries))
            self._measure_next = True
            self._log_scalars(self.history.frames.all[-1])
        finally:
            self.pacer.framed(perf_counter() - started)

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
        history, pacer = self.history, self.pacer
        urgent = feed.must_drain() or self._measure is not None or self._stale
        if not (urgent or pacer.drain_due() or pacer.frame_due(0, 0)):
            return
        with self.working():
            started = perf_counter()
            self.inventory()
            feed.drain()
            history.enforce_budget()
            history.cost = pacer.cost
            pacer.drained(perf_counter() - started)
            self._finish_measure()
        with self.working():
            if self._frame_due():
                self.take_frame()

    def _frame_due(self) -> bool:
        history = self.history
        last = history.frames.all[-1] if history.frames.all else None
        if last is None or last.position < history.segments[-1].start:
            return True
        if last.position == history.position:
            return False
        if self.pacer.every is None and last.catalog.rows.keys() != history.catalog.rows.keys():
            return True
        return self.pacer.frame_due(history.step, history.step_at(last.position))

    def _finish_measure(self) -> None:
        measure, self._measure = self._measure, None
        if measure is None:
            return
        updates = self.history.position - measure.position
        if updates == 0:  # An accumulated or skipped batch.
            self._measure_next = True
        elif measure.position >= self.history.segments[-1].start:
            change = measure.rms_change(self.inventory().trained)
            if change is not None:
                source: Source = "applied" if updates == 1 else "mean"
                self.log_at(measure.position, SeriesKey(STEP_SIZE), change / updates, source)

    def _run_jobs(self) -> None:
        while self._jobs:
            with self.working():
                self._jobs.popleft()()

    def path_of(self, label: Hashable) -> str | None:
        return (
            label if isinstance(label, str) else (self._paths or self.inventory().paths).get(label)
        )
