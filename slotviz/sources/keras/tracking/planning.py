"""The learning rates that a `fit` is about to apply."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slotviz.core.layout import Array
from slotviz.core.rates import Outlook, PlannedFit, RatePlan
from slotviz.numerics.landmarks import sharpened
from slotviz.sources.keras.optimizers.probe import isolated
from slotviz.sources.keras.optimizers.rescaling import rescaling_of
from slotviz.sources.keras.tracking.rate_hooks import RateSetting
from slotviz.sources.purity import is_pure
from slotviz.sources.tensorflow.tensors import is_a

_POINTS, _FEWEST_POINTS, _MOST_EPOCH_TICKS, _MOST_EPOCHS_ASKED = 300, 24, 100, 2000
_LARGEST_COUNTER = 2**31 - 2  # Keras 3 counts in 32 bits on JAX and PyTorch.


def outlook(
    line: RateSetting, fit: PlannedFit, callbacks: Sequence[Any], step: int, position: int
) -> Outlook | None:
    """The rates from this step on. None if they are constant, or asking has side effects."""
    each, epochs = line.adapter.batches_per_update, fit.epochs - fit.epoch
    updates = min(epochs * fit.batches, _LARGEST_COUNTER - step * each) // each
    if updates < 1:
        return None
    # A short plan after a long run fills little of the timeline. Warm-ups are short in any plan.
    points = max(_FEWEST_POINTS, _POINTS * updates // (step + updates))
    early = np.geomspace(1, updates, points // 3) - 1
    ahead = np.unique(np.r_[_spread(0, updates - 1, points), early].astype(int))
    numbers = np.arange(0, epochs, -(-epochs // _MOST_EPOCH_TICKS))
    ticks = np.stack([position + numbers * fit.batches // each, fit.epoch + numbers], 1)
    source, earlier, later = type(line.adapter.rate_setting).__name__, np.zeros(0), np.zeros(0)
    if reader := line.reader:
        end = step + updates
        far = np.geomspace(end, max(end, _LARGEST_COUNTER // each - 1), 40).astype(int)

        def scheduled(steps: Array) -> Array:
            return reader.read(line.counters(steps))

        def read(steps: Array) -> Array:
            return line.rescaled(scheduled(steps), steps)

        earlier = np.array([_peak_so_far(line, read, step)])
        steps, values = sharpened(read, step + ahead, earlier)
        line.peak = end, float(np.fmax.reduce(np.r_[earlier, values]))
        # Adafactor's cap would end any schedule. Only at the start is a later peak ever quoted.
        later = sharpened(scheduled, far)[1] if step <= 2 * fit.batches else scheduled(far)
        ahead = steps - step
    elif (by_epoch := _scheduled_by_callback(line, fit, callbacks)) is not None:
        starts = -(-np.arange(epochs) * fit.batches // each)
        ahead = np.unique(np.r_[starts, ahead if rescaling_of(line.adapter) else updates - 1])
        ahead = ahead[ahead < updates]
        source, values = "LearningRateScheduler", by_epoch[line.counters(ahead) // fit.batches]
        values = line.rescaled(values, step + ahead)
    else:
        return None
    plan = RatePlan(line.name, position + ahead, values, ticks)
    return Outlook(plan, fit, source, each, earlier, later, reader is not None)


def _peak_so_far(line: RateSetting, read: Callable[[Array], Array], step: int) -> float:
    """In a loop of calls of `fit`, the last one's plan has it already."""
    if line.peak and line.peak[0] == step:
        return line.peak[1]
    return float(np.fmax.reduce(sharpened(read, _spread(0, step, _POINTS))[1]))


def _spread(first: int, last: int, points: int) -> Array:
    return np.unique(np.linspace(first, last, points).astype(int))


def _scheduled_by_callback(
    line: RateSetting, fit: PlannedFit, callbacks: Sequence[Any]
) -> Array | None:
    """Each epoch's rate. The callback has already set the first."""
    setters = [c for c in callbacks if is_a(c, "LearningRateScheduler", "ReduceLROnPlateau")]
    rate = line.value
    if len(setters) != 1 or rate is None or fit.epochs - fit.epoch > _MOST_EPOCHS_ASKED:
        return None
    schedule = getattr(setters[0], "schedule", None)
    if type(setters[0]).__name__ != "LearningRateScheduler" or not is_pure(schedule):
        return None
    arguments = min(2, len(inspect.signature(schedule).parameters))  # type: ignore[arg-type]

    def ask(function: Callable[..., Any] = schedule) -> Array:  # type: ignore[assignment]
        rates = [rate]
        for epoch in range(fit.epoch + 1, fit.epochs):
            rates.append(float(np.float32(function(*(epoch, rates[-1])[:arguments]))))
        return np.array(rates)

    try:
        return isolated(ask)
    except Exception:  # Keras will raise it, when that epoch comes.
        return None
