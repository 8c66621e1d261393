"""The engine's turns around the batches that Keras trains on."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from slotviz.core.interfaces import Host, TrainingCall
from slotviz.sources.hook_clock import HookCost
from slotviz.sources.keras.setup.survey import Survey
from slotviz.sources.keras.tracking.eager_feed import EagerFeed
from slotviz.sources.keras.tracking.loss import LossHooks
from slotviz.sources.keras.tracking.polling import PolledCall


class Parts(Protocol):
    """The parts that follow the model's present optimizer. They change with it."""

    survey: Survey | None
    hook_cost: HookCost

    @property
    def eager_feed(self) -> EagerFeed | None: ...


class Turns:
    """Opens a training call for a batch, and ends it. While nothing is due, the batches that
    follow share that call, which spares them nearly all of slotviz's work."""

    def __init__(self, host: Host, parts: Parts, loss: LossHooks) -> None:
        self._host, self._parts, self._loss = host, parts, loss
        self._call: TrainingCall | None = None
        self._feed: EagerFeed | None = None  # Of the open call.
        self._polled: PolledCall | None = None
        self._spare, self._passed = 0.0, 0  # How many more batches may share it, and have.
        self._seen: object = None  # The logs whose loss has been taken already.

    def is_open(self) -> bool:
        return self._call is not None and self._call.is_open()

    def begin(self, is_running: Callable[[], bool], may_share: float | None = None) -> None:
        """`may_share` is how many later batches could share this call, if any could."""
        self.end()
        if may_share is not None:
            self._parts.hook_cost.row_begins()
        call = self._call = self._host.training_call(is_running)
        call.__enter__()
        feed = self._feed = self._parts.eager_feed
        if feed:
            feed.polled, feed.journal.in_keras_batch = False, call.is_open
            if feed.backend == "jax":
                self._polled = self._host.work(feed.begin_polling)
            if may_share and (survey := self._parts.survey):
                self._spare = min(may_share, feed.spare_calls(), survey.spare_calls())

    def go_on(self, logs: Mapping[str, Any] | None) -> bool:
        """Takes a batch's logs, and says whether the next batch shares its call. If not, `end`
        must follow."""
        feed, call = self._feed, self._call
        if not (self._spare > 0 and logs and call and feed and not feed.polled):
            return False
        self._spare -= 1
        self._loss.see(feed, logs)
        if not call.go_on():
            self._seen = logs
            return False
        feed.calls += 1
        self._passed += 1
        return True

    def take_passed(self) -> int:
        """How many batches have shared the call that is ending with its last."""
        passed, self._passed = self._passed, 0
        self._count(passed)
        return passed

    def end(self, logs: Mapping[str, Any] | None = None) -> None:
        """Also called wherever a call may have been left open, as when the data ran out."""
        if (call := self._call) is None:
            return
        try:
            if feed := self._parts.eager_feed:
                self._end_polling(feed)
                if logs and logs is not self._seen:
                    self._loss.see(feed, logs)
                self._count(bool(logs))
        except Exception as error:
            self._host.report(error)
        call.__exit__(None, None, None)
        self._call, self._feed, self._spare, self._seen = None, None, 0, None

    def take_result(self, result: Any) -> None:
        """Takes what `train_on_batch` has returned. `end` must follow."""
        if self._call and (feed := self._parts.eager_feed):
            self._end_polling(feed)
            self._loss.see_own(feed, result)
            self._count(1)

    def _end_polling(self, feed: EagerFeed) -> None:
        if self._polled:
            feed.end_polling(self._polled)
            self._polled = None

    def _count(self, batches: int) -> None:
        if survey := self._parts.survey:
            survey.keras_batches_ended(batches)
