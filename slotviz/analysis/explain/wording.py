"""A diagnosis in two or three sentences. They hold indices and statistics, and no sample."""

import math
from collections.abc import Sequence

from slotviz.analysis.explain.cures import Outcome, Trial
from slotviz.analysis.explain.diagnosis import Diagnosis
from slotviz.analysis.explain.oddities import Oddity
from slotviz.analysis.explain.origin import Origin
from slotviz.analysis.explain.scene import median
from slotviz.core.findings import Finding
from slotviz.core.text import plain

_NAMED = 3
_OF_ONE_UPDATE = ("nonfinite", "spike", "diverged", "skipped-steps")
_ROLES = {"input": "input", "label": "label", "weight": "sample weight"}


def cause_in_words(found: Diagnosis, samples: Sequence[int] | None) -> str:
    match found.cause:
        case "data":
            return f"{_bad_data(found, samples)} {_effect(found)}"
        case "model":
            return _bad_model(found, samples)
        case "update":
            return _bad_update(found)
    return _nothing(found)


def cures_in_words(tried: Sequence[tuple[Trial, Outcome]]) -> str:
    if worked := [(trial, outcome) for trial, outcome in tried if outcome.worked]:
        (trial, outcome), others = worked[0], _listed([trial.text for trial, _ in worked[1:]])
        too = f" (so did {others})" if others else ""
        return f"In a replay, {trial.text} worked{too}: {outcome.text}."
    if tried:
        return (
            "No cure worked in a replay. These were tried: "
            f"{_listed([trial.text for trial, _ in tried])}."
        )
    return ""


def root_in_words(found: Diagnosis, findings: Sequence[Finding]) -> str:
    """A replay sees one update, and must not seem to overrule what is known of the whole run."""
    roots = [f.cause or f for f in findings if f.severity != "info"]
    if found.cause == "unknown":
        for root in (each for each in roots if each.kind not in _OF_ONE_UPDATE):
            return (
                f"The finding {root.kind} still stands, since it is about more than one update. "
                f"{root.advice}"
            )
    if found.cause == "update":
        for root in (f.cause for f in findings if f.cause and f.kind in _OF_ONE_UPDATE):
            if root.kind in ("input-scale", "loss-setup"):
                return f"But first mend the likely root cause, {root.kind}. {root.advice}"
    return ""


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _who(found: Diagnosis, samples: Sequence[int] | None) -> str:
    def named(noun: str, numbers: Sequence[int]) -> str:
        more = [f"{len(numbers) - _NAMED:,} more"] * (len(numbers) > _NAMED)
        return f"{noun}{'s' * (len(numbers) > 1)} {_listed([*map(str, numbers[:_NAMED]), *more])}"

    rows = named("row", found.rows)
    return (
        f"{named('sample', samples)} ({rows} of the batch)" if samples else f"{rows} of the batch"
    )


def _step(found: Diagnosis) -> str:
    return f"{found.scene.past.step_at(found.scene.position):,}"


def _odd(odd: Oddity) -> str:
    role = _ROLES[odd.role]
    if odd.kind == "outlier":
        factor = float(f"{plain(odd.factor)}")
        return f"an outlier in the {role}, {factor:,g} times the usual size"
    if odd.kind == "class":
        return "a label outside the range of all the others"
    return f"{odd.kind} in the {role}"


def _bad_data(found: Diagnosis, samples: Sequence[int] | None) -> str:
    at, has = f"At update {_step(found)},", "has" if len(found.rows) == 1 else "have"
    is_whole = not found.scene.parts or len(found.rows) == len(found.scene.parts[0].values) > 1
    if found.odd:
        who = "every row of the batch has" if is_whole else f"{_who(found, samples)} {has}"
        return f"{at} {who} {_odd(found.odd[0])}."
    if is_whole:
        return f"{at} the batch as a whole is unlike the others, and no single sample is to blame."
    if found.by_gradient:
        what = "values of ordinary size, and yet a far larger gradient than the rest"
    elif any(part.role == "label" for part in found.scene.parts):
        what = "a label that does not fit the input"
    else:
        what = "an input that the model cannot fit"
    return f"{at} {_who(found, samples)} {has} {what}."


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{plain(value)}"


def _effect(found: Diagnosis) -> str:
    scene, look, blamed = found.scene, found.scene.look, found.culprits
    if not math.isfinite(look.loss):
        text = f"That made the loss {_number(look.loss)}"
    elif not look.is_finite:
        text = "The loss stayed finite, but the gradient did not"
    elif blamed:
        what, value = (
            ("gradient's norm", look.gradient_norm) if found.by_gradient else ("loss", look.loss)
        )
        text = (
            f"The {what} was {plain(value)}, and is {plain(blamed.without)} with other samples "
            "instead"
        )
    else:
        text = (
            f"The loss was {plain(look.loss)}, and the gradient's norm {plain(look.gradient_norm)}"
        )
    if not scene.update.is_applied or (len(scene.update.batches) > 1 and _was_dropped(found)):
        return f"{text}, so loss scaling dropped the batch."
    return f"{text}{_later(found)}."


def _was_dropped(found: Diagnosis) -> bool:
    loss = found.scene.update.loss
    return (
        not found.scene.look.is_finite
        and loss is not None
        and math.isfinite(loss)
        and (found.scene.past.movement(found.scene.position) < math.inf)
    )


def _later(found: Diagnosis) -> str:
    past = found.scene.past
    if found.symptom == found.scene.position:
        return ""
    loss = past.update(found.symptom).losses[-1]
    what = f"a loss of {_number(loss)}" if loss is not None else "the failure"
    return f"; this led to {what} at update {past.step_at(found.symptom):,}"


def _place(origin: Origin) -> str:
    if origin.layer is None:
        return "the loss"
    return (
        f"the layer {origin.layer}" if origin.layer else "the model's own code, outside its layers,"
    )


def _bad_model(found: Diagnosis, samples: Sequence[int] | None) -> str:
    origin, blamed = found.origin, found.culprits
    assert origin is not None
    how = f", from {origin.how}" if origin.how else ""
    if origin.dtype == "float16" and origin.how in ("", "a cast that overflows"):
        how = ": it overflows float16, whose largest value is 65,504"
    what = "NaN or infinity out of finite input"
    if origin.is_backward:
        what = "a NaN or infinite gradient, though the forward pass was finite"
    if found.rows:
        extent = f"It happens only with {_who(found, samples)}, whose values are of ordinary size."
    elif blamed:
        extent = "It happens with many rows of this batch, whose values are of ordinary size."
    else:
        extent = "With these weights it does so on other rows too, so no sample is to blame."
    return f"At update {_step(found)}, {_place(origin)} made {what}{how}. {extent}"


def _share(movement: float) -> str:
    return f"{plain(100 * movement, 2)}% of" if movement < 0.995 else f"{plain(movement)} times"


def _bad_update(found: Diagnosis) -> str:
    scene, harm = found.scene, found.harm
    assert harm is not None
    rate = f" at a learning rate of {scene.update.rate:.3g}" if scene.update.rate else ""
    if harm.rise:
        rate += f" (up from {plain(harm.rise[1])} at step {scene.past.step_at(harm.rise[0]):,})"
    if not scene.past.is_finite(scene.position + 1):
        return (
            f"Update {_step(found)}{rate} left weights or slots that are not finite. Its batch, "
            "loss and gradient were sound, so the optimizer's own arithmetic did it."
        )
    return (
        f"Update {_step(found)} was too large:{rate} it moved the weights by "
        f"{_share(harm.movement)} their norm. No sample is to blame, since the loss on other "
        f"batches also went from {plain(harm.before)} to {_number(harm.after)}{_later(found)}."
    )


def _nothing(found: Diagnosis) -> str:
    scene, look = found.scene, found.scene.look
    if not scene.update.is_applied:
        return (
            f"Loss scaling has dropped every batch of update {_step(found)} so far. Unscaled, the "
            "loss and the gradient are finite, so the scale is still too high."
        )
    usual = f", where {plain(median(scene.recent_losses))} was usual" if scene.recent_losses else ""
    return (
        f"Nothing stands out at update {_step(found)}: its loss was {plain(look.loss)}{usual}, and "
        "its gradient was finite. No row of its batch is to blame, and the update did no harm to "
        "the loss on other batches."
    )
