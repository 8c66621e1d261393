"""Noticing a jump of the loss as it happens, at the cost of a few float operations."""

import math

_FACTOR, _SCATTERS, _MEMORY, _REST = 1.5, 6, 0.9, 10
# A loss that training has brought near zero varies by any factor, and each look holds training up.
# So it must leap as far above its recent highest as the rules ask for a frame.
_SMALL_LOSS, _SMALL_SHARE, _SMALL_FACTOR, _BLOCK = 1.0, 0.25, 4, 25


class JumpDetector:
    """Follows a loss's level and scatter. It only asks for a closer look: the rules decide."""

    def __init__(self) -> None:
        self._level = math.nan
        self._scatter, self._resting = 0.0, 0
        self._small = math.nan
        self._block: list[float] = []
        self._earlier_highest = 0.0  # Of the block before this one.

    def sees_jump(self, loss: float) -> bool:
        level, rise = self._level, loss - self._level
        if not math.isfinite(rise):
            self._level, self._small = loss, min(_SMALL_LOSS, _SMALL_SHARE * loss)
            return False
        is_jump = rise > _SCATTERS * self._scatter and loss > _FACTOR * level > 0
        if is_jump and loss < self._small:
            is_jump = loss > _SMALL_FACTOR * max([self._earlier_highest, *self._block])
        self._block.append(loss)
        if len(self._block) >= _BLOCK:
            self._earlier_highest, self._block = max(self._block), []
        self._level += (1 - _MEMORY) * rise
        self._scatter += (1 - _MEMORY) * (abs(rise) - self._scatter)
        # A loss that goes on climbing would otherwise stop training at every update.
        is_worse = loss > 10 * level and self._resting < _REST - 2
        is_new = is_jump and (self._resting <= 0 or is_worse)
        self._resting = _REST if is_new else self._resting - 1
        return is_new
