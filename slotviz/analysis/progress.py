"""A diff that is no restore: two moments of one training, and what changed between them."""

import math
from collections import defaultdict
from collections.abc import Sequence

from slotviz.analysis.differences import Pair, models_differ
from slotviz.core.contents import Contents
from slotviz.core.findings import Finding
from slotviz.core.text import counted, listing, plain

_MOST_LAYERS = 3


def is_progress(a: Contents, b: Contents, weights: Sequence[Pair]) -> bool:
    """A live side counts only if it is further on, and its weights still resemble the source's.
    Anything else is what a failed restore looks like."""
    changed = [pair for pair in weights if pair.status == "different"]
    if not changed or any(
        pair.status not in ("same", "different", "not-stored") for pair in weights
    ):
        return False
    if a.is_file and b.is_file:
        return a.batches != b.batches or a.batches is None
    # Another model counts its steps from zero.
    start = 0 if models_differ(a, b) else a.step
    is_later = start is not None and b.step is not None and b.step > start
    return is_later and _share(changed) < 1


def progress_verdict(a: Contents, b: Contents, pairs: Sequence[Pair], names: Sequence[str]) -> str:
    weights = [pair for pair in pairs if pair.role == "weight" and pair.status != "not-stored"]
    changed = [pair for pair in weights if pair.status == "different"]
    sentences = []
    if a.step is not None and b.step is not None and a.step != b.step and not models_differ(a, b):
        steps, way = abs(b.step - a.step), "after" if b.step > a.step else "before"
        sentences.append(
            f"{names[1]} is at step {b.step:,}, {counted(steps, 'step')} {way} {names[0]}."
        )
    sentences.append(
        f"{len(changed):,} of {counted(len(weights), 'weight')} changed{_size(changed)}."
    )
    sentences.append(_where(changed))
    slots = [pair for pair in pairs if pair.role == "slot" and pair.max_abs is not None]
    if slots:
        moved = sum(pair.status == "different" for pair in slots)
        sentences.append(f"{moved:,} of {counted(len(slots), 'slot')} changed.")
    rates = [f"{side.learning_rate:.6g}" for side in (a, b) if side.learning_rate is not None]
    if len(set(rates)) == 2:
        sentences.append(f"The learning rate went from {rates[0]} to {rates[1]}.")
    return " ".join(filter(None, sentences))


def progress_finding(b: Contents, weights: Sequence[Pair]) -> Finding:
    changed = [pair for pair in weights if pair.status == "different"]
    if spoilt := [pair.variable for pair in changed if not math.isfinite(pair.max_abs or 0)]:
        message = (
            f"One of the two has NaN or infinity where the other has none: {listing(spoilt, 4)}."
        )
        advice = "Resume from the one whose values are finite."
        return Finding("weights-differ", "error", b.step or 0, tuple(spoilt), message, advice)
    furthest = max(changed, key=lambda pair: pair.max_abs or 0)
    message = (
        f"The largest change of one element is {plain(furthest.max_abs or 0)}, in "
        f"{furthest.variable}."
    )
    if still := [pair.variable for pair in weights if pair.status == "same"]:
        message += f" Unchanged: {listing(still, 4)}."
    advice = (
        "If the second was meant to equal the first, either the restore failed or it has been "
        "trained since."
    )
    paths = tuple(pair.variable for pair in changed)
    return Finding("weights-differ", "info", b.step or 0, paths, message, advice)


def _share(pairs: Sequence[Pair]) -> float:
    """The norm of the change over that of the source's values. Unrelated weights give about 1.4."""
    change, size = (math.hypot(*each) for each in zip(*(p.norms for p in pairs), strict=True))
    return change / size if size else math.inf


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _size(changed: Sequence[Pair]) -> str:
    share = _share(changed)
    return f", by {_percent(share)} of their norm" if math.isfinite(share) else ""


def _where(changed: Sequence[Pair]) -> str:
    """By layer, since a bias that starts at zero changes by any multiple of itself."""
    layers = defaultdict(list)
    for pair in changed:
        layers[pair.variable.rpartition("/")[0] or pair.variable].append(pair)
    shares = {name: share for name, each in layers.items() if math.isfinite(share := _share(each))}
    most = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_LAYERS]
    named = ", ".join(f"{name} ({_percent(shares[name])})" for name in most)
    return named and f"{'Most changed' if len(layers) > 1 else 'All are in'}: {named}."
