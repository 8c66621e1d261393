"""The changes that fit a cause, and what became of each when it was tried."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slotviz.analysis.explain.diagnosis import Diagnosis
from slotviz.analysis.explain.scene import badness, median
from slotviz.core.layout import Array
from slotviz.core.replay import Batch, Change
from slotviz.core.text import counted, plain

_AFTER, _BEFORE = 50, 10  # Updates to go on for after the symptom, and to start before the cause.
_EARLY = 200  # Up to this step, a warm-up is what a run would have had.
_FACTORS = (0.1, 0.01, 0.001)


@dataclass(frozen=True)
class Trial:
    """A change from one position up to another. `text` is what a user would do."""

    text: str
    change: Change
    start: int
    end: int


@dataclass(frozen=True)
class Outcome:
    """Whether a trial cured the run, and what it did, as the end of a sentence."""

    worked: bool
    text: str


def trials(found: Diagnosis, clips_at: float | None) -> Iterator[list[Trial]]:
    """Each list holds ever stronger doses of one cure, to be tried until one works. `clips_at` is
    the global norm at which the optimizer already clips."""
    scene, past = found.scene, found.scene.past
    end = min(max(past.end, scene.position + 1), found.symptom + 1 + _AFTER)
    is_early = past.step_at(scene.position) < _EARLY
    rise = found.harm.rise if found.harm else None
    start = max(past.first, scene.position - (_EARLY if is_early else _BEFORE))
    if found.cause == "data" or (found.cause == "model" and found.culprits):
        steps = tuple(map(past.step_at, _holding_the_culprits(found, end)))
        more = f" and {len(steps) - 1:,} more with the same sample" if steps[1:] else ""
        text = f"leaving out that batch{more}"
        yield [Trial(text, Change(skip=steps), scene.position, end)]
    if rise:
        text = f"keeping the rate at {plain(rise[1])}"
        yield [Trial(text, Change(learning_rate=rise[1]), rise[0], end)]
    elif found.cause == "update" or (found.cause == "model" and not found.culprits):
        factors = _FACTORS if found.cause == "update" else _FACTORS[:1]
        if found.cause == "update" or start < scene.position:
            yield [
                Trial(f"{f:g} times the rate", Change(rate_factor=f), start, end) for f in factors
            ]
    norm = _usual_norm(found) if found.cause != "unknown" and scene.look.is_finite else None
    if norm and not (clips_at and clips_at <= 2 * norm):
        at = scene.position if found.cause == "data" else rise[0] if rise else start
        yield [Trial(f"global_clipnorm={norm:g}", Change(global_clipnorm=norm), at, end)]
    if found.cause == "update" and is_early and not rise and end - start >= 2 * _BEFORE:
        # It must be over within the trial, or it would be tried only as a lower rate.
        length = (end - start) * 2 // 3
        yield [Trial(f"a warm-up over {length:,} updates", Change(warmup=length), start, end)]


def outcome(found: Diagnosis, trial: Trial, losses: Array, is_finite: bool) -> Outcome:
    """`losses` are the branch's, and `is_finite` says that its weights and slots ended so."""
    scene, past = found.scene, found.scene.past
    first, bad = past.step_at(trial.start), np.flatnonzero(~np.isfinite(losses))
    if len(bad):
        return Outcome(False, f"the loss was not finite at update {first + int(bad[0]):,}")
    if not is_finite:
        return Outcome(False, "the weights did not stay finite")
    if not len(losses) and trial.change.skip:
        return Outcome(True, "the weights stayed finite, with no later batch to try them on")
    if len(losses) < (trial.end - trial.start - len(trial.change.skip)) / 2:
        return Outcome(False, "loss scaling still dropped most batches")
    made = counted(len(losses), "update")
    if found.cause == "data" and not trial.change.skip:  # The bad sample's own loss stays high.
        own = [at - trial.start for at in _holding_the_culprits(found, trial.end)]
        losses = np.delete(losses, [at for at in own if at < len(losses)])
    if not len(losses):
        return Outcome(False, "no later batch is kept to show whether it helps")
    sound = scene.recent_losses or [badness(look.loss) for look in scene.reference_looks]
    ceiling = max([*filter(math.isfinite, sound)] or [losses[0]])
    after = losses[min(len(losses) - 1, max(0, scene.position - trial.start)) :]
    ending, peak = median(after[-5:].tolist()), float(after.max())
    if peak > ceiling + 9 * abs(ceiling):
        return Outcome(False, f"the loss still rose to {plain(peak)}")
    went_on = f"the loss was about {plain(ending)} after {made}"
    if ending > ceiling + abs(ceiling) / 4:
        return Outcome(False, f"{went_on}, up from {plain(median(sound or [ceiling]))}")
    return Outcome(True, went_on)


def _usual_norm(found: Diagnosis) -> float | None:
    looks = [*found.scene.reference_looks, *filter(None, [found.sound])]
    norms = [look.gradient_norm for look in looks if look.is_finite]
    return float(f"{plain(median(norms), 2)}") if norms else None


def _holding_the_culprits(found: Diagnosis, end: int) -> list[int]:
    """The positions of the updates that have a culprit in a batch. It comes again each epoch."""
    scene, past = found.scene, found.scene.past
    if not (scene.parts and len(found.rows) < len(scene.parts[0].values)):
        return [scene.position]
    wanted = _fingerprints(scene.batch, found.rows)
    return [scene.position] + [
        position
        for position in range(scene.position + 1, min(end, past.end))
        if any(wanted & _fingerprints(batch) for batch in past.update(position).batches)
    ]


def _fingerprints(batch: Batch, rows: Sequence[int] | None = None) -> set[int]:
    arrays = [part.values for part in batch.parts()]
    rows = range(len(arrays[0]) if arrays else 0) if rows is None else rows
    return {hash(tuple(_bytes_of(array[row : row + 1]) for array in arrays)) for row in rows}


def _bytes_of(values: Array) -> object:
    return tuple(values.flat) if values.dtype.kind == "O" else values.tobytes()
