"""What a view is told of an explanation and of a what-if. Only a live view asks for these, so no
sample reaches a saved copy or a report."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from slotviz.core.layout import Array
from slotviz.core.series import LEARNING_RATE, LOSS
from slotviz.core.text import plain
from slotviz.history.state import HistoryState
from slotviz.view import data, messages
from slotviz.view.numbers import readable
from slotviz.view.smoothing import moved_within

_MOST_PIXELS, _MOST_LISTED, _STRIP_WIDTH, _MOST_LETTERS = 128, 12, 32, 300
_CHANNELS = (1, 3, 4)


def sample(caption: str, values: Array, label: Array | None) -> messages.Sample:
    """An image as itself, any other array as rows of cells, and text as text."""
    values = np.asarray(values)
    if label is not None and (told := _label_text(np.asarray(label))):
        caption += f", label {told}"
    if values.dtype.kind in "OSU":
        words = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.flat)
        return messages.Sample(caption, [], " ".join(words)[:_MOST_LETTERS])
    with np.errstate(over="ignore"):
        numbers = values.astype(np.float32)
    finite, bad = numbers[np.isfinite(numbers)], int((~np.isfinite(numbers)).sum())
    facts = [f"from {readable(finite.min())} to {readable(finite.max())}"] if finite.size else []
    facts += [f"{bad:,} not finite"] if bad else []
    text = _listed(numbers) if numbers.size <= _MOST_LISTED else ", ".join(facts)
    planes = [_shrunk(plane) for plane in _planes(numbers)] if numbers.size else []
    return messages.Sample(caption, planes, text)


def _listed(values: Array) -> str:
    return ", ".join("NaN" if math.isnan(v) else plain(v, 4) for v in values.ravel().tolist())


def _label_text(label: Array) -> str:
    if label.dtype.kind in "OSU":
        return ""
    values = label.astype(np.float64).ravel()
    is_one_hot = len(values) > 2 and np.count_nonzero(values) == 1 and values.max() == 1
    return str(values.argmax()) if is_one_hot else _listed(values) if len(values) <= 4 else ""


def _planes(values: Array) -> Sequence[Array]:
    """Red, green and blue, or one plane of grey."""
    if values.ndim == 3 and values.shape[-1] not in _CHANNELS and len(values) in _CHANNELS:
        values = np.moveaxis(values, 0, -1)
    if values.ndim == 3 and values.shape[-1] in _CHANNELS:
        return list(np.moveaxis(values, -1, 0)[:3])
    if values.ndim > 1:
        return [values.reshape(len(values), -1)]
    side = math.isqrt(values.size)
    width = side if side > 5 and side * side == values.size else _STRIP_WIDTH
    return [values.reshape(-1, width) if values.size % width == 0 else values.reshape(1, -1)]


def _shrunk(plane: Array) -> Array:
    """Each pixel is the one farthest from zero of those that it covers, so no bad one is lost."""
    for axis, size in enumerate(plane.shape):
        starts = np.arange(0, size, math.ceil(size / _MOST_PIXELS))
        low, high = (each.reduceat(plane, starts, axis) for each in (np.minimum, np.maximum))
        plane = np.where(-low > high, low, high)
    return plane


def with_branch(
    timeline: messages.Timeline,
    branch: HistoryState,
    offset: int,
    span: Sequence[float] | None,
    points: int | None,
) -> messages.Timeline:
    """The run's timeline, with a branch's rate and loss as dotted lines. `offset` turns the
    branch's positions into the run's."""
    own = span and (span[0] - offset, span[1] - offset)
    rows = {line.row for line in timeline.lines} | {LOSS}
    lines = [
        structs.replace(
            line,
            name=f"{line.name} ({branch.name})",
            label=branch.name,
            positions=line.positions + offset,
            changes=None,
            smoothed=line.smoothed and moved_within(line.smoothed, -math.inf, math.inf, offset),
            second=True,
        )
        for line in data.timeline(branch, own, None, points).lines
        if line.row in (LEARNING_RATE, LOSS) and line.row in rows
    ]
    return structs.replace(timeline, lines=[*timeline.lines, *lines])
