"""Following the batches of `fit` through the model's training function, with no batch callback."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol

from slotviz.sources.hook_clock import CLOCK

_NAME = "train_function"
_BATCH_EVENTS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")


class BatchListener(Protocol):
    """What is told of the batches of `fit`."""

    def report(self, error: Exception) -> None: ...
    def begin_fit_batch(self, batch: int) -> None: ...
    def end_batch(self, logs: Mapping[str, Any] | None = None) -> None: ...
    def halt_fit(self, batch: int) -> None: ...


def can_wrap(model: Any, callbacks: Sequence[Any]) -> bool:
    """A user's own batch callback may replace the function, or undo a stop, at any step."""
    methods = (getattr(callback, name, None) for callback in callbacks for name in _BATCH_EVENTS)
    return _NAME in vars(model) and all(getattr(each, "_is_default", False) for each in methods)


class StepWrapper:
    """Stands in for a model's training function during the batches of one epoch.

    None of the user's callbacks runs meanwhile, so none can save or copy it with the model. After
    a step the processor's caches are cold, and each Python call here costs a few microseconds.
    """

    def __init__(
        self,
        model: Any,
        listener: BatchListener,
        go_on: Callable[[Mapping[str, Any] | None], bool],
        batches_per_call: int,
    ) -> None:
        """`go_on` takes a batch's logs. If it gives True, the listener hears of neither that
        batch's end nor the next one's beginning."""
        self._state, self._stride, self._go_on = vars(model), batches_per_call, go_on
        self.batches = 0  # That have ended.
        self._listener: BatchListener | None = listener
        self._goes_on = False
        self.__wrapped__ = self._state[_NAME]

    def put_in(self) -> None:
        self._state[_NAME] = self

    def take_out(self) -> None:
        self._listener = None
        if self._state.get(_NAME) is self:
            self._state[_NAME] = self.__wrapped__

    def __call__(self, *args: Any) -> Any:
        if not self._goes_on and (listener := self._listener):
            started = perf_counter()
            try:
                listener.begin_fit_batch(self.batches)
            except Exception as error:  # Keras would end the user's training with it.
                listener.report(error)
            CLOCK.seconds += perf_counter() - started
        logs = self.__wrapped__(*args)
        if listener := self._listener:
            started, self._goes_on = perf_counter(), False
            self.batches += self._stride
            try:
                given = logs if isinstance(logs, dict) else None
                self._goes_on = self._go_on(given)
                if not self._goes_on:
                    listener.end_batch(given)
                    listener.halt_fit(self.batches - 1)
            except Exception as error:
                listener.report(error)
            CLOCK.seconds += perf_counter() - started
        return logs
