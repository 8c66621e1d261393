"""Spacing slotviz's work so that it takes a set share of training time."""

import gc
import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from slotviz.core.interrupts import with_cleanup

T = TypeVar("T")
# The share of the budget for all of slotviz's own work. A view's requests take the rest.
_OWN_SHARE = 0.75
# What each kind of work may take of the budget while nothing is owed.
_FRAME_SHARE, _QUICK_SHARE, _DRAIN_SHARE = 0.2, 0.38, 0.1
# In seconds of budget: the most that can be saved up, the debt that halves the pace of what can
# wait, and the most that is ever paid back.
_MOST_SAVED, _HALVING_DEBT, _MOST_OWED = 4.0, 4.0, 8.0
_WRITING = 2  # To write a quick frame to a recording takes about so many times as long as it did.
_FRAME_EXTRAS = 0.005  # About the seconds of the two drains that only a full frame needs.
# In seconds. The cap keeps one slow drain, such as the first, from stalling the timeline.
_DRAIN_INTERVAL, _LONGEST_DRAIN_INTERVAL = 0.2, 2.0
# Readings crowd the start of training, which would otherwise be left with no full frames.
_LONGEST_DELAY = 8.0
# State changes fastest at first, when the budget has paid for nothing yet. So the readings at these
# calls are frames, once in a run, if the budget of so many seconds of training would pay for one.
_EARLY_CALLS, _EARLY_CREDIT = (8, 64, 512), 25.0
# A longer wait between two calls is a user thinking, not a data loader.
_LONGEST_GAP = 1.0


def collections_postponed(work: Callable[[], T]) -> T:
    """Runs work with the garbage collector off. A large model's many short-lived objects would set
    off a full collection, which takes up to a second in a process that holds TensorFlow."""

    def run() -> T:
        gc.disable()
        return work()

    return with_cleanup(run, gc.enable if gc.isenabled() else gc.disable)


class Pacer:
    """Decides when the next drain, quick frame and full frame are due, and counts their cost.

    Each is due once its share of the budget has paid for the last. That is measured on a clock
    which runs only while training does. Some work cannot wait, such as the frame that ends a `fit`.
    All work goes on one account, and while that is overdrawn, whatever can wait comes later. Quick
    frames keep their pace, since the heatmaps move by them.
    """

    def __init__(self, every: int | None, budget: float, is_recorded: bool = False) -> None:
        self.every, self.budget = every, budget
        self._quick_share = _QUICK_SHARE / (1 + _WRITING * is_recorded)
        self.trained = 0.0
        self.spent = self._delayed = 0.0
        self._paid_at = -_MOST_SAVED  # When the budget will have paid for all the work so far.
        self.call_cost = 0.0  # Of the hooks and graph ops at an ordinary call.
        self.call_seconds = 0.0  # Of the latest call.
        self._marked: float | None = None
        self._frame_costs: deque[float] = deque(maxlen=3)
        self._quick_costs: deque[float] = deque(maxlen=5)
        self._early_calls = set(_EARLY_CALLS)
        self._next_frame = self._next_quick = self._next_drain = self._due = 0.0

    @property
    def cost(self) -> float | None:
        """None until set-up costs have stopped dominating."""
        return self.spent / self.trained if self.trained > 1 else None

    @property
    def is_in_debt(self) -> bool:
        """Whether readings have put off the next frame for as long as they may."""
        return self._delayed >= _LONGEST_DELAY

    @property
    def thrift(self) -> float:
        """How many times as long as usual the work that can wait has to."""
        return 1 + max(0.0, self._paid_at - self.trained) / _HALVING_DEBT

    def call_started(self, now: float) -> None:
        if self._marked is not None:
            self.trained += min(now - self._marked, _LONGEST_GAP)
        self._marked = now
        self._due = 0 if self.every else min(self._next_drain, self._next_frame, self._next_quick)

    def call_ended(self, now: float) -> None:
        self.call_seconds = now - (self._marked or now)
        self.trained += self.call_seconds
        self.spent += self.call_cost
        self._marked = now

    def call_passed(self, now: float) -> bool:
        """Counts a call after which nothing is due, and says whether this is one."""
        seconds = now - (self._marked or now)
        if self.trained + seconds >= self._due:
            return False
        self.trained, self.spent = self.trained + seconds, self.spent + self.call_cost
        self._marked = now
        return True

    def worked(self, seconds: float) -> None:
        """Counts work that has held training up."""
        self.spent += seconds
        begun = max(self._paid_at, self.trained - _MOST_SAVED)
        self._paid_at = min(begun + seconds / (self.budget * _OWN_SHARE), self.trained + _MOST_OWED)
        if self._marked is not None:
            self._marked += seconds

    def stop_clock(self) -> None:
        self._marked = None

    def is_running(self, now: float) -> bool:
        """Whether another call can be expected soon."""
        return self._marked is not None and now - self._marked < _LONGEST_GAP

    def drain_due(self) -> bool:
        return self.every is not None or self.trained >= self._next_drain

    def drained(self, seconds: float) -> None:
        wait = max(_DRAIN_INTERVAL, self.thrift * seconds / (self.budget * _DRAIN_SHARE))
        self._next_drain = self.trained + min(wait, _LONGEST_DRAIN_INTERVAL)

    def frame_due(self, step: int, last_frame_step: int) -> bool:
        if self.every is not None:
            return step // self.every > last_frame_step // self.every
        return self.trained >= self._next_frame

    def claim_early_frame(self, call: int) -> bool:
        is_cheap = min(self._frame_costs, default=0) <= self.budget * _EARLY_CREDIT
        is_due = call in self._early_calls and is_cheap
        self._early_calls.discard(call)
        return is_due

    def took_reading(self, seconds: float) -> None:
        """Readings between frames are paid for by the frames, which come that much later."""
        delay = min(seconds / (self.budget * _FRAME_SHARE), _LONGEST_DELAY - self._delayed)
        self._next_frame += delay
        self._delayed += delay

    def framed(self, seconds: float) -> None:
        """One that comes before it is due, such as the last of a `fit`, is paid for later."""
        self._frame_costs.append(seconds)
        owed = min(max(0.0, self._next_frame - self.trained), _LONGEST_DELAY)
        self._delayed = owed
        share = _FRAME_SHARE / self.thrift + (_QUICK_SHARE if self._are_quick_frames_dear() else 0)
        wait = statistics.median_low(self._frame_costs) / (self.budget * share)
        self._next_frame = self.trained + owed + wait
        self._plan_quick_frame()

    def quick_frame_due(self) -> bool:
        return self.trained >= self._next_quick

    def took_quick_frame(self, seconds: float) -> None:
        self._quick_costs.append(seconds)
        self._plan_quick_frame()

    def _plan_quick_frame(self) -> None:
        known = self._quick_costs or [min(self._frame_costs, default=0) / 8]
        wait = statistics.median_low(known) / (self.budget * self._quick_share)
        self._next_quick = math.inf if self._are_quick_frames_dear() else self.trained + wait

    def _are_quick_frames_dear(self) -> bool:
        """For a large model nearly all of either's cost is the pass over the values."""
        costs = self._quick_costs if self.every is None else ()
        full = min(self._frame_costs, default=math.inf) + _FRAME_EXTRAS
        return len(costs) > 2 and min(costs) > full / 2
