"""Following the backward passes that fill an optimizer's gradients, by a few witnesses.

A gradient's identity and version show whether it has been cleared, added to or changed. So
neither its values nor the other parameters have to be looked at.
"""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from slotviz.sources.torch.tensors import is_on_host, kept

_WITNESSES, _MOST_PASSES = 4, 4096
_gradient = attrgetter("grad")
Marks = list[tuple[int, int] | None]


class Passes:
    """The backward passes since the latest step. Until then, every parameter is a witness.

    `losses` is None unless each pass' is known, and `loss_on_host` is their sum if none is on a
    device. `leftover` counts the elements of one gradient that the update before had left in place.
    """

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.witnesses, self._is_chosen = list(parameters), False
        self._tensor = sys.modules["torch"].Tensor
        self._before: Marks = []
        self._after: Marks = []
        self._at_step: Marks = []
        self.were_dropped = False  # Whether the loop set the last update's gradients to None.
        self.discarded = 0  # How often the gradients were cleared with no step, since the last one.
        self.classes = 0  # Of the cross-entropy that the loss is, if it is one.
        self._forget()

    def _forget(self) -> None:
        self.losses: list[Any] | None = []
        self.loss_on_host: float | None = None
        self.leftover: Any = 0.0
        self.count = 0  # Last, so that the next pass finishes this after an interrupt.

    def _marks(self) -> Marks:
        marks: Marks = []
        for witness in self.witnesses:
            gradient = witness.grad
            marks.append(None if gradient is None else (id(gradient), gradient._version))
        return marks

    def begins(self) -> None:
        """It need not be called for the first pass after a step, if it would find the witnesses'
        gradients dropped as they were the last time."""
        self._before = marks = self._marks()
        if not any(marks):
            self.were_dropped, self.leftover = bool(self._at_step), 0.0
            if self.count:
                self.discarded += 1
                self._forget()
        elif not self.count:
            self.were_dropped = False
            # A write through `.data` leaves the version as it was, so the values decide.
            self.leftover = self._nonzeros() if marks == self._at_step else 0.0
        elif marks != self._after:  # They may have been zeroed, or only scaled.
            self.losses, self.loss_on_host, self.leftover = None, None, 0.0

    def ended(self, loss: Any) -> bool:
        """False if it was another model's pass."""
        self._after = self._marks()
        if self._after == self._before:
            return False
        self.count += 1
        is_number = isinstance(loss, self._tensor) and loss.numel() == 1
        is_known = is_number and self.count < _MOST_PASSES
        if is_known and not self._is_chosen:
            self.classes = _classes_of(loss.grad_fn)
        if self.losses is None or not is_known:
            self.losses = self.loss_on_host = None
        elif is_on_host(loss):
            self.losses.append(value := float(loss.item()))
            self.loss_on_host = value + (self.loss_on_host or 0.0)
        else:
            self.losses.append(loss.detach().clone())
        return True

    def _nonzeros(self) -> Any:
        dense = (g for g in map(_gradient, self.witnesses) if g is not None and not g.is_sparse)
        smallest = min(dense, key=lambda each: each.numel(), default=None)
        return 0.0 if smallest is None else kept(smallest.count_nonzero())

    def were_changed(self) -> bool:
        """Whether the gradients have been written to since the latest pass."""
        return bool(self.count) and self._marks() != self._after

    def includes_any(self, parameters: Sequence[Any]) -> bool:
        return not set(map(id, parameters)).isdisjoint(map(id, self.witnesses))

    def stepping(self) -> tuple[bool, bool]:
        """Whether the witnesses have gradients, and what `were_changed` would say."""
        self._at_step = marks = self._marks()
        return self._is_chosen and any(marks), self.count > 0 and marks != self._after

    def choose_among(self, parameters: Sequence[Any]) -> bool:
        """Takes new witnesses, from all over the model. False if no parameter has a gradient."""
        reached = [each for each in parameters if each.grad is not None]
        if reached:
            places = {round(i * (len(reached) - 1) / (_WITNESSES - 1)) for i in range(_WITNESSES)}
            self.witnesses, self._is_chosen = [reached[i] for i in sorted(places)], True
            self.were_dropped = False
        return bool(reached)

    def stepped(self) -> None:
        if not self.were_dropped:  # They may be left for the next pass, as the step wrote them.
            self._at_step = self._marks()
        self._before, self.discarded = [None] * len(self.witnesses), 0
        self._forget()


def _classes_of(node: Any, depth: int = 4) -> int:
    """Of a cross-entropy, which may have been scaled or had something added to it. Or else 0."""
    name = node.name() if node and depth else ""
    if name.startswith(("AddBackward", "MulBackward", "DivBackward", "ToCopyBackward")):
        return max(_classes_of(each, depth - 1) for each, _ in node.next_functions)
    if not name.startswith("NllLoss"):
        return 0
    maker, output = node.next_functions[0]
    shape = maker._input_metadata[output].shape  # The node's own copy of its input is gone by now.
    return int(shape[min(1, len(shape) - 1)])
