"""The tracker of a Keras model: it follows whichever optimizer the model has."""

from dataclasses import replace
from functools import partial

from slotviz.core.events import Batches, Bookmark, Event, OptimizerFound, Updates, Value
from slotviz.core.interfaces import Host
from slotviz.core.interrupts import all_or_nothing
from slotviz.core.layout import Array
from slotviz.core.series import LOSS
from slotviz.numerics.jumps import JumpDetector
from slotviz.sources import call_site
from slotviz.sources.hook_clock import HookCost
from slotviz.sources.keras.graph_mode.feed import SessionFeed
from slotviz.sources.keras.graph_mode.subject import SessionSubject
from slotviz.sources.keras.setup.survey import Survey
from slotviz.sources.keras.source import KerasSource
from slotviz.sources.keras.tracking.authors import author
from slotviz.sources.keras.tracking.eager_feed import EagerFeed
from slotviz.sources.keras.tracking.fit import FitHooks
from slotviz.sources.keras.tracking.rate_hooks import RateHooks, RateSetting
from slotviz.sources.keras.tracking.updates import Watcher
from slotviz.sources.outbox import Outbox
from slotviz.sources.tensorflow.tensors import is_a


class KerasTracker:
    """The `Tracker` of a `KerasSource`. A feed gives it the events of the present optimizer."""

    host: Host

    def __init__(self, source: KerasSource, gradients: bool, every: int | None) -> None:
        """`gradients` and `every` are the options of `watch`."""
        self.source, self._gradients, self._every = source, gradients, every
        self.feed: EagerFeed | SessionFeed | None = None
        self.fit: FitHooks | None = None
        self._rates: RateHooks | None = None
        self.survey: Survey | None = None
        self._jumps, self.hook_cost = JumpDetector(), HookCost()
        self._followed: object = None
        self._outbox: Outbox[list[Event]] = Outbox()  # What came before the feed's own events.

    @property
    def eager_feed(self) -> EagerFeed | None:
        return self.feed if isinstance(self.feed, EagerFeed) else None

    @property
    def in_fit(self) -> bool:
        return self.fit is not None and self.fit.is_running()

    def attach(self, host: Host) -> None:
        self.host = host
        if is_a(self.source.subject.model, "Model"):
            self.fit = FitHooks(host, self.source, self)

    def drain(self) -> list[Event]:
        self.hook_cost.skip()
        if self.source.subject.optimizer is not self._followed:
            self._follow_optimizer()
        if self._rates:
            self.host.work(self._rates.look)
        events = [event for earlier in self._outbox.offer() for event in earlier]
        own = self._feed_events()
        self.source.hyperparameters.has_trained |= any(
            isinstance(e, (Batches, Updates)) for e in own
        )
        survey, feed = self.survey, self.feed
        may_lag = self.fit is not None and self.fit.is_mid_epoch()
        facts = (
            self.host.work(lambda: survey.facts(feed, own, may_lag)) if survey and feed else None
        )
        return [*events, *own, *(facts or ())]

    def acknowledge(self) -> None:
        self._outbox.acknowledge()
        if self.feed:
            self.feed.acknowledge()
        if self._rates:
            self._rates.labels.acknowledge()

    def must_drain(self) -> bool:
        calls = 1 + (self.fit.turns.take_passed() if self.fit else 0)
        self.hook_cost.calls_ended(calls)
        if self.survey:
            self.survey.calls_ended(calls)
        return self.feed is not None and self.feed.must_drain()

    def has_news(self) -> bool:
        return bool(self._outbox) or (self.feed is not None and self.feed.has_news())

    def log(self, value: Value) -> None:
        """It is for the latest update or, from a line above the update, for the next."""
        value = self.fit.claim(value) if self.fit and not isinstance(value, Bookmark) else value
        if self.feed and isinstance(value, Bookmark):
            self.feed.put(value)
        elif self.feed:
            self.feed.put(replace(value, is_for_next=call_site.is_before(self.feed.site)))
            is_loss = value.key.name == LOSS and value.key.origin == "logged"
            if is_loss and self._jumps.sees_jump(value.value):
                self.host.catch_up()
        else:
            self._outbox.put([replace(value, is_for_next=True)])

    def reported_rates(self, line: str, steps: Array) -> Array | None:
        return next((s.reported(steps) for s in self.rate_settings() if s.name == line), None)

    def call_cost(self) -> float:
        return self.hook_cost.typical() + (self.feed.graph_cost() if self.feed else 0.0)

    def close(self) -> None:
        if self.fit:
            self.fit.close()
        self._unhook()

    def _feed_events(self) -> list[Event]:
        events = self.feed.drain() if self.feed else []
        return self._rates.labels.corrected(events) if self._rates else events

    def rate_settings(self) -> list[RateSetting]:
        return self._rates.settings if self._rates else []

    def _unhook(self) -> None:
        for part in filter(None, (self.feed, self._rates, self.survey)):
            part.close()
        self.feed = self._rates = self.survey = self._followed = None

    def _follow_optimizer(self) -> None:
        """Moves the hooks to the model's optimizer, which has been replaced."""
        earlier, source = self.feed, self.source
        last_events = self._feed_events()

        def leave() -> None:
            self._outbox.put(last_events, key=earlier)
            self._unhook()

        all_or_nothing(leave)
        source.invalidate()
        source.hyperparameters.forget()
        self.host.work(self._hook)
        self._followed = source.subject.optimizer

    def _hook(self) -> None:
        source, subject, host = self.source, self.source.subject, self.host
        if (root := subject.tree()) is None:
            return
        survey = Survey(host, source, root)
        watcher = Watcher(
            *(host, self._weights, self._structure_changed, self.halt_custom_loop),
            survey.batch_begins,
            wants_gradients=self._gradients,
            wants_every_update=self._every == 1,
        )
        feed: EagerFeed | SessionFeed
        if isinstance(subject, SessionSubject):
            feed = SessionFeed(source, subject, root, watcher, self._rate_touched)
        else:
            feed = EagerFeed(
                source, root, watcher, self.fit.is_foreign if self.fit else lambda: False
            )
        kinds = ", ".join(
            n.adapter.class_name for n in (root.children if root.is_group else [root])
        )
        found = OptimizerFound(feed.counter(), f"the optimizer became {kinds}")
        rates = RateHooks(
            host, subject, root, feed.put, partial(author, self.fit.callbacks if self.fit else ())
        )
        self.feed, self._rates, self.survey = feed, rates, survey
        try:
            feed.hook()
            rates.hook()
        except Exception:
            self._unhook()
            raise
        self._outbox.put([found])
        if isinstance(feed, EagerFeed) and feed.backend != "jax":
            survey.hook(lambda: feed.hooks.executing)

    def _weights(self) -> list[object]:
        found = (entry.variable for entry in self.source.subject.model_variables())
        return [variable for variable in found if variable.trainable]

    def _structure_changed(self) -> None:
        self.source.invalidate()
        self.host.hurry()

    def _rate_touched(self) -> None:
        if self._rates:
            self._rates.touched()

    def halt_custom_loop(self) -> None:
        if not self.in_fit:
            self.host.halt_if_due()
