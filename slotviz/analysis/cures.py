"""Findings that a later part of the run has repeated, or has put right."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slotviz.analysis.rules.nonfinite import bad_data
from slotviz.core.findings import Finding
from slotviz.history.state import REWOUND, HistoryState

# These describe how training stands, so a new segment that lacks one no longer has that fault.
_STANDING = (
    *("loss-setup", "input-scale", "no-updates", "not-learning", "not-training", "frozen-moving"),
    *("clipping", "dead-units", "unused-rows", "vanishing", "epsilon", "precision", "step-size"),
    *("weight-decay", "lr-mismatch", "counter"),
)
# A rewind undoes these. The run must then get as far as it had, or so many updates beyond them.
_EVENTS, _PAST_IT = ("spike", "diverged", "nonfinite", "skipped-steps"), 250
_OF_SLOTS = ("slots-missing", "slots-misplaced", "optimizer-changed", "counter")
_LOAD, _PROOF = "restore", 100  # So many updates show that a fault is gone.


def settled(history: HistoryState, findings: Sequence[Finding]) -> list[Finding]:
    """Each finding once, in its latest words. One that has been cured says so, and is a note."""
    latest = {_sameness(each): each for each in findings}
    revised = {key: _revised(history, findings, each) for key, each in latest.items()}

    def relinked(finding: Finding) -> Finding:
        cause = finding.cause and revised.get(_sameness(finding.cause), finding.cause)
        return finding if cause is finding.cause else replace(finding, cause=cause)

    return list(map(relinked, revised.values()))


def _sameness(finding: Finding) -> tuple[object, ...]:
    """A resumed job finds again what it had found, with other numbers."""
    if finding._evidence is None:
        return finding.kind, finding.step, finding.variables, finding.message
    is_standing = finding.kind in (*_STANDING, "schedule") or "has replaced" in finding.message
    words = re.sub(r"(?<![\w/])-?\d[\d.,]*(e[-+]\d+)?", "", finding.message)[:60]
    return finding.kind, finding.variables[:1], words, None if is_standing else finding.step


def _revised(history: HistoryState, findings: Sequence[Finding], finding: Finding) -> Finding:
    if finding.severity == "info":
        return finding
    cure = (_by_load if finding._evidence is None else _by_segment)(history, findings, finding)
    if not cure:
        return finding
    return replace(finding, severity="info", message=f"{cure}: {finding.message}", advice="")


def _by_segment(history: HistoryState, findings: Sequence[Finding], finding: Finding) -> str:
    def segment(each: Finding) -> int:
        return (
            int(history.locate(np.array([each._evidence.position]))[1][0]) if each._evidence else -1
        )

    last, now = history.segments[-1], len(history.segments) - 1
    kinds = _EVENTS if finding.kind in _EVENTS else (finding.kind,)
    if any(f.kind in kinds and f.severity != "info" and segment(f) == now for f in findings):
        return ""
    is_rewound = last.reason.startswith(REWOUND)
    if finding.kind in _EVENTS and is_rewound and segment(finding) == now - 1:
        undone = f"Undone by the rewind to step {last.first_step:,}, and not seen since"
        return undone if _has_got_past(history, finding) else ""
    has_held = segment(finding) < now and history.position - last.start >= _PROOF
    since = f"the run was {last.reason}" if is_rewound else last.reason
    return f"Cured, and not seen since {since}" if finding.kind in _STANDING and has_held else ""


def _has_got_past(history: HistoryState, failure: Finding) -> bool:
    """Whether the run has been rewound to before a failure, and has trained on well beyond it. The
    losses decide too, since the rules need some updates before they can see one again."""
    before, last = history.segments[-2:]
    reached = min(history.step_at(last.start - 1), failure.step + _PAST_IT)
    if failure.step < last.first_step or history.step < reached or bad_data(history):
        return False
    points = history.losses(before.start + last.first_step - before.first_step)
    is_new, sizes = points["position"] >= last.start, np.abs(points["value"])
    worst = np.nan_to_num(sizes[~is_new], nan=np.inf, posinf=np.inf).max(initial=0)
    return bool(is_new.any() and sizes[is_new].max() < worst / 2)


def _by_load(history: HistoryState, findings: Sequence[Finding], finding: Finding) -> str:
    """Each load's findings follow its verdict, in the order of the loads."""
    of_loads = [each for each in findings if each._evidence is None]
    place = next(index for index, each in enumerate(of_loads) if each is finding)
    verdicts = [i for i, each in enumerate(of_loads) if each.kind == _LOAD and i > place]
    if not verdicts:
        return ""
    verdict, *others = of_loads[verdicts[-1] :]
    kinds = {each.kind for each in others}
    is_open = finding.kind in kinds or "not checked" in verdict.message
    if finding.kind in _OF_SLOTS:
        is_open |= "Optimizer state restored" not in verdict.message
    return "" if is_open else f"Cured by the later load of {verdict.message.partition(': ')[0]}"
