"""Holding a replay against the record."""

import math
from collections.abc import Sequence

import numpy as np

from slotviz.core.replay import State
from slotviz.core.text import counted, plain

_OTHERWISE = (
    "The step may depend on something that no variable holds, or on a variable that was changed "
    "where slotviz cannot see it."
)


class Check:
    """What a replay gave, against what training gave."""

    def __init__(self) -> None:
        self._gaps: dict[int, float] = {}  # By step, as a share of the recorded value.
        self._state_gap: float | None = None

    @property
    def is_empty(self) -> bool:
        return not self._gaps and self._state_gap is None

    @property
    def is_exact(self) -> bool:
        return not (self.is_empty or self._state_gap or any(self._gaps.values()))

    def loss(self, step: int, replayed: float, recorded: float) -> None:
        self._gaps[step] = max(self._gaps.get(step, 0.0), _gap(replayed, recorded))

    def state(self, replayed: State, recorded: State) -> None:
        gaps = [self._state_gap or 0.0]
        for key, then in recorded.items():
            if key in replayed and not _is_same(replayed[key], then):
                a, b = (np.asarray(each, np.float64) for each in (replayed[key], then))
                with np.errstate(all="ignore"):
                    gap = float(np.abs(a - b).max() / np.abs(b).max())
                gaps.append(gap if gap > 0 else math.inf)
        self._state_gap = max(gaps)

    def note(self, doubts: Sequence[str]) -> str:
        """By how much the replay is off, and why it may be. It is empty for an exact one."""
        if self.is_exact:
            return ""
        if self.is_empty:
            return "The replay could not be checked, since no loss was recorded for these updates."
        if off := {step: gap for step, gap in self._gaps.items() if gap}:
            what = (
                f"{len(off):,} of {counted(len(self._gaps), 'update')} had a loss that differs "
                f"from the recorded one, {_share(max(off.values()))}, from update {min(off):,} on"
            )
        else:
            what = f"its weights differ from the kept ones, {_share(self._state_gap or 0)}"
        return f"The replay is not exact: {what}. {' '.join(doubts) or _OTHERWISE}"


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype.kind == "O" or a.tobytes() == b.tobytes()


def _gap(replayed: float, recorded: float) -> float:
    if replayed == recorded or (math.isnan(replayed) and math.isnan(recorded)):
        return 0.0
    gap = abs(replayed - recorded) / abs(recorded) if recorded else math.inf
    return math.inf if math.isnan(gap) else gap


def _share(gap: float) -> str:
    if gap == math.inf:
        return "in places by too much to give as a percentage"
    return f"by up to {plain(100 * gap, 2)}%" if gap < 0.995 else f"by up to {plain(gap + 1)} times"
