"""The `loss-setup` finding: outputs, labels and a loss that do not fit each other."""

from collections.abc import Iterator
from typing import NamedTuple

from slotviz.analysis.rules.rule import Rule
from slotviz.core.findings import Severity
from slotviz.core.setup import (
    BINARY,
    BOUNDS,
    CATEGORICAL,
    CROSS_ENTROPIES,
    DISTANCES,
    SPARSE,
    Head,
    LossFacts,
    Shape,
    Spread,
    StepFacts,
)
from slotviz.core.text import plain

KIND = "loss-setup"
_ZEROS, _BEYOND = 10, 0.02
_PROBABILITIES = ("softmax", "sigmoid", "hard_sigmoid")
_ONE_UNIT = 'Dense(1, activation="sigmoid") with loss="binary_crossentropy"'


class Misfit(NamedTuple):
    """One way in which an output does not suit its labels or its loss."""

    message: str
    advice: str
    severity: Severity = "warning"


class LossSetup(Rule):
    """The rule for a loss that cannot measure what the user means it to."""

    def prepare(self) -> None:
        self._judged: StepFacts | None = None
        self._read_to, self._zeros = self.resumed_at, 0

    def series_changed(self) -> None:
        step, start = self.history.setup.step, self.history.segments[-1].start
        if step is not self._judged:
            self._judged = step
            misfits = [next(misfits_of(head), None) for head in step.heads]
            for key, misfit in enumerate([*misfits, _broadcast_in_graph(step)]):
                earlier = self.board.get(KIND, key)
                if misfit and (earlier is None or earlier.severity == "info" != misfit.severity):
                    self.board.post(KIND, misfit.severity, start, [], *misfit[:2], key=key)
                    self.board.withdraw(KIND, "values")
        if not self.board.warns(KIND):
            self._check_values(start)

    def _check_values(self, start: int) -> None:
        """What the loss alone gives away, where the cause was not seen."""
        points = self.history.losses(self._read_to)
        if not len(points):
            return
        values, self._read_to = points["value"], int(points["position"][-1]) + 1
        self._zeros = -1 if values.any() or self._zeros < 0 else self._zeros + len(values)
        heads = self.history.setup.step.heads
        losses = [head.loss for head in heads if head.loss and not head.loss.is_weighted]
        is_entropy = len(losses) == len(heads) > 0 and all(map(_is_cross_entropy, losses))
        if self._zeros >= _ZEROS and self.history.step_at(start) == 0:
            message = f"The loss has been exactly 0 for all {self._zeros:,} updates."
            advice = (
                "Nothing can be learned from it. Check that it depends on the outputs, that the "
                "labels and sample weights are not all 0, and that no mask hides every sample."
            )
        elif is_entropy and self.history.setup.fit.updates and values.min() < -0.01:
            message = f"The cross-entropy has been {plain(values.min(), 4)}, and cannot be below 0."
            advice = "Some labels must lie outside 0 to 1. Check their range."
        else:
            return
        self.board.post(KIND, "warning", start, [], message, advice, key="values")


def misfits_of(head: Head) -> Iterator[Misfit]:
    """The gravest first."""
    if head.activation == "softmax" and head.outputs.width == 1:
        is_regression = head.loss and head.loss.name in DISTANCES and not 0 < head.classes < 3
        yield Misfit(
            f"{head.name} applies a softmax to a single unit, so its output is always 1.",
            "For a number, use Dense(1) with no activation."
            if is_regression
            else f"For two classes, use {_ONE_UNIT}. For more, give it a unit for each class.",
        )
    if head.loss and head.loss.is_swapped and head.labels and head.labels.is_whole:
        yield Misfit(
            f"{head.loss.name} is given the output of {head.name} as its labels, and the labels as "
            "its prediction.",
            "Pass the labels first: loss(y_true, y_pred).",
        )
    if head.loss and head.loss.spreads_labels and head.activation == "softmax":
        yield Misfit(
            f"{head.loss.name} broadcasts each sample's one label over all {head.outputs.width} "
            f"units of {head.name}, whose softmax cannot make them all right at once.",
            "Make the labels one-hot, with keras.utils.to_categorical.",
        )
    if head.loss and head.labels and not head.loss.is_custom:
        judge = _Judge(head, head.loss, head.labels)
        yield from judge.shapes()
        yield from judge.labels()
        yield from judge.outputs() if head.loss.name in CROSS_ENTROPIES else judge.ranges()


class _Judge:
    """The checks of one output that has labels and a built-in loss."""

    def __init__(self, head: Head, loss: LossFacts, labels: Spread) -> None:
        self._head, self._loss, self._labels = head, loss, labels
        self._name, self._width = head.name, head.outputs.width or 0
        self._span = f"from {plain(labels.low)} to {plain(labels.high)}"
        self._are_ids = labels.is_whole and labels.width == 1 and labels.low >= 0

    def shapes(self) -> Iterator[Misfit]:
        name, loss, width, labels = self._name, self._loss.name, self._width, self._labels
        own, theirs = self._head.outputs.shape, labels.shape
        if loss in (CATEGORICAL, SPARSE) and width == 1:
            yield Misfit(
                f"{loss} needs one output for each class, but {name} has only one, so there is "
                "nothing to learn.",
                f"For two classes, use {_ONE_UNIT}. For more, give {name} a unit for each class."
                if labels.is_whole
                else 'For a number, use Dense(1) with loss="mse".',
            )
        elif loss == SPARSE:
            return
        elif len(own) > max(1, len(theirs)) and own[-1] == 1 and theirs[-1:] in ((), (1,)):
            yield self._spread_over(
                "Give one output for each sample, with return_sequences=False, Flatten or pooling."
            )
        elif width > 1 and labels.width == 1 and len(theirs) <= len(own):
            if self._are_ids and (loss in CROSS_ENTROPIES or self._head.activation == "softmax"):
                yield self._spread_over(f'For class ids, use loss="{SPARSE}".')
            else:
                yield self._spread_over(
                    f"For one number, end the model with Dense(1), not {width}."
                )
        elif width == 1 and (labels.width or 0) > 1 and len(theirs) == len(own):
            yield self._spread_over(f"Give {name} {labels.width} units, one for each target.")

    def _spread_over(self, advice: str) -> Misfit:
        return Misfit(
            f"The outputs of {self._name} have the shape {_shown(self._head.outputs.shape)} and "
            f"the labels {_shown(self._labels.shape)}. So {self._loss.name} broadcasts them, and "
            "compares several values with the same one.",
            advice,
        )

    def labels(self) -> Iterator[Misfit]:
        labels, loss, width = self._labels, self._loss.name, self._width
        if loss == SPARSE and not labels.is_whole:
            yield Misfit(
                f"{loss} needs class ids, but the labels are fractions {self._span}.",
                'Pass the ids unscaled. For a number, use Dense(1) with loss="mse".',
            )
        elif loss == SPARSE and labels.high >= width and not self._loss.is_weighted:
            yield Misfit(
                f"The labels run {self._span}, but {self._name} has only {width} units, for the "
                f"classes 0 to {width - 1}.",
                "Subtract 1 from the labels."
                if (labels.low, labels.high) == (1, width)
                else f"Give it at least {labels.high + 1:.0f} units.",
            )
        elif loss in (BINARY, CATEGORICAL) and (labels.low < -1e-3 or labels.high > 1.001):
            if (
                self._are_ids
                and 2 < self._head.classes < 30
                and loss == BINARY
                and len(labels.shape) < 2
            ):
                count = f"{labels.high + 1:.0f}"
                advice = f'For classes, use Dense({count}, activation="softmax") with "{SPARSE}".'
            elif self._head.classes == 2:
                advice = f"Map them to 0 and 1: y = (y == {plain(labels.high)})."
            elif labels.low >= 0 and 200 < labels.high <= 255:
                advice = "Divide them by 255."
            else:
                advice = 'Scale them to that range, or use a linear output with loss="mse".'
            yield Misfit(
                f"{loss} needs labels from 0 to 1, but they run {self._span}. So the loss can fall "
                "below 0 without the model learning anything.",
                advice,
            )
        elif loss == CATEGORICAL and labels.sums[1] > 1.05:
            yield Misfit(
                f"{loss} needs one class for each sample, but a sample's labels add up to as much "
                f"as {plain(labels.sums[1])}.",
                f'For several labels at once, use activation="sigmoid" with loss="{BINARY}".',
            )
        elif loss == "mean_squared_logarithmic_error" and labels.low < 0:
            yield Misfit(
                f"{loss} treats all values below 0 as 0, but the targets run {self._span}.",
                'Use loss="mse".',
            )
        elif loss == "mean_absolute_percentage_error" and labels.low <= 0 <= labels.high:
            yield Misfit(
                f"{loss} divides by the targets, which run {self._span} and so come close to 0.",
                'Use loss="mae" or "mse".',
            )

    def outputs(self) -> Iterator[Misfit]:
        head, loss, outputs, name = self._head, self._loss, self._head.outputs, self._name
        right = "sigmoid" if loss.name == BINARY else "softmax"
        earlier = next((each for each in head.layers[1:] if each.activation in BOUNDS), None)
        is_outside = outputs.low < 0 or outputs.high > 1
        is_probability = head.activation in _PROBABILITIES or (
            not is_outside and self._width > 1 and outputs.sums_to_one
        )
        if head.layers and head.layers[0].dropout:
            yield Misfit(
                f"{head.layers[0].name} applies dropout to the model's outputs, and so sets "
                f"{100 * head.layers[0].dropout:.0f} % of them to 0 before the loss.",
                f"Move it in front of {name}.",
            )
        elif loss.from_logits and is_probability and not loss.finds_logits:
            yield Misfit(
                f"{name} already gives probabilities, and the loss has from_logits=True. So the "
                f"{right} is applied twice, which keeps the loss from falling far.",
                f"Set from_logits=False, or take the activation off {name}.",
            )
        elif loss.from_logits and head.activation in BOUNDS and not is_probability:
            if head.activation != "log_softmax":
                yield self._squeezed(name, head.activation)
        elif not loss.from_logits and not is_probability:
            if is_outside or head.activation in ("linear", "relu", "tanh"):
                how = "no activation" if head.activation == "linear" else head.activation
                yield Misfit(
                    f"{loss.name} expects probabilities, but {name} gives values from "
                    f"{plain(outputs.low)} to {plain(outputs.high)}{f', with {how}' * bool(how)}.",
                    f'Give it activation="{right}", or no activation and a loss with '
                    "from_logits=True.",
                )
        elif earlier and head.activation in _PROBABILITIES:
            yield self._squeezed(earlier.name, earlier.activation)
        yield from self._softmax_for(loss) if head.activation == "softmax" else ()

    def _squeezed(self, name: str, activation: str) -> Misfit:
        low, high = BOUNDS[activation]
        span = f"at or above {low:g}" if high == float("inf") else f"between {low:g} and {high:g}"
        twice = ", as a second one follows it" * (activation in _PROBABILITIES)
        return Misfit(
            f"{name} applies {activation} to the logits{twice}. That holds them {span}, and so "
            "limits what the model can predict.",
            f"Take the activation off {name}.",
        )

    def _softmax_for(self, loss: LossFacts) -> Iterator[Misfit]:
        if loss.name == BINARY and self._labels.sums_to_one:
            if self._width > 2:
                yield Misfit(
                    f"The labels have one of {self._width} classes each, but the loss is {BINARY}. "
                    "That treats the classes as separate, and can make the accuracy look too high.",
                    f'Use loss="{CATEGORICAL}".',
                    "info",
                )
        elif loss.name == BINARY:
            yield Misfit(
                f"The softmax of {self._name} makes its outputs add up to 1, but a sample's labels "
                f"add up to between {plain(self._labels.sums[0])} and "
                f"{plain(self._labels.sums[1])}.",
                'For several labels at once, use activation="sigmoid".',
            )
        elif not (self._head.outputs.sums_to_one or self._head.outputs.nonfinite):
            yield Misfit(
                f"The outputs of {self._name} do not add up to 1 over the classes, so its softmax "
                "runs over another axis.",
                "Use axis=-1.",
            )

    def ranges(self) -> Iterator[Misfit]:
        head, labels, name = self._head, self._labels, self._name
        last = head.layers[0] if head.layers else None
        is_hinge = "hinge" in self._loss.name
        if head.beyond > _BEYOND and self._loss.name in DISTANCES:
            low, high = BOUNDS[head.activation]
            span = f"below {low:g}" if high == float("inf") else f"beyond {low:g} to {high:g}"
            yield Misfit(
                f"{name} ends in {head.activation}, which cannot go {span}, but the targets run "
                f"{self._span}. Of {labels.rows:,} that were sampled, {100 * head.beyond:.0f} % "
                "are out of its reach.",
                f"Take the activation off {name}, or scale the targets to its range.",
            )
        elif head.activation == "softmax" and self._loss.name in DISTANCES:
            if not labels.sums_to_one and labels.width == self._width:
                yield Misfit(
                    f"The softmax of {name} makes its outputs add up to 1, but the targets add up "
                    f"to between {plain(labels.sums[0])} and {plain(labels.sums[1])}.",
                    "Take the activation off, or use sigmoid for values from 0 to 1.",
                )
        elif is_hinge and head.activation in ("sigmoid", "relu") and self._width == 1:
            yield Misfit(
                f"{self._loss.name} needs outputs below 0 for one class, but {name} ends in "
                f"{head.activation}.",
                f'Take the activation off {name}, or use loss="{BINARY}" with a sigmoid.',
            )
        elif self._loss.name == "poisson" and head.outputs.low < 0:
            yield Misfit(
                f"The Poisson loss takes the logarithm of the outputs of {name}, which go down to "
                f"{plain(head.outputs.low)}.",
                'Give it activation="exponential" or "softplus".',
            )
        elif last and last.kind == "LayerNormalization" and self._width == 1:
            yield Misfit(
                f"{last.name} normalises a single output, which leaves a constant.", "Remove it."
            )


def _broadcast_in_graph(step: StepFacts) -> Misfit | None:
    if step.broadcast is None:
        return None
    outputs, labels = map(_shown, step.broadcast)
    return Misfit(
        f"The loss combines outputs of the shape {outputs} with values of the shape {labels}. They "
        "broadcast to (n, n), so each output is compared with every label of the batch.",
        "Give both the same shape, as with tf.reshape(y, (-1, 1)).",
    )


def _shown(shape: Shape) -> str:
    return f"(n, {', '.join(str(size or '?') for size in shape)})" if shape else "(n,)"


def _is_cross_entropy(loss: LossFacts) -> bool:
    return loss.name in CROSS_ENTROPIES and not loss.is_custom
