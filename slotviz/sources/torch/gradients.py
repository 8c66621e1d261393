"""What becomes of the gradients between a backward pass and the step that takes them."""

import math
from collections.abc import Callable
from typing import Any

from slotviz.numerics.jumps import JumpDetector
from slotviz.sources.torch.norms import NormMeter, Norms
from slotviz.sources.torch.passes import Passes
from slotviz.sources.torch.tensors import kept


class Gradients:
    """What becomes of some parameters' gradients between two steps.

    It may begin on a whole model, and be handed to the optimizer that turns out to step it.
    """

    def __init__(self, parameters: Callable[[], list[Any]], meter: NormMeter | None) -> None:
        self.parameters, self.passes, self._meter = parameters, Passes(parameters()), meter
        self._jumps = JumpDetector()
        self.clip_limit: float | None = None
        self.forget()

    def forget(self) -> None:
        """What has been seen of them is out of date."""
        self.norms: Norms | None = None
        self.clips: list[tuple[Any, float]] = []  # The norm that each call found, and its limit.
        self.is_alarming = self.has_looked = False

    def clipping(self, parameters: list[Any], limit: float, norm: Any) -> None:
        if self.passes.includes_any(parameters):
            self.look()
            self.clips.append((kept(norm), float(limit)))
            self.clip_limit = float(limit) if math.isfinite(limit) else self.clip_limit

    def look(self) -> bool:
        """Measures, if that is due. False if the gradients had been looked at before."""
        if self.has_looked:
            return False
        self.has_looked = True
        if (loss := self.passes.loss_on_host) is not None:
            self.is_alarming = self._jumps.sees_jump(loss) or not math.isfinite(loss)
        if self._meter and (self._meter.is_due or self.is_alarming):
            self.norms = self._meter.measure(self.parameters())
        return True

    def stepped(self) -> None:
        self.passes.stepped()
        self.forget()
        if self._meter:
            self._meter.stepped()
