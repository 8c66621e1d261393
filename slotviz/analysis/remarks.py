"""The set-up of a run in sentences, which a summary shows and a recording keeps."""

from slotviz.core.setup import Head, Setup, Spread
from slotviz.core.text import plain

DATA, OUTPUTS, SKIPPED, GRADIENTS = "data", "outputs", "skipped", "gradients"
BRANCH = "branch"
ON_A_BRANCH = {
    BRANCH: (
        "Gradient norms, clipping, overfitting and the data, since a what-if does not measure "
        "them. See the summary of the run that it came from."
    )
}
_ON_PYTORCH = {
    SKIPPED: (
        "The scale of the inputs, and whether outputs, labels and loss fit each other. slotviz "
        "does not look into a PyTorch module's forward pass."
    ),
    GRADIENTS: (
        "The norms are from before clip_grad_norm_ where that ran uncompiled, and after any other "
        "clipping of your own."
    ),
}
_NO_VERDICT = (
    " A loss that stays flat is not taken for a fault, since this one was not seen to be a "
    "cross-entropy, and its targets may move."
)


def remarks_on(setup: Setup) -> dict[str, str]:
    if habits := setup.loop.habits:
        skipped = _ON_PYTORCH[SKIPPED] + _NO_VERDICT * (not habits.classes)
        return {**_ON_PYTORCH, SKIPPED: skipped}
    step = setup.step
    texts = {
        DATA: " ".join(
            f"In the sampled batches, the {name} runs {_spread(each)}."
            for name, each in step.inputs
        ),
        OUTPUTS: " ".join(map(_head, step.heads)),
        SKIPPED: " ".join([*step.skipped, *filter(None, map(_why_no_baseline, step.heads))]),
    }
    return {topic: text for topic, text in texts.items() if text}


def _spread(spread: Spread) -> str:
    bad = f", with {spread.nonfinite:,} values that are not finite" * bool(spread.nonfinite)
    return (
        f"from {plain(spread.low)} to {plain(spread.high)} (mean {plain(spread.mean)}, standard "
        f"deviation {plain(spread.std)}){bad}"
    )


def _head(head: Head) -> str:
    how = f" ({head.activation})" * bool(head.activation)
    text = f"{head.name}{how} gives {plain(head.outputs.low)} to {plain(head.outputs.high)}"
    if head.loss and head.labels:
        text += (
            f", for labels from {plain(head.labels.low)} to {plain(head.labels.high)}, under "
            f"{head.loss.name}{' from logits' * head.loss.from_logits}"
        )
    constant = (
        f" A constant prediction would score {plain(head.baseline)}." if head.baseline else ""
    )
    return f"{text}.{constant}"


def _why_no_baseline(head: Head) -> str:
    if head.baseline:
        return ""
    if head.loss is None:
        why = "it was not passed to a Keras loss object, so its labels were not seen"
    elif head.loss.is_custom:
        why = f"{head.loss.name} is a custom loss"
    elif head.loss.is_weighted:
        why = "its loss has sample weights or a mask"
    else:
        why = f"that cannot be worked out for these labels under {head.loss.name}"
    return f"The output of {head.name} is not compared with a constant prediction: {why}."
