"""What a diff means for a restore: a verdict in words, and findings."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from slotviz.analysis.adapters import reset_findings
from slotviz.analysis.differences import FINE, Pair, optimizers_differ
from slotviz.analysis.lost_slots import advice_for_left_out, advice_for_lost, advice_for_unsaved
from slotviz.analysis.progress import is_progress, progress_finding, progress_verdict
from slotviz.core.contents import RATE, STEP, Contents
from slotviz.core.findings import Finding, worst_first
from slotviz.core.text import counted, listing, plain


def owner_findings(contents: Contents) -> list[Finding]:
    step = contents.step or 0
    if contents.unowned:
        message = (
            f"For {counted(len(contents.unowned), 'slot')} in {contents.name}, slotviz cannot tell "
            "which variable is the owner."
        )
        advice = (
            "They are listed under 'optimizer'. To see each slot beside its variable, use a "
            "tf.train.Checkpoint or a snapshot of the live model."
        )
        if contents.generation == "torch":
            advice = (
                "They are listed under 'optimizer'. An optimizer that is made from "
                "model.named_parameters() saves the names of its parameters."
            )
        return [Finding("owner-unknown", "info", step, (), message, advice)]
    if contents.owners == "inferred":
        paths = tuple(entry.path for entry in contents.entries if entry.slots)
        message = (
            f"{contents.name} does not say which variable each slot belongs to, so that is "
            "inferred from their order and shapes."
        )
        advice = (
            "That is right unless the optimizer was built with its variables in another order "
            "than the model's."
        )
        return [Finding("owner-unknown", "info", step, paths, message, advice)]
    return []


class Assessment:
    """The verdict and the findings that follow from a diff's pairs of tensors.

    `after_load` says that b was just loaded from a, so that no training explains a difference.
    """

    def __init__(
        self, a: Contents, b: Contents, pairs: Sequence[Pair], after_load: bool = False
    ) -> None:
        self._a, self._b, self._pairs = a, b, pairs
        self._weights, self._slots, self._state = (
            [p for p in pairs if p.role == r] for r in ("weight", "slot", "state")
        )
        self._names = _called(a, "the source"), _called(b, "the optimizer")
        self._is_progress = not after_load and is_progress(a, b, self._weights)
        compared = {pair.matched or pair.variable for pair in self._weights}
        self._reset = reset_findings(b, [e for e in b.entries if e.path in compared])
        whose = {p.digests[0]: p for p in self._slots if p.digests[0]}
        self._misplaced = [
            (whose[p.digests[1]], p)
            for p in self._slots
            if p.status != "same"
            and p.digests[1] in whose
            and whose[p.digests[1]].variable != p.variable
        ]
        moved = {source for source, _ in self._misplaced}
        # A slot of a variable that b lacks is part of that variable's story.
        sources = {pair.variable for pair in self._weights if pair.a}
        both = [p for p in self._slots if p.entry is None or (p.matched and p.variable in sources)]
        self._lost = [
            p
            for p in both
            if p not in moved
            and (
                p.status == "missing"
                or (p.status == "different" and p.digests[0] and not p.digests[1])
            )
        ]
        # They hold what b's own training put there.
        self._stale = [
            p for p in both if p.status == "different" and p.digests[1] and not self._misplaced
        ]
        self._unsaved = [p for p in both if p.status == "extra"] * (
            a.is_file and not self._lost and not self._misplaced
        )

    @property
    def is_complete(self) -> bool:
        return all(pair.status in FINE for pair in self._pairs) and not self._b.left_out

    def findings(self) -> list[Finding]:
        owners = [*owner_findings(self._a), *owner_findings(self._b)]
        if self._is_progress:
            changed = self._slot_findings() if optimizers_differ(self._a, self._b) else ()
            return worst_first([progress_finding(self._b, self._weights), *changed, *owners])
        found = (*self._weight_findings(), *self._slot_findings(), *self._state_findings())
        return worst_first([*self._reset, *found, *owners])

    def verdict(self) -> str:
        if self._is_progress:
            names = _called(self._a, "the source"), _called(self._b, "The model")
            return progress_verdict(self._a, self._b, self._pairs, names)
        reset = "The LoRA adapters were reset to zero." * bool(self._reset)
        parts = [self._weights_verdict(), reset, self._optimizer_verdict()]
        return " ".join(filter(None, [*parts, *(each.advice for each in self._reset)]))

    def _finding(
        self,
        kind: str,
        severity: Literal["error", "warning", "info"],
        pairs: Sequence[Pair],
        message: str,
        advice: str,
    ) -> Finding:
        paths = tuple(dict.fromkeys(pair.variable for pair in pairs if pair.entry))
        return Finding(kind, severity, self._b.step or 0, paths, message, advice)

    def _weights_verdict(self) -> str:
        sources = [pair for pair in self._weights if pair.a and pair.status != "not-stored"]
        arrived = sum(pair.status == "same" for pair in sources)
        text = f"Weights restored: {arrived:,} of {len(sources):,}"
        words = {
            "pending": "pending until the model is built",
            "extra": "more that the source lacks",
        }
        counts = (
            (sum(p.status == status for p in self._weights), word) for status, word in words.items()
        )
        return text + "".join(f", with {count:,} {word}" for count, word in counts if count) + "."

    def _optimizer_verdict(self) -> str:
        pairs = self._slots + self._state
        wrong = [pair for pair in pairs if pair.status not in FINE]
        a, b = self._a, self._b
        if b.left_out:
            return f"Optimizer state is restored only in part. {self._left_out()}"
        if not wrong:
            if any(pair.status == "pending" for pair in pairs):
                return "Optimizer state is pending: it arrives when the optimizer is built."
            if lacking := [side.name for side in (a, b) if not side.holds_optimizer]:
                return f"Optimizer state is not stored in {lacking[0]}." if pairs else ""
            at = "" if a.step is None else f", at step {a.step:,}"
            doubt = " This file does not show whether each slot is on the right variable." * bool(
                a.unowned or b.unowned
            )
            return f"Optimizer state restored: {counted(len(self._slots), 'slot')}{at}.{doubt}"
        if optimizers_differ(a, b):
            return (
                f"Optimizer state was not restored: it is {a.optimizer}'s, and the optimizer is "
                f"{b.optimizer}."
            )
        if all(pair.quantity == RATE and pair.role == "state" for pair in wrong):
            return f"Optimizer state restored, except for the learning rate: {self._rates()}."
        if self._misplaced:
            return (
                f"Optimizer state was not restored: {counted(len(self._misplaced), 'slot')} landed "
                "on the wrong variable."
            )
        same = sum(pair.status == "same" and bool(pair.digests[0]) for pair in self._slots)
        bad = sum(pair.role == "slot" for pair in wrong)
        facts = [_values(pair, self._names) for pair in wrong if pair.role == "state"][:3]
        if bad:
            slots = f"{bad:,} of {counted(len(self._slots), 'slot')}"
            facts.insert(0, f"{slots} {'did not arrive' if bad > len(self._stale) else 'differ'}")
        elif self._slots:
            facts.insert(0, f"all {counted(len(self._slots), 'slot')} arrived")
        opening = "was restored only in part" if same else "was not restored"
        joint = ", and " if bad else ", but "
        listed = joint.join(filter(None, [facts[0], "; ".join(facts[1:])]))
        return f"Optimizer state {opening}: {listed}. {self._slot_advice()}".strip()

    def _slot_advice(self) -> str:
        if self._reset and (self._lost or self._stale):
            return "Do not load them: the saved slots do not fit adapters that were reset."
        if self._lost or self._stale:
            return advice_for_lost(self._a, self._b, self._pairs)
        if self._unsaved and not any(pair.a for pair in self._slots):
            return advice_for_unsaved(self._a)
        return advice_for_left_out(self._b) if self._unsaved else ""

    def _left_out(self) -> str:
        inner = "the inner " if self._b.is_wrapped else ""
        return " ".join(
            f"{self._a.name} does not hold the slots{f' {listing(slots)}' if slots else ''} of "
            f"{inner}{name}, so they start afresh."
            for name, slots in self._b.left_out.items()
        )

    def _rates(self) -> str:
        return (
            f"{self._names[0]} has {self._a.learning_rate:.6g}, {self._names[1]} "
            f"{self._b.learning_rate:.6g}"
        )

    def _is_merged(self, pair: Pair) -> bool:
        """Whether it differs only as a reset of its layer's adapter explains."""
        reset = {path.rpartition("/")[0] for each in self._reset for path in each.variables}
        if pair.entry is None or (pair.matched or "").rpartition("/")[0] not in reset:
            return False
        merged = pair.entry.merged
        return pair.entry.is_adapter or bool(
            merged and pair.b and np.array_equal(merged.load(), pair.b.load())
        )

    def _weight_findings(self) -> Iterator[Finding]:
        found = {
            s: [p for p in self._weights if p.status == s and not self._is_merged(p)]
            for s in ("different", "shape", "missing", "extra")
        }
        words = {
            "different": "Different",
            "shape": "Of another shape",
            "missing": f"Missing from {self._b.name}",
            "extra": f"Only in {self._b.name}",
        }
        wrong = [pair for pairs in found.values() for pair in pairs]
        if wrong:
            parts = [
                f"{words[s]}: {listing((p.variable for p in pairs), 4)}"
                for s, pairs in found.items()
                if pairs
            ]
            if found["different"]:
                parts[0] += (
                    f", by up to {plain(max(pair.max_abs or 0 for pair in found['different']))}"
                )
            renamed = found["missing"] and found["extra"]
            advice = (
                "If only some layers were meant to be restored, as in transfer learning, name them "
                "with layers=."
            )
            if renamed:
                lenient = "strict=False" if self._b.generation == "torch" else "by_name=True"
                advice += (
                    f" If a layer was renamed, a load with {lenient} skips it: to compare it "
                    "anyway, pass mapping=."
                )
            elif found["different"]:
                advice += (
                    " Otherwise check that the load covered these weights, and that no initializer "
                    "or training ran after it."
                )
            if found["missing"] and self._b.obstacle:
                advice, renamed = self._b.obstacle, found["missing"]
            # One model may simply have more layers than the other.
            partial = not (renamed or found["different"] or found["shape"]) and len(wrong) < len(
                self._weights
            )
            yield self._finding(
                "weights-differ",
                "info" if partial else "error",
                wrong,
                f"{'. '.join(parts)}.",
                advice,
            )

    def _slot_findings(self) -> Iterator[Finding]:
        a, b = self._a, self._b
        if optimizers_differ(a, b):
            yield self._finding(
                "optimizer-changed",
                "warning",
                [],
                f"The state is {a.optimizer}'s, but the optimizer is {b.optimizer}, whose slots "
                "mean other things.",
                f"Load it into {a.optimizer}, or start {b.optimizer} afresh.",
            )
        elif b.left_out:
            yield self._finding(
                "slots-missing", "warning", [], self._left_out(), advice_for_left_out(b)
            )
        elif absent := self._lost or self._stale or self._unsaved:
            count, advice = counted(len(absent), "slot"), self._slot_advice()
            message = f"{count} did not arrive, so training goes on as if it had just begun."
            if absent is self._stale:
                message = f"{count} did not arrive, and hold values from other training."
            elif absent is self._unsaved and any(pair.a for pair in self._slots):
                names = listing(dict.fromkeys(pair.quantity for pair in absent))
                message = f"{a.name} does not hold {count} ({names}), so they cannot be restored."
            elif absent is self._unsaved:
                message = f"{a.name} holds no slots, so none were restored."
            may_be_meant = not b.is_file and (b.optimizer is None or absent is self._stale)
            if may_be_meant and "transfer learning" not in advice:
                advice += " If only the weights were wanted, as in transfer learning, this is fine."
            yield self._finding("slots-missing", "warning", absent, message, advice)
        if self._misplaced:
            source, target = self._misplaced[0]
            yield self._finding(
                "slots-misplaced",
                "error",
                [pair for _, pair in self._misplaced],
                f"{counted(len(self._misplaced), 'slot')} landed on the wrong variable: "
                f"{target.variable} holds the {source.quantity} of {source.variable}.",
                "Slots load by position. Give the optimizer its parameters in the same order as "
                "when it was saved."
                if b.generation == "torch"
                else "Slots load by position. Freeze the same layers as when it was saved, load, "
                "and only then freeze or unfreeze others.",
            )
        if pending := [
            p for p in (*self._weights, *self._slots, *self._state) if p.status == "pending"
        ]:
            yield self._finding(
                "restore-pending",
                "info",
                pending,
                f"tf.train.Checkpoint will restore {counted(len(pending), 'value')} when the model "
                "and the optimizer are built.",
                "That is normal. Compare again after building to check them.",
            )

    def _state_findings(self) -> Iterator[Finding]:
        counters = [
            p
            for p in self._state
            if p.quantity == STEP or p.quantity.endswith((f"/{STEP}", "_power"))
        ]
        behind = [pair for pair in counters if pair.status == "different"]
        arrived = any(pair.status == "same" and pair.digests[0] for pair in self._slots)
        if arrived and behind:
            facts = ", ".join(
                f"{p.quantity} is {p.b.number():.6g} and was {p.a.number():.6g}"
                for p in behind
                if p.a and p.b
            )
            yield self._finding(
                "counter",
                "warning",
                [],
                f"Slots were restored but the step counter was not: {facts}.",
                "Schedules and Adam's bias correction follow the counter. Restore it along with "
                "the slots, or assign it the value that it had.",
            )
        elif (
            self._lost
            and not arrived
            and self._a.step
            and any(p.status == "same" for p in counters)
        ):
            yield self._finding(
                "counter",
                "warning",
                [],
                f"The step counter was restored, to {self._a.step:,}, but the slots were not.",
                "Bias correction follows the counter, so it no longer makes up for empty slots, "
                "and the first updates will be too large. Restore the slots, or reset the counter.",
            )
        if any(pair.quantity == RATE and pair.status == "different" for pair in self._state):
            yield self._finding(
                "lr-changed",
                "warning",
                [],
                f"The learning rates differ: {self._rates()}.",
                "After loading, set the rate that you want to train with.",
            )


def _values(pair: Pair, names: tuple[str, str]) -> str:
    what = pair.quantity.replace("_", " ") if pair.quantity == RATE else pair.quantity
    if pair.a and pair.b and not (pair.a.shape or pair.b.shape):
        then, now = (_number(each.number()) for each in (pair.a, pair.b))
        return f"the {what} is {then} in {names[0]} and {now} in {names[1]}"
    return (
        f"the {what} differs" if pair.a and pair.b else f"{names[pair.a is not None]} has no {what}"
    )


def _number(value: float) -> str:
    return f"{int(value):,}" if value.is_integer() else f"{value:.6g}"


def _called(side: Contents, live: str) -> str:
    return side.name if side.is_file else live
