"""Reading a range test: the loss while the learning rate climbs, update by update."""

import math

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.text import plain

_WIDTH = 0.3  # Of the window that smooths the loss, in powers of ten of the rate.
_MARGIN = 4  # The loss goes on falling for a while at rates that could not be kept up.


def has_blown_up(losses: list[float]) -> bool:
    """Against the first few, since a loss near zero varies by any factor."""
    first = float(np.max(np.abs(losses[:10])))
    return not math.isfinite(losses[-1]) or (len(losses) > 12 and min(losses[-3:]) > 4 * first)


def smoothed(rates: Array, losses: Array) -> Array:
    places, finite = np.log10(rates), np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
    with np.errstate(invalid="ignore"):
        return np.array([np.median(finite[np.abs(places - at) <= _WIDTH]) for at in places])


def suggestion(rates: Array, losses: Array) -> float | None:
    """None if the loss never fell by more than its noise."""
    smooth, start = smoothed(rates, losses), losses[: max(5, len(losses) // 4)]
    if not np.isfinite(start).all():
        return None
    level, lowest = float(np.median(start)), float(smooth.min())
    noise = float(np.median(np.abs(np.diff(start)))) if len(start) > 1 else 0.0
    if level - lowest <= max(1.5 * noise, 1e-3 * abs(level)):
        return None
    # The bottom may be flat, and then its far end is luck.
    bottom = rates[np.argmax(smooth <= lowest + (level - lowest) / 20)]
    return float(f"{plain(bottom / _MARGIN, 2)}")
