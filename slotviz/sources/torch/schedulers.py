"""Finding an optimizer's scheduler, and following it without a hook or a patch.

An optimizer does not know its scheduler, and a patch on `step` would break a compiled graph. So
the scheduler is looked up once among Python's objects, and then only its count is read.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any

from slotviz.core.habits import SchedulerFacts
from slotviz.core.rates import USER_CODE
from slotviz.sources.torch import plans
from slotviz.sources.torch.tensors import is_torch

_MOST_SEARCHES = 3  # For a rate that changes with no known scheduler. Each takes a while.


class Scheduling:
    """What is known of the schedulers of one optimizer. It does not keep them alive."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._found: list[weakref.ref[Any]] = []
        self._counts: list[int | None] = []
        self._searches, self._next_search = 0, 0
        self.restart(is_fresh=False)
        self._search_if_scheduled()

    def restart(self, is_fresh: bool) -> None:
        """The next step is the first of a segment."""
        self._steps = self.idle = 0
        self._active: int | None = None
        self.scheduler: Callable[[], Any] = NoneType  # It gives the active one, or None.
        self._first: SchedulerFacts | None = None
        self._latest_pace: float | None = None if is_fresh else 0.0
        self.pace, self.is_alone, self._has_moved = 0.0, True, False

    def stepping(self) -> None:
        """The optimizer is about to step, or to be skipped."""
        if not self._steps:
            self._search_if_scheduled()
        self._steps += 1
        if not self._found:
            return
        self.idle += self._steps > 1
        count, earlier = getattr(self.scheduler(), "last_epoch", None), self._counts
        counts = [count]
        if type(count) is not int or len(earlier) > 1:
            counts = [_count(reference()) for reference in self._found]
        elif count - 1 == earlier[0] and self.idle == self.pace == self._latest_pace:
            self._counts, self._has_moved, self.idle = counts, True, 0  # It keeps its pace.
            return
        self._has_moved = counts != earlier
        if self._has_moved:
            self._see_move(counts)

    def _see_move(self, counts: list[int | None]) -> None:
        pairs = enumerate(zip(self._counts, counts, strict=True))
        moves = {i: new - old for i, (old, new) in pairs if old is not None and new is not None}
        moved = [index for index, by in moves.items() if by]
        self._counts = counts
        if moved:
            if self._active not in moved:
                self._choose(moved[0], moves[moved[0]])
            pace = max(0.0, self.idle / moves[moved[0]])
            self.pace = pace if self._latest_pace in (None, pace) else 0.0
            self.is_alone &= len(moved) == 1
            self._latest_pace, self.idle = pace, 0

    def author_of(self, rates: list[Any], are_on_device: bool) -> str:
        """Who has set these rates, which differ from the last update's or are on a device."""
        scheduler = self.scheduler()
        if are_on_device:
            return type(scheduler).__name__ if self._has_moved and scheduler else ""
        if len(self._found) == 1 and _last_rates(scheduler) == rates:
            return type(scheduler).__name__
        author = self._setter_of(rates)
        if author is None and self._searches < _MOST_SEARCHES and self._steps >= self._next_search:
            self._searches, self._next_search = self._searches + 1, 8 * self._steps
            self._take(schedulers_of(self._optimizer))
            author = self._setter_of(rates)
        return author or USER_CODE

    def _setter_of(self, rates: Sequence[float]) -> str | None:
        setters = (each() for each in self._found)
        return next((type(s).__name__ for s in setters if _last_rates(s) == list(rates)), None)

    def facts(self) -> SchedulerFacts | None:
        if self._first is None or (count := _count(self.scheduler())) is None:
            return None
        return replace(self._first, count=count, idle=self.idle, updates_per_step=self.pace)

    def _search_if_scheduled(self) -> None:
        """All but ReduceLROnPlateau leave this mark. That one is found when it first acts."""
        if "initial_lr" in self._optimizer.param_groups[0]:
            known = [each() for each in self._found]
            self._take(known if known and all(known) else schedulers_of(self._optimizer))

    def _take(self, found: list[Any]) -> None:
        if {id(each) for each in found} != {id(each()) for each in self._found} or not self._steps:
            self._found, self._counts = list(map(weakref.ref, found)), list(map(_count, found))
            self._active, self._first, self.idle, self.pace = None, None, 0, 0.0
            self.is_alone, self.scheduler = True, NoneType
            self._latest_pace = 0.0 if self._steps else self._latest_pace
            if len(found) == 1:
                self._choose(0, 0)

    def _choose(self, index: int, moved_by: int) -> None:
        self._active, self.scheduler = index, self._found[index]
        scheduler, group = self.scheduler(), self._optimizer.param_groups[0]
        count, rate = (_count(scheduler) or 0) - moved_by, float(group["lr"])
        # A decay starts at the rate that the optimizer was made with.
        starts = [*_last_rates(scheduler)[:1], *[group.get("initial_lr")] * plans.decays(scheduler)]
        self._first = SchedulerFacts(
            type(scheduler).__name__,
            count,
            count,
            self._steps,
            self.idle,
            0.0,
            *plans.length_of(scheduler),
            counts_batches=plans.counts_batches(scheduler),
            ends_lower=plans.decays(scheduler),
            disowns_rate=any(float(each or 0) != rate for each in starts),
        )


def schedulers_of(optimizer: Any) -> list[Any]:
    """Without those that another one steps. They may hold the optimizer through a wrapper."""
    kinds = _with_subclasses(sys.modules["torch"].optim.lr_scheduler.LRScheduler)
    # An instance refers to its class, so one pass over the heap finds them all.
    instances = (each for each in gc.get_referrers(*kinds) if is_torch(each, "LRScheduler"))
    ours = [
        each
        for each in instances
        if getattr(vars(each).get("optimizer"), "param_groups", None) is optimizer.param_groups
    ]
    inner = {id(part) for each in ours for part in plans.parts_of(each)}
    return [each for each in ours if id(each) not in inner]


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for each in subclasses:
        yield from _with_subclasses(each)


def _count(scheduler: Any) -> int | None:
    """A ChainedScheduler leaves the counting to its parts."""
    counters = (getattr(s, "last_epoch", None) for s in (scheduler, *plans.parts_of(scheduler)))
    return next((int(each) for each in counters if each is not None), None)


def _last_rates(scheduler: Any) -> list[float]:
    """What `get_last_lr` gives, which fails before some schedulers' first step."""
    return list(map(float, getattr(scheduler, "_last_lr", ())))
