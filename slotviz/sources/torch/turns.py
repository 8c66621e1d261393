"""The training call around an optimizer's step, which ordinary steps share."""

from threading import get_ident
from types import FrameType

from slotviz.core.interfaces import Host
from slotviz.core.interrupts import is_on_stack

_LONGEST_REST = 1.0  # In seconds. The engine would count a longer one as training.


class Turn:
    """A training call that rests between two steps, which costs far less than a new call.

    The user's code runs meanwhile, so it then counts as closed. Whoever wants to read the model
    asks first whether it is open, and after that question it is not taken up again. The asker sets
    `_was_asked` and then reads `frame`, and a step does the reverse. So one of them sees the other,
    with no lock.
    """

    __slots__ = ("_call", "_host", "_rested_at", "_thread", "_was_asked", "frame")

    def __init__(self, host: Host, frame: FrameType) -> None:
        self.frame: FrameType | None = frame  # Of the step that is under way.
        self._host, self._thread = host, get_ident()
        self._was_asked, self._rested_at = False, 0.0
        self._call = host.training_call(self._answer)

    def _answer(self) -> bool:
        self._was_asked = True
        return self.is_running()

    def is_running(self) -> bool:
        frame = self.frame
        return frame is not None and is_on_stack(self._thread, lambda each: each is frame)

    def was_cut_short_after_update(self) -> bool:
        """PyTorch's function around the step has its result in `out` once it has updated."""
        frame = self.frame
        return frame is not None and not self.is_running() and "out" in frame.f_locals

    def begin(self) -> None:
        self._call.__enter__()

    def end(self) -> None:
        self._call.__exit__(None, None, None)
        self.frame = None

    def rest(self, now: float) -> bool:
        """False if the engine has something to do after this step, so that the call must end."""
        if self._was_asked or not self._call.go_on():
            return False
        self.frame, self._rested_at = None, now
        if self._was_asked:  # A job may have been queued just now, and no step may follow.
            self._host.serve()
        return True

    def resume(self, frame: FrameType, now: float) -> bool:
        """False if this step needs a new call."""
        if now - self._rested_at > _LONGEST_REST or get_ident() != self._thread:
            return False
        self.frame = frame
        if not self._was_asked:
            return True
        self._call.trains, self.frame = False, None  # All its steps have been counted.
        self.end()
        return False
