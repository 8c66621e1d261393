"""Which stretches are worth most, when there is no room for all."""

import math
from collections.abc import Sequence

from slotviz.core.findings import Finding
from slotviz.engine.replay.tape import Stretch
from slotviz.history.state import HistoryState

# Updates before an event, in which its cause may lie, and after it, to try a cure on.
_BEFORE, _AFTER, _CLOSE = 100, 50, 10
_FAILURES, _UPSETS = ("nonfinite", "diverged", "skipped-steps"), ("diverged", "skipped-steps")
FAILURE, _SPIKE, _NEAR, _START, _AROUND, _RECENT, _OLD_FAILURE, ORDINARY = range(8)


def position_of(finding: Finding) -> int:
    return finding._evidence.position if finding._evidence else finding.step


def first_failures(history: HistoryState) -> list[Finding]:
    """The first of each segment that has one."""
    failed = (f for f in history.findings if f.kind in _FAILURES and f.severity == "error")
    firsts: dict[int, Finding] = {}
    for finding in sorted(failed, key=position_of):
        firsts.setdefault(sum(s.start <= position_of(finding) for s in history.segments), finding)
    return list(firsts.values())


def worst_spike(history: HistoryState) -> Finding | None:
    """By the loss at its update. Of two without one, the later was reported for being worse."""

    def height(spike: Finding) -> tuple[bool, float, int]:
        losses = history.losses(position_of(spike))["value"][:1]
        return spike.severity != "info", float(losses.sum()), position_of(spike)

    return max((f for f in history.findings if f.kind == "spike"), key=height, default=None)


def upsets(history: HistoryState) -> list[Finding]:
    """What is short of a failure: the latest divergence or streak of dropped batches, which each
    segment has at most once, and the worst spike."""
    lasting = [f for f in history.findings if f.kind in _UPSETS and f.severity == "warning"]
    return [*sorted(lasting, key=position_of)[-1:], *filter(None, [worst_spike(history)])]


def ranks(stretches: Sequence[Stretch], history: HistoryState, start: Stretch | None) -> list[int]:
    """The lower its rank, the longer a stretch is kept."""
    found = [_START if each is start else ORDINARY for each in stretches]
    bounds = [(each.position, each.end(history)) for each in stretches]

    def pin(first: int, last: float, rank: int) -> None:
        for index, (begins, ends) in enumerate(bounds):
            if begins <= last and ends > first:
                found[index] = min(found[index], rank)

    pin(history.position - _BEFORE, math.inf, _RECENT)  # Some may lie beyond the latest drain.
    failures = first_failures(history)
    if not failures:
        pin(history.position - _CLOSE, math.inf, _NEAR)
    for failure in failures:
        at = position_of(failure)
        # Without a loss to show it, a NaN is noticed some updates after it has come.
        sound = (s.position for s in reversed(stretches) if s.position <= at and s.is_finite())
        first = min(at - 1, next(sound, at))
        is_latest = failure is failures[-1]
        pin(first, at, FAILURE if is_latest else _OLD_FAILURE)
        pin(first - _CLOSE, at + _CLOSE, _NEAR if is_latest else ORDINARY)
        pin(first - _BEFORE, at + _AFTER, _AROUND if is_latest else ORDINARY)
    for at in map(position_of, upsets(history)):
        pin(at - 1, at, _SPIKE)
        pin(at - _BEFORE, at + _AFTER, _AROUND)
    return found
