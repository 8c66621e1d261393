"""Following an optimizer through eager code and `tf.function`s."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from slotviz.core.events import Column, CounterRead, Event, RateEvent, Value
from slotviz.sources import call_site
from slotviz.sources.keras.hyperparameters import EAGER
from slotviz.sources.keras.optimizers.probe import is_probing
from slotviz.sources.keras.optimizers.tree import Node, read_counter
from slotviz.sources.keras.source import KerasSource
from slotviz.sources.keras.tracking.columns import (
    applied_in,
    batches_of,
    taps_in,
    updates_by_first_variable,
)
from slotviz.sources.keras.tracking.compiled import Classifier, function_classes
from slotviz.sources.keras.tracking.polling import PolledCall, Poller, read_rates
from slotviz.sources.keras.tracking.updates import UpdateHooks, Watcher
from slotviz.sources.outbox import Outbox
from slotviz.sources.patches import Call, Patches, Steps
from slotviz.sources.tensorflow.journal import Channel, is_tracing
from slotviz.sources.tensorflow.private import from_tensorflow
from slotviz.sources.tensorflow.tensors import is_a

# The ops that every traced step gets, and the time of one on a CPU, from `benchmarks.floor`.
_FIXED_OPS, _SECONDS_PER_OP = 20, 1.5e-6
_TRACED_EARLIER = (
    "The training function was traced before slotviz attached, and a retrace could change "
    "training. So the learning rate {what}, and training may apply another. To see the applied "
    "one, attach before the first step, or compile the model again (or define the tf.function "
    "again)."
)
_ON_JAX = "On JAX the learning rate {what}: slotviz adds nothing to the compiled step."
_OVERFLOW = (
    "One call ran more than {:,} batches, so the series lack its earliest ones. Run fewer batches "
    "in each call of the tf.function."
)


def backend_of(root: Node) -> str:
    keras3 = any(is_a(node.adapter.optimizer, "BaseOptimizer") for node in root.walk())
    return str(sys.modules["keras"].config.backend()) if keras3 else "tensorflow"


class EagerFeed:
    """The events of one optimizer outside a session: its journal's rows, and what happened between
    them. A call that does not write to the journal is polled."""

    def __init__(
        self, source: KerasSource, root: Node, watcher: Watcher, is_foreign: Callable[[], bool]
    ) -> None:
        """`is_foreign` says whether this thread trains another model, beside this one's `fit`."""
        self._source, self.root, self._is_foreign = source, root, is_foreign
        self._watcher, self._host, self.backend = watcher, watcher.host, backend_of(root)
        self.hooks = UpdateHooks.of(root.adapter.optimizer)
        self.journal = self.hooks.journal
        self.polled = False  # Whether the latest call bypassed the journal.
        self._keras_step: Callable[[], Any] = lambda: None  # Known to journal every update.
        self._poller = Poller(root, source.subject, self._host.notify)
        self._classifier = Classifier(root, self.journal, watcher.weights)
        self._patches = Patches(self._host)
        # Each item comes with the journal's count at its time.
        self._outbox: Outbox[tuple[int, Value | RateEvent | PolledCall]] = Outbox()
        self._first = self._cursor = self._offered = self.journal.count()
        self.calls, self._batches_per_call = 0, self.journal.capacity
        self._ops, self._read_at = 0, perf_counter()
        self._drained_functions: set[int] = set()
        self._lines = [leaf.line for leaf in root.leaves()] if root.is_group else []
        # By the journal's count at the start of each stretch, so that none is counted twice.
        self._shares: dict[int, Counter[Hashable]] = {}

    @property
    def site(self) -> call_site.Site:
        return self.hooks.site

    def hook(self) -> None:
        # Before any hook is set, so that a missing name leaves none behind.
        functions = function_classes() if self.backend == "tensorflow" else ()
        if functions:
            from_tensorflow("in_save_context")
        if self.backend != "jax":
            self.hooks.add(self._watcher)
        for kind in functions:
            self._patches.around(
                kind, "__call__", self._calling, "compiled steps", self._is_bracketed
            )

    def close(self) -> None:
        self._patches.undo()
        self.hooks.remove(self._watcher)

    def counter(self) -> int | None:
        return read_counter(self.root, self._source.subject.scalar)

    def schedule_counters(self) -> dict[str, Any]:
        adapters = [leaf.adapter for leaf in self.root.leaves()]
        scheduled = [each for each in adapters if is_a(each.rate_setting, "LearningRateSchedule")]
        # One of a group may rightly wait for its turn.
        counted = [each for each in scheduled if each.counter is not None and not self._lines]
        return {f"{each.class_name}'s iterations": each.counter for each in counted}

    def updates_by_first_variable(self) -> Counter[Hashable]:
        return sum(self._shares.values(), Counter())

    def must_drain(self) -> bool:
        self.calls += 1
        return self.calls * self._batches_per_call >= self.journal.capacity // 4

    def spare_calls(self) -> int:
        """How many calls may end, from the one under way on, before `must_drain` is asked."""
        return self.journal.capacity // 4 // self._batches_per_call - self.calls - 1

    def has_news(self) -> bool:
        return bool(self.calls or self._outbox)

    def graph_cost(self) -> float:
        """An estimate of the seconds that slotviz's ops add to a call. No clock can see them."""
        if self.polled or not self._ops:
            return 0.0
        each = _SECONDS_PER_OP * self._ops + self.hooks.gradients.pacing.seconds
        return each * (
            self._batches_per_call % self.journal.capacity or 1
        )  # Or else it is a guess.

    def put(self, event: Value | RateEvent) -> None:
        self._outbox.put((self.journal.count(), event))

    def begin_polling(self) -> PolledCall:
        return PolledCall(self._poller.counters())

    def end_polling(self, call: PolledCall, graphs: Sequence[Any] = ()) -> None:
        self.polled = True
        self._source.hyperparameters.ran_unseen()
        note = _ON_JAX if self.backend == "jax" else _TRACED_EARLIER
        self._host.work(lambda: self._poller.complete(call, graphs, note))
        self._outbox.put((self.journal.count(), call), key=call)

    def drain(self) -> list[Event]:
        items, start = self._outbox.offer(), self._cursor
        stop = self._offered = self.journal.count()
        read_rates(item for _, item in items if isinstance(item, PolledCall))
        events = self._late_taps()
        between: list[tuple[int, Value | RateEvent]] = []
        for count, item in items:
            if isinstance(item, PolledCall):
                events += [*self._batches(start, count, between), *item.events()]
                start, between = max(start, count), []
                self._source.hyperparameters.ran_unseen()
            else:
                between.append((count, item))
        events += self._batches(start, stop, between)
        if self.calls or stop > self._cursor:
            self._batches_per_call = max(1, -(-(stop - self._cursor) // max(1, self.calls)))
        return [*events, CounterRead(self.counter())]

    def acknowledge(self) -> None:
        self._cursor, self.calls = self._offered, 0
        if len(self._shares) > 8:
            self._shares = {-1: self.updates_by_first_variable()}
        self._outbox.acknowledge()

    def _late_taps(self) -> list[Event]:
        """A tap below `apply_gradients` may have been written after its batch was drained."""
        if not self.journal.has_late_writes or self._cursor == self._first:
            return []
        columns = self.journal.read(self._cursor - 1, self._cursor)
        is_update = applied_in(columns, 1, self.root.is_group)[0]
        taps = taps_in(columns, self._source.path_of) if is_update else {}
        return [Value(key, float(column.values[0]), "tap") for key, column in taps.items()]

    def _batches(
        self, start: int, stop: int, between: Sequence[tuple[int, Value | RateEvent]]
    ) -> list[Event]:
        if stop <= start:
            return [event for _, event in between]
        kept = max(start, stop - self.journal.capacity)
        columns = self.journal.read(kept, stop)
        if kept > start:
            self._host.notify("overflow", _OVERFLOW.format(self.journal.capacity))
        if traces := columns.get(Channel("trace")):
            ran = traces.values[traces.present].astype(int)
            turns = ran[np.diff(ran, prepend=-1) != 0].tolist()
            self._source.hyperparameters.ran(turns, self.hooks.traces)
            others = sum(channel.kind != "gradient" for channel in columns)
            self._ops = _FIXED_OPS + others if EAGER not in turns else 0
        self._pace_norms(stop, columns.get(Channel("loss", "", 0)))
        if not self._watcher.wants_gradients:  # The step may have been traced for another run.
            columns = {c: v for c, v in columns.items() if c.kind not in ("gradient", "clipped")}
        if not self._lines:
            self._shares[start] = updates_by_first_variable(columns)
        first = None if self._watcher.wants_every_update else kept
        batches = batches_of(columns, stop - kept, self._source.path_of, self._lines, first)
        earlier = [event for count, event in between if count <= start]
        placed = [(max(0, count - kept), event) for count, event in between if count > start]
        return [*earlier, replace(batches, missed=kept - start, between=placed)]

    def _pace_norms(self, count: int, loss: Column | None) -> None:
        started, self._read_at = self._read_at, perf_counter()
        if loss and self.hooks.may_pace_norms():
            seconds = (self._read_at - started) / len(loss.values)
            self.hooks.gradients.pacing.adjust(
                count - self._first, seconds, loss.values[loss.present]
            )

    def _is_bracketed(self, function: Any) -> bool:
        """Keras' own step already lies between a batch's callbacks."""
        return self._keras_step() is function and self.journal.in_keras_batch()

    def _calling(self, call: Call) -> Steps:
        host = self._host
        if self._is_bracketed(call.target) or self._is_foreign():
            return
        if self.hooks.executing or host.is_working() or is_tracing() or is_probing():
            return
        verdict = self._classifier.verdict(call.target)
        # A function with no trace yet may turn out to call one that was traced earlier.
        is_expected = verdict.trains or not verdict.traces
        with host.training_call(call.is_running) if is_expected else nullcontext() as training:
            if verdict.unjournaled or not verdict.traces:
                call.ensure(partial(self._poll, call, self.begin_polling(), self.journal.count()))
            yield
            verdict = self._classifier.verdict(call.target)
            if training:
                training.trains = verdict.trains
            if verdict.trains:
                self._after_training_call(call.target, bool(verdict.unjournaled))
        if verdict.trains and not call.failed:
            self._watcher.halt_custom_loop()

    def _poll(self, call: Call, polled: PolledCall, count: int) -> None:
        verdict = self._classifier.verdict(call.target)
        if not verdict.unjournaled or (verdict.journaled and self.journal.count() > count):
            self.polled &= not verdict.trains
        elif polled.before or call.has_result:  # With no counter, only a result shows an update.
            # Only Keras' own step is known to apply the rate in the way that a proof assumes.
            self.end_polling(polled, verdict.unjournaled if self.journal.in_keras_batch() else ())

    def _after_training_call(self, function: Any, may_be_polled: bool) -> None:
        self.polled &= may_be_polled
        if not self.journal.in_keras_batch():
            self.hooks.site = call_site.here()
        elif not may_be_polled:
            self._keras_step = weakref.ref(function)
        if id(function) not in self._drained_functions:  # It may run many batches at once.
            self._batches_per_call = self.journal.capacity
            self._drained_functions.add(id(function))
