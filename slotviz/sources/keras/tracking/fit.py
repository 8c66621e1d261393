"""Hooks on a Keras model: its batches and epochs, and a change of optimizer."""

import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from slotviz.core.errors import StopTraining
from slotviz.core.events import RateEvent, Value
from slotviz.core.interfaces import Host
from slotviz.core.interrupts import is_on_stack
from slotviz.core.rates import Outlook, PlannedFit
from slotviz.core.setup import FitFacts
from slotviz.sources.keras.setup.fit_facts import fit_facts
from slotviz.sources.keras.source import KerasSource
from slotviz.sources.keras.tracking.callbacks import (
    Relay,
    relay_pair,
    share_callback_list,
)
from slotviz.sources.keras.tracking.epoch_logs import EpochLogs
from slotviz.sources.keras.tracking.loss import LossHooks, batches_per_call
from slotviz.sources.keras.tracking.planning import outlook
from slotviz.sources.keras.tracking.rate_hooks import RateSetting
from slotviz.sources.keras.tracking.step_wrapper import StepWrapper, can_wrap
from slotviz.sources.keras.tracking.turns import Parts, Turns
from slotviz.sources.patches import Call, Lifetime, Patches, Steps
from slotviz.sources.tensorflow.journal import is_tracing
from slotviz.sources.tensorflow.tensors import is_a, is_framework_class


@dataclass
class _Fit:
    """One call of `fit`, as far as it has come."""

    is_running: Callable[[], bool]
    flags: dict[str, bool] = field(default_factory=dict)  # Which weights were trainable before it.
    thread: int = field(default_factory=threading.get_ident)
    first_epoch: int | None = None
    batches_seen: int = 0
    batches: int = 0  # In this epoch, if that is known.
    is_last_epoch: bool = False
    batches_per_call: int = 1
    wraps_steps: bool = False  # Or else callbacks tell of its batches.
    is_planned: bool = False
    is_stopped: bool = False
    facts: FitFacts = field(default_factory=FitFacts)
    told: FitFacts | None = None  # The survey has had these.
    trained: int | None = None  # How many weights were trainable in the last epoch.
    logs: EpochLogs = field(default_factory=EpochLogs)


class _Feed(Protocol):
    """What takes the values that are logged."""

    def put(self, event: Value | RateEvent) -> None: ...


class Following(Parts, Protocol):
    """The parts that follow the model's present optimizer, with those that only a `fit` needs."""

    @property
    def feed(self) -> _Feed | None: ...
    def rate_settings(self) -> Sequence[RateSetting]: ...


class FitHooks:
    """Follows a model's `fit`, `train_on_batch` and `compile`."""

    def __init__(self, host: Host, source: KerasSource, following: Following) -> None:
        self._host, self._source, self._following = host, source, following
        self.callbacks: list[Any] = []  # The user's, while `fit` runs.
        self._patches, self._loss = Patches(host), LossHooks(host, source.subject)
        self._fit: _Fit | None = None
        self.turns = Turns(host, following, self._loss)
        self._wrapper: StepWrapper | None = None
        self._is_prepared = False
        self._flags: dict[str, bool] = {}  # Which weights were trainable as the last `fit` began.
        model = source.subject.model
        self._patches.around(model, "compile", self._compiling, "a change of optimizer")
        self._patches.around(model, "train_on_batch", self._training_on_batch, "its losses")
        # Keras' own `fit`: a subclass's may take other arguments, but ends up calling this.
        kinds = [k for k in type(model).__mro__ if is_framework_class(k) and "fit" in vars(k)]
        self._patches.around(kinds[0], "fit", self._fitting, "epochs, losses and the planned rates")

    def close(self) -> None:
        self._fit = None
        self._end_batches()
        self._patches.undo()
        self._loss.close()
        self.callbacks.clear()

    def is_listening(self) -> bool:
        return self._fit is not None

    def report(self, error: Exception) -> None:
        self._host.report(error)

    def is_running(self) -> bool:
        return self._fit is not None and self._fit.is_running()

    def has_relays(self) -> bool:
        """Whether the running `fit` began after these hooks were set, which gave it relays."""
        return (
            self._fit is not None
            and isinstance(self._fit.is_running, Lifetime)
            and self.is_running()
        )

    def is_foreign(self) -> bool:
        """Whether `fit` is running, on another thread than this."""
        fit = self._fit
        return fit is not None and fit.thread != threading.get_ident() and fit.is_running()

    def begin_fit(self, is_running: Callable[[], bool] | None = None) -> None:
        """A `fit` that only a callback has seen gives no word when an exception ends it. For that
        one, the stack tells whether it is still running."""
        self._end_batches()
        thread = threading.get_ident()
        on_stack = partial(is_on_stack, thread, lambda frame: frame.f_code.co_name == "fit")
        fit = self._fit = _Fit(is_running or on_stack)
        self._prepare()
        if (feed := self._following.eager_feed) and feed.backend == "jax":
            self._source.subject.jax_fit_thread = thread
        self._host.begin_training()
        before, self._flags = self._flags, self._source.trainable_flags()
        fit.flags = self._flags
        if before and before != fit.flags:  # A frame dates the change.
            self._host.refresh(frame=True)

    def end_fit(self) -> None:
        self._end_batches()
        self._host.end_training()
        self._source.meant_trainable, self._source.subject.jax_fit_thread = {}, None
        self.callbacks.clear()
        self._fit = None

    def end_abandoned_fit(self) -> None:
        if self._fit and not self._fit.is_running():
            self._source.subject.jax_fit_thread = None
            self.end_fit()

    def begin_epoch(self, epoch: int, params: Mapping[str, Any]) -> None:
        self._end_batches()
        self._host.begin_epoch(epoch)
        if (fit := self._fit) is None:
            return
        if fit.wraps_steps:
            subject = self._source.subject
            fit.batches_per_call = batches_per_call(subject)
            self._wrapper = StepWrapper(subject.model, self, self.turns.go_on, fit.batches_per_call)
            self._wrapper.put_in()
        fit.logs = EpochLogs()
        self._loss.begin_epoch()
        if fit.first_epoch is None:
            fit.first_epoch = epoch
            if _restores_flags(self._source.subject.model):
                self._keep_flags(fit.flags)
        self._look_for_freezing(fit)
        # A dataset of unknown length has shown it by the second epoch.
        epochs, batches = params.get("epochs"), params.get("steps") or fit.batches_seen
        fit.batches, fit.is_last_epoch = int(batches), epoch + 1 == epochs
        if batches and epochs and not fit.is_planned:
            fit.is_planned = True
            may_stop = any(is_a(each, "EarlyStopping") for each in self.callbacks)
            planned = PlannedFit(fit.first_epoch, epoch, int(epochs), int(batches), may_stop)
            self._host.plan(partial(self._outlook, planned))
            in_all = planned.batches * (planned.epochs - planned.first_epoch)
            fit.facts = replace(fit.facts, batches=planned.batches, updates=in_all)
        if (survey := self._following.survey) and fit.facts is not fit.told:
            fit.told = fit.facts
            self._host.work(partial(survey.fit_planned, fit.facts))

    def _look_for_freezing(self, fit: _Fit) -> None:
        """A callback may have frozen or unfrozen layers, which a frame then dates."""
        entries = self._source.subject.model_variables()
        trained = sum(each.variable.trainable and not each.frozen for each in entries)
        before, fit.trained = fit.trained, trained
        if before not in (None, trained):
            self._host.refresh(frame=True)

    def before_epoch_end(self) -> None:
        self._end_batches()
        if self._fit:
            self._fit.logs.are_open = True

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        self._keep_stopped()
        if (fit := self._fit) and (feed := self._following.feed):
            for value in self._host.work(lambda: list(fit.logs.values(logs))) or ():
                self._host.work(partial(feed.put, value))

    def claim(self, value: Value) -> Value:
        """A value that the user logs, as it is to be stored."""
        return self._fit.logs.claim(value) if self._fit else value

    def begin_fit_batch(self, batch: int) -> None:
        if fit := self._fit:
            later = (fit.batches - batch - 1) // fit.batches_per_call if fit.batches else math.inf
            if fit.is_last_epoch and not later:  # So that the frame at the end shows its update.
                self._host.sample_next()
            self.turns.begin(fit.is_running, later - fit.is_last_epoch if self._wrapper else None)

    def is_mid_epoch(self) -> bool:
        return self._wrapper is not None

    def end_batch(self, logs: Mapping[str, Any] | None = None) -> None:
        self.turns.end(logs)

    def halt_fit(self, batch: int) -> None:
        if fit := self._fit:
            fit.batches_seen = batch + 1
            try:
                self._host.halt_if_due()
            except StopTraining:
                fit.is_stopped = True
                self._keep_stopped()

    def _keep_stopped(self) -> None:
        if self._fit and self._fit.is_stopped:
            self._source.subject.model.stop_training = True

    def between_test_batches(self) -> None:
        self._end_batches()
        self._host.serve()

    def _end_batches(self) -> None:
        if wrapper := self._wrapper:
            wrapper.take_out()
            if self._fit and wrapper.batches:
                self._fit.batches_seen = wrapper.batches
            self._wrapper = None
        self.turns.end()

    def _outlook(self, fit: PlannedFit, step: int, position: int) -> Outlook | None:
        ahead = (
            outlook(rate, fit, self.callbacks, step, position)
            for rate in self._following.rate_settings()
        )
        return next(filter(None, ahead), None)

    def _keep_flags(self, flags: Mapping[str, bool]) -> None:
        """For the length of `fit`, Keras 2 sets `trainable` back to what it was at `compile`."""
        self._host.refresh()
        now = self._source.trainable_flags()
        self._source.meant_trainable = {p: f for p, f in flags.items() if now.get(p, f) != f}

    def _prepare(self) -> None:
        self._host.refresh()
        self._host.work(lambda: self._loss.hook(self._following.eager_feed))
        self._is_prepared = True

    def _compiling(self, call: Call) -> Steps:
        if call.target is self._source.subject.model:
            self._host.end_training()
            self._is_prepared, self._source.meant_trainable = False, {}
            self._loss.compiled()
            yield
            self._host.refresh(frame=not call.failed)
            self._host.serve()

    def _training_on_batch(self, call: Call) -> Steps:
        model, source = call.target, self._source
        if model is not source.subject.model or is_tracing():
            return
        if self.turns.is_open():
            return
        if not self._is_prepared:
            self._prepare()
            # Keras 2's way to write a GAN is to freeze a compiled model, and go on training it.
            if _restores_flags(model):
                compiled = set(map(id, _compiled_trainable(model)))
                held = source.inventory().variables.items()
                source.meant_trainable = {path: True for (path, _), v in held if id(v) in compiled}
        call.ensure(partial(self._end_own_batch, call))
        self.turns.begin(call.is_running)
        yield
        if not (call.failed or self.is_running()):
            self._host.halt_if_due()

    def _end_own_batch(self, call: Call) -> None:
        if call.has_result:
            self.turns.take_result(call.result)
        self.turns.end()

    def _fitting(self, call: Call) -> Steps:
        model = self._source.subject.model
        if call.target is not model:
            return
        try:
            bound = inspect.signature(call.method).bind(*call.args, **call.kwargs)
        except TypeError:
            return  # Keras will say what is wrong with the arguments.
        self._host.refuse_if_stopped()
        call.ensure(self.end_fit)
        theirs = bound.arguments.get("callbacks")
        if is_shared := is_a(theirs, "CallbackList"):
            self.callbacks[:] = theirs.callbacks  # type: ignore[union-attr]
        else:
            is_list = isinstance(theirs, (list, tuple))
            self.callbacks[:] = theirs if is_list else [] if theirs is None else [theirs]  # type: ignore[assignment]
        feed = self._following.eager_feed
        others = [each for each in self.callbacks if not isinstance(each, Relay)]
        wraps_steps = bool(feed and feed.backend == "tensorflow" and can_wrap(model, others))
        first, last = relay_pair(model, self, with_batches=not wraps_steps)
        if is_shared:
            share_callback_list(theirs, first, last, call.ensure)
        else:
            bound.arguments["callbacks"] = [first, *self.callbacks, last]
            call.args, call.kwargs = bound.args, bound.kwargs
        self.begin_fit(call.is_running)
        if fit := self._fit:
            fit.wraps_steps = wraps_steps
            fit.facts = (
                self._host.work(lambda: fit_facts(bound.arguments, self.callbacks)) or fit.facts
            )
        yield


def _restores_flags(model: Any) -> bool:
    return {"_compiled_trainable_state", "_trainable_weights"} <= vars(model).keys()  # Keras 2.


def _compiled_trainable(model: Any) -> list[Any]:
    layers = (layer for layer, flag in model._compiled_trainable_state.items() if flag)
    return [weight for layer in layers for weight in layer._trainable_weights]
