"""Deciding when to take a savepoint, and what to let go of."""

import functools
import math
from dataclasses import replace
from time import perf_counter

from slotviz.core.errors import SlotvizError
from slotviz.core.replay import Batch, Variables
from slotviz.core.series import SKIPPED, SeriesKey
from slotviz.engine.engine import Engine
from slotviz.engine.replay import pins
from slotviz.engine.replay.tape import ONE_BATCH, Stretch, chains, spans
from slotviz.history.state import HistoryState

_SHARE = 0.1  # Of the budget, for the savepoints that only make a replay shorter.
# One that is needed to go on keeping may take all of it, and that of so many seconds in advance.
_CREDIT = 100.0
_STRETCHES = 12  # So many should fit: two pins, the start and the latest, with their neighbours.
_LISTED = 4
OFF = "Nothing is kept to replay, since rewind is off. Watch with rewind=True, and train again."


class TapeKeeper:
    """The `Keeper` of a run. It holds stretches of at most `limit` bytes in all."""

    def __init__(self, engine: Engine, variables: Variables, limit: int) -> None:
        self._engine, self._pacer, self._variables = engine, engine.pacer, variables
        self.limit, self._reserved, self.nbytes = limit, 0, 0
        self._stretches: list[Stretch] = []
        self._open: Stretch | None = None
        self._start: Stretch | None = None
        self._has_started = self._has_gaps = False
        self._due = self._spent = self._cost = 0.0
        self._longest = self._batch_bytes = 0
        self._full_in = 0  # The count of segments at which the first failure left no room.
        self._refusal, self._loss = "" if limit else OFF, ""

    def begin_call(self, leads: bool = True) -> bool:
        stretch = self._open
        is_sound = stretch and not self._variables.is_disturbed and stretch.nbytes < self._longest
        if not leads or (is_sound and self._pacer.trained < self._due):
            return stretch is not None
        if stretch or self._can_go_on():
            started = perf_counter()
            self._engine.work(self._turn)
            self._pacer.worked(perf_counter() - started)
        return self._open is not None

    def add(self, batch: Batch) -> None:
        if stretch := self._open:
            batch.edits = self._variables.take_edits()
            size = batch.nbytes
            for values in batch.edits.values():
                size += values.nbytes
            self._batch_bytes = size
            stretch.batches.append(batch)
            stretch.nbytes += size
            self.nbytes += size
            if self.nbytes + self._reserved > self.limit and not self._make_room(0):
                stretch.batches.pop()
                stretch.nbytes -= size
                self._open = None
                self._keep([each for each in self._stretches if each.batches])

    def reserve(self, size: int) -> bool:
        fits = size <= self.limit // 4
        self._reserved = size if fits else 0
        return fits

    def forget(self, why: str) -> None:
        if self._stretches:
            self._open, self._loss, self._has_started = None, why, False
            self._keep([])

    def refuse(self, why: str) -> None:
        self._refusal = self._refusal or why

    def spans(self, history: HistoryState) -> list[tuple[int, int]]:
        """The first and last position of each unbroken part. Any thread may ask."""
        found = spans(self._stretches, history)
        return [] if self._runs_many(history) else [(a, b) for a, b in found if b > a]

    def chain(self, position: int, history: HistoryState, needs_update: bool) -> list[Stretch]:
        """A copy of the unbroken part that has this position, which training will not change."""
        found = [
            chain
            for chain in chains(self._stretches)
            if chain[0].position <= position <= chain[-1].end(history)
        ]
        # Under loss scaling, the update that training has yet to make may have batches.
        is_pending = position == history.position and _is_held_up(history)
        if needs_update and not is_pending:
            found = [chain for chain in found if position < chain[-1].end(history)]
        if not found or self._runs_many(history):
            raise SlotvizError(self._why_not(position, history))
        return [replace(s, batches=s.batches[:], closed_at=s.end(history)) for s in found[-1]]

    def is_current(self, history: HistoryState, position: int) -> bool:
        """Whether the model now stands just where kept batches have taken it, at this position."""
        is_sound = self._open is not None and not self._variables.is_disturbed
        return is_sound and position == history.position and history.status != "detached"

    def note(self, history: HistoryState) -> str:
        """A sentence or two on which steps can be replayed."""
        if not (found := self.spans(history)):
            return self._why_none(history)
        texts = [_steps(history, *span) for span in found]
        if len(texts) > _LISTED:
            texts[_LISTED // 2 : -_LISTED // 2] = ["some in between"]
        listed = " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))
        gaps = (
            " Some steps in between are missing, since saving the state often enough would slow "
            f"training down. {self._advice(self._size_without_gaps())}"
        )
        return f"Steps {listed} can be replayed.{gaps if self._has_gaps else ''}"

    def _why_none(self, history: HistoryState) -> str:
        needed = self._variables.nbytes + self._batch_bytes
        if self._refusal:
            return self._refusal
        if needed > self.limit:
            return (
                "No step can be replayed: one copy of the training state and a batch take "
                f"{_size(needed)}, and rewind allows {_size(self.limit)}. "
                f"{self._advice(_STRETCHES * needed)}"
            )
        if self._loss:
            return (
                f"No step can be replayed, since {self._loss}. Later steps can be replayed once "
                "you train again."
            )
        has_trained = history.position > history.segments[0].start
        return ONE_BATCH if has_trained else "No step can be replayed yet. Train first."

    def _why_not(self, position: int, history: HistoryState) -> str:
        step = history.step_at(position)
        if not self.spans(history):
            return self._why_none(history)
        if position == history.position:
            return f"Update {step:,} has not been made yet. {self.note(history)}"
        return (
            f"Step {step:,} is not kept. {self.note(history)} "
            f"To keep more, call watch with rewind= set above {_size(self.limit)}."
        )

    def _runs_many(self, history: HistoryState) -> bool:
        """Whether each kept call ran several updates, so that none of them can be reached."""
        last = self._open
        if last is None or self._variables.is_disturbed:
            return False
        is_latest = last.position >= history.segments[-1].start
        return is_latest and history.position - last.position > len(last.batches) > 0

    def _advice(self, size: int) -> str:
        unit = 10 ** max(0, int(math.log10(size)) - 1)
        return f'Watch with rewind="{_size(math.ceil(size / unit) * unit).replace(" ", "")}".'

    def _size_without_gaps(self) -> int:
        """A stretch must last as long as the budget takes to pay for its savepoint."""
        calls = self._cost / self._pacer.budget / max(self._pacer.call_seconds, 1e-4)
        return max(2 * self.limit, int(_STRETCHES * calls * self._batch_bytes))

    def _can_go_on(self) -> bool:
        """Whether a savepoint can be paid for, and has room beside the first failure."""
        pacer, size = self._pacer, self._variables.nbytes + self._batch_bytes
        if size + self._reserved > self.limit or self._full_in == len(self._engine.state.segments):
            return False
        is_paid = self._spent <= pacer.budget * (pacer.trained + _CREDIT)
        self._has_gaps |= not is_paid
        return is_paid

    def _turn(self) -> None:
        """Ends the open stretch, and begins another if it can."""
        started, variables, last = perf_counter(), self._variables, self._open
        position = last.reach if last and self._may_spare_drain(last) else self._drained()
        if last:
            last.closed_at = position
        self._open = None
        if not (self._can_go_on() and self._make_room(variables.nbytes + self._batch_bytes)):
            if last:
                last.closed_at = self._drained()
            return
        is_edited, variables.is_disturbed = variables.is_disturbed, False
        copying = perf_counter()
        savepoint = variables.capture()
        # A drain is due soon anyway, unless something sets the weights at every step.
        self._cost = perf_counter() - (started if is_edited else copying)
        self._spent += self._cost
        is_next = False
        if last:
            if position > self._engine.state.position and (
                variables.updates_between(last.savepoint, savepoint) != len(last.batches)
            ):
                position = self._drained()
            last.closed_at = position
            is_next = self._stretches[-1:] == [last] and last.end(self._engine.state) == position
        stretch = Stretch(
            position,
            savepoint,
            functools.cache(lambda: variables.is_finite(savepoint)),
            variables.nbytes,
            is_next,
            is_edited,
            variables.is_accumulating() or _is_held_up(self._engine.state),
        )
        if not self._has_started:
            self._start, self._has_started = stretch, True
        self._keep([*self._stretches, stretch])
        self._open, self._loss = stretch, ""
        self._longest = variables.nbytes + max(self.limit // _STRETCHES, variables.nbytes)
        wait = (perf_counter() - started) / (self._pacer.budget * _SHARE)
        self._due = self._pacer.trained + wait * self._pacer.thrift

    def _drained(self) -> int:
        self._engine.drain()
        return self._engine.state.position

    def _may_spare_drain(self, last: Stretch) -> bool:
        """A drain costs more than a small savepoint. Where each batch makes one update, the
        position is known without it. But what none has seen is pinned, as it may hold a failure,
        so the next stretch must fit without pushing out another pinned one."""
        history, stretches = self._engine.state, self._stretches
        is_counted = self._variables.updates_between(last.savepoint, last.savepoint) is not None
        is_whole = history.segments[-1].start <= last.position and not self._variables.is_disturbed
        if not (is_counted and is_whole and history.position < last.reach):
            return False
        ranked = zip(pins.ranks(stretches, history, self._start), stretches, strict=True)
        pinned = sum(each.nbytes for rank, each in ranked if rank != pins.ORDINARY)
        return pinned + self._reserved + self._longest + self._batch_bytes <= self.limit

    def _make_room(self, size: int) -> bool:
        """Lets go of what is worth least, but never of the first failure."""
        excess = self.nbytes + self._reserved + size - self.limit
        if excess <= 0:
            return True
        history, stretches = self._engine.state, self._stretches
        ranked = zip(pins.ranks(stretches, history, self._start), stretches, strict=True)
        dropped = set()
        for rank, stretch in sorted(ranked, key=lambda pair: -pair[0]):
            if excess > 0 and rank != pins.FAILURE and stretch is not self._open:
                dropped.add(stretch)
                excess -= stretch.nbytes
        if excess > 0:
            self._full_in = len(history.segments) if size else self._full_in
            return False
        self._keep([each for each in stretches if each not in dropped])
        return True

    def _keep(self, kept: list[Stretch]) -> None:
        members = set(kept)
        for before, stretch in zip(self._stretches, self._stretches[1:], strict=False):
            stretch.follows &= before in members
        self._start = self._start if self._start in members else None
        self._stretches, self.nbytes = kept, sum(each.nbytes for each in kept)


def _is_held_up(history: HistoryState) -> bool:
    """Whether loss scaling has dropped batches since the latest update."""
    return bool(history.value_at(SeriesKey(SKIPPED), history.position))


def _steps(history: HistoryState, first: int, last: int) -> str:
    segment = sum(each.start <= first for each in history.segments) - 1
    where = f" of segment {segment}" if len(history.segments) > 1 else ""
    return f"{history.step_at(first):,} to {history.step_at(last):,}{where}"


def _size(count: int) -> str:
    power = min(3, max(1, int(math.log10(count)) // 3))
    return f"{count / 1000**power:.3g} {'kMG'[power - 1]}B".replace("1e+03", "1000")
