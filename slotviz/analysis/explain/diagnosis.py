"""Telling a bad sample from a bad layer, and both from an update that was too large."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from slotviz.analysis.explain import culprits, oddities
from slotviz.analysis.explain.culprits import Culprits
from slotviz.analysis.explain.oddities import Oddity
from slotviz.analysis.explain.origin import Origin, origin_of
from slotviz.analysis.explain.scene import Scene, badness, median
from slotviz.core.errors import SlotvizError
from slotviz.core.replay import Look, Past

Cause = Literal["data", "update", "model", "unknown"]
_LONGEST_CLIMB, _LEVEL_WINDOW, _RISE_WINDOW = 200, 9, 10
# How far above other batches a loss or gradient stands out, and an update above earlier ones.
_LOSS_FACTOR, _GRADIENT_FACTOR, _UPDATE_FACTOR = 1.5, 5.0, 10.0
_BEYOND_CHANCE = 100  # Such a loss stands out against even a few other batches.


@dataclass(frozen=True)
class Harm:
    """What an update did: how far it moved the weights, as a share of their length, and the loss
    on other batches before and after it. `rise` is a rate that had just gone up, with its
    position and the rate before."""

    movement: float
    usual_movement: float | None
    before: float
    after: float
    rise: tuple[int, float] | None


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The cause of what showed at the position `symptom`, and the evidence for it.

    `sound` is a step that went well, at `sound_at`. That is None if it is only another batch.
    """

    scene: Scene
    symptom: int
    cause: Cause = "unknown"
    rows: list[int] = field(default_factory=list)
    odd: list[Oddity] = field(default_factory=list)
    culprits: Culprits | None = None
    by_gradient: bool = False  # Whether the culprits stood out by that, and not by the loss.
    origin: Origin | None = None
    harm: Harm | None = None
    sound: Look | None = None
    sound_at: int | None = None


def diagnose(past: Past, position: int) -> Diagnosis:
    symptom = position if past.is_finite(position) else past.first_failure(position)
    if symptom is None:
        raise SlotvizError(
            f"Weights or slots were not finite as early as step {past.step_at(past.first):,}, and "
            "nothing before that is kept. Start from a checkpoint whose values are finite, and "
            "watch from there."
        )
    onset = _onset(past, symptom)
    scene = Scene(past, symptom, onset)
    if oddities.not_finite(scene.parts) and not _is_meant(scene):
        # Whatever the loss did before is no part of that, so cures are held against it as it was.
        return _judge(Scene(past, symptom, symptom), symptom, did_harm=False)
    if (harmful := _harmful(scene, onset)) is not None:
        return _judge(Scene(past, harmful, onset), symptom, did_harm=True)
    return _judge(scene, symptom, did_harm=False)


def _onset(past: Past, symptom: int) -> int:
    """The first update of the climb in the loss that leads up to the symptom."""
    first = max(past.first, symptom - _LONGEST_CLIMB)
    losses = np.nan_to_num(past.losses(first, symptom), nan=np.inf, posinf=np.inf)
    for at in range(1, len(losses)):
        level = median(losses[max(0, at - _LEVEL_WINDOW) : at].tolist())
        is_high = losses[at:] > level + abs(level)
        if is_high[0] and is_high.mean() >= 0.75 and is_high[-2:].any():
            return first + at
    return symptom


def _is_worse(after: float, before: float) -> bool:
    return before < math.inf and after > before + abs(before)


def _harmful(scene: Scene, onset: int) -> int | None:
    """An earlier update that had spoilt the weights, so that any batch would have failed here."""
    past, symptom, loss = scene.past, scene.position, badness(scene.look.loss)
    if symptom == past.first:
        return None
    before, now = scene.loss_elsewhere(onset - 1), scene.loss_elsewhere(symptom)
    if not _is_worse(now, before) or (loss < math.inf and now - before < (loss - before) / 10):
        return None
    if not scene.look.is_finite and now < 10 * abs(before) and not _is_large(past, onset - 1):
        return None
    # Ordinary updates may lead a layer to where it is undefined.
    if now == math.inf and onset == symptom and not _is_large(past, onset - 1):
        return None
    return onset - 1 if _is_worse(scene.loss_elsewhere(onset), before) else onset


def _usual_movement(past: Past, position: int) -> float | None:
    return past.movement(position - 1) if position > past.first else None


def _is_large(past: Past, position: int) -> bool:
    movement, usual = badness(past.movement(position)), _usual_movement(past, position)
    return movement > 0.5 or (usual is not None and movement > _UPDATE_FACTOR * usual > 0)


def _judge(scene: Scene, symptom: int, did_harm: bool) -> Diagnosis:
    past, position = scene.past, scene.position
    found = _with_sound_step(Diagnosis(scene, symptom))
    odd = oddities.not_finite(scene.parts)
    if odd and not (scene.look.is_finite and _is_meant(scene)):
        return replace(found, cause="data", rows=[each.row for each in odd], odd=odd)
    if not scene.look.is_finite:
        return _judge_failure(found)
    if blamed := _judge_batch(found, did_harm):
        return blamed
    if not scene.update.is_applied:
        return found
    before, after = scene.loss_elsewhere(position), scene.loss_elsewhere(position + 1)
    if did_harm or _is_worse(after, before) or not past.is_finite(position + 1):
        movements = past.movement(position), _usual_movement(past, position)
        return replace(found, cause="update", harm=Harm(*movements, before, after, _rise(scene)))
    return found


def _is_meant(scene: Scene) -> bool:
    """Whether NaN stands for a missing value, which the model masks in every batch."""
    return not scene.references and scene.past.end - scene.past.first > 1


def _with_sound_step(found: Diagnosis) -> Diagnosis:
    scene, past = found.scene, found.scene.past
    if (at := scene.position - 1) >= past.first:
        update = past.update(at)
        look = past.look(update.batches[-1], at, len(update.batches) - 1)
        if look.is_finite:
            return replace(found, sound=look, sound_at=at)
    return replace(found, sound=next((s for s in scene.reference_looks if s.is_finite), None))


def _judge_failure(found: Diagnosis) -> Diagnosis:
    """The step makes a NaN or infinity of finite values."""
    scene, origin = found.scene, origin_of(found.scene.look, found.sound)
    blamed = culprits.find(scene, lambda look: 0.0 if look.is_finite else math.inf)
    rows = blamed.rows if blamed and not blamed.is_whole else []
    odd = oddities.among(rows, scene.parts, scene.other_parts) if rows else []
    if blamed and blamed.is_whole:
        odd = oddities.outliers(scene.parts, scene.other_parts)
    found = replace(found, culprits=blamed, origin=origin, odd=odd)
    if odd:
        return replace(found, cause="data", rows=_odd_first(rows, odd))
    return replace(found, cause="model", rows=rows)


def _judge_batch(found: Diagnosis, did_harm: bool) -> Diagnosis | None:
    """Harm to the weights goes through the gradient, so then that has to stand out."""
    scene, look = found.scene, found.scene.look
    others = [each for each in scene.reference_looks if each.is_finite]
    usual = max(
        [*map(abs, scene.recent_losses), median([abs(each.loss) for each in others] or [0])]
    )
    if _LOSS_FACTOR * usual < look.loss < _BEYOND_CHANCE * usual and scene.later_losses:
        # A model that has hardly been trained is far off on some sound samples too.
        usual = 2 * max([usual, *scene.later_losses])
    by_loss = look.loss > _LOSS_FACTOR * usual > 0
    by_gradient = look.gradient_norm > _GRADIENT_FACTOR * max(
        (each.gradient_norm for each in others), default=math.inf
    )
    far = oddities.outliers(scene.parts, scene.other_parts)
    if did_harm and others and not (by_gradient or (by_loss and far)):
        return None
    blamed = None
    if by_loss or by_gradient:
        blamed = culprits.find(scene, lambda s: s.loss if by_loss else s.gradient_norm)
    found = replace(found, cause="data", by_gradient=not by_loss)
    if blamed and not blamed.is_whole:
        odd = oddities.among(blamed.rows, scene.parts, scene.other_parts)
        odd += [each for each in far if odd and each.row not in blamed.rows]
        return replace(found, rows=_odd_first(blamed.rows, odd), odd=odd, culprits=blamed)
    if far:  # Batch normalization can hide it from the loss.
        return replace(found, rows=[each.row for each in far], odd=far)
    if blamed and (by_gradient or look.loss > 2 * _LOSS_FACTOR * usual):
        return replace(found, rows=blamed.rows, culprits=blamed)
    return None


def _odd_first(rows: list[int], odd: list[Oddity]) -> list[int]:
    return list(dict.fromkeys([*(each.row for each in odd), *rows]))


def _rise(scene: Scene) -> tuple[int, float] | None:
    past = scene.past
    for at in range(scene.position, max(past.first, scene.position - _RISE_WINDOW), -1):
        before, rate = past.update(at - 1).rate, past.update(at).rate
        if before and rate and rate > 2 * before:
            return at, before
    return None
