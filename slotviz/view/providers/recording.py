"""The provider of a recorded run, which can follow a file that is still being written."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from slotviz.core.errors import SlotvizError
from slotviz.history.changes import Noticed
from slotviz.history.state import HistoryState, Status
from slotviz.storage.recording.file import has_writer
from slotviz.storage.recording.format import Head
from slotviz.storage.recording.reader import Reader
from slotviz.storage.recording.writer import FILE_NOTICE
from slotviz.view import job, messages
from slotviz.view.providers.provider import ViewProvider

_POLL_INTERVAL = 0.5


class RecordingProvider(ViewProvider):
    """Answers from what has been read of a recording so far."""

    _history: HistoryState
    job: messages.Job

    def __init__(self, path: Path, follows: bool) -> None:
        super().__init__(budget=0.5)
        self.path, self.follows, self._reader = path, follows, Reader(path)
        self._lock = threading.Lock()
        self._heard = 0.0  # When the file was last seen to grow, by this machine's clock.
        self._read(self._reader.update)

    @property
    def history(self) -> HistoryState:
        return self._history

    def state(self) -> messages.RunState:
        state = super().state()
        state.job = self.job
        return state

    def poll(self) -> None:
        with self._lock:
            if self.follows:
                try:
                    self._read(lambda: self._reader.update(patience=5))
                except SlotvizError as error:
                    self._leave()
                    self._show("detached", f"{error} This is what was read before.")

    def stop(self) -> None:
        with self._lock:
            was_open, self.follows = self._history.status != "detached", False
            if was_open:
                self._leave()
                self._show("detached", job.notice(self._head, self.job))

    def announce(self, owner: Callable[[], object]) -> None:
        """Keeps the views current, for as long as the owner lives. Python's own reads need no
        thread, since each one polls."""
        announced, follows = None, True
        while follows:
            time.sleep(_POLL_INTERVAL)
            follows = self.follows and owner() is not None
            self.poll()
            history = self._history
            revision = self._reader.head, self.job, history.notices.get(FILE_NOTICE)
            # A listener may pass over a call while the job trains, so it must get another.
            if announced != revision or history.status == "training":
                announced = revision
                for listener in self.on_progress[:]:
                    listener()

    @property
    def _head(self) -> Head:
        assert self._reader.head is not None
        return self._reader.head

    def _read(self, update: Callable[[], bool]) -> None:
        # Asked before too, or a job that ends in between would seem to have been killed.
        had_writer, is_first = has_writer(self.path), self._reader.head is None
        grew = update() and not is_first
        head = self._head
        is_open = bool(head.writer) and (had_writer or grew or has_writer(self.path))
        now, written = time.time(), head.written
        if written is None and is_open:  # Format 1 has no time of its own.
            with contextlib.suppress(OSError):
                written = self.path.stat().st_mtime
        if grew or is_first:
            self._heard = now if grew else min(now, written or now)
        state = job.state_of(head, is_open, self.follows, now - self._heard)
        self.job = messages.Job(state, written)
        status: Status = "training" if head.status == "training" else "idle"
        self._show(status if is_open and self.follows else "detached", job.notice(head, self.job))

    def _leave(self) -> None:
        """What the job does from now on is not known."""
        if self.job.state in job.OPEN:
            self.job = messages.Job("unfollowed", self.job.written)

    def _show(self, status: Status, notice: str | None) -> None:
        state = Noticed(FILE_NOTICE, notice).applied_to(self._reader.history)
        self._history = replace(state, status=status)
