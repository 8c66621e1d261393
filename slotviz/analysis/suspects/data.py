"""Causes that lie in the data: its scale, its order and its labels."""

import math

from slotviz.analysis.outcome import LONG_FIT
from slotviz.analysis.suspects.case import Case, Cause
from slotviz.core.series import VALIDATION_LOSS
from slotviz.core.setup import BINARY, CATEGORICAL, DISTANCES, SPARSE, Spread
from slotviz.core.text import plain

_LARGE_INPUT, _TINY_INPUT, _UNEVEN, _LARGE_TARGET = 30, 0.01, 1000, 50


_STANDARDISE = "x = (x - x.mean(0)) / x.std(0), with the mean and deviation of the training set"


def unlike_validation_inputs(case: Case) -> Cause | None:
    ours, theirs = case.history.setup.fit.inputs, case.history.setup.fit.validation_inputs
    if ours is None or theirs is None or theirs.rows < 10 or not ours.std:
        return None
    if 0.25 < theirs.std / ours.std < 4 and abs(theirs.mean - ours.mean) < 3 * ours.std:
        return None
    fact = (
        "The validation inputs are on another scale than the training inputs: they run "
        f"{_span(theirs)}, and the training inputs {_span(ours)}"
    )
    return Cause(
        "input-scale",
        fact,
        "Prepare both sets alike, with the scaling that was worked out from the training set.",
    )


def large_inputs(case: Case) -> Cause | None:
    step = case.history.setup.step
    name, spread = max(step.entries, key=lambda e: e[1].largest_feature[1], default=("", None))
    if spread is None or spread.largest_feature[1] < _LARGE_INPUT:
        return None
    (index, size), (other, least) = spread.largest_feature, spread.smallest_feature
    fact = f"The inputs reach {name} unscaled, with values {_span(spread)}"
    if spread.low >= 0 and 200 < spread.high <= 255 and (spread.is_whole or len(spread.shape) > 1):
        text = "Scale the pixels: x / 255, or begin the model with Rescaling(1 / 255)."
    else:
        text = (
            f"Standardise them: {_STANDARDISE}. Or begin the model with an adapted Normalization."
        )
        if size > 100 * least and len(spread.shape) == 1:
            fact += (
                f": feature {index} is about {plain(size)} in size, and feature {other} "
                f"{plain(least, 2)}"
            )
        if spread.is_whole and spread.low >= 0 and spread.high > 255:
            text += " If they are ids, use an Embedding."
    suffers = case.suffers() or case.began_far_off
    return Cause("input-scale", fact, text, severity="warning" if suffers else "info")


def faint_inputs(case: Case) -> Cause | None:
    step = case.history.setup.step
    if not step.entries or step.batch_size < 2 or not case.suffers(0.6):
        return None
    name, spread = max(step.entries, key=lambda each: each[1].variation)
    is_embedded = any(each.kind == "Embedding" for each in case.layers)
    if spread.variation == 0 and not spread.nonfinite:
        fact = f"Every sample reaches {name} with the same values"
        fact += f", all {plain(spread.low)}" * (spread.low == spread.high)
        text = "Check the preprocessing for a division in integers, a cast, or a repeated sample."
    elif is_embedded:
        return None
    elif spread.largest_feature[1] < _TINY_INPUT:
        fact = f"The inputs reach {name} very small, with values {_span(spread)}"
        text = f"Check whether they are scaled twice, or standardise them: {_STANDARDISE}."
    elif spread.variation < 0.02 * abs(spread.mean):
        fact = (
            f"The inputs hardly differ from each other: they reach {name} with values "
            f"{_span(spread)}"
        )
        text = f"Check whether they are scaled twice, or standardise them: {_STANDARDISE}."
    elif (
        len(spread.shape) == 1 and spread.largest_feature[1] > _UNEVEN * spread.smallest_feature[1]
    ):
        if spread.largest_feature[1] < 5:
            return None
        (index, size), (other, least) = spread.largest_feature, spread.smallest_feature
        fact = (
            f"The features reach {name} in very different sizes: feature {index} is about "
            f"{plain(size)}, and feature {other} {plain(least, 2)}"
        )
        text = f"Standardise them: {_STANDARDISE}."
    else:
        return None
    return Cause("input-scale", fact, text)


def unscaled_targets(case: Case) -> Cause | None:
    heads = case.history.setup.step.heads
    for head in (h for h in heads if h.loss and (h.loss.name in DISTANCES or h.loss.is_custom)):
        size = math.hypot(head.labels.mean, head.labels.std) if head.labels else 1
        is_large, is_tiny = size > _LARGE_TARGET, 0 < size < 0.003
        if head.labels and (is_large or is_tiny) and case.suffers(0.3):
            fact = f"The targets of {head.name} are unscaled, with values {_span(head.labels)}"
            fact += ", so their loss swamps the other outputs'" * (is_large and len(heads) > 1)
            text = (
                f"Standardise them: y = (y - {plain(head.labels.mean)}) / {plain(head.labels.std)}."
            )
            return Cause("input-scale", fact, text)
    return None


def sorted_batches(case: Case) -> Cause | None:
    setup = case.history.setup
    if setup.fit.updates < LONG_FIT or not any(head.is_sorted for head in setup.step.heads):
        return None
    fact = (
        "The data is sorted by class, so nearly every batch holds one class alone, and the model "
        "follows whichever came last"
    )
    text = "Shuffle it: fit(shuffle=True) for arrays, or dataset.shuffle(len(x)) before batch."
    return Cause("not-learning", fact, text)


def one_batch(case: Case) -> Cause | None:
    history, setup = case.history, case.history.setup
    varies = any(spread.variation for _, spread in setup.step.inputs)
    if not (setup.step.is_repeated and varies and setup.fit.batches > 1):
        return None
    fact = f"Every step trains on the same batch, though an epoch has {setup.fit.batches:,} steps"
    text = "Look for a take(1), or for a generator that does not move on."
    # All the data may fit in one batch.
    validation = history.points_called(VALIDATION_LOSS, history.segments[-1].start)["value"]
    has_gap = len(validation) and validation[-1] > 2 * (case.outcome.recent or math.inf)
    return Cause("overfitting", fact, text, severity="warning" if has_gap else "info")


def harsh_augmentation(case: Case) -> Cause | None:
    layers = [each for each in case.layers if each.kind.startswith(("Random", "GaussianNoise"))]
    if not (layers and case.outcome.is_poor(0.6) and case.outcome.has_levelled):
        return None
    kinds = ", ".join(dict.fromkeys(each.kind for each in layers))
    fact = f"The augmentation ({kinds}) may be erasing or changing what the labels depend on"
    text = "Look at some augmented samples, and train once without it."
    return Cause(
        "not-learning", fact, text, severity="warning" if case.outcome.is_poor() else "info"
    )


def unmasked_padding(case: Case) -> Cause | None:
    step = case.history.setup.step
    layer = next((each for each in case.layers if each.kind in ("LSTM", "GRU", "SimpleRNN")), None)
    share = max((spread.padding for _, spread in step.inputs), default=0)
    if layer is None or share < 0.3 or any(e.masks for e in case.layers) or not case.suffers():
        return None
    fact = (
        f"The sequences end in zeros, which fill {100 * share:.0f} % of them and are not masked. "
        f"So {layer.name} forgets the data before it reaches the end"
    )
    text = 'Use Embedding(mask_zero=True) or a Masking layer, or pad with padding="pre".'
    return Cause("not-learning", fact, text)


def distance_for_classes(case: Case) -> Cause | None:
    head = case.outcome.head
    if not (
        head and head.loss and head.labels and head.loss.name in DISTANCES and head.classes > 1
    ):
        return None
    is_one_hot = head.labels.sums_to_one and (head.labels.width or 0) > 1
    if not (is_one_hot or head.activation == "sigmoid") or not case.outcome.is_poor():
        return None
    fact = (
        f"The labels are {head.classes} classes, but the loss is {head.loss.name}, whose gradient "
        "is weak for a classifier"
    )
    right = BINARY if head.labels.width == 1 else CATEGORICAL if is_one_hot else SPARSE
    return Cause("loss-setup", fact, f'Use loss="{right}".')


def _span(spread: Spread) -> str:
    return f"from {plain(spread.low, 4)} to {plain(spread.high, 4)}"
