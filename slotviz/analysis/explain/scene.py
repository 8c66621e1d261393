"""One update under examination, with the batches that it is held against."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from slotviz.analysis.explain import oddities
from slotviz.core.replay import Batch, Look, Part, Past

_REFERENCES, _RECENT, _FAR_OUT = 4, 20, 10


def badness(value: float | None) -> float:
    return math.inf if value is None or not math.isfinite(value) else value


class Scene:
    """The update at a position. `calm` is where the trouble began: those before it were sound."""

    def __init__(self, past: Past, position: int, calm: int) -> None:
        self.past, self.position, self._calm = past, position, min(calm, position)
        self.update = past.update(position)
        self.nth = self._worst_batch()
        self.batch = self.update.batches[self.nth]
        self.parts = self.batch.parts()

    @cached_property
    def look(self) -> Look:
        return self.look_at(self.batch)

    @cached_property
    def references(self) -> list[Batch]:
        """Other batches: the latest sound ones or, at the start of a run, the next."""
        past = self.past
        earlier = range(self._calm - 1, max(past.first, self._calm - _REFERENCES) - 1, -1)
        later = range(self.position + 1, min(past.end, self.position + 1 + _REFERENCES))
        positions = sorted([*earlier, *later][:_REFERENCES])
        found = [past.update(position).batches[-1] for position in positions]
        return [batch for batch in found if not oddities.not_finite(batch.parts())]

    @cached_property
    def other_parts(self) -> list[list[Part]]:
        return [batch.parts() for batch in self.references]

    @cached_property
    def reference_looks(self) -> list[Look]:
        """From the same state."""
        return [self.look_at(batch) for batch in self.references]

    @cached_property
    def recent_losses(self) -> list[float]:
        positions = range(max(self.past.first, self._calm - _RECENT), self._calm)
        losses = (self.past.update(position).loss for position in positions)
        return [loss for loss in losses if loss is not None and math.isfinite(loss)]

    @cached_property
    def later_losses(self) -> list[float]:
        """Those of the next batches, from the same state. Early in a run they make up for the
        recent ones that are lacking. One that is far out itself is left out."""
        past, lacking = self.past, _RECENT - len(self.recent_losses)
        later = range(self.position + 1, min(past.end, self.position + 1 + lacking))
        losses = [abs(badness(self.look_at(past.update(at).batches[-1]).loss)) for at in later]
        limit = _FAR_OUT * median(losses or [0])
        return [each for each in losses if each <= limit < math.inf]

    def look_at(self, batch: Batch) -> Look:
        return self.past.look(batch, self.position, self.nth)

    def loss_elsewhere(self, position: int) -> float:
        """How the weights at another position do on this batch and the others."""
        batches = self.references or [self.batch]
        return median([badness(self.past.look(batch, position).loss) for batch in batches])

    def _worst_batch(self) -> int:
        """Under accumulation or loss scaling, an update has several."""
        batches, losses = self.update.batches[:64], self.update.losses
        if len(batches) == 1:
            return 0
        for nth, batch in enumerate(batches):
            if oddities.not_finite(batch.parts()) or badness(losses[nth] or 0) == math.inf:
                return nth
        looks = [self.past.look(batch, self.position, nth) for nth, batch in enumerate(batches)]
        return int(np.argmax([badness(look.gradient_norm) for look in looks]))


def median(values: Sequence[float]) -> float:
    """The lower of the two in the middle, so that infinity never meets a number."""
    return sorted(values)[(len(values) - 1) // 2]
