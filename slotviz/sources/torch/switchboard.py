"""The hooks into PyTorch, which all runs share. Nothing is stored on the user's objects.

Optimizers have public hooks, and stand_ins.py has the rest. `torch.compile` is kept from tracing
what slotviz does, and still compiles all that it would have.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from slotviz.core.errors import StopTraining
from slotviz.core.interrupts import is_on_stack
from slotviz.sources.torch import stand_ins
from slotviz.sources.torch.tensors import is_capturing

_CAPTURED = (
    "A CUDA graph has captured a part of the training step. Its replays run no Python, so "
    "slotviz does not see what they do."
)


class Listener(Protocol):
    """What is told of each event. A step's `frame` is that of its call, and steps may nest."""

    def backward_begins(self) -> None: ...
    def backward_ended(self, loss: Any) -> None: ...
    def clipping(self, parameters: list[Any], limit: float, norm: Any) -> None: ...
    def scaled_step_begins(self, scaler: Any, optimizer: Any) -> None: ...
    def scaled_step_ended(self) -> None: ...
    def step_begins(self, optimizer: Any, frame: FrameType, has_closure: bool) -> None: ...
    def closure_ended(self, optimizer: Any) -> None: ...
    def step_ended(self, optimizer: Any, frame: FrameType) -> None: ...
    def report(self, error: Exception) -> None: ...
    def notify(self, key: str, text: str) -> None: ...


class _Switchboard:
    """The listeners, and what undoes the hooks once the last of them has left."""

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        # A sole listener may put parameters here, if a pass that finds them cleared is no news.
        self.cleared: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._sees_clipping = False
        self.has_missed_clipping = False  # Whether it began to see that only at the present step.
        self._lock = threading.RLock()

    def join(self, listener: Listener) -> None:
        with self._lock:
            if not self._undo:
                self._install()
            self.listeners += (listener,)
            self.cleared.clear()

    def leave(self, listener: Listener) -> None:
        with self._lock:
            self.listeners = tuple(each for each in self.listeners if each is not listener)
            self.cleared.clear()
            # PyTorch would fail if its hooks changed while it goes through them. So they stay.
            is_busy = any(is_on_stack(thread, _is_step) for thread in sys._current_frames())
            while self._undo and not (self.listeners or is_busy):
                self._undo.pop()()

    def _teller(self) -> stand_ins.Tell:
        cuda = sys.modules["torch"].cuda

        def tell(event: str, *arguments: Any) -> None:
            stop = None
            is_captured = cuda._initialized and is_capturing()
            for listener in self.listeners:
                try:
                    if is_captured:
                        listener.notify("cuda graph", _CAPTURED)
                    else:
                        getattr(listener, event)(*arguments)
                except StopTraining as error:  # The other runs must still hear of this event.
                    stop = error
                except Exception as error:
                    listener.report(error)
            if stop:
                raise stop

        return _hidden(tell)

    def _install(self) -> None:
        hooks, tell = importlib.import_module("torch.optim.optimizer"), self._teller()
        plain_step = hooks.Optimizer.profile_hook_step(print).__code__

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            self.has_missed_clipping = not self._sees_clipping and not _is_in_compiled_code()
            if self.has_missed_clipping:
                self._follow_clipping(tell)
            frame, has_closure = sys._getframe(1), callable(closure)
            frame = frame if frame.f_code is plain_step else _step_around(frame)
            tell("step_begins", optimizer, frame, has_closure)
            if not (has_closure and self.listeners):
                return None
            followed = _followed(closure, tell, optimizer)
            if "closure" in kwargs:
                return args, {**kwargs, "closure": followed}
            return (args[0], followed, *args[2:]), kwargs

        def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            frame = sys._getframe(1)
            frame = frame if frame.f_code is plain_step else _step_around(frame)
            tell("step_ended", optimizer, frame)

        self._undo += [
            hooks.register_optimizer_step_pre_hook(_hidden(before_step)).remove,
            hooks.register_optimizer_step_post_hook(_hidden(after_step)).remove,
            stand_ins.for_backward(tell, self.cleared),
            stand_ins.for_scaler(tell),
        ]
        # A step that has been compiled with the clipping in it would be compiled again. So once
        # anything has been, the stand-in waits for a step that is not.
        self._sees_clipping = False
        if not importlib.import_module("torch._dynamo.utils").counters.get("stats"):
            self._follow_clipping(tell)

    def _follow_clipping(self, tell: stand_ins.Tell) -> None:
        self._sees_clipping = True
        self._undo += stand_ins.for_clipping(tell)


def _hidden(function: Callable[..., Any]) -> Any:
    return stand_ins.passed_over(function, with_its_calls=True)


def _followed(closure: Callable[..., Any], tell: stand_ins.Tell, optimizer: Any) -> Any:
    def followed(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        tell("closure_ended", optimizer)
        return loss

    return stand_ins.passed_over(followed)


def _is_in_compiled_code() -> bool:
    return is_on_stack(threading.get_ident(), lambda f: f.f_code.co_name == "compile_wrapper")


def _is_step(frame: FrameType) -> bool:
    """Whether it is the function that runs the hooks around an optimizer's step."""
    is_wrapper = frame.f_code.co_name == "wrapper" and "post_hook" in frame.f_code.co_varnames
    return is_wrapper and frame.f_globals["__name__"] == "torch.optim.optimizer"


def _step_around(frame: FrameType) -> FrameType:
    """`torch.compile` cuts that function into pieces, each with a frame of its own."""
    while frame.f_back and not _is_step(frame):
        frame = frame.f_back
    return frame


SWITCHBOARD = _Switchboard()
if hasattr(os, "register_at_fork"):  # A child must not write to its parent's recording.
    os.register_at_fork(after_in_child=lambda: setattr(SWITCHBOARD, "listeners", ()))
