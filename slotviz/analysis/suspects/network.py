"""Causes that lie in the model: its initial weights, its regularisers and its layers."""

import math

from slotviz.analysis import advice
from slotviz.analysis.first_weights import gain, is_untouched
from slotviz.analysis.suspects.case import Case, Cause
from slotviz.core.catalog import Variable
from slotviz.core.findings import Severity
from slotviz.core.layout import Array
from slotviz.core.text import plain
from slotviz.numerics.summary import MAX, MIN, RMS

_BY_TOKEN = ("Dense", "Dropout", "LayerNormalization")
_SATURATING = ("sigmoid", "hard_sigmoid", "softmax")


_LINEAR = ("Flatten", "Reshape", "Dropout", "BatchNormalization", "Normalization", "Rescaling")


def equal_weights(case: Case) -> Cause | None:
    kernels = [(v, row) for v, row in case.weights.stats if not v.frozen and _is_wide(v)]
    equal = [(v, row) for v, row in kernels if row[MIN] == row[MAX]]
    # One layer of zeros, at the end or on a residual branch, is common and harmless.
    is_deep = bool(case.hidden) or (len(kernels) > 1 and case.outcome.is_poor())
    is_every = len(equal) == len(kernels) and is_deep
    is_hidden = any(v.layers[-1:] == (each.name,) for v, _ in equal for each in case.hidden)
    is_hidden |= any(v.name == "embeddings" for v, _ in equal) and case.outcome.is_poor(0.2)
    if not equal or not (is_every or (is_hidden and case.suffers())):
        return None
    first, stats = equal[0]
    others = f", as did those of {len(equal) - 1:,} more layers" * (len(equal) > 2)
    fact = (
        f"All weights of {first.path} began at {plain(stats[MIN])}{others}. Units that start alike "
        "get the same gradient, or none, and never come to differ"
    )
    text = 'Give them a random initializer, such as "glorot_uniform".'
    return Cause("not-learning", fact, text, tuple(v.path for v, _ in equal))


def _is_wide(kernel: Variable) -> bool:
    """Whether it is a matrix. A table with one column holds biases, which rightly start at 0."""
    shape = kernel.quantities[0].layout.shape
    if len(shape) < 2 or any(word in kernel.name for word in ("bias", "lora", "gamma", "beta")):
        return False
    return (shape[-1] if kernel.name == "embeddings" else math.prod(shape)) > 1


def large_weights(case: Case) -> Cause | None:
    gains = [(gain(*each), *each) for each in case.weights.kernels()]
    large = [each for each in gains if each[0] > 4]
    if math.prod(each[0] for each in large) < 20 or not case.weights.are_fresh:
        return None
    if not (case.suffers(0.6) or case.began_far_off):
        return None
    return _initialiser(*max(large, key=lambda each: each[0]), [v.path for _, v, _ in large])


def small_weights(case: Case) -> Cause | None:
    small = [(size, *each) for each in case.weights.kernels() if 0 < (size := gain(*each)) < 0.3]
    if math.prod(each[0] for each in small) > 3e-3 or not case.outcome.is_poor(0.25):
        return None
    return _initialiser(*min(small, key=lambda each: each[0]), [v.path for _, v, _ in small])


def _initialiser(size: float, kernel: Variable, stats: Array, paths: list[str]) -> Cause:
    how = f"large, {plain(size, 2)} times" if size > 1 else f"small, {plain(size, 1)} of"
    fact = (
        f"The initial weights are too {how} the usual size: those of {kernel.path} "
        f"began with an rms of {plain(stats[RMS], 2)}"
    )
    text = 'Remove the kernel_initializer, or use one that suits the width, such as "he_normal".'
    return Cause("not-learning", fact, text, tuple(paths))


def heavy_dropout(case: Case) -> Cause | None:
    layer = max(case.layers, key=lambda each: each.dropout, default=None)
    if layer is None or layer.dropout < 0.75 or not case.outcome.is_poor(0.7):
        return None
    fact = f"{layer.name} drops {plain(100 * layer.dropout)} % of its inputs at each step"
    text = (
        "Its rate is the share that is dropped, not kept. Try "
        f"{plain(min(0.3, 1 - layer.dropout), 2)}."
    )
    return Cause("not-learning", fact, text)


def heavy_penalty(case: Case) -> Cause | None:
    layer, outcome = next((each for each in case.layers if each.penalty), None), case.outcome
    if layer is None or case.blew_up or not case.suffers(0.6):
        return None
    first, recent, own = outcome.first or 0, outcome.recent or 0, outcome.loss or math.inf
    if not (
        case.shrinkage < 0.5 or recent > 1.5 * own or first > 4 * (outcome.baseline or math.inf)
    ):
        return None
    fact = f"The penalty on the weights outweighs the data: {layer.name} has {layer.penalty}"
    if case.shrinkage < 0.8:
        fact += f", and a typical layer has shrunk to {plain(case.shrinkage, 1)} of its first size"
    return Cause("weight-decay", fact, "Lower the regulariser's factor. About 1e-4 is usual.")


def narrow_layer(case: Case) -> Cause | None:
    if not case.suffers(0.6):
        return None
    wanted = max(
        (max(h.classes - 1, h.outputs.width or 0) for h in case.history.setup.step.heads), default=0
    )
    is_chain = all(each.follows == index for index, each in enumerate(case.layers[1:]))
    for layer in case.hidden:
        activation = advice.activation_after(case.history, layer)
        if activation == "softmax" and layer.width != 1 and len(case.hidden) < 8:
            fact = f"The hidden layer {layer.name} ends in a softmax, which lets little through"
            return Cause("not-learning", fact, 'Use activation="relu" there.')
        if layer.width == 1 and is_chain and (wanted > 2 or activation in ("relu", "softmax")):
            fact = f"Everything must pass through the single unit of the hidden layer {layer.name}"
            return Cause("not-learning", fact, "Give it more units, such as 32.")
    for layer in case.layers:
        if layer.kind == "LayerNormalization" and layer.width == 1:
            fact = f"{layer.name} normalises over an axis of size 1, which leaves only a constant"
            return Cause("not-learning", fact, "Remove it, or normalise over another axis.")
        if layer.momentum and case.history.setup.step.batch_size == 1:
            fact = f"{layer.name} normalises batches of one sample, which erases that sample"
            return Cause("not-learning", fact, "Use batch_size=32, or LayerNormalization.")
    return None


def idle_normalisation(case: Case) -> Cause | None:
    if not case.idle_statistics or not (case.suffers() or case.began_far_off):
        return None
    fact = (
        f"The batch normalisation is trained in inference mode: {case.idle_statistics[0]} still "
        "has its initial value, so that layer normalises nothing"
    )
    text = "Call the model with training=True in the training step."
    return Cause("not-training", fact, text, case.idle_statistics)


def lone_softmax(case: Case) -> Cause | None:
    named = (e.name for e in case.layers if e.activation == "softmax" and e.width == 1)
    where = case.history.setup.step.lone_softmax
    where = next(named, None) if where is None else where
    if where is None or not case.suffers(0.8):
        return None
    fact = (
        f"A softmax in {where or 'the model'} runs over an axis of size 1, so it always gives 1 "
        "and passes no gradient back"
    )
    return Cause("not-learning", fact, "Give it the axis to choose along, such as axis=1 for time.")


def no_positions(case: Case) -> Cause | None:
    layer = next((each for each in case.layers if each.kind == "MultiHeadAttention"), None)
    source = layer
    while source and source.follows is not None and (source is layer or source.kind in _BY_TOKEN):
        source = case.layers[source.follows]
    if not (layer and source and source.kind == "Embedding" and case.outcome.is_poor()):
        return None
    fact = (
        f"{layer.name} gets the tokens' embeddings with no positions added, so it cannot see their "
        "order"
    )
    text = "If order matters, add a position embedding."
    severity: Severity = "warning" if case.outcome.has_levelled else "info"
    return Cause("not-learning", fact, text, severity=severity)


def dead_output(case: Case) -> Cause | None:
    for head in case.history.setup.step.heads:
        is_dead = head.activation == "relu" and head.outputs.high == 0
        if is_dead and head.labels and head.labels.high > 0 and case.suffers():
            fact = (
                f"The ReLU of {head.name} gives 0 for every sample, and so passes no gradient back"
            )
            return Cause("loss-setup", fact, f"Take the activation off {head.name}.")
    return None


def frozen_at_random(case: Case) -> Cause | None:
    biases = [(v, row) for v, row in case.weights.stats if v.name in ("bias", "beta")]
    still = {v.path for v in case.history.catalog.variables if v.frozen}
    untrained = [v for v, row in biases if v.frozen and v.path in still and is_untouched(v, row)]
    if not untrained or not case.outcome.is_poor(0.7) or not case.outcome.is_supervised:
        return None
    names = ", ".join(v.layers[-1] for v in untrained[:3] if v.layers)
    fact = f"Frozen layers still have their initial weights, so they were never trained: {names}"
    text = "Load trained weights into them, or set trainable = True and compile again."
    return Cause("not-training", fact, text, tuple(v.path for v in untrained))


def saturating_stack(case: Case) -> Cause | None:
    if not case.outcome.is_poor(0.3):
        return None
    found = [e for e in case.hidden if advice.activation_after(case.history, e) in _SATURATING]
    if len(found) < 3:
        return None
    fact = (
        f"{len(found)} hidden layers end in a sigmoid, and each shrinks the gradient at least "
        "fourfold"
    )
    text = 'Use activation="relu" in the hidden layers.'
    return Cause("vanishing", fact, text, same_as=("vanishing",))


def no_activations(case: Case) -> Cause | None:
    last = {layer.name for head in case.history.setup.step.heads for layer in head.layers}
    inner = [each for each in case.layers if each.name not in last]
    is_chain = all(each.follows is not None for each in case.layers[1:])
    is_linear = all(e.activation == "linear" or e.kind in _LINEAR for e in inner)
    if not (
        is_chain and is_linear and case.outcome.is_supervised and case.outcome.skill is not None
    ):
        return None
    if case.hidden and case.outcome.is_poor(0.8) and not case.has_hardly_moved(0.1):
        names = ", ".join(each.name for each in case.hidden[:3])
        fact = f"No hidden layer has an activation ({names}), so the whole model is linear"
        severity: Severity = "warning" if case.outcome.is_poor(0.3) else "info"
        return Cause("not-learning", fact, 'Give them activation="relu".', severity=severity)
    return None
