"""Whether a line of a training step comes before or after the one that applies the update.

A value recorded after `apply_gradients` belongs to the update just applied, and one recorded
before it to the next. Time cannot tell them apart in a loop, but the source can.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType

_MACHINERY = ("tensorflow", "keras", "tf_keras", "slotviz", "contextlib", "threading", "IPython")
_LOOPS = ("train_step", "fit")

Site = dict[CodeType, int]


def here() -> Site:
    return dict(reversed(list(_positions())))


def is_after(update: Site) -> bool:
    return _distance(update) > 0


def is_before(update: Site) -> bool:
    """Both are false for code that has nothing to do with the training step."""
    return _distance(update) < 0


def _distance(update: Site) -> int:
    distances = (offset - update.get(code, offset) for code, offset in _positions())
    return next(filter(None, distances), 0)


def _positions() -> Iterator[tuple[CodeType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _MACHINERY or frame.f_code.co_name in _LOOPS:
            yield frame.f_code, frame.f_lasti
        frame = frame.f_back
