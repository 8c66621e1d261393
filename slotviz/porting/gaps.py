"""Where two runs on the same gradients part."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slotviz.core.catalog import VALUE, WEIGHT, Key
from slotviz.core.layout import Array
from slotviz.core.text import plain
from slotviz.porting.trial import PATHS, START, State

# Two spellings of one rule differ by this much in float32: 1 − 0.9999 is off by 0.017%.
TOLERANCE = 5e-4
WEIGHTS = [(path, WEIGHT) for path in PATHS]
_ROUNDING = 2 * float(np.finfo("float32").eps)


@dataclass(frozen=True)
class Gap:
    """A difference between two trials of an optimizer.

    `size` is the largest difference of an element. `share` relates it to how far the weight has
    moved from its start, or to the size of any other quantity.
    """

    step: int
    key: Key
    size: float
    share: float
    is_real: bool

    @property
    def path(self) -> str:
        return self.key[0]

    def __str__(self) -> str:
        what = quantity_text(self.key)
        if not math.isfinite(self.size):
            return f"at step {self.step}, {what} is not finite or has another shape"
        of = "its movement" if self.key[1] == WEIGHT else "its size"
        amount = f"{plain(self.size, 2)} ({percent(self.share)} of {of})"
        return f"at step {self.step}, {what} differs by {amount}"


@dataclass(frozen=True)
class Curves:
    """What the plot of a comparison shows: the weights' gap at each step for each scale of
    gradient, and the path of the element that ends furthest apart."""

    shares: dict[str, list[float]]
    paths_title: str
    paths: list[tuple[str, list[float]]]


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def quantity_text(key: Key) -> str:
    path, quantity = key
    return path if quantity in (WEIGHT, VALUE) else f"the slot {quantity} of {path}"


def gaps(one: Sequence[State], other: Sequence[State], key: Key, first: int = 0) -> list[Gap]:
    """A gap for each step. `first` is the number of the first."""
    start: Array | float = START[PATHS.index(key[0])] if key in WEIGHTS else 0.0
    found, reach = [], 0.0
    for step, (mine, theirs) in enumerate(zip(one, other, strict=True), first):
        a, b = mine[key], theirs.get(key)
        if b is None or a.shape != b.shape or (np.isfinite(a) != np.isfinite(b)).any():
            found.append(Gap(step, key, math.inf, math.inf, True))
            continue
        a, b = (np.where(np.isfinite(each), each, start) for each in (a, b))
        size = _peak(a - b)
        reach = max(reach, _peak(a - start), _peak(b - start))
        allowed = TOLERANCE * reach + _ROUNDING * _peak(a) * math.sqrt(step + 1)
        found.append(Gap(step, key, size, size / reach if reach else 0.0, size > allowed))
    return found


def first_gap(
    one: Sequence[State], other: Sequence[State], keys: Iterable[Key] = WEIGHTS, first: int = 0
) -> Gap | None:
    """The earliest gap that rounding does not explain; of several, the widest."""
    real = (gap for key in keys for gap in gaps(one, other, key, first) if gap.is_real)
    return min(real, key=lambda gap: (gap.step, -gap.share), default=None)


def _peak(values: Array) -> float:
    return float(np.abs(values).max(initial=0))
